"""Alphas that are not used, and adapters that fit only a text encoder."""

import json

import pytest
import torch
from safetensors.torch import save_file

from impasto.catalog.lora import LoraFile, fingerprint_of
from impasto.errors import CheckpointError
from impasto.weights.lora_formats import AdapterError, read_adapter
from tests.support.loras import kohya_lora, random_lora, save_lora
from tests.support.rank import Rank

RANK_4 = {"a.lora_A.weight": torch.ones(4, 2), "a.lora_B.weight": torch.ones(2, 4)}


def read(folder, weights, metadata=None, name="pytorch_lora_weights"):
    """One value of the difference, and the warnings."""
    save_file(weights, path := folder / f"{name}.safetensors", metadata)
    (entry,), warnings = read_adapter(LoraFile(path, 0, fingerprint_of(path)), ["transformer"])
    return entry.difference.matrix()[0, 0].item(), warnings


@pytest.mark.parametrize(
    ("config", "followed"),
    [(dict(lora_alpha=8), 8), (dict(lora_alpha=4), 4), (dict(use_rslora=True), 8), (dict(alpha_pattern={"a": 2}), 2)],
)
def test_a_config_that_is_not_read_is_warned_of_if_it_matters(config, followed, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps(dict(r=4) | config))
    value, warnings = read(tmp_path, RANK_4)
    assert value == 4
    assert ["rename the weights to adapter_model" in each for each in warnings] == [True] * (followed != 4)
    assert read(tmp_path, RANK_4, name="adapter_model") == (followed, [])


def test_kohyas_alpha_in_the_metadata_is_warned_of_if_it_matters(tmp_path):
    value, (warning,) = read(tmp_path, RANK_4, {"ss_network_alpha": "2"})
    assert value == 4
    assert "ss_network_alpha='2'" in warning
    for alpha in ("4.0", "None"):
        assert read(tmp_path, RANK_4, {"ss_network_alpha": alpha}) == (4, [])
    assert read(tmp_path, RANK_4 | {"a.alpha": torch.tensor(1.0)}, {"ss_network_alpha": "2"}) == (1, [])


def test_an_infinite_alpha_is_refused_only_where_it_is_used(tmp_path):
    alpha = {"a.alpha": torch.tensor(1e10).half()}
    assert read(tmp_path, {"a.lokr_w1": torch.ones(2, 2), "a.lokr_w2": torch.ones(2, 2)} | alpha) == (1, [])
    with pytest.raises(AdapterError, match="an alpha for 'a' that is not finite"):
        read(tmp_path, RANK_4 | alpha)


def test_an_adapter_that_fits_only_the_text_encoder_is_for_another_model(checkpoint, stock, tmp_path):
    clip = random_lora(stock("flux1").pipe, ["text_encoder"])
    save_lora(clip, own := tmp_path / "clip.safetensors")
    save_lora(
        clip | kohya_lora({"lora_unet_mid_block_attentions_0_proj_in": (4, 4)}), sd := tmp_path / "sd.safetensors"
    )
    assert Rank(checkpoint("flux1"), lora_path=[own]).model.loras
    with pytest.raises(CheckpointError, match="matches no layer of this model's transformer"):
        Rank(checkpoint("flux1"), lora_path=[sd])
