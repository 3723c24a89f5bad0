"""A stock pipeline starts only if its files and its layers match."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto.catalog.checkpoint import Checkpoint
from impasto.errors import CheckpointError
from impasto.worker.stock_components import load_models

UNET, ENCODER = "unet/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"


@pytest.fixture
def load_changed(checkpoint, tmp_path):
    """Loads the tiny SDXL after `change` has remade the tensors of one file."""

    def load(name, change):
        folder = shutil.copytree(checkpoint("sdxl"), tmp_path / "model")
        save_file(change({key: value.clone() for key, value in load_file(folder / name).items()}), folder / name)
        return load_models(Checkpoint(folder), torch.float32)

    return load


@pytest.mark.parametrize("name", [UNET, ENCODER])
def test_a_scale_that_no_layer_takes_is_refused(name, load_changed):
    def with_scale(tensors):
        weight = next(key for key in tensors if key.endswith(("to_q.weight", "q_proj.weight")))
        return tensors | {weight: tensors[weight].to(torch.float8_e4m3fn), f"{weight}_scale": torch.tensor(2.0)}

    with pytest.raises(CheckpointError, match=r"holds the tensor '.*weight_scale'.* use the unquantized checkpoint"):
        load_changed(name, with_scale)


@pytest.mark.parametrize(("name", "lost"), [(UNET, "conv_in.bias"), (ENCODER, "final_layer_norm.bias")])
def test_a_missing_weight_is_refused(name, lost, load_changed):
    with pytest.raises(CheckpointError, match=f"lacks the tensor '.*{lost}'"):
        load_changed(name, lambda tensors: {key: value for key, value in tensors.items() if not key.endswith(lost)})


def test_unneeded_tensors_are_allowed(load_changed, stock):
    spare = {"text_model.embeddings.position_ids": torch.arange(77)[None], "text_projection.weight": torch.ones(2, 2)}
    encoder = load_changed(ENCODER, lambda tensors: tensors | spare)["text_encoder"]
    torch.testing.assert_close(encoder.state_dict(), stock("sdxl").pipe.text_encoder.state_dict())


def test_a_weight_variant_is_found(checkpoint, stock, tmp_path):
    folder = shutil.copytree(checkpoint("sdxl"), tmp_path / "model")
    for name in (UNET, ENCODER):
        (folder / name).rename(folder / name.replace(".safetensors", ".fp16.safetensors"))
    unet = load_models(Checkpoint(folder), torch.float32)["unet"]
    torch.testing.assert_close(unet.state_dict(), stock("sdxl").pipe.unet.state_dict())


def test_deprecated_attention_names_are_read(load_changed, stock):
    def renamed(tensors):
        return {key.replace("to_q", "query").replace("to_out.0", "proj_attn"): value for key, value in tensors.items()}

    vae = load_changed("vae/diffusion_pytorch_model.safetensors", renamed)["vae"]
    torch.testing.assert_close(vae.state_dict(), stock("sdxl").pipe.vae.state_dict())
