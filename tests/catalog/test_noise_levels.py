"""Which of Wan 2.2's transformers an adapter goes to."""

from pathlib import Path

import pytest

from impasto.catalog.model import open_model
from impasto.catalog.noise_levels import noise_level
from impasto.config.build import build_config
from impasto.errors import ConfigError
from tests.support.loras import kohya_lora, save_lora

NAMES = {
    "low": [
        "x_LOW_fp16",
        "low_noise_model",
        "styleLowNoise",
        "inklownoise",
        "high_heels_low_noise",
        "Wan2.2-Lightning_I2V-A14B-4steps-lora_LOW_fp16",
        "ink-low-e50",
        "Wan22_LOW_Ink",
        "high_five_low_v2",
        "ink_low_noise/adapter_model",
        "low/ink",
    ],
    "high": ["flow_noise_HIGH", "HighNoise", "low_poly_high_noise", "low_poly_HIGH", "low_noise/ink_high"],
    "unclear": ["low_poly", "LOW_POLY", "ink_L", "flow_noise", "high_noise_and_low_noise", "ink_low_strength"],
    "unsaid": ["ink", "slow_motion", "yellow", "high_quality", "lowpoly", "SDXL_LoRA", "low_poly/ink"],
}


@pytest.mark.parametrize("level", NAMES)
def test_what_a_name_says(level):
    assert {name: noise_level(Path(f"{name}.safetensors")) for name in NAMES[level]} == dict.fromkeys(
        NAMES[level], level
    )


def test_the_user_is_asked_only_if_nothing_else_tells(checkpoint, tmp_path):
    def goes_to_second(names, family="wan22", prefix="transformer", **settings):
        paths = [save_lora(kohya_lora({f"{prefix}.a": (2, 2)}), tmp_path / f"{name}.safetensors") for name in names]
        model = open_model(build_config(model=checkpoint(family), lora_path=paths, **settings), weights=False)
        return [lora.files[0].for_second for lora in model.loras]

    assert goes_to_second(["x_LOW_fp16", "flow_noise_HIGH", "ink"]) == [True, False, False]
    with pytest.raises(ConfigError, match=r"which of this model's two transformers .* high_noise or low_noise"):
        goes_to_second(["low_poly"])
    assert goes_to_second(["low_poly", "low_poly_2"], lora_backend="distill") == [False, True]
    assert goes_to_second(["low_poly"], prefix="transformer_2") == [False]  # its keys say so
    assert goes_to_second(["low_poly", "x_LOW"], family="wan21") == [False, False]
