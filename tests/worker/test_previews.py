from dataclasses import replace

import numpy as np
import pytest

from impasto.messages import Decode, Done, Preview, Step
from impasto.worker.denoising import preview_steps
from tests.support.checkpoints import MATRIX, NATIVE
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.selection import slow_except


def with_previews(rank, request):
    """The picture that is foreseen after each step, and the result."""
    job = replace(rank.job("only", **request), previews=100)
    runner = rank.runner
    rank.admit(job)
    rank.finish_preparing()
    state = runner.denoising.jobs[job.id].state
    pictures = []
    while (course := runner.execute(Step([job.id])).courses[job.id]).steps_left:
        assert course.preview == len(pictures)
        pictures.append(runner.execute(Preview([job.id])).previews[job.id].data)
    result = runner.execute(Decode([job.id])).outputs[job.id].data
    # No preview is due after the last step, so this asks for one as if a step were left.
    unfinished = replace(state, timesteps=[*state.timesteps, 0.0])
    runner.denoised.put(job.id, job, rank.family.denoiser.denoised(unfinished.foreseen()), Done())
    return [*pictures, runner.execute(Preview([job.id])).previews[job.id].data], result


@pytest.mark.parametrize("family", slow_except(MATRIX | NATIVE, "qwen-image", "flux2-klein", "ltx2"))
def test_a_preview_changes_nothing_and_the_last_would_be_the_result(family, checkpoint):
    rank, request = Rank(checkpoint(family)), plain_request(family, num_inference_steps=2)
    previews, result = with_previews(rank, request)
    np.testing.assert_array_equal(result, rank.one(**request))
    assert np.abs(previews[-1].astype(int) - result).max() <= 1


@pytest.mark.parametrize(("count", "steps", "expected"), [(0, 8, []), (1, 8, [4]), (3, 8, [2, 4, 6]), (3, 2, [1])])
def test_previews_are_spread_over_the_steps(count, steps, expected):
    assert preview_steps(count, steps) == expected


def test_a_trained_models_preview_shows_the_picture_and_not_noise():
    previews, result = with_previews(Rank("demo"), dict(prompt="a red circle on a white background", seed=1))
    distances = [np.abs(preview.astype(int) - result).mean() for preview in previews]
    assert distances[0] > distances[len(distances) // 2] > 0
    assert distances[len(distances) // 2] < 8
