import json
from math import prod

import diffusers
import pytest
import transformers

from benchmarks.random_z_image import MODEL, configs_of, released_shapes
from tests.support.published import FOLDER


@pytest.mark.parametrize(
    ("component", "kind", "item_bytes"),
    [("transformer", diffusers.ZImageTransformer2DModel, 4), ("text_encoder", transformers.Qwen3ForCausalLM, 2)],
)
def test_the_random_model_has_as_many_weights_as_the_released_files(component, kind, item_bytes):
    shapes = released_shapes(component, kind, configs_of(layers=None)[component])
    listed = json.loads((FOLDER / MODEL / component / "keys.json").read_text())
    assert item_bytes * sum(map(prod, shapes.values())) == listed["total_size"]
