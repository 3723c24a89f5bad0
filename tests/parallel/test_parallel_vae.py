"""VAE patch parallelism against the stock VAEs: tiled equals stock's tiled, and bands equal stock's whole."""

import json
import shutil

import diffusers
import pytest
import torch

from impasto.config.stages import Stage
from impasto.models.loader import Loader, ModelLoad
from tests.support.rank import Rank
from tests.support.selection import slow

TILE = 32  # latents; the stride is 24
UNTILED = [(6, 10), (13, 4), (2, 2), (TILE, 6)]  # in bands; (2, 2) has fewer lines than ranks
TILED = [(4, 34), (50, 4), (4, 100), (34, 36)]  # 2, 3, 5 and 4 tiles


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    small_tiles = shutil.copytree(checkpoint("z-image"), tmp_path_factory.mktemp("vae") / "z-image")
    config = small_tiles / "vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sample_size": 8 * TILE}))
    return {"z-image": small_tiles, "qwen-image": checkpoint("qwen-image"), "wan21": checkpoint("wan21")}


def check_vae(folder, frames, layout, sizes, tiled):
    rank = Rank(folder, **layout)
    if rank.mesh.vae is None:
        return 0
    ours, device = rank.family.decoder.vae, rank.family.device
    load = ModelLoad(rank.model, rank.config, device, rank.family.dtype)
    encoding_half = type(ours)(Loader(load, Stage.ENCODE, rank.mesh))
    stock = diffusers.AutoModel.from_pretrained(str(folder), subfolder="vae").to(device)
    stock.use_tiling = tiled
    torch.manual_seed(0)
    for size in sizes:
        latents = torch.randn(1, 16, *frames, *size).to(device)
        pixels = ours.decode(latents).clamp(-1, 1)
        moments = encoding_half.encode(pixels)
        if rank.mesh.vae.index == rank.mesh.vae.size - 1:
            expected = stock.decode(ours.denormalise(latents)).sample.clamp(-1, 1)
            torch.testing.assert_close(pixels, expected, atol=1e-4, rtol=0)
            torch.testing.assert_close(moments, stock.encode(pixels).latent_dist.parameters, atol=1e-4, rtol=1e-5)
    return len(sizes)


CASES = {
    "one rank, tiled": (1, 1, dict(vae_use_tiling=True), UNTILED + TILED, True),
    "2": (2, 2, {}, UNTILED + TILED, True),
    "3": (3, 3, {}, UNTILED + TILED, True),
    "4": (4, 4, {}, UNTILED + TILED, True),
    "2 of 4": (4, 2, {}, UNTILED[:1] + TILED[:1], True),
    "always bands of rows": (3, 3, dict(vae_parallel_mode="spatial_shard_height"), TILED[:2], False),
    "always bands of columns": (3, 3, dict(vae_parallel_mode="spatial_shard_width"), TILED[:2], False),
}
QUICK = ["2 of 4", "always bands of columns"]


@pytest.mark.parametrize(("family", "frames"), [("z-image", ()), ("qwen-image", (1,)), ("wan21", (2,))])
@pytest.mark.parametrize(
    ("case", "backend"),
    [(case, "gloo") if case in QUICK else slow(case, "gloo") for case in CASES]
    + [pytest.param(case, "nccl", marks=pytest.mark.gpu(CASES[case][0])) for case in CASES],
)
def test_decode_and_encode_equal_stock(family, frames, case, backend, folders, world):
    size, degree, settings, sizes, tiled = CASES[case]
    layout = dict(settings, ulysses_degree=size, vae_patch_parallel_size=degree)
    checked = world(size, backend).run(check_vae, folders[family], frames, layout, sizes, tiled)
    assert checked == [len(sizes)] * degree + [0] * (size - degree)


def lines_decoded(folder):
    vae, seen = Rank(folder, ulysses_degree=3, vae_patch_parallel_size=3).family.decoder.vae, []
    vae.own_decoder.register_forward_pre_hook(lambda _, inputs: seen.append(tuple(inputs[0].shape[-2:])))
    for size in ((13, 4), (50, 4)):
        vae.decode(torch.zeros(1, 16, *size))
    return seen


def test_each_rank_decodes_only_its_part(folders, world):
    assert world(3).run(lines_decoded, folders["z-image"]) == [[(5, 4), (32, 4)], [(4, 4), (26, 4)], [(4, 4), (2, 4)]]


def check_decoder(folder, layout, shapes, tiled):
    ours = Rank(folder, **layout).family.decoder.vae
    stock = diffusers.AutoModel.from_pretrained(str(folder), subfolder="vae")
    stock.use_tiling = tiled
    torch.manual_seed(0)
    for shape in shapes:
        latents = torch.randn(1, 128, *shape)
        torch.testing.assert_close(
            ours.decode(latents), stock.decode(ours.denormalise(latents)).sample, atol=1e-4, rtol=0
        )
    return ours.decode(torch.zeros(1, 128, 1, 2, 29)).shape  # its last tile would be too narrow to reflect


@pytest.mark.parametrize("mode", [slow("tile"), "spatial_shard_width"])
def test_ltx_reflects_at_the_borders_and_has_its_own_tiles(mode, checkpoint, world):
    layout = dict(ulysses_degree=3, vae_patch_parallel_size=3, vae_parallel_mode=mode)
    shapes = [(2, 3, 3), (1, 5, 4), (2, 2, 18)]  # the first gives each rank one line
    assert world(3).run(check_decoder, checkpoint("ltx2"), layout, shapes, mode == "tile") == [(1, 3, 1, 64, 928)] * 3
