"""Stock Z-Image in float32 on a scaled-fp8 file's weights, in little memory, and with none of Impasto's code.

The components are loaded in turn. Their weights stay as they are stored, and each is widened as it is used.
"""

import gc
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.loaders.single_file_utils import convert_z_image_transformer_checkpoint_to_diffusers as convert
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization


class Widened(nn.Module):
    def __init__(self, scale: Tensor | None = None) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, stored: Tensor) -> Tensor:
        return stored.float() if self.scale is None else stored.float().mul_(self.scale)


def _text_encoder(folder: Path) -> nn.Module:
    model = transformers.Qwen3Model.from_pretrained(folder / "text_encoder", dtype=torch.bfloat16)
    for module in [module for module in model.modules() if hasattr(module, "weight")]:
        register_parametrization(module, "weight", Widened(), unsafe=True)
    return model


def _transformer(folder: Path, file: Path) -> nn.Module:
    weights, scales = load_file(file), {}
    del weights["scaled_fp8"]
    for key in [key for key in weights if key.endswith(".scale_weight")]:
        name = key.replace(".scale_weight", ".weight")
        scales[name] = weights.pop(key).expand(len(weights[name]), 1)  # by row, so it is cut as its weight is
    weights, scales = convert(weights), convert(scales)
    kind = diffusers.ZImageTransformer2DModel
    with init_empty_weights():
        model = kind.from_config(kind.load_config(folder / "transformer"))
    weights = {name: weight if name in scales else weight.float() for name, weight in weights.items()}
    model.requires_grad_(False).load_state_dict(weights, assign=True)
    for name, scale in scales.items():
        layer = model.get_submodule(name.removesuffix(".weight"))
        register_parametrization(layer, "weight", Widened(scale), unsafe=True)
    return model.eval()


@torch.no_grad()
def stock_pictures(folder: Path, file: Path, prompts: list[str], seed: int, **settings: Any) -> list[np.ndarray]:
    """One for each prompt, all from the same seed, without guidance."""
    pipeline = diffusers.ZImagePipeline.from_pretrained(
        folder, dtype=torch.float32, text_encoder=_text_encoder(folder), transformer=None
    )
    texts, _ = pipeline.encode_prompt(list(prompts), torch.device("cpu"), do_classifier_free_guidance=False)
    pipeline.text_encoder = None
    gc.collect()
    pipeline.transformer = _transformer(folder, file)
    generators = [torch.Generator().manual_seed(seed) for _ in prompts]
    made = pipeline(prompt_embeds=texts, generator=generators, guidance_scale=0.0, output_type="np", **settings).images
    return [(picture * 255).round().astype(np.uint8) for picture in made]
