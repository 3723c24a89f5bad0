"""FLUX.1 Kontext and Fill: their sizes, masks and files, and the requests that their stock pipelines took."""

from contextlib import closing
from functools import cache

import numpy as np
import openai
import pytest
import torch
from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS
from PIL import Image

from impasto.catalog.model import open_model
from impasto.catalog.resolve import resolve_defaults, resolve_settings
from impasto.catalog.single_file import with_base_model
from impasto.config.build import build_config
from impasto.engine.engine import Engine
from impasto.errors import CheckpointError, RequestError
from impasto.request import Noise, Request
from tests.catalog.test_wrong_replacements import named_copy
from tests.support.canvases import StockVariant, sample_mask
from tests.support.rank import Rank
from tests.support.requests import as_file, plain_request, sample_picture
from tests.support.selection import slow
from tests.support.server import Server
from tests.support.stock import assert_same_picture, decode_picture
from tests.support.stock_variants import stock_engine

KONTEXT, FILL = "flux1-kontext", "flux1-fill"
PICTURE = sample_picture(3, (100, 70))
MASK = sample_mask(PICTURE.size)
SHORT = dict(num_inference_steps=3, max_sequence_length=16)


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family)))


@pytest.fixture(scope="module")
def resolve(checkpoint):
    def resolved(family, pictures=(), mask=None, **settings):
        model = open_model(build_config(model=checkpoint(family)))
        request = Request("a cat", settings, pictures=pictures, mask=mask)
        return resolve_settings(model, resolve_defaults(model, {}), request, max_pixels=2048**2)

    return resolved


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (KONTEXT, dict(pictures=[], height=50, width=70)),
        (KONTEXT, dict(height=100, width=300, max_area=5000)),
        slow(KONTEXT, dict(height=None, width=None, max_area=5000)),
        slow(KONTEXT, dict(guidance_scale=None, num_inference_steps=None)),
        slow(KONTEXT, dict(_auto_resize=True, num_inference_steps=1)),
        (FILL, dict(strength=0.6, height=50, width=70)),
        slow(FILL, dict(guidance_scale=None, num_inference_steps=None, prompt_2="a dog")),
        slow(FILL, dict(sigmas=[0.9, 0.7, 0.5, 0.2])),
    ],
    ids=lambda each: each if isinstance(each, str) else "-".join(each),
)
def test_a_request_gives_stocks_picture(family, settings, rank, stock):
    request = {name: value for name, value in plain_request(family, **settings).items() if value is not None}
    assert_same_picture(rank(family).one(**request), stock(family).pixels(**request))


@pytest.mark.parametrize(
    ("settings", "second"), [({}, False), slow(dict(strength=0.5), False), (dict(strength=0.5), True)]
)
def test_kontext_with_a_mask_is_its_inpainting_pipeline(settings, second, rank, stock):
    request = dict(SHORT, prompt="a cat", seed=1, _auto_resize=False, pictures=[PICTURE], mask=MASK, **settings)
    reference = sample_picture(5, (70, 90)) if second else None
    expected = StockVariant(stock(KONTEXT), "FluxKontextInpaintPipeline").pixels(**request, image_reference=reference)
    request["pictures"] = [PICTURE, reference] if second else [PICTURE]
    assert_same_picture(rank(KONTEXT).one(**request), expected)


def test_fill_starts_from_the_callers_latents_as_they_are(rank, stock, monkeypatch):
    request = plain_request(FILL, strength=0.5)
    latents = torch.randn(1, 48, 64, generator=torch.Generator().manual_seed(5))
    monkeypatch.setattr("impasto.engine.intake._Draw.noise", lambda *_: [Noise(seed=0, latents=latents.numpy())])
    assert_same_picture(rank(FILL).one(**request), stock(FILL).pixels(**request, latents=latents))


def test_kontext_reads_a_picture_at_the_nearest_size_that_it_was_trained_on(resolve):
    for size in PREFERRED_KONTEXT_RESOLUTIONS:
        assert resolve(KONTEXT, [Image.new("RGB", size)]).inputs.references[0].image.size == size
    masked = resolve(KONTEXT, [PICTURE], MASK)  # which counts as 96x64
    assert (masked.size, masked.inputs.references[0].image.size) == ("1248x832", (1248, 832))
    assert resolve(KONTEXT, [PICTURE]).size == "1024x1024"


@pytest.mark.parametrize(("family", "mask"), [(KONTEXT, None), (KONTEXT, MASK), (FILL, MASK)])
def test_a_side_that_is_left_out_follows_the_pictures_shape(family, mask, resolve):
    assert resolve(family, [PICTURE], mask, width=320).size == "320x224"
    assert resolve(family, [PICTURE], mask, height=224).size == "320x224"


