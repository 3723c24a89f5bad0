"""Qwen-Image 2.1 on several ranks: the prefix that they read together, and its VAE in tiles and in bands."""

import diffusers
import pytest
import torch

from impasto.config.stages import Stage
from impasto.models.loader import Loader, ModelLoad
from impasto.worker.warm_up import warm_up
from tests.support.loras import random_lora, save_lora, stock_with
from tests.support.rank import Rank
from tests.support.requests import mixed_requests, plain_request
from tests.support.selection import slow
from tests.support.stock import assert_same_picture

# Its pictures have four tokens each, so on five ranks one has none of them.
EDIT = plain_request("qwen21", num_inference_steps=2, output_resolution=40)


def edit(folder, settings, **request):
    return Rank(folder, **settings).one(**EDIT, **request)


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (4, dict(ulysses_degree=2, tensor_parallel_size=2)),
        slow(4, dict(ring_degree=2, cfg_parallel_size=2, use_hsdp=True)),
        slow(5, dict(ulysses_degree=5)),
    ],
)
def test_ranks_that_share_out_the_prefix_give_stocks_edit(size, layout, checkpoint, stock, world):
    picture = world(size).run(edit, checkpoint("qwen21"), layout)[0]
    assert_same_picture(picture, stock("qwen21").pixels(**EDIT))


def tokens_read(folder):
    rank = Rank(folder, cfg_parallel_size=2)
    seen = []
    rank.family.denoiser.networks[0].blocks[0].register_forward_pre_hook(
        lambda _, args: seen.append(len(args[0].values))
    )
    state = rank.state(**EDIT | dict(true_cfg_scale=1.0))
    return seen, state.conditions[0].prefix_tokens


def test_no_rank_reads_a_token_that_another_reads(checkpoint, world):
    ((first,), total), ((second,), _) = world(2).run(tokens_read, checkpoint("qwen21"))
    assert first + second == total
    assert abs(first - second) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", [dict(tensor_parallel_size=2), dict(ulysses_degree=2, use_hsdp=True)])
def test_a_requests_adapter_reaches_the_prefix_on_every_rank(layout, checkpoint, stock, world, tmp_path):
    folder = checkpoint("qwen21")
    path = save_lora(random_lora(stock("qwen21").pipe), tmp_path / "all.safetensors")
    picture = world(2).run(edit, folder, dict(layout, lora_dir=tmp_path), lora={"name": path.name})[0]
    assert_same_picture(picture, stock_with(folder, EDIT, (path, 1.0, {})))


@torch.no_grad()
def check_vae(folder, mode, size):
    rank = Rank(folder, ulysses_degree=3, vae_patch_parallel_size=3, vae_parallel_mode=mode)
    decoder = rank.family.decoder.vae
    load = ModelLoad(rank.model, rank.config, rank.family.device, rank.family.dtype)
    encoder = type(decoder)(Loader(load, Stage.ENCODE, rank.mesh))
    stock = diffusers.AutoencoderKLQwenImage21.from_pretrained(folder, subfolder="vae")
    stock.use_tiling = mode == "tile"
    latents = torch.randn(1, 64, 1, *size, generator=torch.Generator().manual_seed(0))
    pixels = decoder.decode(latents).clamp(-1, 1)
    torch.testing.assert_close(pixels, stock.decode(decoder.denormalise(latents)).sample, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        encoder.encode(pixels), stock.encode(pixels).latent_dist.parameters, atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("mode", "size"), [("spatial_shard_height", (4, 3)), slow("spatial_shard_width", (2, 7)), slow("tile", (18, 26))]
)
def test_its_vae_on_three_ranks_equals_stocks(mode, size, checkpoint, world):
    world(3).run(check_vae, checkpoint("qwen21"), mode, size)


def run_compiled(folder, adapter):
    torch.compiler.reset()
    rank = Rank(folder, compiled=True, ulysses_degree=2, vae_patch_parallel_size=2, lora_dir=adapter.parent)
    warm_up(rank.runner, rank.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        pictures = rank.run([*mixed_requests("qwen21"), EDIT | dict(lora={"name": adapter.name})])
    assert rank.compiler.enabled
    assert rank.compiler.fallbacks.take() == {}
    return pictures


@pytest.mark.slow
def test_a_warm_up_without_pictures_compiles_all_that_edits_and_adapters_need(checkpoint, stock, world, tmp_path):
    folder = checkpoint("qwen21")
    adapter = save_lora(random_lora(stock("qwen21").pipe), tmp_path / "all.safetensors")
    by_rank = world(2).run(run_compiled, folder, adapter)
    expected = [stock("qwen21").pixels(**request) for request in mixed_requests("qwen21")]
    expected.append(stock_with(folder, EDIT, (adapter, 1.0, {})))
    for reference, *pictures in zip(expected, *by_rank, strict=True):
        (picture,) = [each for each in pictures if each is not None]
        assert_same_picture(picture, reference)
