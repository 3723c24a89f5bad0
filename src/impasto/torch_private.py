"""Every use of PyTorch's private API, which any release may change.

Each function has a test in tests/test_torch_private.py, which also checks that no other module uses a private name.
Run those tests before raising the upper bound on torch in pyproject.toml.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import Store, distributed_c10d  # type: ignore[attr-defined]

# The compiler


def set_recompile_limit(graphs: int) -> None:
    """Sets how many graphs one compiled function may have, for the calling thread."""
    torch._dynamo.config.recompile_limit = graphs


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Asks for a graph that serves every size of this dimension, if the code allows one."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def keep_sizes_apart() -> None:
    """Stops the compiler from taking two dynamic sizes for one because they are equal in the first call."""
    from torch.fx.experimental import _config

    _config.use_duck_shape = False


def compile_errors() -> tuple[type[Exception], ...]:
    """The exceptions which mean that a function could not be compiled."""
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


# The CPU


def cpu_has_amx() -> bool:
    """Whether the CPU has Intel's matrix instructions."""
    return torch.cpu._is_amx_tile_supported()


def cpu_has_avx512_bf16() -> bool:
    """Whether the CPU has vector instructions for bfloat16."""
    return torch.cpu._is_avx512_bf16_supported()


def onednn_linear(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, computed by oneDNN. The weight may be plain or packed."""
    return torch.ops.mkldnn._linear_pointwise(features, weight, bias, "none", [], "")


def onednn_linear_gelu(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`onednn_linear` and then GELU in its tanh approximation, in one pass."""
    return torch.ops.mkldnn._linear_pointwise(features, weight, bias, "gelu", [], "tanh")


def onednn_packed(weight: Tensor) -> Tensor:
    """A linear layer's weight in oneDNN's own layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight)


# Attention. Tensors are (batch, heads, tokens, head size).
# The kernels return the output and each query's log-sum-exp, which the public function drops.


def cpu_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Attention by the CPU's fused kernel, with a log-sum-exp of (batch, heads, tokens)."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)


def cudnn_attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Attention by cuDNN, with a log-sum-exp of (batch, heads, tokens, 1)."""
    output, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        query, key, value, attn_bias=None, compute_log_sumexp=True
    )
    return output, lse


def flash_attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Attention by FlashAttention, with a log-sum-exp of (batch, heads, tokens)."""
    output, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)
    return output, lse


def efficient_attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Attention by the memory-efficient kernel, with a log-sum-exp of (batch, heads, tokens and padding)."""
    output, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_bias=None, compute_log_sumexp=True
    )
    return output, lse


# Modules and tensors


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dictionary in which a module looks up its own parameters."""
    return module._parameters


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    """Makes a module look up its own parameters in this dictionary."""
    module._parameters = table


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """The tensors that a subclass wraps, such as a quantized or sharded weight; None for a plain tensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    names, _ = tensor.__tensor_flatten__()
    parts = [getattr(tensor, name) for name in names]
    return [part for part in parts if isinstance(part, Tensor)]


# Distributed


def standalone_process_group(
    name: str, backend: str, store: Store, rank: int, size: int, timeout: timedelta
) -> dist.ProcessGroup:
    """A group of processes that share a store but no world. `dist.new_group` can only divide a world."""
    create: Any = distributed_c10d._new_process_group_helper
    group, _ = create(size, rank, [], dist.Backend(backend), store, group_name=name, timeout=timeout)
    distributed_c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group


def clear_fsdp_forward_order(network: Any) -> None:
    """Drops FSDP2's record of the blocks that have run, for a torch that lacks `reset_iter_state`."""
    order = network._get_fsdp_state()._comm_ctx.post_forward_order
    while order:
        order.pop()._post_forward_indices.clear()


# The profiler


def profile_all_threads() -> Any:
    """The `experimental_config` with which a profile also records threads other than the one that starts it."""
    return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
