"""Builds MiniMax-H3's networks in the form that their files have."""

from typing import Any

import diffusers
import torch
from torch import nn

from impasto.catalog.checkpoint import Checkpoint
from impasto.errors import CheckpointError
from impasto.models.config_keys import build_model
from impasto.models.loader import Loader

_CURVE = "adaln_t_table"


def stock_transformer(loader: Loader, component: str) -> Any:
    """The stock model, with placeholders. For one of ComfyUI's pruned files it has a `TimeCurve`'s table."""
    checkpoint = loader.checkpoint
    curve_shape = None
    if component in checkpoint.replaced and loader.config.diffusion_load_format != "dummy":
        _refuse_interleaved(checkpoint, component)
        curve_shape = next((shape for key, shape in checkpoint.shapes(component).items() if key.endswith(_CURVE)), None)

    def build() -> nn.Module:
        stock = build_model(checkpoint, component, diffusers.MiniMaxH3Transformer3DModel)
        return stock if curve_shape is None else _pruned(stock, curve_shape)

    return loader.model(component, build)


def stock_sound_vae(loader: Loader) -> Any:
    """The stock model, with placeholders. ComfyUI's file has each weight's length and direction multiplied out."""
    checkpoint = loader.checkpoint
    is_folded = False
    if "audio_vae" in checkpoint.replaced and loader.config.diffusion_load_format != "dummy":
        is_folded = any(key.endswith("decoder.conv_pre.weight") for key in checkpoint.shapes("audio_vae"))

    def build() -> nn.Module:
        stock = build_model(checkpoint, "audio_vae", diffusers.AutoencoderKLMiniMaxH3Audio)
        for layer in stock.modules():
            if is_folded and hasattr(layer, "weight_g"):
                nn.utils.remove_weight_norm(layer)
        return stock

    return loader.model("audio_vae", build, torch.float32)


def _pruned(stock: Any, curve_shape: tuple[int, ...]) -> nn.Module:
    """The model with a few coordinates for each time, in place of the time's embedding."""
    del stock.time_embedder
    stock.register_parameter(_CURVE, nn.Parameter(torch.empty(curve_shape)))
    for owner in (*(block.adaln_proj for block in stock.transformer_blocks), stock.norm_out):
        owner.linear = nn.Linear(curve_shape[1], owner.linear.out_features)
    stock._keep_in_fp32_modules = [*stock._keep_in_fp32_modules, _CURVE, "linear"]
    return stock


def _refuse_interleaved(checkpoint: Checkpoint, component: str) -> None:
    """The maker's own shards have the keys and shapes of ComfyUI's files, with their rows in another order."""
    folder = checkpoint.weight_files(component)[0].parent
    config = folder / "config.json"
    if config.is_file() and checkpoint.read(str(config)).get("_class_name") == "MiniMaxH3DiTModel":
        raise CheckpointError(
            f"the weights in {folder} are for MiniMax's own code, which orders each head's query, key and value in"
            " turn; use the repository's transformer or transformer_ref folder, or one of ComfyUI's files"
        )
