"""How an operator and a request name an adapter: flags, routes and Python."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from impasto import LoRARequest, Omni, OmniDiffusionSamplingParams, stable_lora_int_id
from impasto.catalog.lora_choices import lora_choice
from impasto.catalog.lora_library import LoraLibrary
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.errors import ConfigError, RequestError
from tests.support.loras import kohya_lora, random_lora, save_lora, stock_with
from tests.support.requests import as_file, plain_request
from tests.support.server import Server, wait_until
from tests.support.stock import assert_same_clip, assert_same_picture, decode_picture


@pytest.fixture(scope="module")
def shelf(tmp_path_factory, stock):
    root = tmp_path_factory.mktemp("loras")
    folder, pipe = root / "shelf", stock("flux2-klein").pipe
    outside = save_lora(random_lora(pipe), root / "outside.safetensors")
    save_lora(random_lora(pipe), folder / "ink.safetensors")
    for seed, name in enumerate(["oil", "chalk"], 1):
        save_lora(random_lora(pipe, seed=seed), folder / f"styles/{name}.safetensors")
    save_lora(kohya_lora({"transformer.blocks.0.q": (8, 8)}), folder / "wrong.safetensors")
    save_lora({"weight": torch.ones(2)}, folder / "weights.safetensors")
    save_lora({"layer.oft_blocks": torch.ones(2)}, folder / "oft.safetensors")
    (folder / "cut.safetensors").write_bytes(outside.read_bytes()[:-100])
    (folder / "pickle.bin").write_bytes(b"")
    (folder / "link.safetensors").symlink_to(outside)
    (folder / "linked").mkdir()
    (folder / "linked/a.safetensors").symlink_to(outside)
    return folder


@pytest.fixture(scope="module")
def find(shelf, checkpoint):
    config = build_config(model=checkpoint("flux2-klein"), lora_dir=shelf)
    library = LoraLibrary(open_model(config, weights=False), config)
    return lambda lora: library.find(lora_choice(lora))


def test_every_spelling_names_the_same_adapter(find, shelf):
    spellings = [
        {"name": "ink", "scale": 0.5},
        {"adapter": "ink.safetensors", "lora_scale": "0.5"},
        {"lora_name": "any", "lora_local_path": str(shelf / "ink.safetensors"), "scale": 0.5, "lora_int_id": 3},
        json.dumps({"name": "any", "local_path": "styles/../ink", "scale": 0.5, "int_id": None}),
    ]
    assert len(set(map(find, spellings))) == 1


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        *(({"path": path}, "there is no LoRA") for path in ("../outside", "link", "absent", "a\0b", "x" * 999)),
        ({"name": "linked"}, "has 0 .safetensors files"),
        ({"name": "styles"}, "has 2 .safetensors files"),
        ({"name": "cut"}, "damaged"),
        ({"name": "pickle.bin"}, "not a local .safetensors file"),
        ({"name": "weights"}, "holds no LoRA weights"),
        ({"name": "oft"}, "is made with OFT"),
        ({"name": "ink", "scal": 1}, "did you mean 'scale'"),
        ({"name": "ink", "scale": "nan"}, "scale"),
        ({}, "needs a name or a path"),
        ([{"name": "ink"}], "must be a name, or an object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_adapter_is_refused_before_queueing(lora, message, find, shelf):
    with pytest.raises(RequestError, match=message) as error:
        find(lora)
    assert str(shelf) not in str(error.value)


@given(st.booleans(), st.lists(st.sampled_from(["..", ".", "", "shelf", "styles", "oil", "outside", "link"])))
def test_no_path_leads_out_of_the_folder(find, shelf, absolute, parts):
    try:
        lora = find({"path": "/".join([str(shelf.parent)] * absolute + parts)})
    except RequestError:
        return
    assert all(file.path.resolve().is_relative_to(shelf) for file in lora.files)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(lora_dir="no-such-folder"), "is not a folder"),
        (dict(lora_dir=""), "must be a path"),
        (dict(lora_path="no-such.safetensors"), "not a local .safetensors file"),
        (dict(static_lora_scale=0.5), "lora_scale needs a lora_path"),
        (dict(lora_path=["a", "b", "c"], lora_scale=[1, 2]), "one for each lora_path"),
    ],
)
def test_bad_flags_stop_the_start(settings, message):
    with pytest.raises(ConfigError, match=message):
        open_model(build_config(**settings))


@pytest.mark.slow
def test_the_picture_routes_apply_an_adapter_over_the_start_up_ones(checkpoint, shelf):
    folder, settings = checkpoint("flux2-klein"), dict(seed=1, num_inference_steps=2, height=64, width=96)
    ink, oil, chalk = (shelf / f"{name}.safetensors" for name in ("ink", "styles/oil", "styles/chalk"))
    merged, request = [(oil, 0.5, {}), (chalk, -0.25, {})], dict(settings, prompt="a cat")
    lora, expected = {"name": "ink", "scale": 0.8}, stock_with(folder, request, *merged, (ink, 0.8, {}))
    pictures = plain_request("flux2-klein")["pictures"][:1]
    flags = ["--lora-dir", shelf, "--lora-path", oil, chalk, "--lora-scale", 0.5, -0.25, "--enforce-eager"]
    with Server(folder, "--dtype", "float32", *flags) as server:
        workers = server.workers()
        for name, message in [("wrong", "matches no layer"), (str(shelf.parent / "outside"), "there is no LoRA")]:
            answer = server.http.post("/v1/images/generations", json=request | {"lora": {"path": name}})
            assert answer.status_code == 400
            assert message in answer.json()["error"]["message"]
        for extra, picture in [({"lora": lora}, expected), ({}, stock_with(folder, request, *merged))]:
            made = server.openai.images.generate(prompt="a cat", extra_body=settings | extra)
            assert_same_picture(decode_picture(made.data[0].b64_json), picture)
        chat = {"messages": [{"role": "user", "content": "a cat"}], "extra_body": settings | {"lora": lora}}
        (part,) = server.http.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]["content"]
        assert_same_picture(decode_picture(part["image_url"]["url"]), expected)
        edited = stock_with(folder, request | {"pictures": pictures}, *merged, (ink, 0.8, {}))
        for form in (lora, json.dumps(lora)):
            made = server.openai.images.edit(
                prompt="a cat", image=as_file(pictures[0]), extra_body=settings | {"lora": form}
            )
            assert_same_picture(decode_picture(made.data[0].b64_json), edited)
        assert '"lora"' in server.http.get("/openapi.json").text
        assert server.workers() == workers


@pytest.mark.slow
def test_a_video_job_keeps_its_adapter_over_a_restart(checkpoint, stock, tmp_path):
    folder, request = checkpoint("wan21"), plain_request("wan21", num_inference_steps=2)
    path = save_lora(random_lora(stock("wan21").pipe), tmp_path / "loras/a.safetensors")
    flags = ["--dtype", "float32", "--enforce-eager", "--lora-dir", path.parent, "--video-store", tmp_path / "store"]
    with Server(folder, *flags) as first:
        for worker in first.workers():
            worker.suspend()  # so that the job cannot end here
        job = first.http.post("/v1/videos", data=request | {"lora": json.dumps({"name": "a", "scale": 2})}).json()
        first.process.kill()  # its workers end with it
    with Server(folder, *flags) as second:
        wait_until(lambda: second.http.get(f"/v1/videos/{job['id']}").json()["status"] in ("completed", "failed"))
        clip = second.http.get(f"/v1/videos/{job['id']}/content").content
    assert_same_clip(clip, stock_with(folder, request, (path, 2.0, {})), 16)


def test_lora_request_in_python(checkpoint, shelf):
    folder, path = checkpoint("flux2-klein"), shelf / "ink.safetensors"
    settings = dict(seed=1, num_inference_steps=2, height=64, width=96)
    params = OmniDiffusionSamplingParams(
        **settings, lora_request=LoRARequest("ink", stable_lora_int_id(path), path), lora_scale=0.6
    )
    with Omni(folder, dtype="float32", enforce_eager=True, lora_dir=shelf) as omni:
        with pytest.raises(RequestError, match="matches no layer"):
            omni.generate("a cat", **settings, lora_request=LoRARequest("wrong"))
        with pytest.raises(RequestError, match="lora_scale needs a lora_request"):
            omni.generate("a cat", lora_scale=0.5)
        (output,) = omni.generate("a cat", params)
    assert_same_picture(output.images[0], stock_with(folder, dict(settings, prompt="a cat"), (path, 0.6, {})))
