"""A stock pipeline with the weights that `--diffusion-load-format dummy` draws, so that pictures can be compared."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from impasto.weights.reader import attach, fill


def _model(kind: Any, folder: Path, dtype: torch.dtype, device: torch.device) -> torch.nn.Module:
    with init_empty_weights(include_buffers=False):
        if issubclass(kind, diffusers.ModelMixin):
            model = kind.from_config(kind.load_config(folder))
        else:
            model = kind(transformers.AutoConfig.from_pretrained(folder))
    exact = set(model._keep_in_fp32_modules or ()) if isinstance(model, diffusers.ModelMixin) else set()
    # The keys are relative to the part of a text encoder that Impasto loads.
    inner = getattr(model, "model", model)
    read = inner.encoder if hasattr(inner, "shared") else getattr(inner, "language_model", inner)
    if isinstance(model, transformers.Qwen2_5_VLForConditionalGeneration):
        read = model
    for part in (model, read) if isinstance(model, transformers.PreTrainedModel) else (model,):
        attach(part, None, lambda name: torch.float32 if exact & set(name.split(".")) else dtype)
    fill(model, device)
    return model.eval()


def random_pipeline(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    index, parts = diffusers.DiffusionPipeline.load_config(folder), {}
    for name, entry in index.items():
        if entry == [None, None]:
            parts[name] = None
        elif isinstance(entry, list):
            kind = getattr(transformers if entry[0] == "transformers" else diffusers, entry[1])
            if issubclass(kind, torch.nn.Module):
                own = torch.float32 if kind is diffusers.AutoencoderKLWan else dtype  # as Wan's model cards load it
                parts[name] = _model(kind, folder / name, own, device)
            else:
                parts[name] = kind.from_pretrained(folder / name)
    pipeline = getattr(diffusers, index["_class_name"])(**parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
