"""The playground on a server of several models: the choice among them, input pictures, the brush and adapters."""

import base64

import numpy as np
import pytest
import yaml
from PIL import Image
from selenium.webdriver.common.keys import Keys

from tests.server.playground.page import AWKWARD, KEY, PLAIN, pixels
from tests.support.controlnets import base_folder, controlnet_folder
from tests.support.loras import random_lora, save_lora
from tests.support.requests import sample_picture
from tests.support.server import Server
from tests.support.stock import decode_picture

pytestmark = pytest.mark.slow

EDITOR = "<b>editor's"
INK = "<i>it's $(touch ran)"
SMALL = dict(num_inference_steps=2, width=64, height=64)


@pytest.fixture(scope="module")
def fleet(checkpoint, stock, run_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    for seed, name in enumerate([INK, "oil"]):
        save_lora(random_lora(stock("flux2-klein").pipe, seed=seed), folder / f"loras/{name}.safetensors")
    editor = dict(model=str(checkpoint("flux2-klein")), lora_dir=str(folder / "loras"))
    steered = dict(model=str(base_folder("qwen", run_folder)), controlnet=str(controlnet_folder("qwen", run_folder)))
    small = dict(default_sampling_params=SMALL)
    models = {"shapes": dict(model="demo", aliases=["toy"]), EDITOR: editor | small, "steered": steered | small}
    (folder / "models.yaml").write_text(yaml.safe_dump(models, sort_keys=False))
    with Server("--models-file", folder / "models.yaml", *PLAIN, key=KEY) as server:
        yield server


@pytest.fixture
def page(page, fleet):
    page.visit(fleet)
    return page


@pytest.fixture
def pictures(tmp_path):
    paths = [tmp_path / name for name in ('it\'s "a";type=x,<b>.png', "b.png", "c.png")]
    for seed, path in enumerate(paths):
        sample_picture(seed, (128, 64)).save(path)
    return paths


def test_a_result_has_its_model_adapters_and_sampler_and_brings_them_back(page, fleet):
    assert [option.text for option in page.all("#model option")] == ["shapes", EDITOR, "steered"]
    page.fill(prompt="a cat", num_inference_steps=7, seed=5)
    assert not page.find("#lora").is_displayed()
    page.select("#model", EDITOR)
    assert [page.value(field) for field in ("#prompt", "#num_inference_steps", "#seed")] == ["a cat", "2", "5"]
    for name in ("oil", INK, "oil"):
        page.select("#lora", name)
    page.click("#adapters button")
    page.type("#adapters input", "0,5")
    assert page.refusals()["lora-error"].startswith(f"The scale of {INK} must be a number")
    page.type("#adapters input", "0.5")
    page.select("#sample_solver", "heun")
    made = pixels(page.generate())
    adapters = [dict(name=INK, scale=0.5), "oil"]
    expected = fleet.generate(model=EDITOR, prompt="a cat", seed=5, lora=adapters, sample_solver="heun")
    assert (decode_picture(expected.json()["data"][0]["b64_json"]) == made).all()

    page.select("#model", "shapes")
    assert (pixels(page.run_command()) == made).all()
    page.click("#reuse")
    assert (pixels(page.generate()) == made).all()


def test_each_model_keeps_what_was_typed_for_it(page):
    def typed():
        fields = ("#negative_prompt", "#num_inference_steps", "#sample_solver", "#other")
        return [*map(page.value, fields), [each.get_property("value") for each in page.all("#adapters input")]]

    page.wait_for_text("#replicas", f"{EDITOR}, replica 0")
    page.fill(negative_prompt="blur", num_inference_steps=7, other='{"flow_shift": 2}')
    page.select("#model", EDITOR)
    assert typed() == ["", "2", "", "", []]
    page.select("#lora", "oil")
    page.select("#sample_solver", "heun")
    page.select("#model", "shapes")
    assert typed() == ["blur", "7", "", '{"flow_shift": 2}', []]
    page.select("#model", EDITOR)
    assert typed() == ["", "2", "heun", "", ["1"]]


def test_pictures_come_and_go_singly_and_an_edit_can_be_made_again(page, pictures):
    first, second, mask = pictures
    page.select("#model", EDITOR)
    page.add("image", second, first)
    page.drop("#image", second)
    page.add("mask", mask)
    page.wait(lambda: len(page.files("image")) == 3)
    page.click("#image-files button")
    assert (page.files("image"), page.files("mask")) == ([first.name, second.name], [mask.name])
    page.select("#lora", INK)
    page.fill(prompt=AWKWARD, width=128, height=64)
    made = pixels(page.generate())
    assert page.download("#curl-files a", page.folder).name == "it's _a_;type=x,_b_.png"
    assert (pixels(page.run_command()) == made).all()

    for _ in range(2):
        page.click("#image-files button")
    assert page.refusals() == {"mask-error": "Mask needs a file under Input images."}
    page.click("#mask-files button")
    page.generate()
    first.write_bytes(b"changed since")
    page.click("#gallery button:last-child")
    page.click("#reuse")
    assert (pixels(page.generate()) == made).all()


def test_two_pictures_of_one_name_are_told_apart_in_the_command(page, pictures, tmp_path):
    (tmp_path / "other").mkdir()
    page.select("#model", EDITOR)
    page.add("image", pictures[1], pictures[2].rename(tmp_path / "other/b.png"))
    page.wait(lambda: page.files("image") == ["b.png"] * 2)
    made = pixels(page.generate())
    assert page.download("#curl-files a:last-child", tmp_path).name == "2-b.png"
    assert (pixels(page.run_command()) == made).all()


@pytest.mark.parametrize("page", ["chromium"], indirect=True)  # headless Firefox's clipboard drops a picture
def test_a_pasted_picture_is_an_input_and_pasted_text_stays_text(page, pictures):
    page.select("#model", EDITOR)
    page.fill(prompt="a cat", seed=1)
    page.add("image", pictures[1])
    chosen = pixels(page.generate())
    page.click("#image-files button")
    page.paste("#prompt", pictures[1])
    page.wait(lambda: page.files("image"))
    assert (pixels(page.generate()) == chosen).all()

    page.click("#prompt")
    page.press(Keys.CONTROL, "a", "c", "v", "v")
    assert (page.value("#prompt"), len(page.files("image"))) == ("a cata cat", 1)


def test_a_picture_too_many_is_refused_and_replaces_none(page, pictures):
    page.add("image", pictures[1])
    page.choose_files("#image", pictures[2])
    assert page.wait(page.errors) == {"image-error": "This model takes only 1, so c.png was not added."}
    assert page.files("image") == ["b.png"]


def painted_mask(page):
    page.click("#brush-done")
    page.wait(lambda: not page.find("#brush").is_displayed())
    return page.download("#curl-files a:last-child", page.folder)


@pytest.mark.parametrize(("pointer", "size"), [("mouse", (1280, 800)), ("touch", (390, 664))])
def test_a_painted_mask_and_a_strength_make_the_edit(pointer, size, page, fleet, pictures):
    page.resize(*size)
    page.add("image", pictures[1])
    page.click("#paint")
    page.drag("#strokes", (0.25, 0.1), (0.25, 0.9), pointer)
    mask = painted_mask(page)
    white = pixels(mask)[..., 0] > 127
    assert white.shape == (64, 128)
    assert white[8:56, 28:36].all() and not white[:, :20].any() and not white[:, 44:].any()

    page.fill(strength=0.5, num_inference_steps=4, seed=1)
    made = pixels(page.generate())
    fields = dict(prompt=page.value("#prompt"), strength=0.5, num_inference_steps=4, seed=1, response_format="file")
    files = dict(image=pictures[1].read_bytes(), mask=mask.read_bytes())
    assert (decode_picture(fleet.http.post("/v1/images/edits", data=fields, files=files).content) == made).all()
    assert (pixels(page.run_command()) == made).all()


def test_the_brush_goes_on_from_a_chosen_mask_erases_and_works_by_keys(page, pictures, tmp_path):
    holed = np.full((64, 128, 4), 255, np.uint8)
    holed[:, :32, 3] = 0
    Image.fromarray(holed).save(tmp_path / "holed.png")
    page.add("image", pictures[1])
    page.add("mask", tmp_path / "holed.png")
    page.click("#paint")
    page.visible("#strokes")
    page.press(Keys.SPACE, *[Keys.RIGHT] * 4, Keys.SPACE, *[Keys.DOWN] * 4)
    page.click("#erase")
    page.drag("#strokes", (0.05, 0.5), (0.2, 0.5))
    white = pixels(painted_mask(page))[..., 0] > 127
    assert white[:16, :32].all() and not white[30:34, 8:24].any()
    assert white[30:34, 64:94].all() and not white[44:, 34:].any()


def test_the_brush_opens_after_a_picture_that_it_cannot_show_and_tells_of_a_stray_mask(page, pictures, tmp_path):
    sample_picture().save(tmp_path / "scan.tiff")
    page.add("image", tmp_path / "scan.tiff")
    page.click("#paint")
    page.wait_for_text("#mask-error", "cannot show")
    page.click("#image-files button")
    page.add("image", pictures[1])
    page.click("#paint")
    page.drag("#strokes", (0.25, 0.1), (0.25, 0.9))
    painted_mask(page)
    assert (page.errors(), page.text("#mask-hint")) == ({}, "")
    page.click("#image-files button")
    page.add("image", pictures[2])
    page.wait_for_text("#mask-hint", "painted on another picture: b.png")


def test_a_refusal_of_other_settings_has_the_names_that_json_takes(page):
    page.fill(other='{"foo": 1}')
    assert "num_inference_steps" in page.refusals()["other-error"]


def test_a_control_picture_steers_and_its_command_repeats_it(page, fleet, pictures):
    assert not page.find("#control_image").is_displayed()
    page.select("#model", "steered")
    page.add("control_image", pictures[1])
    assert not page.find("#paint").is_displayed()
    page.fill(prompt=AWKWARD, controlnet_conditioning_scale=0.7, seed=1)
    made = pixels(page.generate())
    control = base64.b64encode(pictures[1].read_bytes()).decode()
    body = dict(prompt=AWKWARD, control_image=control, controlnet_conditioning_scale=0.7, seed=1)
    assert (decode_picture(fleet.generate(model="steered", **body, response_format="file").content) == made).all()
    assert (pixels(page.run_command()) == made).all()
