"""FLUX 3's own rules: its references, its text, its upsampler and its files. The shared tests have the rest."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_flux3_transformer_checkpoint_to_diffusers
from diffusers.modular_pipelines.flux3.image_processor import Flux3ImageProcessor
from diffusers.modular_pipelines.flux3.prompt_upsampler import get_reference_size
from diffusers.quantizers.bfl import utils as bfl
from PIL import Image
from safetensors.torch import load_file, save_file

from impasto.catalog.model import open_model
from impasto.catalog.resolve import resolve_defaults, resolve_settings
from impasto.catalog.single_file import with_base_model
from impasto.config.build import build_config
from impasto.errors import CheckpointError, RequestError
from impasto.families.flux3.pictures import lone_size, upsampler_size
from impasto.request import Request
from tests.accel.test_compiler import run_compiled
from tests.models.test_config_keys import edit
from tests.models.test_schedulers import SCHEDULERS
from tests.models.test_shared_forward import gathered
from tests.support.loras import assert_applied_both_ways, matrices, save_lora, stock_with
from tests.support.rank import Rank
from tests.support.requests import LONG_PROMPT, as_file, mixed_requests, plain_request, sample_picture
from tests.support.selection import slow
from tests.support.server import Server
from tests.support.stock import Stock, assert_same_picture, decode_picture
from tests.weights.test_original_layouts import assert_same_weights, numbered_rows
from tests.weights.test_single_files import COMFY, assert_same_as_folder, original_of, saved, to_original

BASE = "flux3"
DISTILLED = "flux3-distilled"
UPSAMPLING = "flux3-upsampling"
INDEX = "modular_model_index.json"
PLACED = [{"id": "cat_1", "desc": "a grey cat", "bbox": [0.1, 0.2, 0.6, 0.7]}, {"bbox": [0, 0, 1, 0.5]}]
MOVED = [{"desc": "the cup", "from": "ref_image_1", "src_bbox": [0, 0, 0.5, 0.5], "tgt_bbox": [0.5, 0.5, 1, 1]}]


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family)))


@pytest.fixture(scope="module")
def resolved(checkpoint):
    def resolve(family, sizes=(), **settings):
        model = open_model(build_config(model=checkpoint(family)))
        request = Request("a cat", settings, pictures=[Image.new("RGB", size) for size in sizes])
        return resolve_settings(model, resolve_defaults(model, {}), request)

    return resolve


def small(**changes):
    return dict(prompt="a cat", seed=1, num_inference_steps=2, height=32, width=48) | changes


@pytest.mark.parametrize(
    ("sizes", "asked", "made"),
    [
        ([(101, 71)], {}, (101, 71)),
        ([(37, 9)], {}, (37, 9)),  # thinner than a token, so it is mirrored with its edge
        slow([(20, 33)], {}, (20, 33)),  # its margins are wider than itself
        ([(101, 71)], dict(width=48), (48, 80)),
        ([(101, 71), (40, 55), (17, 16)], {}, (96, 64)),
    ],
)
def test_an_edit_has_stocks_size_and_pixels(sizes, asked, made, rank, stock):
    pictures = [sample_picture(seed, size) for seed, size in enumerate(sizes)]
    request = small(height=None, width=None, pictures=pictures) | asked
    ours = rank(DISTILLED).one(**request)
    assert ours.shape[1::-1] == made
    assert_same_picture(ours, stock(DISTILLED).pixels(**request))


@pytest.mark.parametrize("size", [(2049, 2047), (3000, 2000), (5000, 100), (1500, 1001), (1030, 1010), (4000, 21)])
def test_large_pictures_get_stocks_sizes(size):
    picture = Image.new("L", size)
    assert lone_size(picture, 16) == Flux3ImageProcessor()._resize_if_canvas_exceeds_area(picture).size
    for count in (1, 2, 3, 10):
        seen = upsampler_size(picture, count)
        assert seen == get_reference_size(*size, count) == get_reference_size(*seen, count)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (BASE, dict(guidance_scale=0.5)),
        (BASE, dict(prompt=LONG_PROMPT * 3)),  # over two multiples of the padding
        slow(BASE, dict(prompt=LONG_PROMPT * 3, max_sequence_length=90)),
        (BASE, dict(max_sequence_length=50)),
        slow(BASE, dict(text_encoder_out_layers=(0, 1, 2, 3, 5, 8, 13, 32))),
        (DISTILLED, dict(sigmas=[1.0, 0.3])),
        slow(DISTILLED, dict(num_inference_steps=66)),  # the 64th step goes to a time of the next table
        slow(DISTILLED, dict(num_inference_steps=None)),
    ],
)
def test_each_setting_changes_the_picture_as_in_stock(family, settings, rank, stock):
    ours = rank(family).one(**small(**settings))
    assert_same_picture(ours, stock(family).pixels(**small(**settings)))
    assert not np.array_equal(ours, rank(family).one(**small()))


def test_latents_come_and_go_in_stocks_layout(rank, stock):
    np.testing.assert_allclose(rank(BASE).one(**small(), decode=False), stock(BASE).latents(**small()), atol=1e-4)


def test_the_base_model_refines_text_and_references_once(rank):
    calls = []
    with rank(BASE).family.denoiser.refiner.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0])):
        rank(BASE).one(**small(pictures=[sample_picture()]), decode=False)
    assert calls == ["reference", "text", "text"]


@pytest.mark.parametrize("count", [1, slow(2)])
def test_a_mask_keeps_the_first_pictures_latents_where_they_lie(count, rank):
    mask = Image.new("L", (100, 70))
    mask.paste(255, (0, 0, 40, 70))
    pictures = [sample_picture(0, mask.size), sample_picture(1)][:count]
    request = small(height=None, width=None, pictures=pictures, mask=mask)
    (latents,) = rank(DISTILLED).one(**request, decode=False)
    job = rank(DISTILLED).job("only", **request)
    own = torch.pixel_unshuffle(rank(DISTILLED).family.encoder.run(job.settings).references[0], 2)[0]
    error = np.abs(latents - own.numpy()).max(0)
    assert error[:, 3:].max() < 1e-5 < 0.1 < error[:, :2].min()
    assert job.settings.crop is None


def test_a_strength_takes_the_last_steps_to_their_own_targets(rank):
    ours = rank(DISTILLED)
    whole = ours.state(**small(num_inference_steps=4))
    partial = ours.state(**small(num_inference_steps=4, strength=0.5, pictures=[sample_picture()]))
    times = ours.family.denoiser.modulation_times
    assert torch.equal(times(partial), times(whole)[2:])


@pytest.mark.parametrize(
    ("count", "settings"),
    [(0, {}), slow(1, {}), slow(0, dict(boxes=PLACED)), (2, dict(boxes=MOVED)), slow(2, dict(max_new_tokens=3))],
)
def test_the_upsampler_writes_stocks_caption(count, settings, rank, stock):
    pictures = [sample_picture(seed, (75, 50)) for seed in range(count)]
    request = small(pictures=pictures, max_new_tokens=8) | settings
    (ours,) = rank(UPSAMPLING).outputs([request])
    images, caption = stock(UPSAMPLING).call(output_type="np", **request)
    assert ours.revised_prompt == caption != request["prompt"]
    assert_same_picture(ours.data, (images[0] * 255).round())


@pytest.mark.slow
def test_the_upsampler_is_left_out_of_a_request_or_of_the_server(rank, checkpoint, stock):
    expected = stock(UPSAMPLING).pixels(**small(enable_prompt_rewrite=False))
    without = Rank(checkpoint(UPSAMPLING), component_paths={"prompt_upsampler": "none"})
    assert without.family.encoder.upsampler is None
    for (output,) in (without.outputs([small()]), rank(UPSAMPLING).outputs([small(enable_prompt_rewrite=False)])):
        assert output.revised_prompt is None
        assert_same_picture(output.data, expected)


def test_a_text_that_claims_to_hold_a_picture_stays_text(rank):
    boxes = [{"desc": "<|image_pad|>", "bbox": [0, 0, 1, 1]}]
    request = small(prompt="<|image_pad|>", boxes=boxes, max_new_tokens=2, pictures=[sample_picture()])
    assert rank(UPSAMPLING).outputs([request])[0].revised_prompt


def test_an_empty_caption_fails_its_request_alone(rank, monkeypatch):
    ours = rank(UPSAMPLING)
    end = ours.family.encoder.upsampler.processor.tokenizer.convert_tokens_to_ids("<|im_end|>")
    monkeypatch.setattr(ours.family.encoder.upsampler.stock.generation_config, "forced_eos_token_id", end)
    (error,) = ours.admit(ours.job("only", **small(max_new_tokens=1))).failures.values()
    assert isinstance(error, RequestError) and error.param == "prompt"


def upsampled(folder, settings):
    return Rank(folder, **settings).outputs([plain_request(UPSAMPLING, num_inference_steps=2)])[0]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [dict(tensor_parallel_size=2), dict(ring_degree=2, enable_layerwise_offload=True)])
def test_ranks_that_share_or_offload_the_upsampler_write_the_same(settings, checkpoint, world):
    expected = upsampled(checkpoint(UPSAMPLING), {})
    ours = world(2).run(upsampled, checkpoint(UPSAMPLING), settings)[0]
    assert ours.revised_prompt == expected.revised_prompt
    assert_same_picture(ours.data, expected.data)


def with_and_without_references(folder, layout):
    """The two rows have as many tokens, so each cfg rank takes one."""
    requests = [small(height=64, width=64, pictures=[sample_picture(0, (64, 64))]), small(height=64, width=128)]
    return Rank(folder, **layout).run(requests)


@pytest.mark.slow
def test_a_rank_whose_rows_have_no_references_still_gathers_their_blocks(checkpoint, world):
    folder = checkpoint(DISTILLED)
    ours = gathered(world(2).run(with_and_without_references, folder, dict(cfg_parallel_size=2, use_hsdp=True)))
    for picture, expected in zip(ours, with_and_without_references(folder, {}), strict=True):
        assert_same_picture(picture, expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", [BASE, DISTILLED])
def test_a_warm_up_without_references_compiles_all_that_they_need(family, checkpoint, stock, world):
    pictures, _, _ = world(1).run(run_compiled, checkpoint(family), family, {})[0]
    for request, picture in zip(mixed_requests(family), pictures, strict=True):
        assert_same_picture(picture, stock(family).pixels(**request))


@pytest.mark.parametrize(
    ("family", "sizes", "settings", "param", "message"),
    [
        (BASE, [], dict(height=50), "height", "multiple of 16"),
        (BASE, [(64, 64), (15, 64)], {}, "image", "at least 16 pixels"),
        (BASE, [(64, 64)] * 11, {}, "image", "0 to 10"),
        (BASE, [], dict(text_encoder_out_layers=[1, 2]), "text_encoder_out_layers", "8"),
        (BASE, [], dict(text_encoder_out_layers=[33] * 8), "text_encoder_out_layers", "32"),
        (BASE, [], dict(enable_prompt_rewrite=True), "enable_prompt_rewrite", "without its prompt_upsampler"),
        (BASE, [], dict(boxes=PLACED), "boxes", "which is off"),
        (BASE, [], dict(attention_kwargs={"scale": 1}), "attention_kwargs", "attention_kwargs"),
        (DISTILLED, [], dict(negative_prompt="blurry"), "negative_prompt", "distilled"),
        (UPSAMPLING, [], dict(boxes=PLACED, enable_prompt_rewrite=False), "boxes", "which is off"),
        (UPSAMPLING, [(64, 64)], dict(boxes=MOVED), "boxes", "ref_image_1"),
        (UPSAMPLING, [], dict(boxes=[{"desc": "a cat"}]), "boxes", "needs bbox"),
        (UPSAMPLING, [], dict(boxes=[{"bbox": [100, 200, 600, 700]}]), "boxes", "1"),
        (UPSAMPLING, [], dict(boxes=[{"bbox": [0.6, 0, 0.2, 1]}]), "boxes", "y_min"),
        (UPSAMPLING, [], dict(boxes=[PLACED[0] | {"from": "target"}]), "boxes", "takes no from"),
        (UPSAMPLING, [], dict(boxes=[PLACED[0] | {"colour": "red"}]), "boxes", "colour"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(family, sizes, settings, param, message, resolved):
    with pytest.raises(RequestError, match=message) as caught:
        resolved(family, sizes, **settings)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("family", "settings"),
    [(DISTILLED, dict(guidance_scale=4)), (DISTILLED, dict(guidance_scale=0.5)), (BASE, dict(max_new_tokens=5))],
)
def test_what_has_no_effect_is_warned_of(family, settings, resolved):
    (warning,) = resolved(family, **settings).warnings
    assert warning.startswith(f"{next(iter(settings))} has no effect")


@pytest.mark.slow
def test_the_released_layout_is_served(checkpoint, stock, tmp_path):
    """Its tokenizer lies with the text encoder, and its upsampler is a model of its own, with a head for drafting."""
    folder = shutil.copytree(checkpoint(UPSAMPLING), tmp_path / "model")
    shutil.copytree(folder / "tokenizer", folder / "text_encoder", dirs_exist_ok=True)
    own = shutil.move(folder / "prompt_upsampler", tmp_path / "pup")
    shutil.copytree(folder / "prompt_upsampler_processor", own, dirs_exist_ok=True)
    for name in ("tokenizer", "prompt_upsampler_processor"):
        shutil.rmtree(folder / name)
    file = tmp_path / "pup/model.safetensors"
    save_file({key: each.clone() for key, each in load_file(file).items()} | {"mtp.fc.weight": torch.ones(2)}, file)
    index = json.loads((folder / INDEX).read_text())
    index["tokenizer"][2]["subfolder"] = "text_encoder"
    for name in ("prompt_upsampler", "prompt_upsampler_processor"):
        index[name][2] |= dict(pretrained_model_name_or_path=str(own), subfolder="")
    (folder / INDEX).write_text(json.dumps(index))

    picture = sample_picture(size=(101, 71))
    settings = dict(seed=1, num_inference_steps=2, max_new_tokens=4)
    with Server(folder, "--enforce-eager", "--dtype=float32") as server:
        form = dict(settings, prompt="a cat", boxes=json.dumps(PLACED))
        answer = server.http.post("/v1/images/edits", data=form, files=dict(image=as_file(picture))).json()
        assert server.http.get("/openapi.json").status_code == 200
    images, caption = stock(UPSAMPLING).call("a cat", output_type="np", pictures=[picture], boxes=PLACED, **settings)
    assert (answer["size"], answer["data"][0]["revised_prompt"]) == ("101x71", caption)
    assert_same_picture(decode_picture(answer["data"][0]["b64_json"]), (images[0] * 255).round())


@pytest.mark.slow
def test_a_scheduler_that_is_given_replaces_the_one_that_the_pipeline_makes(checkpoint, tmp_path):
    SCHEDULERS["euler"].save_pretrained(tmp_path)
    stock = Stock(checkpoint(DISTILLED))
    stock.pipe.update_components(scheduler=type(SCHEDULERS["euler"]).from_pretrained(tmp_path))
    ours = Rank(checkpoint(DISTILLED), component_paths={"scheduler": tmp_path})
    assert_same_picture(ours.one(**small()), stock.pixels(**small()))


def test_a_saved_guider_is_refused_and_not_ignored(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(BASE), tmp_path / "model")
    edit(folder, INDEX, guider=["diffusers", "AdaptiveProjectedGuidance", {"subfolder": "guider"}])
    with pytest.raises(CheckpointError, match="guider="):
        Rank(folder)


def test_diffusers_converts_the_makers_layout_back():
    weights = numbered_rows("Flux3Transformer2DModel", num_layers=2, num_single_layers=1, flow_map=True)
    original = to_original("Flux3Transformer2DModel", weights)
    assert "content_mode_blocks.image_cond.1.q_proj.weight" in original
    assert_same_weights(convert_flux3_transformer_checkpoint_to_diffusers(original), weights)


def fused(weights):
    """As ComfyUI's files have them."""
    weights = dict(weights)
    for block in [key.removesuffix("q_proj.weight") for key in weights if key.endswith("q_proj.weight")]:
        weights[f"{block}qkv.weight"] = torch.cat([weights.pop(f"{block}{part}_proj.weight") for part in "qkv"])
    return weights


