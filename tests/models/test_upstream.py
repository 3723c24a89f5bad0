"""The families that diffusers lacks, against what their upstream repositories gave for the same checkpoints."""

from functools import cache

import numpy as np
import pytest
import torch

from impasto.models import lumina_blocks, wan_blocks
from impasto.parallel.group import SequenceGroup
from tests.support.rank import Rank
from tests.support.routing import without_near_ties
from tests.support.stock import assert_same_picture
from tests.support.upstream import CASES, as_scripted, results


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family)))


@pytest.mark.parametrize(("family", "name"), CASES)
def test_the_first_forward_is_upstreams(family, name, rank):
    ours, expected = rank(family).family.denoiser, results(family, name)
    with as_scripted(rank(family), family, name):
        state = rank(family).state(**CASES[family, name])
    with torch.no_grad():
        positive, *_ = ours(ours.branches(state), SequenceGroup())
    if family == "omnigen2":
        positive = lumina_blocks.from_patches(positive, state.latents.shape)[0]
    elif family == "dreamid":
        np.testing.assert_allclose(positive[-157:, :20], expected["sound_forward"], atol=2e-5, rtol=0)
        positive = wan_blocks.from_patches(positive[:-157], ours.denoised(state).latents.shape)[0, :, ::15]
    else:
        positive = positive.T.reshape(state.latents.shape)[0]
    assert expected["forward"].std() > 0.3
    np.testing.assert_allclose(positive, expected["forward"], atol=2e-5, rtol=0)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_a_whole_request_is_upstreams(family, name, rank):
    with as_scripted(rank(family), family, name), without_near_ties(rank(family)):
        (output,) = rank(family).outputs([CASES[family, name]])
    expected = results(family, name)
    assert output.revised_prompt == (str(expected["text"]) if "text" in expected else None)
    if family == "dreamid":
        assert (len(output.data), output.sound.samples.shape, output.sound.rate) == (121, (1, 80384), 16000)
        assert_same_picture(output.data[::30], expected["pixels"])
        assert expected["sound"].std() > 0.1
        np.testing.assert_allclose(output.sound.samples[0, ::40], expected["sound"], atol=2e-4, rtol=0)
    else:
        assert_same_picture(output.data, expected["pixels"])
