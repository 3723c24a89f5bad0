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


@pytest.mark.parametrize(
    ("family", "name", "most", "beyond"),
    [
        ("wan21", "num_inference_steps", 1000, 1001),
        ("wan21", "num_frames", 1025, 1029),
        ("wan21", "num_outputs_per_prompt", 256, 257),
        ("wan21", "negative_prompt", "x" * 32_000, "x" * 32_001),
        ("wan21", "width", 16_368, 16_384),
        ("wan21", "guidance_scale", 1000, 1001),
        ("wan21", "flow_shift", 100, 101),
        ("wan21", "flow_shift", 0.01, 0.009),
        ("ltx2", "motion_speed", 100, 101),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_ceiling_holds_in_python(family, name, most, beyond, checkpoint):
    config = build_config(model=checkpoint(family))
    intake = Intake(open_model(config), config)
    assert intake.jobs("id", build_request("a cat", {name: most}))
    with pytest.raises(RequestError) as refusal:
        intake.jobs("id", build_request("a cat", {name: beyond}))
    assert refusal.value.param == name
