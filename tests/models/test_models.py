"""Each family on one rank: its forward, its whole request and its batches, against stock diffusers."""

import shutil
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto.errors import CheckpointError
from impasto.parallel.group import SequenceGroup
from tests.support.checkpoints import FAMILIES, MATRIX, NATIVE, VARIANTS
from tests.support.rank import Rank
from tests.support.requests import LONG_PROMPT, mixed_requests, plain_request
from tests.support.selection import slow, slow_except
from tests.support.stock import Stock, assert_same_picture, levels_apart

ALL = [*MATRIX, *VARIANTS]


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family), model_card="none"))  # stock knows no card


@pytest.mark.parametrize("family", ALL)
def test_one_forward_equals_the_stock_transformer(family, rank, stock):
    request = mixed_requests(family)[1]
    seen, positive_row = [], 1 if family.startswith(("sd3", "ltx")) else 0
    hook = stock(family).pipe.transformer.register_forward_hook(lambda _, __, output: seen.append(output))
    stock(family).pixels(**request)
    hook.remove()

    ours, job = rank(family).family.denoiser, rank(family).job("only", **request)
    with torch.no_grad():
        state = rank(family).prepared(job)
        positive, *_ = ours(ours.branches(state), SequenceGroup())
    expected = seen[0][0][positive_row]
    if family.startswith("minimax"):  # stock's keyframes come first
        expected = expected[len(state.conditions[0].video.given) :]
    if family.startswith(("ltx", "minimax")):  # the sound's tokens follow the video's
        sound = seen[0][1][positive_row]
        expected = torch.cat([expected, torch.nn.functional.pad(sound, (0, expected.shape[1] - sound.shape[1]))])
    if state.conditions[0].prefix_tokens:  # whose predictions come first in stock, and which nothing reads
        expected = expected[state.conditions[0].prefix_tokens :]
    if expected.ndim == 3:
        expected = expected[:, None]
    if expected.ndim == 4:  # (channels, frames, height, width), where we keep tokens
        side = 1 if positive.shape[1] == len(expected) else 2  # of a patch
        patches = expected.unflatten(3, (-1, side)).unflatten(2, (-1, side))
        expected = patches.permute(1, 2, 4, 3, 5, 0).flatten(3).flatten(0, 2)
    used = state.latents.shape[1] if state.latents.ndim == 3 else None  # nothing reads an input picture's tokens
    torch.testing.assert_close(positive[:used], expected[:used], atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", slow_except(ALL, *MATRIX))
def test_requests_give_the_stock_pixels(family, rank, stock):
    for request in [plain_request(family), *mixed_requests(family)]:
        assert_same_picture(rank(family).one(**request), stock(family).pixels(**request))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen-image", dict(sigmas=[1.0, 0.7, 0.2], num_inference_steps=3)),
        ("qwen-image", dict(max_sequence_length=5)),
        ("qwen-image", dict(height=50, width=70)),
        ("qwen-image", dict(negative_prompt="")),
        ("qwen-image", dict(prompt="")),
        slow("qwen-image", dict(prompt="{braces} " * 200)),
        ("z-image", dict(sigmas=[1.0, 0.7, 0.2], num_inference_steps=3)),
        ("z-image", dict(max_sequence_length=9)),
        ("z-image", dict(cfg_truncation=0.2)),
        ("z-image", dict(cfg_normalization=True)),
        ("z-image", dict(cfg_normalization=0.8)),
        ("z-image", dict(guidance_scale=0.0)),
        ("z-image", dict(negative_prompt=None)),
        ("z-image", dict(height=128, width=128)),
        ("wan21", dict(num_frames=4)),
        slow("wan21", dict(num_frames=14)),
        slow("wan21", dict(max_sequence_length=20)),
        slow("wan21", dict(negative_prompt=None)),
        slow("wan21", dict(prompt="  cats &amp;\n dogs ")),
        ("wan22", dict(guidance_scale_2=None)),
        slow("wan22", dict(guidance_scale_2=0.0)),
        ("qwen-edit", dict(input_resolution=96)),
        ("qwen-edit-2509", dict(negative_prompt=None, true_cfg_scale=1.0)),
        ("qwen-layered", dict(cfg_normalize=True)),
        slow("qwen-layered", dict(layers=3)),
        slow("qwen-layered", dict(prompt="")),
        slow("qwen-layered", dict(prompt=" ", use_en_prompt=True)),
        ("flux1", dict(guidance_scale=1.5)),
        slow("flux1", dict(prompt_2="a dog")),
        slow("flux1", dict(true_cfg_scale=3.0, negative_prompt="dull", negative_prompt_2="grey")),
        slow("flux1", dict(max_sequence_length=512, height=70)),
        ("flux2-dev", dict(guidance_scale=1.5)),
        slow("flux2-dev", dict(text_encoder_out_layers=(0, 4, 30))),
        slow("flux2-dev", dict(height=None, width=None, max_sequence_length=512)),
        ("flux2-klein", dict(guidance_scale=1.0)),
        slow("flux2-klein", dict(sigmas=[1.0, 0.7, 0.5, 0.2])),
        ("sd3-medium", dict(prompt_2="a dog", prompt_3="a bird", negative_prompt_3="grey")),
        slow("sd3-medium", dict(clip_skip=1)),
        slow("sd3-medium", dict(sigmas=[1.0, 0.7, 0.2], num_inference_steps=3)),
        slow(
            "sd3-medium", dict(skip_guidance_layers=[0, 3], skip_layer_guidance_stop=1.0, skip_layer_guidance_scale=1.5)
        ),
        slow("longcat", dict(enable_prompt_rewrite=True)),
        slow("longcat", dict(enable_prompt_rewrite=True, prompt="\u732b")),
        ("longcat", dict(enable_cfg_renorm=False)),
        slow("longcat", dict(cfg_renorm_min=0.9)),
        slow("longcat", dict(prompt='a sign that says "the image", isn\'t it')),
        ("ovis", dict(max_sequence_length=64, negative_prompt=None)),
        ("ltx2", dict(num_frames=20)),
        slow("ltx2", dict(frame_rate=12.0, motion_speed=0.5)),
        slow("ltx2", dict(guidance_rescale=0.0, audio_guidance_scale=0.0)),
        slow("ltx2", dict(modality_scale=1.0, audio_modality_scale=1.0)),
        slow("ltx2", dict(max_sequence_length=1024)),
        ("ltx23", dict(stg_scale=2.0, spatio_temporal_guidance_blocks=[0, 1])),
        slow("ltx23", dict(stg_scale=0.0, audio_stg_scale=0.0)),
    ],
)
def test_each_setting_changes_the_picture_as_in_stock(family, settings, rank, stock):
    plain = plain_request(family, prompt=LONG_PROMPT, seed=1)
    ours = rank(family).one(**plain | settings)
    assert_same_picture(ours, stock(family).pixels(**plain | settings))
    assert not np.array_equal(ours, rank(family).one(**plain))


