"""The commands and snippets of vLLM-Omni's guides, and the scripts in examples/.

A layout takes several processes to start, so the guides' layouts run in the long-lived ranks of
test_parallel_matrix.py. Here each command and snippet is shown to ask for one of those.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from impasto import DiffusionParallelConfig
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from tests.config.test_config_files import configured
from tests.parallel.test_parallel_matrix import LAYOUTS
from tests.support.checkpoints import MATRIX
from tests.support.fork_server import FORK_SERVER
from tests.support.stage_files import FOUR_PAIRS
from tests.support.stock import assert_same_picture, decode_clip, decode_picture

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("family", "flags", "layout"),
    [
        ("z-image", "-tp 2", dict(tensor_parallel_size=2)),
        ("z-image", "-tp 2 --vae-patch-parallel-size 2", dict(tensor_parallel_size=2, vae_patch_parallel_size=2)),
        ("qwen-image", "--usp 2", dict(ulysses_degree=2)),
        ("qwen-image", "--ring 2", dict(ring_degree=2)),
        ("qwen-image", "--usp 2 --ring 2", dict(ulysses_degree=2, ring_degree=2)),
        ("qwen-edit", "--cfg-parallel-size 2", dict(cfg_parallel_size=2)),
        ("wan22", "--use-hsdp --hsdp-shard-size 4", dict(use_hsdp=True, hsdp_shard_size=4)),
        ("wan22", "--use-hsdp --usp 4", dict(use_hsdp=True, ulysses_degree=4)),
    ],
)
def test_a_guides_command_and_snippet_ask_for_a_layout_that_the_matrix_runs(family, flags, layout, checkpoint):
    config = configured(checkpoint(family), "--omni", "--port", 8091, *flags.split())
    assert config == build_config(
        model=checkpoint(family), omni=True, parallel_config=DiffusionParallelConfig(**layout)
    )
    assert open_model(config).has_family
    assert family in MATRIX
    assert layout in LAYOUTS


def test_the_guides_pairs_of_devices_suit_its_model(checkpoint, tmp_path):
    (path := tmp_path / "stages.yaml").write_text(FOUR_PAIRS)
    config = configured(checkpoint("wan22"), "--omni", "--port", 8099, "--stage-configs-path", path)
    assert (open_model(config).has_family, config.replica_devices[3]) == (True, (6, 7))


def run_example(script, model, cwd, *flags):
    small = ["--dtype=float32", "--enforce-eager", "--num-inference-steps=3", "--seed=5", "--width=64", "--height=48"]
    command = FORK_SERVER.wrap([sys.executable, EXAMPLES / script, "--model", model, *small, *flags])
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return dict(seed=5, num_inference_steps=3, width=64, height=48)


def test_text_to_image(checkpoint, stock, tmp_path):
    flags = ["--prompt", "一只猫 reading a book", "--output", "new/cat.png", "--vae-use-tiling", "--vae-use-slicing"]
    settings = run_example("text_to_image.py", checkpoint("z-image"), tmp_path, *flags)
    expected = stock("z-image").pixels("一只猫 reading a book", **settings)
    assert_same_picture(decode_picture((tmp_path / "new/cat.png").read_bytes()), expected)


@pytest.mark.slow
def test_image_edit_with_the_guides_command(checkpoint, stock, tmp_path):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    picture.save(tmp_path / "qwen_image_output.png")
    prompt, negative = "turn this cat to a dog", "low quality, blurry"
    flags = [
        "--image",
        "qwen_image_output.png",
        "--prompt",
        prompt,
        "--negative-prompt",
        negative,
        "--cfg-scale",
        "4.0",
    ]
    flags += ["--output", "edited_image.png", "--cfg-parallel-size", "2", "--input-resolution=64"]
    settings = run_example("image_edit.py", checkpoint("qwen-edit"), tmp_path, *flags)
    expected = stock("qwen-edit").pixels(
        prompt, pictures=[picture], negative_prompt=negative, true_cfg_scale=4.0, input_resolution=64, **settings
    )
    assert_same_picture(decode_picture((tmp_path / "edited_image.png").read_bytes()), expected)


@pytest.mark.slow
def test_text_to_video(checkpoint, stock, tmp_path):
    flags = ["--prompt", "A cat playing piano", "--num-frames=9", "--fps=12", "--output", "new/cat.mp4"]
    guidance = ["--guidance-scale=4", "--guidance-scale-high=3"]
    settings = run_example("text_to_video.py", checkpoint("wan22"), tmp_path, *flags, *guidance)
    frames, (_, _, rate) = decode_clip((tmp_path / "new/cat.mp4").read_bytes())
    expected = stock("wan22").pixels(
        "A cat playing piano", num_frames=9, guidance_scale=4, guidance_scale_2=3, **settings
    )
    assert (frames.shape, rate) == (expected.shape, 12)
    # H.264 keeps brightness at full size, and colour at half.
    assert np.corrcoef(*(np.ravel(clip @ [0.299, 0.587, 0.114]) for clip in (frames, expected)))[0, 1] > 0.95
