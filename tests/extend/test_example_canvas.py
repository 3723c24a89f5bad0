"""The package in examples/bria_family starts from a picture with no line of its own."""

import numpy as np
import pytest
import torch

from impasto.models.joint import pack
from tests.extend.test_example_family import SMALL, bria, with_example  # noqa: F401
from tests.support.canvases import normalised_mean, pixels_at, sample_mask, steered
from tests.support.requests import as_file, sample_picture
from tests.support.server import Server
from tests.support.stock import Stock, assert_same_picture, decode_picture


@pytest.mark.slow
def test_it_takes_a_strength_and_a_mask(bria, with_example):  # noqa: F811
    size = SMALL["width"], SMALL["height"]
    picture = sample_picture(3, size)
    mask = sample_mask(size)
    with Server(bria, "--dtype=float32", "--enforce-eager", env=with_example) as server:
        fields = dict(SMALL, seed=1, strength=0.5)
        answer = server.openai.images.edit(
            prompt="a cat", image=as_file(picture), mask=as_file(mask), extra_body=fields
        )
    stock = Stock(bria)
    canvas = normalised_mean(stock.pipe.vae, pixels_at(picture, size))
    may_change = torch.tensor(np.array(mask))[::8, ::8].expand_as(canvas) / 255
    with steered(stock.pipe.scheduler, pack(canvas), 2, pack(may_change)):
        assert_same_picture(decode_picture(answer.data[0].b64_json), stock.pixels("a cat", 1, **SMALL))
