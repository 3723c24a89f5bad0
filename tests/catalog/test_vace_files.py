"""A lone file of Wan VACE is known from Wan's other models by its keys, and from its relatives by its name."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from impasto.catalog.model import open_model
from impasto.catalog.single_file import with_base_model
from impasto.config.build import build_config
from impasto.errors import CheckpointError


def saved(path, blocks, is_vace):
    keys = ["head.modulation", *(f"blocks.{index}.modulation" for index in range(blocks))]
    keys += ["vace_patch_embedding.bias", "vace_blocks.0.after_proj.bias"] if is_vace else []
    weights = {key: np.zeros(2, np.float16) for key in keys}
    save_file(weights | {"patch_embedding.weight": np.zeros((2, 16, 1, 2, 2), np.float16)}, path)
    return path


@pytest.mark.parametrize(
    ("name", "blocks", "is_vace", "base"),
    [
        ("wan2.1_vace_1.3B_fp16", 30, True, "Wan-AI/Wan2.1-VACE-1.3B-diffusers"),
        ("mine", 30, True, "Wan-AI/Wan2.1-VACE-1.3B-diffusers"),
        ("wan2.1_vace_14B_fp16", 40, True, "Wan-AI/Wan2.1-VACE-14B-diffusers"),
        ("Wan2.1_14B_VACE-Q4_K_M", 40, True, "Wan-AI/Wan2.1-VACE-14B-diffusers"),
        ("wan2.1_t2v_14B_fp16", 40, False, "Wan-AI/Wan2.1-T2V-14B-Diffusers"),
    ],
)
def test_a_file_finds_its_base(name, blocks, is_vace, base, tmp_path):
    file = saved(tmp_path / f"{name}.safetensors", blocks, is_vace)
    assert with_base_model(build_config(model=file)).model == base


def test_wan_22_s_is_two_files(tmp_path):
    high, low = (
        saved(tmp_path / f"wan2.2_fun_vace_{level}_noise_14B_fp8_scaled.safetensors", 40, True)
        for level in ("high", "low")
    )
    with pytest.raises(CheckpointError, match="add the low-noise one"):
        with_base_model(build_config(model=high))
    config = with_base_model(build_config(model=high, component_paths=dict(transformer_2=low)))
    assert config.model == "linoyts/Wan2.2-VACE-Fun-14B-diffusers"


@pytest.mark.parametrize(("base", "other"), [("wan21", "wan-vace"), ("wan-vace", "wan21")])
def test_the_weights_of_the_one_do_not_pass_for_the_other(base, other, checkpoint, tmp_path):
    file = saved(tmp_path / "mine.safetensors", 2 if base == "wan21" else 3, other == "wan-vace")
    with pytest.raises(CheckpointError, match="vace_layers is"):
        open_model(build_config(model=checkpoint(base), transformer_weights_path=file))
