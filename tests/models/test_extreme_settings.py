"""A number that a family accepts never costs a request its picture."""

import pytest

from impasto.errors import RequestError
from tests.support.checkpoints import MATRIX, NATIVE
from tests.support.rank import Rank
from tests.support.requests import mixed_requests
from tests.support.selection import slow_except

EXTREMES = [(1e-300, 1e-30, 0.01), (1e300, 1e30, 1000.0, 100.0, 1.0)]


def accepts(rank, request):
    try:
        return rank.job("only", **request)
    except RequestError:
        return None


@pytest.mark.filterwarnings("ignore:divide by zero")  # a sigma that rounds to 0 is shifted to 0
@pytest.mark.parametrize("family", slow_except(MATRIX | NATIVE, "qwen-image", "z-image", "flux1", "wan22"))
def test_the_most_extreme_number_that_is_accepted_gives_a_finite_picture(family, checkpoint):
    rank, request = Rank(checkpoint(family)), mixed_requests(family)[0] | dict(num_inference_steps=2)
    fields = rank.model.family.settings.model_fields
    names = [name for name, field in fields.items() if "float" in str(field.annotation)]
    tried = []
    for values in EXTREMES:
        extreme = request
        for name in sorted(set(names) - {"seconds"}):  # which is a size, and so has the server's limits
            candidates = (
                extreme | {name: [value] * 2 if name in ("sigmas", "timesteps") else value} for value in values
            )
            extreme = next((each for each in candidates if accepts(rank, each)), extreme)
        tried.append(extreme)
        assert rank.one(**extreme) is not None  # the rank asserts that nothing failed
    assert request not in tried
