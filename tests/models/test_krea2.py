"""What is Krea 2's own: its settings, its Turbo, its modular indexes and its authors' files."""

import json
import shutil
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from diffusers.loaders.single_file_utils import convert_krea2_transformer_checkpoint_to_diffusers
from safetensors.torch import save_file

from impasto.catalog.model import open_model
from impasto.catalog.resolve import resolve_defaults
from impasto.catalog.single_file import with_base_model
from impasto.config.build import build_config
from impasto.errors import CheckpointError
from impasto.models.canvas import white_pixels
from impasto.models.joint import pack
from tests.support.canvases import canvas_request, normalised_mean, pixels_at, steered
from tests.support.loras import assert_applied_both_ways, matrices, save_lora, stock_with
from tests.support.quantized import quantize
from tests.support.rank import Rank
from tests.support.requests import LONG_PROMPT, plain_request
from tests.support.selection import slow
from tests.support.stock import Stock, assert_same_picture, levels_apart
from tests.weights.test_single_files import COMFY, on_rank, original_of, weights_of

RAW, TURBO = "krea/Krea-2-Raw", "krea/Krea-2-Turbo"
UNSET = dict(prompt="a cat", seed=0, height=48, width=80, max_sequence_length=96)


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family)))


def with_index(source, folder, name="model_index.json", **changes):
    shutil.copytree(source, folder)
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        dict(height=50, width=70),
        dict(guidance_scale=0.5),
        dict(max_sequence_length=9),
        slow(dict(max_sequence_length=2)),
        slow(dict(max_sequence_length=1100, prompt="{braces} " * 200)),
        slow(dict(negative_prompt=None)),
        slow(dict(prompt="")),
        slow(dict(sigmas=[1.0, 0.7, 0.2], num_inference_steps=3)),
    ],
    ids=lambda settings: "-".join(settings),
)
def test_each_setting_changes_the_picture_as_in_stock(settings, rank, stock):
    plain = plain_request("krea2", prompt=LONG_PROMPT, height=48, width=80, num_inference_steps=2)
    ours = rank("krea2").one(**plain | settings)
    assert_same_picture(ours, stock("krea2").pixels(**plain | settings))
    other = rank("krea2").one(**plain)
    assert ours.shape != other.shape or levels_apart(ours, other) > 1


def test_turbo_takes_eight_unguided_steps_by_default(rank, stock):
    expected = stock("krea2-turbo").pixels(**UNSET, num_inference_steps=8, guidance_scale=0.0)
    assert_same_picture(rank("krea2-turbo").one(**UNSET), expected)


@pytest.mark.parametrize(
    ("pipeline", "card"),
    [
        ("Krea2TurboModularPipeline", None),
        slow("Krea2TurboModularPipeline", "none"),
        slow("Krea2ModularPipeline", None),
    ],
)
def test_a_modular_index_tells_turbo_by_its_blocks(pipeline, card, checkpoint, tmp_path):
    names = dict(_class_name=pipeline, _blocks_class_name="Krea2TurboAutoBlocks")
    folder = with_index(checkpoint("krea2-modular"), tmp_path / "mine", "modular_model_index.json", **names)
    ours = Rank(folder, model_card=card)
    assert ours.model.card_id == (None if card else TURBO)
    (expected,) = Stock(folder).pipe(
        **{name: value for name, value in UNSET.items() if name != "seed"},
        generator=torch.Generator().manual_seed(0),
        output="images",
    )
    assert_same_picture(ours.one(**UNSET), expected)


@pytest.mark.parametrize("family", ["krea2", "krea2-modular"])
def test_the_base_model_has_its_pipelines_defaults(family, checkpoint):
    model = open_model(build_config(model=checkpoint(family)))
    defaults = resolve_defaults(model, {})
    assert (model.card_id, defaults.num_inference_steps, defaults.guidance_scale) == (RAW, 28, 4.5)


@pytest.mark.slow
def test_the_index_chooses_the_text_encoders_layers(checkpoint, rank, tmp_path):
    layers = [0, 1, 36, *range(3, 12)]  # the embedding, and the last layer, which is normalised
    folder = with_index(checkpoint("krea2"), tmp_path / "mine", text_encoder_select_layers=layers)
    request = plain_request("krea2")
    ours = Rank(folder).one(**request)
    assert_same_picture(ours, Stock(folder).pixels(**request))
    assert levels_apart(ours, rank("krea2").one(**request)) > 1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("patch_size", 1),
        ("text_encoder_select_layers", [1, 2]),
        slow("text_encoder_select_layers", ["2"] * 12),
        slow("text_encoder_select_layers", [37] * 12),
    ],
)
def test_an_index_that_does_not_fit_is_refused_by_its_key(key, value, checkpoint, tmp_path):
    with pytest.raises(CheckpointError, match=key):
        Rank(with_index(checkpoint("krea2"), tmp_path / "mine", **{key: value}))


