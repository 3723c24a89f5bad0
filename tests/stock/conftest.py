from functools import partial

import pytest


@pytest.fixture(scope="session")
def other(run_folder):
    """The folder of a tiny checkpoint that has no family. Every test shares it."""
    from tests.support import other_pipelines

    return partial(other_pipelines.build, root=run_folder / "other-checkpoints")
