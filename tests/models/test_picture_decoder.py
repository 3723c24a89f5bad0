"""Our own picture decoder against the library's: whole, in bands, compiled, and at released widths."""

import json
import shutil

import diffusers
import pytest
import torch

from impasto.accel.compiler import Compiler
from impasto.accel.parking import Parked
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.models.loader import Loader, ModelLoad
from impasto.models.vae import Flux2Vae, FrameVae, ImageVae
from impasto.parallel.group import Group
from impasto.parallel.mesh import Mesh
from tests.support.random_weights import randomise
from tests.support.selection import slow

VAES = {"z-image": ImageVae, "flux2-klein": Flux2Vae, "qwen-image": FrameVae}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def load(family, folder, compiler=None, dtype=torch.float32, **settings):
    config = build_config(model=folder, **settings)
    model_load = ModelLoad(open_model(config), config, torch.device("cpu"), dtype)
    return VAES[family](Loader(model_load, Stage.DECODE, Mesh(), compiler))


def load_stock(folder):
    return diffusers.AutoModel.from_pretrained(str(folder), subfolder="vae")


def latents_for(vae, size):
    frames = [1] if isinstance(vae, FrameVae) else []
    return torch.randn(1, vae.channels, *frames, *size, generator=torch.Generator().manual_seed(0))


def assert_decodes_as(stock, ours, sizes):
    for size in sizes:
        latents = latents_for(ours, size)
        expected = stock.decode(ours.denormalise(latents)).sample.clamp(-1, 1)
        torch.testing.assert_close(ours.decode(latents).clamp(-1, 1), expected, atol=1e-4, rtol=0)


def with_vae(folder, target, **changes):
    """A copy of the checkpoint, with a new random VAE of a changed config."""
    stock = load_stock(folder)
    changed = type(stock).from_config(json.loads((folder / "vae/config.json").read_text()) | changes)
    randomise(changed, "changed")
    changed.save_pretrained(shutil.copytree(folder, target) / "vae")
    return target


@pytest.mark.parametrize("family", VAES)
def test_it_equals_the_librarys_decoder_and_replaces_its_weights(family, checkpoint):
    ours = load(family, checkpoint(family))
    assert ours.stock.decoder is None
    assert_decodes_as(load_stock(checkpoint(family)), ours, [(2, 2), (6, 10), (14, 2)])


@pytest.mark.parametrize(
    ("changes", "is_own"),
    [
        (dict(mid_block_add_attention=False), True),
        (dict(block_out_channels=[8, 8, 16, 64]), True),  # a head that oneDNN takes, where that is faster
        (dict(act_fn="relu"), False),
        (dict(up_block_types=["AttnUpDecoderBlock2D", *["UpDecoderBlock2D"] * 3]), False),
    ],
    ids=str,
)
def test_other_layers_than_the_released_ones_are_left_to_the_library(changes, is_own, checkpoint, tmp_path):
    folder = with_vae(checkpoint("z-image"), tmp_path / "changed", **changes)
    ours = load("z-image", folder)
    assert (ours.own_decoder is not None) == is_own
    assert_decodes_as(load_stock(folder), ours, [(24, 22)])


@pytest.mark.parametrize("family", ["z-image", "qwen-image"])
def test_bfloat16_loses_no_more_than_in_the_library(family, checkpoint):
    ours = load(family, checkpoint(family), dtype=torch.bfloat16)
    stock = load_stock(checkpoint(family))
    latents = latents_for(ours, (8, 8))
    source = ours.denormalise(latents.bfloat16())
    exact = stock.decode(source.float()).sample.clamp(-1, 1)
    stock_error = (stock.bfloat16().decode(source).sample.clamp(-1, 1) - exact).abs().mean()
    assert (ours.decode(latents).clamp(-1, 1) - exact).abs().mean() < 1.5 * stock_error


@pytest.mark.parametrize("family", ["z-image", "qwen-image"])
def test_sleep_takes_all_its_tensors_and_brings_them_back(family, checkpoint):
    ours = load(family, checkpoint(family))
    latents = latents_for(ours, (4, 4))
    before = ours.decode(latents)
    held = [value for layer in ours.own_decoder.modules() for value in (*vars(layer).values(), *layer.buffers())]
    assert not any(isinstance(value, torch.Tensor) for value in held)
    parked = Parked(ours.parameters(), torch.device("cpu"))
    parked.fetch()
    assert torch.equal(ours.decode(latents), before)


def decode_with_few_graphs(family, folder, backend, sizes):
    """The graphs after one small picture, which then serve other sizes, bands of either kind, and tiles."""
    torch.compiler.reset()
    (counters := torch._dynamo.utils.counters).clear()
    compiler = Compiler(enabled=True)
    ours = load(family, folder, compiler)
    by_columns = load(family, folder, compiler, vae_parallel_mode="spatial_shard_width")
    tiled = load(family, folder, compiler, vae_use_tiling=True)
    stock = load_stock(folder)
    team = Group(torch.distributed.get_world_size(), torch.distributed.get_rank(), torch.distributed.group.WORLD)
    with torch.compiler.set_stance(force_backend=backend):
        assert_decodes_as(stock, ours, [(4, 4)])
        graphs = counters["stats"]["unique_graphs"]
        assert_decodes_as(stock, ours, sizes)
        for vae in (ours, by_columns):
            with vae.shared_by(team):
                assert_decodes_as(stock, vae, [(2, 2), (5, 7)])
        stock.use_tiling = True
        assert_decodes_as(stock, tiled, [(1, tiled.tile_side + 3)])
    assert counters["stats"]["unique_graphs"] == graphs
    assert compiler.enabled
    assert not compiler.fallbacks.take()
    return graphs


@pytest.mark.parametrize(
    ("family", "graphs", "backend"),
    [("z-image", 4, "eager"), slow("z-image", 4, "inductor"), slow("qwen-image", 3, "inductor")],  # eager only traces
)
def test_a_graph_or_two_for_each_width_serve_every_size(family, graphs, backend, checkpoint, world):
    sizes = [(1, 1), (1, 2), (70, 60) if backend == "inductor" else (7, 6)]  # its sums change at 4,096 pixels
    assert world(2).run(decode_with_few_graphs, family, checkpoint(family), backend, sizes) == [graphs] * 2
