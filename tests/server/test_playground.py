"""The playground in headless Chromium, against real servers of an image, an edit and a video model."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.engine.intake import Intake
from impasto.server.playground.form import describe_form
from tests.support.server import Server, wait_until
from tests.support.stock import decode_picture

KEY = "open sesame"
AWKWARD = '@it\'s <img src=x> "$(touch ran)" `touch ran` \\ ! 猫\nsecond line'
PATIENCE_MS = 120_000
QUIET = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="module")
def browser():
    """The system's `chromium`, or else the one from `playwright install chromium`."""
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    """No test may make the page throw, or try what its policy forbids."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


def fill(page, **fields):
    for name, value in fields.items():
        page.fill(f"[name={name}]", str(value))


def generate(page):
    """The result's file."""
    before = page.locator("#gallery button").count()
    page.keyboard.press("Control+Enter")
    expect(page.locator("#gallery button").nth(before).or_(page.locator("#error:not(:empty)"))).to_be_visible()
    assert page.text_content("#error") == ""
    with page.expect_download() as download:
        page.click("#download")
    return Path(download.value.path())


def run_command(page, folder):
    """The file that the page's curl command writes."""
    environment = os.environ | {"IMPASTO_API_KEY": KEY, "no_proxy": "*"}
    subprocess.run(["sh", "-c", page.text_content("#curl")], cwd=folder, env=environment, check=True)
    assert not (folder / "ran").exists()
    return next(folder.glob("result.*"))


def pixels(path):
    return decode_picture(path.read_bytes())


def frames(path):
    with av.open(path) as clip:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)])


@pytest.fixture(scope="module")
def demo():
    with Server(key=KEY) as server:
        yield server


class TestImageModel:
    @pytest.fixture
    def page(self, page, demo):
        page.goto(demo.url)
        page.fill("#key", KEY)
        page.keyboard.press("Enter")
        expect(page.locator("[name=prompt]")).to_be_focused()
        return page

    def test_only_the_pages_files_are_public(self, demo):
        stranger = {"Authorization": ""}
        assert "default-src 'none'" in demo.http.get("/", headers=stranger).headers["Content-Security-Policy"]
        for path in ("/playground/model", "/playground/routes.py", "/playground/"):
            assert demo.http.get(path, headers=stranger).status_code == 401

    @pytest.mark.slow
    def test_the_key_lasts_for_the_tab_and_a_wrong_one_is_asked_for_again(self, page):
        page.reload()
        expect(page.locator("#model")).to_have_text("demo")
        assert KEY not in page.content()
        page.evaluate("sessionStorage.clear()")
        page.reload()
        page.fill("#key", "неверный")
        page.keyboard.press("Enter")
        expect(page.locator("#key-error")).to_contain_text("does not accept")
        expect(page.locator("main")).to_be_hidden()

    def test_a_picture_comes_with_progress_and_previews_and_can_be_made_again(self, page, demo):
        expect(page.locator("[name=width]")).to_have_attribute("placeholder", "128")
        expect(page.locator("#uploads")).to_be_visible()  # for a picture to start from
        page.evaluate("""() => {
            window.seen = [];
            new MutationObserver((changes) => {
                for (const change of changes) for (const node of change.addedNodes) seen.push(node.alt ?? node.data);
            }).observe(document.getElementById("result"), { childList: true, subtree: true });
        }""")
        fill(page, num_inference_steps=12)
        first = pixels(generate(page))
        seen = [text for text in page.evaluate("seen") if text]
        assert "Preview" in seen
        assert any(text.startswith("Step") and text.endswith("of 12") for text in seen)
        fill(page, prompt="a blue ring on a black background")
        assert (pixels(generate(page)) != first).any()
        page.locator("#gallery button").last.click()
        page.click("#reuse")
        assert (pixels(generate(page)) == first).all()

    @pytest.mark.slow
    def test_text_stays_text_and_the_command_makes_the_same_picture(self, page, tmp_path):
        fill(page, prompt=AWKWARD, negative_prompt=AWKWARD, seed=2**62 + 1, num_inference_steps=2)
        made = pixels(generate(page))
        assert page.text_content("#title") == AWKWARD
        assert f"seed {2**62 + 1}" in page.text_content("#status")
        assert (pixels(run_command(page, tmp_path)) == made).all()

    @pytest.mark.slow
    def test_any_prompt_passes_through_the_shell_unchanged(self, page, tmp_path):
        rng = random.Random(0)
        for _ in range(20):
            fill(page, prompt=(prompt := "".join(rng.choices("'\"\\$`!\n ;&|(){}*#a猫", k=12))))
            script = 'curl() { for last; do :; done; printf %s "$last"; }\n' + page.text_content("#curl")
            assert json.loads(subprocess.check_output(["sh", "-c", script], cwd=tmp_path))["prompt"] == prompt

    @pytest.mark.slow
    def test_cancel_stops_the_work_and_the_replica_shows_it(self, page, demo):
        fill(page, num_inference_steps=200, width=1024, height=1024)
        page.click("#generate")
        expect(page.locator("#replicas")).to_contain_text("Replica 0 · ready · 1 running")
        page.keyboard.press("Escape")
        expect(page.locator("#status")).to_have_text("Cancelled")
        expect(page.locator("#replicas")).to_have_text("Replica 0 · ready")
        assert demo.open_requests() == page.locator("#gallery button").count() == 0

    def test_the_servers_refusal_is_shown(self, page):
        fill(page, num_inference_steps=10**6)
        page.click("#generate")
        expect(page.locator("#error")).to_contain_text("num_inference_steps")

    @pytest.mark.slow
    def test_it_fits_a_phone_and_follows_the_dark_scheme(self, page):
        background = "getComputedStyle(document.body).backgroundColor"
        light = page.evaluate(background)
        page.set_viewport_size({"width": 320, "height": 640})
        page.emulate_media(color_scheme="dark")
        fill(page, prompt="w" * 300, num_inference_steps=1)
        generate(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
        assert page.evaluate(background) != light


@pytest.mark.slow
def test_an_edit_model_takes_pictures_and_a_mask(page, checkpoint, tmp_path):
    files = [tmp_path / name for name in ('it\'s "a";type=x,\\.png', "b.png", "mask.png")]
    for seed, file in enumerate(files):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 256, 3), np.uint8)).save(file)
    defaults = json.dumps({"input_resolution": 64, "num_inference_steps": 2})
    with Server(checkpoint("qwen-edit-2511"), "--enforce-eager", "--default-sampling-params", defaults) as server:
        page.goto(server.url)
        expect(page.locator("[name=num_inference_steps]")).to_have_value("2")
        page.set_input_files("#pictures", files[:2])
        page.set_input_files("#mask", files[2])
        expect(page.locator("#inputs img")).to_have_count(2)
        fill(page, prompt=AWKWARD, seed=3)
        made = pixels(generate(page))
        assert made.shape == (32, 128, 3)  # the input's shape
        assert (pixels(run_command(page, tmp_path)) == made).all()


