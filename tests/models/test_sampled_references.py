"""HunyuanImage-3.0-Instruct samples its input pictures' latents from the request's generator, before the noise."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from impasto.request import Noise
from impasto.worker.snapshot import restore, take_snapshot
from tests.support.rank import Rank
from tests.support.stages import prepare
from tests.support.upstream import CASES

FAMILY = "hunyuan-instruct"
REQUEST = CASES[FAMILY, "pictures"]


@pytest.fixture(scope="module")
def rank(checkpoint):
    return Rank(checkpoint(FAMILY), enable_prompt_embed_cache=True)


@torch.no_grad()
def prepared(rank, noise, **settings):
    job = replace(rank.job("only", **REQUEST | settings), noise=noise)
    return prepare(rank.family.denoiser, job, rank.family.encoder.run(job.settings))


def prefix(state):
    return state.conditions[0].text


def generator_noise(seed, **fields):
    return Noise(state=torch.Generator().manual_seed(seed).get_state().numpy().tobytes(), **fields)


@pytest.mark.parametrize("settings", [{}, dict(guidance_scale=1), dict(bot_task="think", max_new_tokens=3)])
def test_each_picture_is_drawn_once_and_then_the_noise(settings, rank):
    state = prepared(rank, Noise(seed=3), **settings)
    generator = torch.Generator().manual_seed(3)
    for reference in state.settings.inputs.references:
        torch.randn(1, 8, 1, reference.image.height // 4, reference.image.width // 4, generator=generator)
    expected = torch.randn(state.latents.shape, generator=generator, dtype=torch.bfloat16)
    assert torch.equal(state.latents, expected.float())


def test_seeds_share_the_encoders_result_and_sample_it_anew(rank):
    first = prepared(rank, Noise(seed=0))
    with patch.object(rank.family.encoder.vae, "encode", side_effect=AssertionError("it was not cached")):
        other = prepared(rank, Noise(seed=1))
        again = prepared(rank, Noise(seed=0))
    assert torch.equal(prefix(first), prefix(again))
    assert not torch.allclose(prefix(first), prefix(other), atol=1e-3)


def test_a_callers_generator_acts_as_its_seed_and_gives_each_output_its_own_noise(rank):
    seeded = prepared(rank, Noise(seed=3))
    first = prepared(rank, generator_noise(3))
    second = prepared(rank, generator_noise(3, skip=1))
    assert torch.equal(first.latents, seeded.latents)
    assert torch.equal(prefix(first), prefix(seeded))
    assert not torch.equal(first.latents, second.latents)


def test_a_callers_latents_stand_in_for_the_noise_alone(rank):
    seeded = prepared(rank, Noise(seed=3))
    given = prepared(rank, Noise(seed=3, latents=-seeded.latents.numpy()))
    assert torch.equal(given.latents, -seeded.latents)
    assert torch.equal(prefix(given), prefix(seeded))


def test_a_job_that_goes_on_from_a_snapshot_reads_the_same_sample(rank):
    before = prepared(rank, generator_noise(3), strength=0.5)
    before.take_step(torch.ones_like(before.latents))
    after = prepared(rank, generator_noise(3), strength=0.5)
    restore(after, take_snapshot(before), torch.device("cpu"))
    assert torch.equal(after.latents, before.latents)
    assert torch.equal(prefix(after), prefix(before))
