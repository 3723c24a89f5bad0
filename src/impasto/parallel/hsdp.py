"""HSDP: each rank keeps a shard of the weights, and FSDP2 gathers one block at a time as it runs."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from impasto import torch_private


def load_sharded(network: nn.Module, load: Callable[[nn.Module], None], mesh: DeviceMesh) -> None:
    """Loads and shards block by block, so a rank never holds more than its shard and one whole block."""
    from torch.distributed.fsdp import fully_shard  # slow to import, and most layouts do without it

    blocks = [block for child in network.children() if isinstance(child, nn.ModuleList) for block in child]
    for unit in (*blocks, network):
        load(unit)
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    network.register_forward_hook(_forget_pass)


def _forget_pass(network: Any, *_: object) -> None:
    """Clears FSDP2's record of the blocks that have run. It is kept for a backward pass, and would grow without end."""
    if hasattr(network, "reset_iter_state"):
        network.reset_iter_state()
    else:
        torch_private.clear_fsdp_forward_order(network)
