import pytest

from tests.support.ray_cluster import RayCluster


@pytest.fixture
def cluster():
    """Not shared: Ray counts a killed node's GPUs for a while, and the next test's server would wait for them."""
    with RayCluster() as started:
        yield started