@pytest.mark.parametrize("masked", [slow(False), True])
def test_a_canvas_gives_the_stock_pipelines_picture_from_those_latents(masked, rank, stock):
    request = canvas_request("krea2", masked, size=(80, 48), width=80, height=48, strength=0.5)
    pipe = stock("krea2").pipe
    canvas = normalised_mean(pipe.vae, pixels_at(request["pictures"][0], (80, 48))[:, :, None])[:, :, 0]
    may_change = None
    if masked:
        may_change = pack(F.interpolate(white_pixels(request["mask"], canvas.device), (6, 10)).expand_as(canvas))
    plain = {name: value for name, value in request.items() if name not in ("pictures", "mask", "strength")}
    with steered(pipe.scheduler, pack(canvas), 2, may_change):
        assert_same_picture(rank("krea2").one(**request), stock("krea2").pixels(**plain))


def authors_weights(folder):
    """They store each block's six offsets end to end."""
    return {key: each.flatten() if key.endswith("mod.lin") else each for key, each in original_of(folder).items()}


def test_diffusers_converts_the_authors_names_back(checkpoint):
    original = authors_weights(checkpoint("krea2"))
    expected = weights_of(checkpoint("krea2"), "transformer")
    assert original.keys().isdisjoint(expected)
    torch.testing.assert_close(convert_krea2_transformer_checkpoint_to_diffusers(original), expected, rtol=0, atol=0)


def test_a_turbo_file_over_the_base_model_gets_turbos_schedule(checkpoint, tmp_path):
    folder = checkpoint("krea2")
    weights = authors_weights(folder) | {"last.up.weight": torch.ones(4, 4), "last.down.weight": torch.ones(4, 4)}
    file = tmp_path / "krea2_turbo_bf16.safetensors"
    save_file({COMFY + key: each for key, each in weights.items()}, file)
    stock = Stock(folder)
    stock.pipe.register_to_config(is_distilled=True)
    expected = stock.pixels(**UNSET, num_inference_steps=8, guidance_scale=0.0)
    assert_same_picture(Rank(folder, transformer_weights_path=file).one(**UNSET), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8-comfy-older", "int8-convrot-header", "gguf-Q8_0"])
def test_a_quantized_file_under_the_authors_names_is_cut_among_ranks(name, checkpoint, world, tmp_path):
    folder, request = checkpoint("krea2"), plain_request("krea2", num_inference_steps=2)
    written = quantize(authors_weights(folder), name, prefix=COMFY)
    stock = Stock(folder)
    stock.pipe.transformer.load_state_dict(convert_krea2_transformer_checkpoint_to_diffusers(dict(written.values)))
    picture = world(2).run(on_rank, folder, written.save(tmp_path / "model"), request)[0]
    assert_same_picture(picture, stock.pixels(**request))


def test_a_lone_file_finds_its_base_by_its_name(checkpoint, tmp_path):
    def base_of(name):
        save_file(authors_weights(checkpoint("krea2")), tmp_path / f"{name}.safetensors")
        return with_base_model(build_config(model=tmp_path / f"{name}.safetensors")).model

    names = {"raw": RAW, "krea2_raw_bf16": RAW, "krea2_turbo_fp8_scaled": TURBO, "drawing_turbo": TURBO}
    assert {name: base_of(name) for name in names} == names
    with pytest.raises(CheckpointError, match=f"{RAW} or {TURBO}"):
        base_of("drawing")


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["diffusion_model.", "base_model.model."])
def test_a_lora_of_every_layer_under_the_authors_names(prefix, checkpoint, tmp_path):
    folder = checkpoint("krea2")
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for key, weight in original_of(folder).items():
        if key.endswith(".weight"):
            pair = zip(("lora_A", "lora_B"), matrices(*weight.shape, 2, generator), strict=True)
            weights |= {f"{prefix}{key.removesuffix('weight')}{name}.weight": each for name, each in pair}
    path = save_lora(weights, tmp_path / "style.safetensors")
    request = plain_request("krea2", num_inference_steps=2)
    assert_applied_both_ways(folder, request, path, 0.7, stock_with(folder, request, (path, 0.7, {})))
