"""Which adapters a request's `lora` names, in every shape; and vLLM's flags for them."""

import json

import pytest

from impasto.catalog.lora_choices import lora_choices
from impasto.catalog.lora_library import LoraLibrary
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.errors import ConfigError, RequestError
from impasto.server.bodies.forms import _form_fields
from impasto.server.options import HttpOptions
from tests.support.loras import kohya_lora, save_lora


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("loras")
    inside = ["ink", "oil", "styles/chalk", "peft/adapter_model", "pair/x_high_noise", "pair/x_low_noise", ".hidden/a"]
    for name in [*(f"dir/{name}" for name in inside), "outside"]:
        save_lora(kohya_lora({"transformer.blocks.0.q": (8, 8)}), root / f"{name}.safetensors")  # of rank 4
    (root / "dir/cut.safetensors").write_bytes(b"cut")
    (root / "dir/link.safetensors").symlink_to(root / "outside.safetensors")
    return root


@pytest.fixture(scope="module")
def library(root, checkpoint):
    def build(family="qwen-image", **settings):
        config = build_config(model=checkpoint(family), **{"lora_dir": root / "dir"} | settings)
        return LoraLibrary(open_model(config, weights=False), config)

    return build


def form(text):
    return _form_fields([tuple(part.split("=")) for part in text.split("&")], HttpOptions())["lora"]


def found(library, given):
    return [(lora.files[0].path.stem, lora.scale) for lora in library.requested(given)]


def test_every_shape_of_a_list_names_the_same_adapters(library):
    shapes = [
        ["ink", {"name": "oil", "scale": 0.5}],
        json.dumps([{"path": "ink"}, {"lora_name": "any", "local_path": "oil", "lora_scale": 0.5}]),
        form("lora[]=ink&lora[][name]=oil&lora[][scale]=0.5"),
        form("lora[][name]=ink&lora[][name]=oil&lora[][scale]=1&lora[][scale]=0.5"),
        form("lora[][name]=a&lora[][path]=ink&lora[][scale]=1&lora[][name]=b&lora[][path]=oil&lora[][scale]=0.5"),
        form("lora[10][name]=oil&lora[10][scale]=0.5&lora[2]=ink"),
        form('lora[]=ink&lora[]={"name": "oil", "scale": 0.5}'),
    ]
    own = library()
    for shape in shapes:
        assert found(own, json.loads(json.dumps(shape))) == [("ink", 1), ("oil", 0.5)]  # as a video job stores it
    assert found(own, "ink") == [("ink", 1)]
    assert found(library(lora_dir=None), []) == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["ink"] * 9, "at most 8 adapters"),
        (["ink", "absent"], "there is no LoRA 'absent'"),
        (["ink", "../outside"], "there is no LoRA"),
        (["ink", {"name": "oil", "scale": 1000}], r"lora\[1\]: scale"),
        (["ink", None], r"lora\[1\] must be a name"),
        (["ink", ["oil"]], r"lora\[1\] must be a name"),
        ("", "name"),
        ('["ink"', "not valid JSON"),
        (3, "must be a name"),
        ({"[]": 3}, "not a list of adapters"),
        (form("lora[][name]=ink&lora[][name]=oil&lora[][scale]=0.5"), "which adapter each value is for"),
        (form("lora[][name]=ink&lora[][path]=oil"), "one adapter or two"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_list_is_refused(given, message, library):
    with pytest.raises(RequestError, match=message) as error:
        library().requested(given)
    assert error.value.param == "lora"


def test_the_folder_lists_what_a_request_can_name(library):
    common = ["ink", "oil", "peft", "styles/chalk"]
    assert [name for name, _ in library("wan22").in_folder()] == sorted([*common, "pair"])
    assert [name for name, _ in library().in_folder()] == sorted([*common, "pair/x_high_noise", "pair/x_low_noise"])


def test_a_module_is_found_by_its_name_and_opens_no_other_path(library, root):
    outside = str(root / "outside.safetensors")
    own = library(lora_modules=[f"ink={outside}", json.dumps({"name": "kept", "path": outside, "pinned": True})])
    assert found(own, ["ink", "kept", {"name": "ink", "local_path": outside}]) == [("outside", 1)] * 3
    assert found(own, {"name": "ink", "path": "oil"}) == [("oil", 1)]
    assert [named.is_pinned for named in own.named.values()] == [False, True]
    with pytest.raises(RequestError, match="there is no LoRA"):
        own.requested({"name": "other", "path": outside})
    with pytest.raises(RequestError, match="there is no LoRA 'oil' in --lora-modules"):
        library(lora_dir=None, lora_modules=f"ink={outside}").requested("oil")


def test_only_the_owner_of_the_process_may_name_any_path(library, root, monkeypatch):
    own = library(lora_dir=None, enable_lora=True)
    monkeypatch.chdir(root)
    with pytest.raises(RequestError, match="--lora-dir"):
        own.requested("outside.safetensors")
    own.any_path = True
    assert own.requested("outside.safetensors")[0].files[0].path == root / "outside.safetensors"
    for name in ("absent", "a\0b", "x" * 999, "~nobody-at-all/a"):
        with pytest.raises(RequestError, match="there is no LoRA"):
            own.requested(name)


def test_a_script_that_gives_one_adapter_at_the_start_and_in_the_request_gets_it_once(library, root, monkeypatch):
    monkeypatch.chdir(root / "dir")
    own = library(lora_path=["../outside.safetensors", "ink.safetensors"])
    own.any_path = True
    assert found(own, "../outside.safetensors") == []
    assert found(own, [{"path": "../outside.safetensors", "scale": 0.25}, "ink"]) == [("outside", -0.75), ("ink", 1)]


def test_the_limits_on_rank_and_number(library):
    assert len(library(max_lora_rank=4, max_loras=2).requested(["ink", "oil", "ink"])) == 3
    with pytest.raises(RequestError, match=r"has rank 4, over the limit of 3 \(max_lora_rank\)"):
        library(max_lora_rank=3).requested("ink")
    with pytest.raises(RequestError, match=r"over the limit of 1 \(max_loras\)"):
        library(max_loras=1).requested(["ink", "oil"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(lora_modules="ink"), "must be NAME=PATH"),
        (dict(lora_modules="ink="), "path"),
        (dict(lora_modules='{"name": "ink"'), "lora_modules"),
        (dict(lora_modules=["a=b", "a=c"]), "names 'a' twice"),
        (dict(lora_modules="ink=absent.safetensors"), "lora_modules: the LoRA 'ink' is not a local"),
        (dict(max_cpu_loras=0), "max_cpu_loras"),
        (dict(family="hunyuan", lora_dir=None, enable_lora=True), "enable_lora cannot apply"),
    ],
)
def test_bad_flags_stop_the_start(settings, message, library):
    with pytest.raises(ConfigError, match=message):
        library(**settings)


def test_a_name_may_begin_with_a_tag():
    assert [choice.name for choice in lora_choices("[sd] ink")] == ["[sd] ink"]
