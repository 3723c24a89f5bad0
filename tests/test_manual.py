"""The guide and the first recipes, followed word for word. The other recipes are among the tests of their features."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.support.loras import random_lora, save_lora
from tests.support.recipes import follow, section
from tests.support.stock import assert_same_picture, decode_clip
from training.shapes import Scene, recognise

pytestmark = pytest.mark.slow

GUIDES_MODEL = "Tongyi-MAI/Z-Image-Turbo"


def pixels(path):
    return np.asarray(Image.open(path))


def tiny(folder, defaults):
    """The words that stand for a real model's id."""
    return f"{folder} --dtype float32 --enforce-eager --default-sampling-params '{json.dumps(defaults)}'"


def test_the_guides_first_picture_is_the_same_on_two_devices(tmp_path):
    assert "Serving demo at http://127.0.0.1:" in follow(section("guide.md", "Your first picture"), tmp_path)
    assert recognise(pixels(tmp_path / "circle.png")) == Scene("circle", "red", "white")
    assert recognise(pixels(tmp_path / "square.png")) == Scene("square", "blue", "yellow")
    printed = follow(section("guide.md", "Several GPUs", {GUIDES_MODEL: "demo"}), tmp_path)
    assert "Replica 0 is ready on cpu devices 0,1" in printed
    assert_same_picture(pixels(tmp_path / "split.png"), pixels(tmp_path / "square.png"))
    assert "\nimpasto serve demo" in printed  # the planner's choice


def test_the_guides_own_model_is_served_and_checked(tmp_path):
    assert "Defaults: " in follow(section("guide.md", "Your own model", {GUIDES_MODEL: "demo"}), tmp_path)


def test_the_guides_production_server(tmp_path):
    assert '{"status":"ready"' in follow(section("guide.md", "Production", {"0.0.0.0": "127.0.0.1"}), tmp_path)
    assert pixels(tmp_path / "ring.png").shape == (128, 128, 3)


def test_the_recipe_for_openais_sdk(tmp_path):
    follow(section("recipes.md", "Call the server with OpenAI's SDK"), tmp_path)
    for name in ("circle-1.png", "circle-2.png"):
        assert recognise(pixels(tmp_path / name)) == Scene("circle", "red", "white")


def test_the_recipe_for_python(tmp_path):
    follow(section("recipes.md", "Make pictures in Python"), tmp_path)
    assert recognise(pixels(tmp_path / "ring.png")) == Scene("ring", "blue", "yellow")
    assert recognise(pixels(tmp_path / "cross.png")) == Scene("cross", "red", "black")


def test_the_recipe_for_strength_and_a_mask(tmp_path):
    follow(section("recipes.md", "Change a picture, or a part of it"), tmp_path)
    assert recognise(pixels(tmp_path / "blue.png")) == Scene("circle", "blue", "white")
    change = np.abs(pixels(tmp_path / "half.png").astype(int) - pixels(tmp_path / "circle.png"))
    assert change[:, :64].mean() < 5 < change[:, 64:].mean()


def test_the_recipe_for_a_lora(checkpoint, stock, tmp_path):
    save_lora(random_lora(stock("qwen-image").pipe), tmp_path / "styles/ink.safetensors")
    small = dict(width=48, height=32, num_inference_steps=2)
    follow(section("recipes.md", "Add a LoRA", {"Qwen/Qwen-Image": tiny(checkpoint("qwen-image"), small)}), tmp_path)
    assert_same_picture(pixels(tmp_path / "served.png"), pixels(tmp_path / "inked.png"))
    plain = stock("qwen-image").pixels(prompt="a lighthouse", seed=1, **small)
    assert np.abs(pixels(tmp_path / "inked.png").astype(int) - plain).max() > 1


def test_the_recipe_for_a_video(checkpoint, tmp_path):
    model = tiny(checkpoint("wan22-5b"), dict(num_inference_steps=2)) + " --video-store videos"
    ours = {"Wan-AI/Wan2.2-TI2V-5B-Diffusers": model, "1280x704": "96x64"}
    assert "completed\n" in follow(section("recipes.md", "Make a video", ours), tmp_path)
    frames, _ = decode_clip((tmp_path / "boat.mp4").read_bytes())
    assert frames.shape[1:] == (64, 96, 3)


def test_the_recipe_for_choosing_a_layout(tmp_path):
    assert "\nimpasto serve demo" in follow(section("recipes.md", "Choose a layout"), tmp_path)
    runs = json.loads((tmp_path / "sweep.json").read_text())
    assert [(run["num_replicas"], run["num_devices"], run["completed_requests"]) for run in runs] == [
        (2, 2, 8),
        (1, 2, 8),
    ]
    assert Image.open(tmp_path / "sweep.png").format == "PNG"
