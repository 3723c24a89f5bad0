"""The playground with the demo model, and `/docs`."""

import json
import random
import subprocess

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.keys import Keys

from tests.server.playground.page import AWKWARD, KEY, pixels
from tests.support.requests import sample_picture
from tests.support.server import wait_until
from tests.support.stock import assert_same_picture, decode_picture


@pytest.fixture
def page(page, demo):
    page.visit(demo)
    return page


def test_only_the_pages_files_are_public(demo):
    stranger = {"Authorization": ""}
    assert "default-src 'none'" in demo.http.get("/", headers=stranger).headers["Content-Security-Policy"]
    for path in ("/playground/model", "/playground/models", "/playground/routes.py", "/playground/"):
        assert demo.http.get(path, headers=stranger).status_code == 401


def test_a_picture_comes_with_progress_and_previews_and_can_be_made_again(page):
    page.run("""
        window.seen = [];
        new MutationObserver((changes) => {
            for (const change of changes) for (const node of change.addedNodes) seen.push(node.alt ?? node.data);
        }).observe(document.getElementById("main"), { childList: true, subtree: true });
    """)
    page.fill(num_inference_steps=4)
    page.press(Keys.CONTROL, Keys.ENTER)
    first = pixels(page.result())
    seen = [text for text in page.run("return seen") if text]
    assert "Preview" in seen
    assert any(text.startswith("Step") and text.endswith("of 4") for text in seen)
    assert (pixels(page.run_command()) == first).all()

    page.fill(prompt="a blue ring", num_inference_steps=1)
    assert (pixels(page.generate()) != first).any()
    page.click("#gallery button:last-child")
    page.click("#reuse")
    assert (pixels(page.generate()) == first).all()


@pytest.mark.slow
def test_the_servers_refusal_stands_beside_its_field_in_the_pages_words_until_it_is_mended(page):
    page.select("#sample_solver", "heun")
    page.fill(num_inference_steps=200)
    assert page.refusals()["num_inference_steps-error"].startswith("Steps: 200 steps of heun count as 399")
    page.select("#sample_solver", "euler")
    assert (page.errors(), page.text("#status")) == ({}, "")


@pytest.mark.slow
def test_each_of_several_pictures_has_its_own_seed_and_command(page):
    first = 2**62 + 1  # too large for JavaScript's numbers
    page.fill(n=4, seed=first, num_inference_steps=2)
    page.generate()
    made = []
    for index in range(4):
        page.click(f"#gallery button:nth-child({index + 1})")
        assert f"seed {first + index} " in page.text("#facts")
        made.append(pixels(page.result()))
    assert len({each.tobytes() for each in made}) == 4
    assert_same_picture(pixels(page.run_command()), made[3])
    page.click("#reuse")
    assert_same_picture(pixels(page.generate()), made[3])
    assert len(page.all("#gallery button")) == 5


@pytest.mark.slow
def test_bad_values_get_a_message_beside_their_field_which_goes_when_they_are_mended(page):
    cases = [
        ("prompt", " ", "Describe what to make."),
        ("width", "abc", "Width must be a whole number."),
        ("width", "0", "Width must be at least 16."),
        ("height", "100", "Height must be a multiple of 16, such as 96 or 112."),
        ("true_cfg_scale", "2,5", "Guidance (CFG) must be a number, with a point for decimals, as in 0.5."),
        ("num_inference_steps", "201", "Steps must be at most 200."),
        ("n", "1.5", "Count must be a whole number."),
        ("seed", "0x10", "Seed must be a whole number."),
        ("strength", "0", "Strength must be above 0."),
        ("strength", "0.5", "Strength needs a file under Input images."),
        ("other", "[1]", 'Other settings must be a JSON object, such as {"flow_shift": 3}.'),
        ("other", '{"size": "64x64"}', "The page sets size itself, so leave it out here."),
    ]
    for name, bad, message in cases:
        good = page.value(f"#{name}")
        page.fill(**{name: bad})
        assert page.refusals() == {f"{name}-error": message}
        assert page.driver.switch_to.active_element.get_property("id") == name
        assert page.is_in_reach(f"#{name}-error")
        assert page.text("#curl") == ""
        page.fill(**{name: good})
        assert page.errors() == {}
    assert not page.all("#gallery button")

    page.fill(other='{"nonsense": 1}')
    assert page.refusals().keys() == {"other-error"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", b"words"), ("a.png", b"words"), ("b.png", b"\x89PNG\r\n\x1a\n")]
)
def test_a_file_that_is_no_picture_is_refused_when_it_is_chosen(name, content, page, tmp_path):
    (tmp_path / name).write_bytes(content)
    page.choose_files("#image", tmp_path / name)
    assert page.wait(page.errors)["image-error"].startswith(f"{name} is not a PNG, JPEG")
    assert page.files("image") == []
    sample_picture().save(tmp_path / "good.tiff")  # which neither browser shows
    page.add("image", tmp_path / "good.tiff")
    assert page.errors() == {}


@pytest.mark.slow
def test_the_page_says_that_the_demo_knows_one_size(page):
    assert "128x128 only" in page.text("#prompt-hint")
    assert page.text("#width-hint") == ""
    page.fill(width=256)
    assert "128x128 only" in page.visible("#width-hint").text


