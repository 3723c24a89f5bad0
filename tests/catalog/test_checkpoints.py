"""Finding, fetching and checking a checkpoint, through the command and a mock hub."""

import json
import shutil

import pytest
import torch

from impasto.errors import CheckpointError
from tests.support.mock_hub import MockHub
from tests.support.rank import Rank
from tests.support.selection import slow
from tests.support.server import impasto
from tests.support.stock import Stock, assert_same_picture, decode_picture

TURBO = "Tongyi-MAI/Z-Image-Turbo"
CLUTTER = [
    "README.md",
    "assets/gallery.png",
    "all.safetensors",
    "vae/diffusion_pytorch_model.fp16.safetensors",
    "vae/diffusion_pytorch_model.bin",
]


@pytest.fixture(scope="module")
def released(checkpoint, tmp_path_factory):
    """As publishers upload them: bfloat16, in shards, among files that inference does not need."""
    folder = tmp_path_factory.mktemp("released")
    Stock(checkpoint("z-image"), torch.bfloat16).pipe.save_pretrained(folder, max_shard_size="60KB")
    for name in CLUTTER:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    assert (
        len(list(folder.glob("transformer/*.safetensors"))) > 1 < len(list(folder.glob("text_encoder/*.safetensors")))
    )
    return folder


@pytest.fixture
def hub(released, checkpoint, tmp_path):
    other = tmp_path / "other"
    shutil.copytree(checkpoint("z-image"), other)
    (other / "model_index.json").write_text(json.dumps({"_class_name": "UnheardOfPipeline"}))
    repos = {
        TURBO: {"main": other, "v2": released},
        "acme/gated": {"main": released},
        "acme/bare": {"main": released / "vae"},
    }
    server = MockHub(repos, gated=["acme/gated"])
    yield server
    server.close()


def error_line(result):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("impasto: ")]
    assert result.stderr.endswith(f"{line}\n")
    return line


def test_a_revision_downloads_only_what_it_needs_and_then_works_offline(hub, released, tmp_path):
    words = [
        "generate",
        TURBO,
        "a cat",
        "--revision=v2",
        "--size=64x48",
        "--seed=3",
        "--dtype=float32",
        "--enforce-eager",
    ]
    environment = hub.environment(tmp_path) | {"TQDM_POSITION": "-1"}  # shows the hub client's bars without a terminal
    result = impasto(*words, "-o", tmp_path / "online.png", env=environment)
    assert result.returncode == 0, result.stderr
    assert "100%" in result.stderr
    everything = {str(path.relative_to(released)) for path in released.rglob("*") if path.is_file()}
    assert set(hub.downloads) == everything - set(CLUTTER)
    # The known id brings its model card's 8 steps and no guidance.
    expected = Stock(released).pixels("a cat", 3, width=64, height=48, num_inference_steps=8, guidance_scale=0.0)
    assert_same_picture(decode_picture((tmp_path / "online.png").read_bytes()), expected)

    hub.downloads.clear()
    assert impasto(*words, "-o", tmp_path / "offline.png", env=environment | {"HF_HUB_OFFLINE": "1"}).returncode == 0
    assert (tmp_path / "offline.png").read_bytes() == (tmp_path / "online.png").read_bytes()
    assert not hub.downloads


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["acme/absent"], "'acme/absent' is not a folder here, nor a model on the hub"),
        slow(["acme/gated"], "is gated: accept its terms"),
        slow(["acme/bare"], "has no model_index.json"),
        slow([TURBO, "--revision", "v9"], "has no revision 'v9'"),
        ([TURBO], "is a 'UnheardOfPipeline' checkpoint, which cannot be served"),
        ([TURBO, "--revision", "v2", "-tp", "8"], "tensor_parallel_size=8 is more than the model's 6 attention heads"),
        slow(["./no/such/folder"], "is not a folder here, nor a hub id"),
    ],
)
def test_a_model_that_cannot_serve_gets_one_line_before_any_weights(words, message, hub, tmp_path):
    assert message in error_line(impasto("serve", *words, "--port", "0", env=hub.environment(tmp_path)))
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_an_unreachable_hub_gets_one_line(hub, tmp_path):
    hub.close()
    assert "could not be downloaded" in error_line(impasto("serve", TURBO, "--port=0", env=hub.environment(tmp_path)))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("transformer/*00002-of*", lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated or damaged"),
        slow(
            "text_encoder/*00001-of*", lambda path: path.write_text("version https://git-lfs"), "truncated or damaged"
        ),
        ("transformer/*00002-of*", lambda path: path.unlink(), "is missing"),
        slow("transformer/config.json", lambda path: path.write_text("{"), "is damaged"),
        slow("vae/config.json", lambda path: path.unlink(), "No such file"),
    ],
)
def test_a_damaged_file_is_named(pattern, damage, message, released, tmp_path):
    folder = shutil.copytree(released, tmp_path / "damaged")
    damage(path := next(folder.glob(pattern)))
    line = error_line(impasto("serve", folder, "--port=0"))
    assert message in line
    assert str(path) in line


def test_a_fault_that_only_a_worker_can_see_also_gets_one_line(released, tmp_path):
    folder = shutil.copytree(released, tmp_path / "damaged")
    (folder / "tokenizer/tokenizer.json").write_text("{}")
    assert f"cannot read {folder / 'tokenizer'}" in error_line(impasto("serve", folder, "--port=0", "--usp=2"))


@pytest.mark.parametrize("family", ["qwen-image", "wan21"])
def test_a_tokenizer_without_its_vocabulary_is_refused(family, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(family), tmp_path / "damaged")
    (folder / "tokenizer/tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is missing"):
        Rank(folder)
