"""Chooses the types in which a worker computes and keeps its weights."""

import psutil
import torch

from impasto import torch_private
from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig


def choose_dtype(config: EngineConfig, device: torch.device, model: Model) -> torch.dtype:
    """The type that the model computes in. It depends on nothing that changes, so that all ranks choose alike."""
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if lacks_bfloat16(config, device):
        # Many models overflow in float16. A family keeps its 16-bit weights under float32, but a stock pipeline cannot.
        fits = model.has_family or 4 * model.parameters < 0.6 * torch.cuda.get_device_properties(device).total_memory
        return torch.float32 if fits else torch.float16
    if device.type != "cpu" or torch_private.cpu_has_amx():
        return torch.bfloat16
    if _fits_in_host(config, 4 * model.parameters):
        return torch.float32
    # Without instructions for bfloat16, widening each weight as it is used is many times faster.
    can_keep_16_bits = model.has_family and _fits_in_host(config, model.stored_bytes)
    return torch.float32 if can_keep_16_bits and not torch_private.cpu_has_avx512_bf16() else torch.bfloat16


def lacks_bfloat16(config: EngineConfig, device: torch.device) -> bool:
    """Whether any of the engine's cards is older than Ampere, and would only emulate bfloat16."""
    if device.type != "cuda" or torch.version.hip:
        return False
    cards = {device.index}
    if config.distributed_executor_backend != "ray":  # where the ids are only names
        cards.update(card for spec in config.groups for card in spec.devices)
    return any(torch.cuda.get_device_capability(card) < (8, 0) for card in cards)


def must_keep_16_bits(config: EngineConfig, device: torch.device, model: Model) -> bool:
    """Whether the device lacks the memory for float32 weights, so that each is widened only while it is used."""
    if device.type == "cpu":
        return not _fits_in_host(config, 4 * model.parameters)
    return config.dtype == "auto" and lacks_bfloat16(config, device)


def _fits_in_host(config: EngineConfig, model_bytes: int) -> bool:
    layout = config.parallel_config
    shards = layout.hsdp_shard_size if layout.use_hsdp else layout.tensor_parallel_size
    shards = layout.world_size if layout.enable_expert_parallel else shards  # experts are nearly all of such a model
    copies = max(config.most_replicas * layout.world_size / shards, len(config.encoder_devices))
    return model_bytes * copies < 0.8 * psutil.virtual_memory().total
