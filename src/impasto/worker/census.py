"""Builds a model with no data, and counts it for the planner. Run as a program, so that its caller needs no torch."""

import json
import pickle
import sys
from typing import Any

import torch
from torch import nn

from impasto.accel.compiler import Compiler
from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.costs.census import control_residuals
from impasto.models.loaded_family import load_family
from impasto.models.modulation import Modulation
from impasto.parallel.experts import Experts
from impasto.parallel.group import Group
from impasto.parallel.mesh import Mesh
from impasto.parallel.tensor import Gathered, PairLinear, RowLinear, SpanningNorm
from impasto.worker.precision import choose_dtype

_SUMS = (RowLinear, PairLinear, Experts)


def count(model: Model, dtype: str) -> dict[str, Any]:
    """The fields of `costs.census.Census`. Half of a tensor pair shows which weights can be split."""
    whole = _without_data(model, dtype, Mesh())
    half = _without_data(model, dtype, Mesh(tensor=Group(2), text=Group(2)))
    sizes = model.checkpoint.config("transformer")
    heads = sizes[model.family.heads_key]
    blocks = _blocks(whole.denoiser.networks[0])
    weights = [(name, weight.numel()) for block in blocks for name, weight in block.named_parameters()]
    routed = [block for block in blocks if hasattr(block, "experts")]
    idle = sum(_count(block.experts) * (1 - block.layers.choices / block.experts.count) for block in routed)
    context = sum(size for name, size in weights if "keys_and_values" in name)
    active = sum(size for name, size in weights if _on_picture_path(name))
    split = [pair for block in _blocks(half.denoiser.networks[0]) for pair in block.named_modules()]
    attentions = sum(name.endswith("inputs") and _on_picture_path(name) for name, _ in split)
    in_a_step = [part for name, part in half.denoiser.networks[0].named_modules() if not name.startswith("modulation.")]
    modulation = getattr(whole.denoiser.networks[0], "modulation", None)
    denoiser_bytes = _bytes(whole.denoiser)
    text_bytes = _bytes(whole.encoder)
    return dict(
        item_bytes=whole.dtype.itemsize,
        heads=heads,
        width=sizes.get("dim") or sizes.get("hidden_size") or heads * sizes["attention_head_dim"],
        blocks=len(blocks),
        attentions=max(len(blocks), attentions),
        sums=sum(isinstance(module, _SUMS) and _on_picture_path(name) for name, module in split),
        tensor_collectives=sum(isinstance(module, (*_SUMS, Gathered, SpanningNorm)) for module in in_a_step),
        active_weights=int(active - idle),
        context_weights=context,
        expert_choices=routed[0].layers.choices if routed else 0,
        denoisers=len(whole.denoiser.networks),
        denoiser_bytes=denoiser_bytes + _adapter_bytes(model),
        denoiser_unsplit_bytes=max(0, 2 * _bytes(half.denoiser) - denoiser_bytes),
        expert_bytes=sum(_bytes(block.experts) for block in routed),
        modulation_bytes=sum(_bytes(each.layers) for each in whole.denoiser.modules() if isinstance(each, Modulation)),
        control_residuals=control_residuals(model),
        shares_modulation=modulation is not None and modulation.by_time_alone,
        block_bytes=max(map(_bytes, blocks)),
        text_bytes=text_bytes,
        text_unsplit_bytes=max(0, 2 * _bytes(half.encoder) - text_bytes),
        vae_bytes=_bytes(whole.decoder),
        vae_weights=_count(whole.decoder.vae),
    )


def _without_data(model: Model, dtype: str, mesh: Mesh) -> Any:
    """The family with all its stages, on the meta device."""
    config = EngineConfig.model_validate(dict(dtype=dtype, diffusion_load_format="dummy"))
    device = torch.device("meta")
    meshes = dict.fromkeys(Stage, mesh)
    return load_family(model, config, device, choose_dtype(config, device, model), meshes, Compiler(enabled=False))


def _adapter_bytes(model: Model) -> int:
    """The checkpoint's own adapters, as far as their files are at hand."""
    return sum(source.path.stat().st_size for source in model.checkpoint.adapters.values() if source.path.is_file())


def _blocks(transformer: nn.Module) -> list[Any]:
    return [block for child in transformer.children() if isinstance(child, nn.ModuleList) for block in child]


def _on_picture_path(name: str) -> bool:
    """Whether every token of the picture passes through this part of a block."""
    is_another_stream = name.startswith(("text.", "sound.", "reference."))
    return not is_another_stream and "modulation" not in name and "keys_and_values" not in name


def _count(module: Any) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _bytes(module: Any) -> int:
    """With the buffers that a checkpoint stores, and with tied weights once."""
    return sum(weight.nbytes for weight in set(module.state_dict(keep_vars=True).values()))


if __name__ == "__main__":
    print(json.dumps(count(*pickle.load(sys.stdin.buffer))))
