"""MiniMax-H3's picture and sound against its stock pipeline: from text, from keyframes and from references."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, MiniMaxH3Scheduler
from diffusers.modular_pipelines.minimax_h3 import (
    MiniMaxH3AudioReference,
    MiniMaxH3ImageReference,
    MiniMaxH3VideoReference,
)

from impasto.errors import CheckpointError
from impasto.media.input_videos import read_video
from impasto.media.sounds import read_voice
from impasto.worker.warm_up import warm_up
from tests.parallel.test_parallel_matrix import assert_same_results
from tests.support.minimax_h3 import FAMILY, RATE, assert_same_clip_and_sound, film, stereo
from tests.support.rank import Rank
from tests.support.requests import as_recording, sample_picture, sample_voice
from tests.support.selection import slow
from tests.support.stock import Stock, assert_same_picture, constant_noise, levels_apart

SHORT = dict(prompt="a cat", seed=3, num_frames=22, num_inference_steps=4)
ODD = dict(SHORT, height=96, width=160)
FIRST = sample_picture(0, (100, 70))
LAST = sample_picture(1, (64, 90))


@pytest.fixture(scope="module")
def rank(checkpoint):
    return Rank(checkpoint(FAMILY))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ODD, ODD),
        (dict(SHORT, pictures=[LAST]), dict(SHORT, image=LAST)),
        (dict(ODD, pictures=[LAST], frame_indices=[-1]), dict(ODD, last_image=LAST)),
        slow(*[dict(ODD, pictures=[FIRST, LAST])] * 2),
        slow(*[dict(prompt="a cat", seed=1, num_inference_steps=3)] * 2),
        slow(*[dict(SHORT, height=288, width=352, num_frames=25, pictures=[FIRST])] * 2),
        slow(*[dict(SHORT, height=32, width=32, num_inference_steps=100, pictures=[FIRST])] * 2),
    ],
    ids=["text", "first", "last", "both", "defaults", "tiles", "two-tables"],
)
def test_text_and_keyframes_give_stocks_picture_and_sound(ours, theirs, rank, stock):
    assert_same_clip_and_sound(rank.outputs([ours])[0], stock(FAMILY).call(output_type="np", **theirs))


def references(folder, kinds):
    """Our inputs and stock's, from the same files."""
    ours = dict(pictures=[], videos=[], voices=[])
    theirs = []
    for number, kind in enumerate(kinds):
        path = folder / str(number)
        if kind == "picture":
            ours["pictures"].append((FIRST, LAST)[number % 2])
            theirs.append(MiniMaxH3ImageReference(ours["pictures"][-1]))
        elif kind in ("mono", "stereo"):
            sound = sample_voice(number, 0.4, RATE) if kind == "mono" else stereo(number, 3.0)
            path.write_bytes(as_recording(sound))
            ours["voices"].append(read_voice(path))
            theirs.append(MiniMaxH3AudioReference.from_file(path))
        else:
            path.write_bytes(film(number, *kind))
            ours["videos"].append(read_video(path))
            theirs.append(MiniMaxH3VideoReference.from_file(path))
    return ours, theirs


# A film is its frames, its rate, and whether it has sound.
@pytest.mark.parametrize(
    ("kinds", "settings"),
    [
        (["picture"], dict(task="ref2va")),
        (["mono", (40, 30, True), "picture"], dict(reference_order=["audio", "video", "image"])),
        slow(["picture", "picture", (60, 24, True), (10, 16, False), "stereo", "mono"], {}),
        slow([(20, 24, False)], {}),
    ],
)
def test_references_give_stocks_picture_and_sound(kinds, settings, rank, stock, tmp_path):
    ours, theirs = references(tmp_path, kinds)
    request = ODD | dict(num_frames=39)
    expected = stock(FAMILY).call(output_type="np", references=theirs, **request)
    assert_same_clip_and_sound(rank.outputs([request | ours | settings])[0], expected)


def test_the_estimate_counts_the_tokens_of_every_reference(rank, tmp_path):
    request = ODD | references(tmp_path, ["picture", (40, 30, True), "mono"])[0]
    (condition,) = rank.state(**request).conditions
    settings = rank.job("only", **request).settings
    assert settings.picture_tokens(32) == condition.token_count - len(condition.text)


@pytest.mark.parametrize(("video", "sound"), [(5.0, 3.0), slow(2.0, 7.0)])
def test_each_track_takes_its_own_shift(video, sound, rank, checkpoint):
    shifted = Stock(checkpoint(FAMILY))
    shifted.pipe.update_components(scheduler=MiniMaxH3Scheduler(video), audio_scheduler=MiniMaxH3Scheduler(sound))
    (ours,) = rank.outputs([ODD | dict(flow_shift=video, audio_flow_shift=sound)])
    assert_same_clip_and_sound(ours, shifted.call(output_type="np", **ODD))


