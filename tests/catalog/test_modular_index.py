"""Checkpoints whose index is a modular pipeline's, which says where each component lies."""

import json
import shutil

import pytest

from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.errors import CheckpointError
from tests.support.mock_hub import MockHub
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.server import impasto
from tests.support.stock import assert_same_picture, decode_picture

FAMILY = "ovis"
ORIGINAL = "acme/original"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(FAMILY), tmp_path / "model")


def make_modular(folder, **addresses):
    """Each component is said to lie in the original repository, as in a downloaded copy, unless it is named here."""
    index = json.loads((folder / "model_index.json").read_text())
    for name, entry in index.items():
        if isinstance(entry, list):
            model, subfolder = addresses.get(name, (ORIGINAL, name))
            spec = dict(type_hint=entry, pretrained_model_name_or_path=str(model), subfolder=subfolder, revision=None)
            index[name] = [None, None, spec] if name in addresses else [*entry, spec]
    (folder / "modular_model_index.json").write_text(json.dumps(index))
    (folder / "model_index.json").unlink()


def assert_draws_as_stock(folder, stock, **settings):
    request = plain_request(FAMILY, num_inference_steps=2)
    assert_same_picture(Rank(folder, **settings).one(**request), stock(FAMILY).pixels(**request))


def test_a_copy_uses_its_own_components_and_finds_the_others(folder, stock, tmp_path):
    shutil.move(folder / "vae", tmp_path / "lone-vae")
    shutil.move(folder / "scheduler", tmp_path / "base/scheduler")
    shutil.move(folder / "transformer", folder / "converted")
    make_modular(
        folder,
        vae=(tmp_path / "lone-vae", None),
        scheduler=(tmp_path / "base", "scheduler"),
        transformer=(ORIGINAL, "converted"),
    )
    assert_draws_as_stock(folder, stock)


def test_the_modular_index_serves_where_the_plain_one_is_for_the_makers_code(folder, stock):
    plain = json.loads((folder / "model_index.json").read_text())
    make_modular(folder)
    native = plain | dict(_class_name="MakersPipeline", transformer=["diffusers", "MakersModel"])
    (folder / "model_index.json").write_text(json.dumps(native))
    assert_draws_as_stock(folder, stock)


def test_a_component_that_is_nowhere_is_named_and_can_be_replaced(folder, stock, tmp_path, caplog):
    shutil.move(folder / "vae", tmp_path / "vae")
    make_modular(folder, vae=(tmp_path / "gone", "vae"))
    with pytest.raises(CheckpointError, match="vae"):
        open_model(build_config(model=folder))
    assert "keeps its 'vae' elsewhere" in caplog.text
    assert_draws_as_stock(folder, stock, component_paths={"vae": str(tmp_path / "vae")})


@pytest.mark.slow
def test_components_come_from_the_repositories_that_the_index_names(folder, checkpoint, stock, tmp_path):
    for name in ("text_encoder", "tokenizer"):
        shutil.rmtree(folder / name)
    make_modular(folder, text_encoder=("acme/base", "text_encoder"), tokenizer=("acme/base", "tokenizer"))
    hub = MockHub({ORIGINAL: {"main": folder}, "acme/base": {"main": checkpoint(FAMILY)}})
    flags = ["--seed=0", "--steps=2", "--size=64x48", "--dtype=float32", "--enforce-eager", "-o", tmp_path / "a.png"]
    result = impasto("generate", ORIGINAL, "a cat", *flags, env=hub.environment(tmp_path))
    hub.close()
    assert result.returncode == 0, result.stderr
    assert len(hub.downloads) == len(set(hub.downloads))
    expected = stock(FAMILY).pixels("a cat", 0, num_inference_steps=2, width=64, height=48)
    assert_same_picture(decode_picture((tmp_path / "a.png").read_bytes()), expected)