@pytest.mark.slow
def test_the_key_lasts_for_the_tab_and_the_right_one_ends_the_message(page):
    page.reload()
    page.visible("#prompt")
    assert KEY not in page.driver.page_source
    page.run("sessionStorage.clear()")
    page.reload()
    page.type("#key", "неверный" + Keys.ENTER)
    page.wait_for_text("#key-error", "does not accept")
    assert not page.find("main").is_displayed()
    page.type("#key", KEY + Keys.ENTER)
    page.visible("#prompt")
    assert page.errors() == {}


@pytest.mark.slow
def test_text_stays_text_and_the_command_makes_the_same_picture(page):
    page.fill(prompt=AWKWARD, negative_prompt=AWKWARD, num_inference_steps=2)
    made = pixels(page.generate())
    assert page.text("#title") == AWKWARD
    assert (pixels(page.run_command()) == made).all()


@pytest.mark.slow
def test_any_prompt_passes_through_the_shell_unchanged(page, tmp_path):
    rng = random.Random(0)
    for _ in range(20):
        page.fill(prompt=(prompt := "".join(rng.choices("'\"\\$`!\n ;&|(){}*#a猫", k=12))))
        script = 'curl() { for last; do :; done; printf %s "$last"; }\n' + page.text("#curl")
        assert json.loads(subprocess.check_output(["sh", "-c", script], cwd=tmp_path))["prompt"] == prompt


@pytest.mark.slow
def test_the_servers_warning_is_shown_with_the_result(page):
    page.fill(negative_prompt="blue", true_cfg_scale=1, num_inference_steps=1)
    page.generate()
    assert page.text("#warning") == "Negative prompt has no effect, since guidance is off at Guidance (CFG)=1"


@pytest.mark.slow
def test_cancel_stops_the_work_and_the_replica_shows_it(page, demo):
    page.fill(num_inference_steps=200, width=512, height=512)
    page.click("#generate")
    page.wait_for_text("#replicas", "Replica 0 · ready · 1 running")
    page.press(Keys.ESCAPE)
    page.wait_for_text("#status", "Cancelled")
    page.wait(lambda: page.text("#replicas") == "Replica 0 · ready")
    assert demo.open_requests() == len(page.all("#gallery button")) == 0


@pytest.mark.slow
def test_a_lost_connection_is_not_called_a_failure(page, demo):
    with demo.paused():
        page.click("#generate")
        wait_until(demo.open_requests)
        with page.relay.cut():
            page.wait_for_text("#status", "No answer")
            page.wait_for_text("#replicas", "The server does not answer")
    wait_until(lambda: not demo.open_requests())


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1280, 800), (390, 664), (320, 568)], ids=["laptop", "phone", "small"])
def test_the_controls_stay_in_reach(size, page, demo):
    page.resize(*size)
    page.fill(prompt="w" * 300, num_inference_steps=1)
    assert page.is_in_reach("#generate")
    with demo.paused():
        page.click("#generate")
        page.wait(lambda: page.is_in_reach("#progress"))
        assert all(map(page.is_in_reach, ["#generate", "#cancel", "#status", "#stage"]))
    page.result()
    page.run("for (const each of document.querySelectorAll('*')) each.scrollTop = 1e6")
    assert all(map(page.is_in_reach, ["#generate", "#copy", "#curl"]))
    assert page.run("return document.documentElement.scrollWidth") <= size[0]
    page.click("#copy")
    page.wait_for_text("#copy", "Copied")


@pytest.mark.slow
def test_every_control_has_a_name_and_the_tab_key_reaches_it(page):
    controls = [each for each in page.all("main :is(input, select, textarea, button):enabled") if each.is_displayed()]
    assert all(each.accessible_name for each in controls)
    page.run("arguments[0].focus()", controls[0])
    for each in controls:
        assert page.driver.switch_to.active_element == each
        ActionChains(page.driver).send_keys(Keys.TAB).perform()


@pytest.mark.slow
def test_it_follows_the_dark_scheme(browsers, demo):
    chromium = browsers("chromium")  # Firefox has no command to change the scheme
    chromium.open(demo.url)
    colours = set()
    for scheme in ("dark", "light"):
        features = [dict(name="prefers-color-scheme", value=scheme)]
        chromium.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", dict(features=features))
        colours.add(chromium.find("body").value_of_css_property("background-color"))
    assert len(colours) == 2


@pytest.mark.slow
def test_an_upload_form_on_the_docs_page_sends_only_what_was_given(page, tmp_path):
    sample_picture().save(tmp_path / "a.png")
    page.open(f"{page.relay.url}/docs")
    page.type("#key", KEY + Keys.ENTER)
    page.click("[data-path='/v1/images/edits']")
    page.click(".try-out__btn")
    page.type("[data-property-name=size] input", "64x64")
    page.choose_files("[data-property-name=image] input[type=file]", tmp_path / "a.png")
    page.run("""
        const send = fetch;
        window.fetch = async (address, request) => {
            window.sent = [...request.body.keys()];
            const response = await send(address, request);
            window.answer = await response.clone().json();
            return response;
        };
    """)
    page.click(".execute")
    answer = page.wait(lambda: page.run("return window.answer"))
    assert set(page.run("return sent")) == {"prompt", "size", "image"}
    assert decode_picture(answer["data"][0]["b64_json"]).shape == (64, 64, 3)
    assert page.find("[data-property-name=extra_params] input").get_property("type") == "text"
    assert "By default 128" in page.find("[data-property-name=width]").text