@pytest.mark.slow
def test_a_video_plays_and_a_cancelled_job_is_deleted(page, checkpoint, tmp_path):
    with Server(checkpoint("wan21"), "--enforce-eager", "--video-store", tmp_path / "store") as server:
        page.goto(server.url)
        expect(page.locator("[name=num_frames]")).to_have_value("81")
        fill(page, prompt="a boat", width=96, height=64, num_frames=9, num_inference_steps=2, seed=1)
        made = frames(generate(page))
        assert made.shape == (9, 64, 96, 3)
        wait_until(lambda: page.locator("video").evaluate("video => video.currentTime > 0 && video.videoWidth") == 96)
        assert (frames(run_command(page, tmp_path)) == made).all()
        with server.paused():
            page.click("#generate")
            wait_until(server.open_requests)
            page.click("#cancel")
            expect(page.locator("#status")).to_have_text("Cancelled")
        assert [job["status"] for job in server.http.get("/v1/videos").json()["data"]] == ["completed"]
    expect(page.locator("#replicas")).to_have_text("The server does not answer")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("flux1", {"strength", "guidance_scale", "true_cfg_scale", "negative_prompt"}),
        ("flux2-distilled", {"strength", "guidance_scale"}),
        ("hunyuan", {"strength", "guidance_scale"}),
        ("sdxl", {"strength", "guidance_scale", "negative_prompt"}),
    ],
)
def test_the_form_has_the_settings_that_the_model_takes(family, settings, checkpoint):
    model = open_model(config := build_config(model=checkpoint(family)))
    form = describe_form(model, Intake(model, config).defaults)
    assert form["defaults"].keys() == {"width", "height", "num_inference_steps"} | settings
