"""Dropped results, and a server that comes back as another."""

import base64
import json
import shutil

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from selenium.webdriver.common.keys import Keys

from impasto.catalog.model import DEMO_FOLDER
from tests.server.playground.page import AWKWARD, KEY, PLAIN, pixels
from tests.support.requests import sample_picture
from tests.support.server import Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def changed():
    """The demo with other defaults, which embeds its settings."""
    defaults = dict(num_inference_steps=3, width=64, height=64, true_cfg_scale=3, max_sequence_length=4)
    flags = ["--embed-settings", "--default-sampling-params", json.dumps(defaults)]
    with Server("demo", *PLAIN, *flags, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def renamed():
    with Server("demo", *PLAIN, "--served-model-name=other", key="another key") as server:
        yield server


def restart_as(server, page):
    page.relay.lead_to(server.port)
    page.wait_for_text("#notice", "defaults have changed")


def test_the_form_follows_new_defaults_and_an_earlier_result_does_not(page, demo, changed):
    page.visit(demo)
    page.fill(true_cfg_scale=2.5)
    made = pixels(page.generate())
    restart_as(changed, page)
    assert [page.value(f"#{name}") for name in ("num_inference_steps", "width", "true_cfg_scale")] == ["3", "64", "2.5"]
    assert (pixels(page.run_command()) == made).all()
    assert pixels(page.generate()).shape == (64, 64, 3)
    page.click("#gallery button:last-child")
    page.click("#reuse")
    assert "max_sequence_length" in json.loads(page.value("#other"))
    assert (pixels(page.generate()) == made).all()


def test_an_edit_keeps_the_size_that_the_old_default_gave_it(page, demo, changed, tmp_path):
    sample_picture(size=(400, 200)).save(tmp_path / "a.png")
    page.visit(demo)
    page.add("image", tmp_path / "a.png")
    page.fill(num_inference_steps=2)
    made = pixels(page.generate())
    restart_as(changed, page)
    page.click("#reuse")
    assert (pixels(page.generate()) == made).all()


def test_the_form_follows_another_key_and_model_and_says_that_a_results_model_is_gone(page, demo, renamed):
    page.visit(demo)
    page.fill(prompt="a ring", num_inference_steps=1)
    page.generate()
    page.relay.lead_to(renamed.port)
    page.type("#key", "another key" + Keys.ENTER)
    page.wait_for_text("#notice", "no longer has demo")
    assert page.errors() == {}
    assert [page.value(each) for each in ("#model", "#prompt", "#num_inference_steps")] == ["other", "a ring", "20"]
    assert "demo, which this server does not have" in page.text("#curl-notes")
    page.click("#reuse")
    assert page.text("#notice").startswith("The settings are copied into the form for other. It was made by demo,")
    page.generate()


def test_other_weights_and_a_default_that_cannot_be_undone_are_told(page, demo, tmp_path):
    page.visit(demo)
    page.fill(num_inference_steps=1)
    page.generate()
    copy = shutil.copytree(DEMO_FOLDER, tmp_path / "copy")
    with Server(copy, *PLAIN, "--served-model-name=demo", "--flow-shift=2", key=KEY) as server:
        restart_as(server, page)
        page.click("#reuse")
        for place in ("#notice", "#curl-notes"):
            assert "other weights" in page.text(place)
            assert "a default for flow_shift" in page.text(place)


def test_a_download_restores_its_settings_and_asks_for_the_inputs_that_a_reload_lost(page, demo, tmp_path):
    sample_picture().save(tmp_path / "a.png")
    page.visit(demo)
    page.add("image", tmp_path / "a.png")
    page.fill(prompt=AWKWARD, num_inference_steps=3, strength=0.7)
    file = page.generate().rename(tmp_path / "kept.png")
    assert "impasto" not in Image.open(file).info
    page.click("#image-files button")
    assert page.restore(file) == "The settings of kept.png are restored."
    assert page.files("image") == ["a.png"]

    page.reload()
    page.visible("#prompt")
    assert "a.png must be added again" in page.restore(file)
    assert page.refusals() == {"image-error": "Add a.png again, or remove what is missing."}
    page.add("image", tmp_path / "a.png")
    assert (pixels(page.generate()) == pixels(file)).all()


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_an_embedded_record_restores_its_settings_under_other_defaults(kind, page, demo, changed, tmp_path):
    sample_picture().save(tmp_path / "a.png")
    image = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    body = dict(prompt=AWKWARD + '&lt; "inputs": {}}', image=image, seed=2**62 + 1, sigmas=[1, 0.6, 0.2])
    body |= dict(sample_solver="dpmpp", response_format="file")
    file = tmp_path / f"made.{kind}"
    file.write_bytes(changed.http.post("/v1/images/edits", json=body | dict(output_format=kind)).content)
    page.visit(demo)
    page.choose_files("#result-file", file)
    page.wait_for_text("#notice", "image 1 must be added again")
    assert page.value("#prompt") == body["prompt"]
    page.add("image", tmp_path / "a.png")
    (tmp_path / "expected.png").write_bytes(changed.http.post("/v1/images/edits", json=body).content)
    assert (pixels(page.generate()) == pixels(tmp_path / "expected.png")).all()


def test_a_file_with_no_usable_record_is_told_and_changes_nothing(page, demo, tmp_path):
    page.visit(demo)
    command = page.text("#curl")
    notes = {"": "holds no settings", '{"impasto": 1, "inputs": {}}': "are damaged", '{"impasto": 2}': "later release"}
    for number, (note, words) in enumerate(notes.items()):
        chunks = PngInfo()
        chunks.add_text("impasto", note)
        sample_picture().save(file := tmp_path / f"{number}.png", pnginfo=chunks)
        assert words in page.restore(file)
    assert page.text("#curl") == command
