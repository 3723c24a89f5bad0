"""Reads an adapter, in any format that its diffusers pipeline knows, as changes to stored linear layers."""

import inspect
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from impasto.catalog.lora import LoraFile, fingerprint_of

Target = tuple[str, str]  # a component, and a layer's name in it

_COMPONENT = re.compile(r"(transformer|transformer_2|text_encoder|text_encoder_\d|connectors|unet)\.(.+)")
_PART = re.compile(r"(.+?)\.(?:lora(?:_linear_layer)?[._](A|B|down|up)(?:\.default)?\.(weight|bias)|alpha)")
_OLD_ATTENTION = re.compile(r"\.to_(q|k|v|out)_lora\.")
_ROLES = {("A", "weight"): "down", ("B", "weight"): "up", ("B", "bias"): "bias", (None, None): "alpha"}
_ROLES |= {("down", "weight"): "down", ("up", "weight"): "up"}


class AdapterError(Exception):
    """Its message continues a sentence that begins with the adapter's name."""


@dataclass(frozen=True)
class Change:
    """A layer's weight gains `up @ down`, and its bias gains `bias`. Alpha is already applied."""

    down: Tensor
    up: Tensor
    bias: Tensor | None


def target_of(component: str, layer: str) -> Target:
    """CLIP is saved with this prefix or without, depending on the version of transformers."""
    return component, layer.removeprefix("text_model.")


def read_changes(file: LoraFile, pipeline: Any) -> dict[Target, Change]:
    """`pipeline` is the stock class, if there is one."""
    with safe_open(file.path, "pt") as opened:
        weights = {key: opened.get_tensor(key) for key in opened.offset_keys()}
        config = json.loads((opened.metadata() or {}).get("lora_adapter_metadata") or "{}")
    if fingerprint_of(file.path) != file.fingerprint:
        raise AdapterError("has been replaced since it was asked for")
    if (peft_config := _peft_config(file.path)) is not None:
        weights, config = {key.removeprefix("base_model.model."): each for key, each in weights.items()}, peft_config
    elif hasattr(pipeline, "lora_state_dict"):
        weights = _converted(weights, pipeline)
    layers: dict[Target, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in weights.items():
        target, role = _parsed(key)
        if layers[target].setdefault(role, tensor) is not tensor:
            raise AdapterError(f"has {key!r:.200} twice, under two names")
    moved = {"transformer": "transformer_2"} if file.for_second else {}
    return {
        (moved.get(component, component), layer): _change(layer, parts, _options(config, component))
        for (component, layer), parts in layers.items()
    }


def _peft_config(path: Path) -> dict[str, Any] | None:
    config = path.with_name("adapter_config.json")
    return json.loads(config.read_bytes()) if path.stem == "adapter_model" and config.is_file() else None


@torch.enable_grad()  # type: ignore[untyped-decorator,unused-ignore]
def _converted(weights: dict[str, Tensor], pipeline: Any) -> dict[str, Tensor]:
    """The converters drop what they cannot place, at most with a log line. Autograd tells which weights got through."""
    probes = {key: torch.zeros((), requires_grad=True) for key in weights if not key.endswith("alpha")}
    marked = {key: tensor.float() + probes.get(key, 0) for key, tensor in weights.items()}
    if "return_alphas" in inspect.signature(pipeline.lora_state_dict).parameters:
        converted, alphas = pipeline.lora_state_dict(marked, return_alphas=True)
        converted |= alphas or {}
    else:
        converted = pipeline.lora_state_dict(marked)
    if not (sums := [tensor.sum() for tensor in converted.values() if tensor.requires_grad]):
        raise AdapterError("matches no layer of this model")
    gradients = torch.autograd.grad(sums, list(probes.values()), allow_unused=True)
    for key, gradient in zip(probes, gradients, strict=True):
        if gradient is None and weights[key].float().any():
            raise AdapterError(f"has weights that would not be applied, such as {key!r:.200}")
    return {key: tensor.detach() for key, tensor in converted.items()}


def _parsed(key: str) -> tuple[Target, str]:
    component, name = match.groups() if (match := _COMPONENT.fullmatch(key)) else ("transformer", key)
    part = _PART.fullmatch(_OLD_ATTENTION.sub(r".\1_proj.lora.", name))
    if part is None or (role := _ROLES.get((part[2], part[3]))) is None:
        raise AdapterError(f"has weights that would not be applied, such as {key!r:.200}")
    return target_of(component, part[1]), role


def _options(config: dict[str, Any], component: str) -> dict[str, Any]:
    """The fields of peft's LoraConfig. A pipeline saves them under each component's name."""
    return config | {key.removeprefix(f"{component}."): value for key, value in config.items()}


def _change(layer: str, parts: dict[str, Tensor], options: dict[str, Any]) -> Change:
    if not {"down", "up"} <= parts.keys():
        raise AdapterError(f"lacks one of the two matrices of {layer!r:.200}")
    down, up, bias = parts["down"].float(), parts["up"].float(), parts.get("bias")
    if down.ndim != 2 or up.ndim != 2:
        raise AdapterError(f"changes {layer!r:.200}, which is not a linear layer")
    if (rank := len(down)) != up.shape[1] or not rank or (bias is not None and bias.shape != up.shape[:1]):
        raise AdapterError(f"has matrices for {layer!r:.200} that do not fit each other")
    patterns = (options.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    alpha = float(parts.get("alpha", next(own, options.get("lora_alpha", rank))))
    factor = alpha / (rank**0.5 if options.get("use_rslora") else rank)
    change = Change(down, up * factor, None if bias is None else bias.float() * factor)
    if not all(each is None or each.isfinite().all() for each in vars(change).values()):
        raise AdapterError(f"has weights for {layer!r:.200} that are not finite")
    return change
