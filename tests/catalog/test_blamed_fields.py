"""A refusal names the field that is to blame, as the client spelled it."""

import pytest

from impasto.api.params import build_request
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.engine.intake import Intake
from impasto.errors import RequestError
from tests.support.requests import sample_picture


@pytest.mark.parametrize(
    ("family", "options", "param"),
    [
        ("wan21", dict(num_inference_steps=0), "num_inference_steps"),
        ("wan21", dict(flow_shfit=3), "flow_shfit"),
        ("wan21", dict(true_cfg_scale=4), "true_cfg_scale"),
        ("wan21", dict(seconds=1000), "seconds"),
        ("wan21", dict(height=100), "height"),
        ("wan21", dict(width=8000, height=8000), "size"),
        ("wan21", dict(boundary_ratio=0.5), "boundary_ratio"),
        ("wan21", dict(image=sample_picture()), "image"),
        ("wan21", dict(lora="ink"), "lora"),
        ("wan21", dict(lora_scale=2), "lora_scale"),
        ("wan21", dict(seed=2**70), "seed"),
        ("wan21", dict(slo_ms=-1), "slo_ms"),
        ("ltx2", dict(fps=0), "fps"),
        ("ltx2", dict(frame_rate=0), "frame_rate"),
    ],
)
def test_a_refusal_has_its_param(family, options, param, checkpoint):
    config = build_config(model=checkpoint(family))
    with pytest.raises(RequestError) as refusal:
        Intake(open_model(config), config).jobs("id", build_request("a cat", options))
    assert refusal.value.param == param
