"""Attention within one row, on one device. Tensors are (tokens, heads, head size)."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from impasto import torch_private
from impasto.accel import cpu_attention


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Scaled dot-product attention, by the fastest kernel for these tensors."""
    if not query.numel():
        return query
    if mask is None and cpu_attention.is_faster(query, key):
        return cpu_attention.attend_by_head(query, key, value)
    query, key, value = _heads_first(query, key, value)
    return F.scaled_dot_product_attention(query, key, value, attn_mask=mask)[0].transpose(0, 1)


def attend_with_lse(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Attention, and the log-sum-exp of each query's scores as float32 (tokens, heads, 1), which `merge` needs."""
    if cpu_attention.is_faster(query, key):
        lse = query.new_empty(*query.shape[:2], 1)
        return cpu_attention.attend_by_head(query, key, value, lse), lse
    output, lse = _fused_attention_with_lse(*_heads_first(query, key, value))
    lse = lse[0].flatten(1)[:, : len(query)]  # (heads, tokens); some kernels pad it
    return output[0].transpose(0, 1), lse.T[..., None]


def _fused_attention_with_lse(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if query.device.type == "cpu":
        return torch_private.cpu_flash_attention(query, key, value)
    backend = torch_private.attention_backend(query, key, value)
    if backend == SDPBackend.CUDNN_ATTENTION:
        return torch_private.cudnn_attention(query, key, value)
    if backend == SDPBackend.FLASH_ATTENTION:
        return torch_private.flash_attention(query, key, value)
    return torch_private.efficient_attention(query, key, value)


def merge(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Attention over two blocks of keys, from attention over each."""
    first_output, first_lse = first
    second_output, second_lse = second
    output = torch.lerp(first_output.float(), second_output.float(), torch.sigmoid(second_lse - first_lse))
    return output, torch.logaddexp(first_lse, second_lse)
