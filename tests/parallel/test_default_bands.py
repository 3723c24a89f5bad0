"""A replica of several ranks decodes in bands, unless a setting says otherwise."""

import json
import pickle
import shutil
from dataclasses import asdict, replace
from unittest.mock import patch

import pytest
import torch

from impasto.config.parallel import DiffusionParallelConfig
from impasto.plan.launch import planned_config
from tests.parallel.test_parallel_matrix import assert_same_results, generate
from tests.support import rank
from tests.support.checkpoints import MATRIX, NATIVE
from tests.support.selection import slow_except

BANDS = "spatial_shard_height"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (1, "tile")),
        (dict(num_replicas=2), (1, "tile")),
        (dict(ulysses_degree=2), (2, BANDS)),
        (dict(ulysses_degree=2, num_gpus=2), (2, BANDS)),
        (dict(ring_degree=2, cfg_parallel_size=2, vae_patch_parallel_size=None), (4, BANDS)),
        (dict(use_hsdp=True, hsdp_shard_size=3), (3, BANDS)),
        (dict(tensor_parallel_size=2, enable_cpu_offload=True, encoder_devices=2), (2, BANDS)),
        (dict(parallel_config=DiffusionParallelConfig(ulysses_degree=2)), (2, BANDS)),
        (dict(parallel_config=replace(DiffusionParallelConfig(), tensor_parallel_size=2)), (2, BANDS)),
        (dict(parallel_config=DiffusionParallelConfig(ulysses_degree=2, vae_patch_parallel_size=1)), (1, "tile")),
        (dict(parallel_config=DiffusionParallelConfig(ulysses_degree=2), vae_patch_parallel_size=1), (1, "tile")),
        (dict(ulysses_degree=2, vae_patch_parallel_size="1"), (1, "tile")),
        (dict(ulysses_degree=2, vae_patch_parallel_size=2), (2, "tile")),
        (dict(ulysses_degree=2, vae_parallel_mode="tile"), (1, "tile")),
        (dict(ulysses_degree=2, vae_use_tiling=True), (1, "tile")),
        (dict(ulysses_degree=2, decoder_devices=0), (1, "tile")),
    ],
)
def test_the_default_yields_to_any_setting_of_the_vae(settings, expected):
    layout = planned_config(**settings).parallel_config
    assert (layout.vae_patch_parallel_size, layout.vae_parallel_mode) == expected


def test_programs_read_the_released_defaults():
    layout = DiffusionParallelConfig(ulysses_degree=2)
    assert layout == DiffusionParallelConfig(ulysses_degree=2, vae_patch_parallel_size=1, vae_parallel_mode="tile")
    assert "vae_patch_parallel_size=1, vae_parallel_mode='tile'" in repr(layout)
    assert '"vae_patch_parallel_size": 1, "vae_parallel_mode": "tile"' in json.dumps(asdict(layout))


def test_a_worker_gets_the_default_as_such_and_no_message_names_it():
    layout = pickle.loads(pickle.dumps(planned_config(ulysses_degree=2))).parallel_config
    assert (layout.vae_patch_parallel_size, layout.vae_is_default) == (2, True)
    assert layout.describe() == "ulysses_degree=2"


def as_served(function, *args):
    with patch.object(rank, "build_config", planned_config):
        return function(*args)


@pytest.mark.parametrize("family", slow_except(MATRIX | NATIVE, "qwen-edit"))
def test_every_family_gives_one_ranks_pictures(family, checkpoint, world):
    results = world(3).run(as_served, generate, checkpoint(family), family, dict(ulysses_degree=3), True)
    assert all(picture is not None for picture in results[0][0])  # the first rank answers for the bands
    assert_same_results(results, world(1).run(generate, checkpoint(family), family, {}, True)[0])


def decode_clip(folder, layout):
    latents = torch.randn(1, 128, 1, 4, 2, generator=torch.Generator().manual_seed(0))
    return rank.Rank(folder, **layout).family.decoder.vae.decode(latents).numpy()


def test_a_vae_that_cannot_run_in_bands_runs_whole(checkpoint, world, tmp_path):
    folder = shutil.copytree(checkpoint("ltx2"), tmp_path / "replicating")
    config = folder / "vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"decoder_spatial_padding_mode": "replicate"}))
    (expected,) = world(1).run(decode_clip, folder, {})
    for pixels in world(3).run(as_served, decode_clip, folder, dict(ulysses_degree=3)):
        assert (pixels == expected).all()