def test_kontext_keeps_a_picture_within_the_limit(resolve):
    settings = resolve(KONTEXT, [Image.new("RGB", (8192, 2048))], _auto_resize=False)
    assert settings.inputs.references[0].image.size == (4096, 1024)


@pytest.mark.parametrize(
    ("family", "inputs", "param"),
    [
        (KONTEXT, dict(max_area=2**23), "max_area"),
        (KONTEXT, dict(max_area=100), "max_area"),
        (KONTEXT, dict(max_area=2**21, width=16000, height=16), "max_area"),
        (KONTEXT, dict(_auto_resize="perhaps"), "_auto_resize"),
        (KONTEXT, dict(pictures=[PICTURE] * 2), "image"),
        (FILL, {}, "image"),
        (FILL, dict(pictures=[PICTURE]), "mask"),
        (FILL, dict(pictures=[PICTURE] * 2, mask=MASK), "image"),
    ],
)
def test_a_bad_request_is_refused_by_name(family, inputs, param, resolve):
    with pytest.raises(RequestError) as refusal:
        resolve(family, **inputs)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("family", "name", "base"),
    [
        (KONTEXT, "flux1-dev-kontext_fp8_scaled", "FLUX.1-Kontext-dev"),
        (KONTEXT, "flux1-kontext-dev", "FLUX.1-Kontext-dev"),
        (KONTEXT, "flux1-dev-fulfilled", "FLUX.1-dev"),
        (KONTEXT, "mine", "FLUX.1-dev"),
        (FILL, "flux1-fill-dev", "FLUX.1-Fill-dev"),
        (FILL, "mine", "FLUX.1-Fill-dev"),
    ],
)
def test_a_lone_file_finds_its_base(family, name, base, checkpoint, tmp_path):
    file = named_copy(checkpoint(family), tmp_path, name)
    assert with_base_model(build_config(model=file)).model == f"black-forest-labs/{base}"


@pytest.mark.parametrize(("base", "other"), [("flux1", FILL), (FILL, KONTEXT)])
def test_fills_file_and_its_relatives_do_not_stand_in_for_each_other(base, other, checkpoint, tmp_path):
    file = named_copy(checkpoint(other), tmp_path, "mine")
    with pytest.raises(CheckpointError, match="in_channels is"):
        open_model(build_config(model=checkpoint(base), transformer_weights_path=file))


@pytest.mark.slow
def test_fill_warms_up_and_takes_its_mask_over_http(checkpoint, stock):
    edit = dict(prompt="a cat", image=("in.png", as_file(PICTURE)), extra_body=dict(SHORT, seed=1))
    with Server(checkpoint(FILL), "--enforce-eager", "--dtype=float32") as server:
        answer = server.openai.images.edit(**edit, mask=("mask.png", as_file(MASK)))
        with pytest.raises(openai.BadRequestError, match="needs a mask"):
            server.openai.images.edit(**edit)
    expected = stock(FILL).pixels("a cat", 1, pictures=[PICTURE], mask=MASK, width=96, height=64, **SHORT)
    assert_same_picture(decode_picture(answer.data[0].b64_json), expected)


PARTLY_CLEAR = Image.fromarray(np.dstack([np.asarray(PICTURE), np.asarray(MASK)]))
SAME_AS_THE_FALL_BACK = {
    KONTEXT: [
        Request("a cat", dict(SHORT, width=70, height=50), seed=1),
        Request("a cat", dict(SHORT, max_area=5000, _auto_resize="false"), seed=1, pictures=[PICTURE]),
        Request("a cat", dict(SHORT, width=48, _auto_resize=False), seed=1, pictures=[PARTLY_CLEAR]),
        Request("a cat", dict(SHORT, width=48, height=48, true_cfg_scale=3, sigmas=[1, 0.6, 0.2]), seed=1),
    ],
    FILL: [
        Request("a cat", SHORT, seed=1, pictures=[PICTURE], mask=MASK),
        Request("a cat", dict(SHORT, width=100, strength=0.5), seed=1, pictures=[PARTLY_CLEAR], mask=MASK),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("family", SAME_AS_THE_FALL_BACK)
def test_a_request_gives_what_it_gives_through_the_stock_pipeline(family, checkpoint):
    def pictures_of(engine):
        return [engine.submit(each).result().outputs[0].data for each in SAME_AS_THE_FALL_BACK[family]]

    folder = checkpoint(family)
    with stock_engine(folder, diffusion_load_format="diffusers") as engine:
        expected = pictures_of(engine)
    with closing(Engine(build_config(model=folder, dtype="float32", enforce_eager=True))) as engine:
        engine.started.result()
        for ours, theirs in zip(pictures_of(engine), expected, strict=True):
            assert_same_picture(ours, theirs)
