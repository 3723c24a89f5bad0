"""The packaged demo model."""

import random
from itertools import product

import numpy as np
import pytest

from impasto.catalog.model import DEMO_FOLDER
from tests.support.rank import Rank
from tests.support.stock import Stock, assert_same_picture
from training import train
from training.shapes import COLOURS, SHAPES, Scene, draw, random_scene, recognise


@pytest.fixture(scope="module")
def demo():
    return Rank("demo")


def test_it_is_small(demo):
    assert sum(path.stat().st_size for path in DEMO_FOLDER.rglob("*")) <= 15_000_000
    assert 1_000_000 < demo.model.parameters < 10_000_000


def test_it_is_an_ordinary_qwen_image_checkpoint(demo):
    prompt = "a red circle on a white background"
    picture = demo.one(prompt, seed=0)
    assert_same_picture(picture, Stock(DEMO_FOLDER).pixels(prompt, 0, **demo.model.card))
    assert recognise(picture) == Scene("circle", "red", "white")


@pytest.mark.slow
def test_nine_pictures_in_ten_show_their_prompt(demo):
    rng = random.Random(0)
    scenes = [
        Scene(shape, colour, rng.choice(sorted(COLOURS.keys() - {colour})))
        for shape, colour in product(SHAPES, COLOURS)
    ]
    pictures = demo.run([dict(prompt=scene.prompt(), seed=seed) for seed, scene in enumerate(scenes)])
    assert np.mean([recognise(picture) == scene for picture, scene in zip(pictures, scenes, strict=True)]) >= 0.9


def test_the_pixel_rule_knows_true_drawings_and_rejects_others():
    rng = random.Random(0)
    for scene in [random_scene(rng) for _ in range(50)]:
        picture = draw(scene, 128, 128, rng)
        assert recognise(picture) == scene
        assert recognise(np.concatenate([picture[:, ::2], picture[:, ::2]], axis=1)) is None  # two of them
    assert recognise(np.full((128, 128, 3), 245)) is None
    assert recognise(np.random.default_rng(0).integers(0, 256, (128, 128, 3))) is None


@pytest.mark.slow
def test_the_training_script_writes_a_checkpoint_that_serves(tmp_path):
    train.train(tmp_path, vae_steps=2, word_steps=2, outline_steps=2)
    assert Rank(tmp_path).one("a ring", seed=0, height=32, width=32, num_inference_steps=2).shape == (32, 32, 3)
    assert not [path for path in tmp_path.rglob("*.json") if str(tmp_path) in path.read_text()]
