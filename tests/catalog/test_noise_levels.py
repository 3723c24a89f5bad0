"""Which of Wan 2.2's transformers an adapter goes to."""

from pathlib import Path

import pytest

from impasto.catalog.lora import lora_in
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
        "ink_LOW/epoch10",
        "ink_LOW/ink",
        "low_noise/epoch20/adapter_model",
        "low_noise/20250801_12-00-00/epoch20/adapter_model",
        "ink_low/adapter_model",
        "ink_low/checkpoint-500/pytorch_lora_weights",
        "wan22_t2vlow",
        "ink_ln_e50",
        "pixel_LoNoise",
        "ink_low_LoRA",
        "Wan2_2-T2V-A14B-LOW_fp8_e4m3fn_scaled_KJ",
    ],
    "high": ["flow_noise_HIGH", "HighNoise", "low_poly_high_noise", "low_poly_HIGH", "low_noise/ink_high"],
    "unclear": [
        "low_poly",
        "LOW_POLY",
        "ink_L",
        "flow_noise",
        "high_noise_and_low_noise",
        "ink_low_strength",
        "inklow",
    ],
    "unsaid": [
        "ink",
        "slow_motion",
        "yellow",
        "high_quality",
        "lowpoly",
        "SDXL_LoRA",
        "low_poly/ink",
        "halo_noise",
        "lo_fi",
        "low_noise/styles/ink",
        "vram_low/ink/adapter_model",
    ],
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


@pytest.fixture
def started(checkpoint, tmp_path, caplog):
    """Whether each file goes to the second transformer, when Wan 2.2 starts with these paths."""
    caplog.set_level("INFO", "impasto")
    for name in ("ink", "x_LOW", "x_HIGH", "style_LOW/ink", "pair/high", "pair/low", "low_noise/1/epoch1"):
        save_lora(kohya_lora({"transformer.a": (2, 2)}), tmp_path / f"{name}.safetensors")

    def start(*names, **settings):
        caplog.clear()
        paths = [tmp_path / name if (tmp_path / name).is_dir() else tmp_path / f"{name}.safetensors" for name in names]
        model = open_model(build_config(model=checkpoint("wan22"), lora_path=paths, **settings), weights=False)
        return [file.for_second for lora in model.loras for file in lora.files]

    return start


def test_the_log_says_where_each_adapter_goes(started, caplog):
    assert started("style_LOW", "ink") == [True, False]
    assert "style_LOW/ink.safetensors' goes to the low-noise transformer_2" in caplog.text
    assert "/ink.safetensors' goes to the high-noise transformer" in caplog.text


def test_distill_keeps_its_order_and_warns_if_the_names_disagree(started, caplog):
    assert started("x_HIGH", "x_LOW", lora_backend="distill") == [False, True]
    assert "by its name" not in caplog.text
    assert started("x_LOW", "x_HIGH", lora_backend="distill") == [False, True]
    assert caplog.text.count("give the high-noise adapter first") == 2


@pytest.mark.parametrize(("absent", "own", "other"), [("transformer", "LOW", "HIGH"), ("transformer_2", "HIGH", "LOW")])
def test_a_lone_transformer_takes_every_adapter(absent, own, other, started, caplog):
    settings, is_second = dict(component_paths={absent: "none"}), absent == "transformer"
    assert started("ink", f"x_{own}", **settings) == [is_second] * 2
    assert "but this model has only" not in caplog.text
    assert started(f"x_{other}", "pair", **settings) == [is_second] * 2
    assert "applied there all the same" in caplog.text
    assert f"its {other.lower()}-noise file is not read" in caplog.text


@pytest.mark.usefixtures("started")
def test_no_folder_above_the_lora_dir_is_read(checkpoint, tmp_path):
    wan = open_model(build_config(model=checkpoint("wan22")), weights=False).checkpoint
    assert lora_in(tmp_path, "low_noise/1", wan).files[0].for_second
    assert not lora_in(tmp_path / "low_noise/1", "epoch1", wan).files[0].for_second
