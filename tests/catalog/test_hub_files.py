"""Single files and weight variants on a mock hub, and a file that is served alone."""

import json
import os
import shutil
import subprocess
import sys

import gguf
import pytest
from safetensors.numpy import load_file

from tests.support.mock_hub import MockHub
from tests.support.server import impasto
from tests.support.stock import assert_same_picture, decode_picture

TURBO, WAN = "Tongyi-MAI/Z-Image-Turbo", "Wan-AI/Wan2.2-T2V-A14B-Diffusers"
PLAIN = "diffusion_pytorch_model.safetensors"
COMFY = "split_files/diffusion_models/z_image_turbo [v2].safetensors"


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "lumina2")
    for key, value in tensors.items():
        writer.add_tensor(key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def hub(checkpoint, tmp_path):
    weights, files = checkpoint("z-image") / "transformer" / PLAIN, tmp_path / "files"
    (files / COMFY).parent.mkdir(parents=True)
    shutil.copy(weights, files / COMFY)
    for kind in ("Q4_K_M", "Q4_K_S"):
        write_gguf(files / f"z-image-turbo-{kind}.gguf", load_file(weights))
    variants = shutil.copytree(checkpoint("z-image"), tmp_path / "variants")
    shutil.copy(weights, variants / "transformer/diffusion_pytorch_model.fp16.safetensors")
    for variant in ("fp16", "non_ema"):
        shutil.copy(variants / "vae" / PLAIN, variants / f"vae/diffusion_pytorch_model.{variant}.safetensors")
    (variants / "vae" / PLAIN).unlink()
    repos = {TURBO: checkpoint("z-image"), WAN: checkpoint("wan22"), "acme/files": files, "acme/variants": variants}
    server = MockHub({repo: {"main": folder} for repo, folder in repos.items()})
    yield server
    server.close()


@pytest.fixture
def opened(hub, tmp_path):
    def open_all(*settings, offline=False):
        environment = os.environ | hub.environment(tmp_path) | {"HF_HUB_OFFLINE": str(int(offline))}
        command = [sys.executable, "-m", "tests.support.open_model", json.dumps(settings, default=str)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return open_all


def weights_in(hub):
    return {name for name in hub.downloads if name.endswith((".safetensors", ".gguf"))}


def test_every_spelling_fetches_its_file_and_not_the_bases_and_then_works_offline(hub, opened):
    by_type = {"method": "gguf", "gguf_model": "acme/files:q4_k_m"}
    settings = [
        dict(model=TURBO, transformer_weights_path=f"acme/files/{COMFY}", vae_path="acme/variants/vae"),
        dict(model=TURBO, diffusion_quantization_config=by_type, vae_path="acme/variants"),
        dict(model="acme/files:Q4_K_M", vae_path="acme/variants"),
    ]
    found = opened(*settings)
    assert [each.get("transformer", each) for each in found] == [
        COMFY.rpartition("/")[2],
        *["z-image-turbo-Q4_K_M.gguf"] * 2,
    ]
    assert {(each["base"], each["card"]) for each in found} == {(TURBO, TURBO)}
    others = {"text_encoder/model.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors"}
    assert weights_in(hub) == {COMFY, "z-image-turbo-Q4_K_M.gguf", *others}
    assert opened(*settings, offline=True) == found


def test_one_variant_of_each_component_is_fetched(hub, opened):
    (found,) = opened(dict(model="acme/variants"))
    assert (found["transformer"], found["vae"]) == (PLAIN, "diffusion_pytorch_model.fp16.safetensors")
    assert len(weights_in(hub)) == 3
    assert opened(dict(model="acme/variants"), offline=True) == [found]


def test_a_wrong_name_is_refused_before_any_weights(hub, opened):
    messages = {
        "acme/files:Q8_0": "no GGUF file of type Q8_0; name one as acme/files/FILE (z-image-turbo-Q4_K_M.gguf,",
        "acme/files/z-image-turbo-Q4_K_L.gguf": "(did you mean 'z-image-turbo-Q4_K_",
        "acme/absent/x.gguf": "nor a model on the hub",
        "acme/files": "several sets of weights",
    }
    found = opened(*(dict(model=TURBO, transformer_weights_path=path) for path in messages))
    for each, message in zip(found, messages.values(), strict=True):
        assert message in each["error"]
    assert not weights_in(hub)


def test_a_lone_file_finds_its_base_or_says_what_to_give(opened, checkpoint, tmp_path):
    def copy(family, name):
        return shutil.copy(checkpoint(family) / "transformer" / PLAIN, tmp_path / f"{name}.safetensors")

    unnamed = copy("z-image", "mine")
    high, low = (copy("wan22", f"wan2.2_t2v_{level}_noise_14B_fp16") for level in ("high", "low"))
    unsure, carded, half, pair, turned = opened(
        dict(model=unnamed),
        dict(model=unnamed, model_card="Z-Image-Turbo"),
        dict(model=high),
        dict(model=high, component_paths=dict(transformer_2=low)),
        dict(model=low, transformer_weights_path=high),
    )
    assert f"where BASE is {TURBO} or Tongyi-MAI/Z-Image" in unsure["error"]
    assert (carded["base"], carded["transformer"]) == (TURBO, unnamed.name)
    assert "add the low-noise one with --component-paths.transformer_2" in half["error"]
    assert (pair["base"], pair["transformer"], pair["transformer_2"]) == (WAN, high.name, low.name)
    assert turned == pair


@pytest.mark.slow
def test_a_lone_file_on_the_hub_draws_with_its_cards_defaults(hub, stock, tmp_path):
    words = ["a cat", "--size=64x48", "--seed=3", "--dtype=float32", "--enforce-eager", "-o", tmp_path / "cat.png"]
    result = impasto("generate", f"acme/files/{COMFY}", *words, env=hub.environment(tmp_path))
    assert result.returncode == 0, result.stderr
    expected = stock("z-image").pixels("a cat", 3, width=64, height=48, num_inference_steps=8, guidance_scale=0.0)
    assert_same_picture(decode_picture((tmp_path / "cat.png").read_bytes()), expected)


@pytest.mark.slow
def test_a_plan_fetches_no_weights_and_passes_the_paths_on(hub, tmp_path):
    flags = ["--transformer-weights-path", "acme/files:Q4_K_M", "--component-paths.vae", "acme/variants/vae"]
    result = impasto("plan", TURBO, "--gpu=h100", *flags, env=hub.environment(tmp_path))
    assert result.returncode == 0, result.stderr
    assert "8 steps" in result.stdout and not weights_in(hub)
    assert """weights-path acme/files:Q4_K_M --component-paths '{"vae": "acme/variants/vae"}'""" in result.stdout
