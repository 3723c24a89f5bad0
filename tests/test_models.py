"""Each family on one rank: its forward, its whole request and its batches, against stock diffusers."""

import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto.errors import CheckpointError
from impasto.parallel.group import SequenceGroup
from tests.support.checkpoints import FAMILIES
from tests.support.rank import Rank
from tests.support.requests import LONG_PROMPT, mixed_requests
from tests.support.stock import Stock, assert_same_picture, levels_apart

ALL = [name for name in FAMILIES if not name.endswith(("bench", "memory"))]


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family)))


@pytest.mark.parametrize("family", ALL)
def test_one_forward_equals_the_stock_transformer(family, rank, stock):
    request = mixed_requests(family)[1]
    seen = []
    hook = stock(family).pipe.transformer.register_forward_hook(lambda _, __, output: seen.append(output[0][0]))
    stock(family).latents(**request)
    hook.remove()

    ours, job = rank(family).family, rank(family).job("only", **request)
    with torch.no_grad():
        positive, _ = ours(ours.branches(ours.prepare(job.settings, job.noise)), SequenceGroup())
    expected = seen[0]
    if expected.ndim == 4:  # (channels, frames, height, width), where we keep tokens
        patches = expected.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
        expected = patches.permute(1, 2, 4, 3, 5, 0).flatten(3).flatten(0, 2)
    torch.testing.assert_close(positive, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", ALL)
def test_requests_give_the_stock_pixels(family, rank, stock):
    for request in [dict(FAMILIES[family].request, prompt="a cat", seed=0), *mixed_requests(family)]:
        assert_same_picture(rank(family).one(**request), stock(family).pixels(**request))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen-image", dict(sigmas=[1.0, 0.7, 0.2])),
        ("qwen-image", dict(max_sequence_length=5)),
        ("qwen-image", dict(height=50, width=70)),
        ("qwen-image", dict(negative_prompt="")),
        ("qwen-image", dict(negative_prompt=None)),
        ("qwen-image", dict(prompt="")),
        ("qwen-image", dict(prompt="{braces} " * 200)),
        ("z-image", dict(sigmas=[1.0, 0.7, 0.2])),
        ("z-image", dict(max_sequence_length=9)),
        ("z-image", dict(cfg_truncation=0.2)),
        ("z-image", dict(cfg_normalization=True)),
        ("z-image", dict(cfg_normalization=0.8)),
        ("z-image", dict(guidance_scale=0.0)),
        ("z-image", dict(negative_prompt=None)),
        ("z-image", dict(height=128, width=128)),
        ("wan21", dict(num_frames=4)),
        ("wan21", dict(num_frames=14)),
        ("wan21", dict(max_sequence_length=20)),
        ("wan21", dict(negative_prompt=None)),
        ("wan21", dict(prompt="  cats &amp;\n dogs ")),
        ("wan22", dict(guidance_scale_2=None)),
        ("wan22", dict(guidance_scale_2=0.0)),
    ],
)
def test_each_setting_changes_the_picture_as_in_stock(family, settings, rank, stock):
    plain = dict(FAMILIES[family].request, prompt=LONG_PROMPT, seed=1)
    ours = rank(family).one(**plain | settings)
    assert_same_picture(ours, stock(family).pixels(**plain | settings))
    assert not np.array_equal(ours, rank(family).one(**plain))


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


@pytest.mark.parametrize("family", ALL)
@pytest.mark.parametrize("join_at", [(0, 0, 0, 0), (2, 0, 1, 3)], ids=["together", "joining"])
def test_a_picture_does_not_depend_on_its_neighbours(family, join_at, rank):
    requests = mixed_requests(family)
    for request, batched in zip(requests, rank(family).run(requests, decode=False, join_at=join_at), strict=True):
        np.testing.assert_allclose(batched, rank(family).one(**request, decode=False), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen-image", "z-image"])
def test_one_forward_holds_every_branch_of_every_request(family, rank):
    forwards = []
    hook = rank(family).family.register_forward_hook(
        lambda _, args, __: forwards.append([len(b.tokens) for b in args[0]])
    )
    rank(family).run(mixed_requests(family), decode=False)
    hook.remove()
    assert forwards == [[9, 9, 24, 24, 24, 24, 1]] * 2 + [[9, 9, 24, 24, 1], [24, 24, 1], [1]]


@pytest.mark.parametrize("family", ALL)
def test_bfloat16_is_as_near_to_float32_as_stock_bfloat16_is(family, checkpoint, stock):
    request = dict(FAMILIES[family].request, prompt="a cat", seed=0)
    ours, theirs = Rank(checkpoint(family), dtype="bfloat16"), Stock(checkpoint(family), torch.bfloat16)
    job = ours.job("noise", **request)
    with torch.no_grad():
        noise = ours.family.prepare(job.settings, job.noise).latents  # Qwen-Image draws it in the model's dtype
    exact = stock(family).pixels(**request, latents=noise.float()).astype(float)
    our_error, their_error = (np.abs(each - exact).mean() for each in (ours.one(**request), theirs.pixels(**request)))
    assert their_error < 14, "stock drew other noise"
    assert our_error < 1.5 * their_error


@pytest.mark.parametrize(("enabled", "encodes"), [(True, 3), (False, 6)])
def test_the_prompt_cache_spares_the_encoder(enabled, encodes, checkpoint):
    ours, calls = Rank(checkpoint("qwen-image"), enable_prompt_embed_cache=enabled), []
    ours.family.text_encoder.register_forward_hook(lambda *_: calls.append(1))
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


@pytest.mark.parametrize("family", ALL)
def test_random_weights_need_only_the_configs(family, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(family), tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    assert Rank(folder, diffusion_load_format="dummy").one(**mixed_requests(family)[0]).std() > 1