def test_the_stochastic_sampler_takes_the_steps_of_stocks(rank, checkpoint):
    noisy = Stock(checkpoint(FAMILY))
    shifts = dict(scheduler=12.0, audio_scheduler=3.0)
    noisy.pipe.update_components(**{name: MiniMaxH3Scheduler(shift, True) for name, shift in shifts.items()})
    with constant_noise(MiniMaxH3Scheduler), constant_noise(FlowMatchEulerDiscreteScheduler):
        (ours,) = rank.outputs([ODD | dict(sample_solver="stochastic")])
        assert_same_clip_and_sound(ours, noisy.call(output_type="np", **ODD))


def test_sigmas_take_each_tracks_shift_as_in_stock(rank, checkpoint):
    class Given(MiniMaxH3Scheduler):
        def set_timesteps(self, steps, device):
            super().set_timesteps(sigmas=[0.9, 0.5, 0.1, 0.0])

    held = Stock(checkpoint(FAMILY))
    with patch.dict(vars(held.pipe), scheduler=Given(12.0, False, True), audio_scheduler=Given(3.0, False, True)):
        expected = held.call(output_type="np", **ODD)
    (ours,) = rank.outputs([ODD | dict(num_inference_steps=None, sigmas=[0.9, 0.5, 0.1])])
    assert_same_clip_and_sound(ours, expected)


@pytest.mark.parametrize("component", ["scheduler", "audio_scheduler"])
def test_a_scheduler_of_another_class_stops_the_start(component, checkpoint, tmp_path):
    FlowMatchEulerDiscreteScheduler().save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="FlowMatchEulerDiscreteScheduler"):
        Rank(checkpoint(FAMILY), component_paths={component: tmp_path})


def run_compiled(folder, files):
    torch.compiler.reset()
    rank = Rank(folder, compiled=True)
    warm_up(rank.runner, rank.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        pictures = rank.run(mixed(files), join_at=(0, 0, 1))
    assert rank.compiler.enabled
    assert rank.compiler.fallbacks.take() == {}
    return pictures


@pytest.mark.slow
def test_the_warm_ups_graphs_serve_both_transformers_and_every_task(rank, checkpoint, world):
    files = film(0, 30, 24, True), as_recording(stereo(1, 0.5))
    (compiled,) = world(1).run(run_compiled, checkpoint(FAMILY), files)
    for ours, expected in zip(compiled, rank.run(mixed(files)), strict=True):
        assert_same_picture(ours, expected)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["heun", "unipc", "dpm++"])
def test_every_sampler_leads_both_tracks_where_many_of_eulers_steps_do(sampler, rank):
    def tracks(**settings):
        rank.one(**SHORT | dict(height=32, width=32, decode=False) | settings)
        return np.split(rank.latents[0][0], [7])

    near = tracks(num_inference_steps=400)
    for ours, coarse, exact in zip(
        tracks(num_inference_steps=60, sample_solver=sampler), tracks(num_inference_steps=15), near, strict=True
    ):
        assert np.abs(ours - exact).mean() < 0.4 * np.abs(coarse - exact).mean()


def mixed(files):
    """Requests for both transformers, one of which takes several tiles."""
    given = dict(pictures=[FIRST], videos=[read_video(files[0])], voices=[read_voice(files[1])])
    return [ODD | given, SHORT | dict(height=32, width=288, pictures=[LAST]), SHORT | dict(task="ref2va") | given]


def run_mixed(folder, layout, files):
    rank = Rank(folder, **layout)
    return rank.run(mixed(files), join_at=(0, 0, 1)), rank.latents


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        dict(ulysses_degree=3, vae_patch_parallel_size=3),
        dict(tensor_parallel_size=3, vae_patch_parallel_size=2),
        dict(ring_degree=3, use_hsdp=True),
    ],
    ids=str,
)
def test_references_and_tiles_are_the_same_on_several_ranks(layout, checkpoint, world):
    files = film(0, 30, 24, True), as_recording(stereo(1, 0.5))
    results = world(3).run(run_mixed, checkpoint(FAMILY), layout, files)
    assert_same_results(results, run_mixed(checkpoint(FAMILY), {}, files))


@pytest.mark.parametrize(("left_out", "task"), [("transformer_ref", "fl2va"), ("transformer", "ref2va")])
def test_either_transformer_runs_without_the_other(left_out, task, rank, checkpoint):
    alone = Rank(checkpoint(FAMILY), component_paths={left_out: "none"})
    assert len(alone.family.denoiser.networks) == 1
    request = SHORT | dict(pictures=[FIRST])
    assert levels_apart(alone.one(**request), rank.one(**request, task=task)) == 0


def test_sound_is_left_out_when_it_is_not_wanted(rank):
    assert rank.outputs([SHORT | dict(generate_sound=False)])[0].sound is None


def test_final_latents_are_stocks(rank, stock):
    generator = torch.Generator().manual_seed(0)
    request = dict(prompt="a cat", height=32, width=64, num_inference_steps=3)
    expected = stock(FAMILY).pipe(**request, generator=generator, output="latents")
    np.testing.assert_allclose(rank.one(**request, seed=0, decode=False), expected, atol=1e-4)
