"""Folders as they come: weight variants, hub caches, and absent components."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from impasto.catalog.model import open_model
from impasto.catalog.weight_names import choose_weights
from impasto.config.build import build_config
from impasto.errors import CheckpointError
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.stock import Stock, assert_same_picture

STEM = "diffusion_pytorch_model"
# The most wanted first. An index lists the files that follow it.
SETS = [
    [f"{STEM}.safetensors"],
    [f"{STEM}.safetensors.index.bf16.json", *(f"{STEM}.bf16-0000{at}-of-00002.safetensors" for at in (1, 2))],
    [f"{STEM}.safetensors.fp16.index.json", f"{STEM}-00001-of-00001.fp16.safetensors"],
    [f"{STEM}.non_ema.safetensors"],
    [f"{STEM}.bin.index.json", f"{STEM}-00001-of-00002.bin", f"{STEM}-00002-of-00002.bin"],
    ["my model.gguf"],
]


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@given(st.sets(st.integers(0, len(SETS) - 1), min_size=1))
def test_one_whole_set_of_weights_is_chosen_and_the_plain_one_first(present):
    names = {"config.json", *(name for index in present for name in SETS[index])}
    indexes = {first: {"weight_map": dict(enumerate(shards))} for first, *shards in SETS}
    wanted = [name for name in SETS[min(present)] if not name.endswith(".json")]
    assert choose_weights("here", names, "diffusers", indexes.get) == wanted


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a.gguf", "b.gguf"], "several sets of weights"), (["a-00001-of-00002.safetensors"], "1 of 2 shards")],
)
def test_oddly_named_files_must_be_one_whole_set(names, message):
    with pytest.raises(CheckpointError, match=message):
        choose_weights("here", names, "diffusers", None)


def test_a_sharded_variant_is_served(checkpoint, stock, tmp_path):
    stock("z-image").pipe.save_pretrained(tmp_path, variant="fp16", max_shard_size="200KB")
    rank, request = Rank(tmp_path), plain_request("z-image")
    assert rank.model.checkpoint.variant == "fp16" and len(rank.model.checkpoint.weight_files("transformer")) > 1
    assert_same_picture(rank.one(**request), stock("z-image").pixels(**request))


def test_a_hub_caches_folder_gives_the_snapshot_of_a_revision(checkpoint, tmp_path):
    cache = tmp_path / "models--Tongyi-MAI--Z-Image-Turbo"
    old, new = (shutil.copytree(checkpoint("z-image"), cache / "snapshots" / (letter * 40)) for letter in "ab")
    (cache / "refs/pr").mkdir(parents=True)
    (cache / "refs/main").write_text(new.name + "\n")
    (cache / "refs/pr/1").write_text(old.name)
    for model, revision, snapshot in (
        (cache, None, new),
        (cache, "pr/1", old),
        (cache, "aaaaaaa", old),
        (old, None, old),
    ):
        found = open_model(build_config(model=model, revision=revision))
        assert (found.checkpoint.folder, found.card_id) == (snapshot, "Tongyi-MAI/Z-Image-Turbo")
    with pytest.raises(CheckpointError, match=r"no snapshot of 'v9'.*main, pr/1"):
        open_model(build_config(model=cache, revision="v9"))


@pytest.mark.parametrize(("absent", "boundary"), [("transformer", 1.0), ("transformer_2", 0.0)])
def test_wan22_runs_with_one_of_its_transformers(absent, boundary, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("wan22"), tmp_path / "half")
    shutil.rmtree(folder / absent)
    edit(folder / "model_index.json", boundary_ratio=boundary, **{absent: [None, None]})
    request = plain_request("wan22")
    assert_same_picture(Rank(folder).one(**request), Stock(folder).pixels(**request))

    request.pop("guidance_scale_2", None)
    alone = Stock(folder).pixels(**request)
    edit(folder / "model_index.json", boundary_ratio=0.875)
    assert_same_picture(Rank(folder).one(**request), alone)
    assert_same_picture(Rank(checkpoint("wan22"), component_paths={absent: "none"}).one(**request), alone)

    file = checkpoint("wan22") / absent / "diffusion_pytorch_model.safetensors"
    request["guidance_scale_2"] = 2.0
    both = Rank(checkpoint("wan22")).one(**request)
    assert_same_picture(Rank(folder, component_paths={absent: str(file)}).one(**request), both)


def test_what_is_never_read_or_is_given_as_none_need_not_be_there(checkpoint, tmp_path):
    folder, request = shutil.copytree(checkpoint("sd3-medium"), tmp_path / "lean"), plain_request("sd3-medium")
    edit(folder / "model_index.json", text_encoder_3=[None, None], tokenizer_3=[None, None])
    expected = Stock(folder).pixels(**request)
    shutil.copy(checkpoint("sd3-medium") / "model_index.json", folder)
    edit(folder / "model_index.json", image_encoder=["transformers", "SiglipVisionModel"])
    for component in ("text_encoder_3", "tokenizer_3"):
        shutil.rmtree(folder / component)
    with pytest.raises(CheckpointError, match=r"--component-paths\.text_encoder_3 none"):
        Rank(folder)
    assert_same_picture(Rank(folder, component_paths=dict(text_encoder_3="none")).one(**request), expected)