def test_qwen_image_is_unguided_as_in_stock_when_no_guidance_is_asked_for(rank, stock):
    guided = plain_request("qwen-image", prompt=LONG_PROMPT, seed=1)
    unasked = {name: value for name, value in guided.items() if name not in ("negative_prompt", "true_cfg_scale")}
    ours = rank("qwen-image").one(**unasked)
    assert_same_picture(ours, stock("qwen-image").pixels(**unasked))
    assert not np.array_equal(ours, rank("qwen-image").one(**guided))


def test_flow_shift_replaces_the_schedulers(rank, checkpoint):
    request = dict(FAMILIES["z-image"].request, prompt="a cat", seed=1)
    shifted = Stock(checkpoint("z-image"))
    shifted.pipe.scheduler.set_shift(7.0)
    assert_same_picture(rank("z-image").one(**request, flow_shift=7.0), shifted.pixels(**request))


def test_wan_takes_its_shift_and_boundary_from_the_request(rank, checkpoint):
    request = dict(FAMILIES["wan22"].request, prompt="a cat", seed=1)
    changed = Stock(checkpoint("wan22"))
    changed.pipe.scheduler.register_to_config(flow_shift=5.0)
    changed.pipe.register_to_config(boundary_ratio=0.7)
    assert_same_picture(rank("wan22").one(**request, flow_shift=5.0, boundary_ratio=0.7), changed.pixels(**request))


def test_one_step_gives_a_picture_where_stock_divides_by_zero(rank, checkpoint):
    request = dict(prompt="a cat", seed=1, height=32, width=32, num_inference_steps=1)
    unstretched = Stock(checkpoint("qwen-image"))
    unstretched.pipe.scheduler.register_to_config(shift_terminal=None)
    assert_same_picture(rank("qwen-image").one(**request), unstretched.pixels(**request))