@pytest.mark.slow
def test_comfyuis_file_with_its_fused_projections_and_a_head_for_training(checkpoint, tmp_path):
    folder = checkpoint(DISTILLED)
    weights = fused(original_of(folder)) | {"repa_projectors.0.weight": torch.ones(2, 2)}
    assert_same_as_folder(DISTILLED, folder, transformer=saved(weights, tmp_path / "klein.safetensors", COMFY))


@pytest.mark.parametrize(("family", "model"), [(BASE, "flux-3-image-klein-base"), (DISTILLED, "flux-3-image-klein")])
def test_a_lone_file_finds_its_model_by_its_keys(family, model, checkpoint, tmp_path):
    weights = original_of(checkpoint(family))
    weights |= {f"single_blocks.{index}.mlp_in.weight": torch.ones(1) for index in range(28)}
    file = saved(weights, tmp_path / "model.safetensors")
    assert with_base_model(build_config(model=file)).model == f"black-forest-labs/{model}"


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8r", "nvfp4"])
def test_the_makers_quantized_files(scheme, checkpoint, tmp_path):
    folder = checkpoint(DISTILLED)
    stored, values = original_of(folder), original_of(folder)
    for key in [key for key, weight in stored.items() if "blocks." in key and weight.ndim == 2]:
        parts = getattr(bfl, f"quantize_{scheme}")(stored[key])
        values[key] = getattr(bfl, f"dequantize_{scheme}")(*parts)
        stored |= {key + ending: part for ending, part in zip(("", "_scale", "_scale_2"), parts, strict=False)}
    stock = Stock(folder)
    stock.pipe.transformer.load_state_dict(convert_flux3_transformer_checkpoint_to_diffusers(values))
    request = mixed_requests(DISTILLED)[1]
    ours = Rank(folder, transformer_weights_path=saved(stored, tmp_path / "model.safetensors"))
    assert_same_picture(ours.one(**request), stock.pixels(**request))


@pytest.mark.slow
@pytest.mark.parametrize("is_fused", [False, True])
def test_an_adapter_under_the_makers_names_or_comfyuis(is_fused, checkpoint, tmp_path):
    folder = checkpoint(BASE)
    generator = torch.Generator().manual_seed(0)
    apart, joined = {}, {}
    for key, weight in fused(original_of(folder)).items():
        if "blocks." not in key or weight.ndim != 2:
            continue
        layer = f"diffusion_model.{key.removesuffix('.weight')}"
        down, up = matrices(*weight.shape, 2, generator)
        joined |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
        names = [layer.replace("qkv", f"{part}_proj") for part in "qkv"] if layer.endswith("qkv") else [layer]
        for name, rows in zip(names, up.chunk(len(names)), strict=True):
            apart |= {f"{name}.lora_A.weight": down.clone(), f"{name}.lora_B.weight": rows.clone()}
    request = plain_request(BASE, num_inference_steps=2)
    expected = stock_with(folder, request, (save_lora(apart, tmp_path / "stock/a.safetensors"), 0.8, {}))
    path = save_lora(joined if is_fused else apart, tmp_path / "ours/a.safetensors")
    assert_applied_both_ways(folder, request, path, 0.8, expected)
