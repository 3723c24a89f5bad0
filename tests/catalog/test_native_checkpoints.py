"""The released layouts that are not diffusers': from a hub and from folders, with nothing in them run."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

from impasto.errors import CheckpointError, ConfigError
from impasto.media.sounds import read_voice
from tests.support.mock_hub import MockHub
from tests.support.rank import Rank
from tests.support.requests import as_recording, plain_request, sample_picture, sample_voice
from tests.support.server import impasto
from tests.support.stock import assert_same_clip, assert_same_picture, decode_picture, decode_sound

FLAGS = ["--seed=0", "--steps=2", "--dtype=float32", "--enforce-eager"]


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_hunyuan_comes_from_the_hub_without_its_code(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("hunyuan-instruct"), tmp_path / "repo")
    (folder / "modeling.py").write_text("raise SystemExit")
    hub = MockHub({"acme/painter": {"main": folder}})
    words = [
        "generate",
        "acme/painter",
        "a cat",
        *FLAGS,
        '--extra-params={"max_new_tokens": 4}',
        "-o",
        tmp_path / "a.png",
    ]
    result = impasto(*words, env=hub.environment(tmp_path))
    hub.close()
    assert result.returncode == 0, result.stderr
    assert set(hub.downloads) == files_in(folder) - {"modeling.py"}
    expected = Rank(folder).one("a cat", 0, num_inference_steps=2, max_new_tokens=4)
    assert_same_picture(decode_picture((tmp_path / "a.png").read_bytes()), expected)


@pytest.mark.slow
def test_dreamid_comes_from_its_three_repositories(checkpoint, tmp_path):
    root = shutil.copytree(checkpoint("dreamid"), tmp_path / "repos")
    shutil.move(root / "impasto_sizes.json", root / "DreamID_Omni")
    names = ["acme/DreamID_Omni", "Wan-AI/Wan2.2-TI2V-5B", "hkchengrex/MMAudio"]
    folders = {name: root / name.partition("/")[2] for name in names}
    needed = set().union(*map(files_in, folders.values()))
    for folder in folders.values():
        (folder / "large.pth").write_text("not needed")
    (face := sample_picture()).save(tmp_path / "face.png")
    (tmp_path / "voice.flac").write_bytes(voice := as_recording(sample_voice(), "flac", "flac"))
    hub = MockHub({name: {"main": folder} for name, folder in folders.items()})
    inputs = ["--image", tmp_path / "face.png", "--audio", tmp_path / "voice.flac", "--size=64x32", "--num-frames=9"]
    result = impasto(
        "generate", names[0], "hi", *FLAGS, *inputs, "-o", tmp_path / "a.mp4", env=hub.environment(tmp_path)
    )
    hub.close()
    assert result.returncode == 0, result.stderr
    assert set(hub.downloads) == needed
    settings = dict(width=64, height=32, num_frames=9, num_inference_steps=2)
    expected = Rank(root / "DreamID_Omni").one("hi", 0, pictures=[face], voices=[read_voice(voice)], **settings)
    assert_same_clip(file := (tmp_path / "a.mp4").read_bytes(), expected, 24)
    assert decode_sound(file)[1] == ("aac", 16000)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_never_run_and_a_short_one_is_named(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("dreamid"), tmp_path / "model")
    file = folder / "MMAudio/ext_weights/v1-16.pth"
    torch.save({"weight": MakesFolder(tmp_path / "ran")}, file)
    with pytest.raises(CheckpointError, match=r"v1-16\.pth is damaged, or holds more than weights"):
        Rank(folder)
    assert not (tmp_path / "ran").exists()
    file.write_bytes(file.read_bytes()[:-50])
    with pytest.raises(CheckpointError, match=r"v1-16\.pth is truncated"):
        Rank(folder)


@pytest.mark.parametrize("as_zip", [True, False])
@pytest.mark.slow
def test_the_vocoder_loads_under_either_naming_and_either_pickle_format(as_zip, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("dreamid"), tmp_path / "model")
    file, renamed = folder / "MMAudio/ext_weights/best_netG.pt", {}
    for key, value in torch.load(file)["generator"].items():
        newer = key.replace("weight_g", "parametrizations.weight.original0")
        renamed[newer.replace("weight_v", "parametrizations.weight.original1")] = value
    torch.save({"generator": renamed}, file, _use_new_zipfile_serialization=as_zip)
    ours, expected = (Rank(each).outputs([plain_request("dreamid")])[0] for each in (folder, checkpoint("dreamid")))
    np.testing.assert_array_equal(ours.sound.samples, expected.sound.samples)


@pytest.mark.parametrize("key", ["cfg_distilled", "use_meanflow", "moe_drop_tokens"])
def test_a_hunyuan_variant_with_other_layers_is_refused(key, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("hunyuan"), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | {key: True}))
    with pytest.raises(CheckpointError, match=f"has {key}=True, which is not supported"):
        Rank(folder)


def test_a_missing_system_prompt_is_named_and_can_be_replaced(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("hunyuan-instruct"), tmp_path / "model")
    (folder / "system_prompt.py").unlink()
    with pytest.raises(ConfigError, match=r"no system_prompt\.py with the system prompt 'en_unified'"):
        Rank(folder).job("only", "a cat", 0)
    job = Rank(folder, default_sampling_params=dict(system_prompt="Draw.")).job("only", "a cat", 0)
    assert job.settings.system_texts == ("Draw.", "Draw.")
