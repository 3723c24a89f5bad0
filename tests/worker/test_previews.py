import numpy as np
import pytest

from impasto.messages import Admit, Decode, Preview, Step
from tests.support.checkpoints import MATRIX, NATIVE
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.selection import slow_except


def with_previews(rank, request):
    """The picture after each step, then the result."""
    job, pictures = rank.job("only", **request), []
    rank.runner.execute(Admit([job]))
    while len(pictures) < job.settings.num_inference_steps:
        if not rank.runner.execute(Step([job.id])).unready:
            pictures.append(rank.runner.execute(Preview([job.id])).previews[job.id].data)
    return pictures, rank.runner.execute(Decode([job.id])).outputs[job.id].data


@pytest.mark.parametrize("family", slow_except(MATRIX | NATIVE, "qwen-image", "flux2-klein", "ltx2"))
def test_a_preview_changes_nothing_and_the_last_would_be_the_result(family, checkpoint):
    rank, request = Rank(checkpoint(family)), plain_request(family, num_inference_steps=2)
    previews, result = with_previews(rank, request)
    np.testing.assert_array_equal(result, rank.one(**request))
    assert np.abs(previews[-1].astype(int) - result).max() <= 1


def test_a_trained_models_preview_shows_the_picture_and_not_noise():
    previews, result = with_previews(Rank("demo"), dict(prompt="a red circle on a white background", seed=1))
    distances = [np.abs(preview.astype(int) - result).mean() for preview in previews]
    assert distances[0] > distances[len(distances) // 2] > 0
    assert distances[len(distances) // 2] < 8