@pytest.mark.parametrize(
    "family", slow_except([*ALL, *NATIVE], "qwen-edit-2511", "z-image", "flux1", "sd3-medium", "wan22", "ltx2", *NATIVE)
)
@pytest.mark.parametrize("join_at", [slow((0, 0, 0, 0)), (2, 0, 1, 3)], ids=["together", "joining"])
def test_a_picture_does_not_depend_on_its_neighbours(family, join_at, rank):
    requests = mixed_requests(family)
    for request, batched in zip(requests, rank(family).run(requests, decode=False, join_at=join_at), strict=True):
        np.testing.assert_allclose(batched, rank(family).one(**request, decode=False), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen-image", "z-image"])
def test_one_forward_holds_every_branch_of_every_request(family, rank):
    forwards = []
    hook = rank(family).family.denoiser.register_forward_hook(
        lambda _, args, __: forwards.append([len(b.tokens) for b in args[0]])
    )
    rank(family).run(mixed_requests(family), decode=False)
    hook.remove()
    assert forwards == [[9, 9, 24, 24, 24, 24, 1]] * 2 + [[9, 9, 24, 24, 1], [24, 24, 1], [1]]


@pytest.mark.parametrize("family", slow_except(ALL, "qwen-image", "z-image"))
def test_bfloat16_is_as_near_to_float32_as_stock_bfloat16_is(family, checkpoint, stock):
    request = plain_request(family)
    ours, theirs = Rank(checkpoint(family), dtype="bfloat16"), Stock(checkpoint(family), torch.bfloat16)
    reference = stock(family)  # loaded here, since building a model draws numbers too
    with patch("torch.randn", wraps=torch.randn) as randn:
        their_pixels = theirs.pixels(**request)
    drawn_as, randn = randn.call_args.kwargs["dtype"], torch.randn  # most draw their noise in the model's dtype
    with patch("torch.randn", lambda *shape, dtype, **rest: randn(*shape, dtype=drawn_as, **rest).float()):
        exact = reference.pixels(**request).astype(float)
    our_error, their_error = (np.abs(each - exact).mean() for each in (ours.one(**request), their_pixels))
    assert their_error < 14, "stock drew other noise"
    assert our_error < 1.5 * their_error


@pytest.mark.parametrize(("enabled", "encodes"), [(True, 3), (False, 6)])
def test_the_prompt_cache_spares_the_encoder(enabled, encodes, checkpoint):
    ours, calls = Rank(checkpoint("qwen-image"), enable_prompt_embed_cache=enabled), []
    ours.family.encoder.text_encoder.register_forward_hook(lambda *_: calls.append(1))
    small = dict(seed=0, negative_prompt="blurry", height=32, width=32, num_inference_steps=2)
    cat, dog, cat_again = (ours.one(prompt, **small) for prompt in ("a cat", "a dog", "a cat"))
    assert len(calls) == encodes
    assert levels_apart(cat, cat_again) == 0 < levels_apart(cat, dog)


@pytest.mark.parametrize(
    ("family", "rename"),
    [
        ("qwen-image", lambda key: key.replace("model.language_model.", "model.").replace("model.visual.", "visual.")),
        ("qwen-image", lambda key: key.replace("model.", "model.language_model.", 1)),
        ("z-image", lambda key: f"model.{key}"),
    ],
)
def test_text_encoders_load_under_each_prefix_that_releases_use(family, rename, checkpoint, rank, tmp_path):
    folder = shutil.copytree(checkpoint(family), tmp_path / "renamed")
    file = folder / "text_encoder/model.safetensors"
    save_file({rename(key): tensor.clone() for key, tensor in load_file(file).items()}, file)
    request = mixed_requests(family)[0]
    assert levels_apart(Rank(folder).one(**request), rank(family).one(**request)) == 0


@pytest.mark.parametrize(
    ("replacement", "message"), [({}, "has no tensor"), ({"img_in.bias": torch.ones(3)}, "has shape")]
)
def test_weights_that_do_not_fit_the_config_are_refused(replacement, message, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen-image"), tmp_path / "wrong")
    file = folder / "transformer/diffusion_pytorch_model.safetensors"
    save_file(
        {key: value.clone() for key, value in load_file(file).items() if key != "img_in.bias"} | replacement, file
    )
    with pytest.raises(CheckpointError, match=message) as caught:
        Rank(folder)
    assert "img_in.bias" in str(caught.value)


@pytest.mark.parametrize("family", slow_except([*ALL, *NATIVE], "z-image", "sd3-medium", "wan22", "omnigen2"))
def test_random_weights_need_only_the_configs(family, checkpoint, tmp_path):
    folder = shutil.copytree(
        checkpoint(family), tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors", "*.pt*")
    )
    assert Rank(folder, diffusion_load_format="dummy").one(**mixed_requests(family)[0]).std() > 1
