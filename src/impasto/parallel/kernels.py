"""Attention within one row, on one device. Tensors are (tokens, heads, head size)."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from impasto.accel import cpu_attention


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    if not query.numel():
        return query
    if mask is None and cpu_attention.is_faster(query, key):
        return cpu_attention.attend_by_head(query, key, value)
    query, key, value = _heads_first(query, key, value)
    return F.scaled_dot_product_attention(query, key, value, attn_mask=mask)[0].transpose(0, 1)


def attend_with_lse(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Also the log-sum-exp of each query's scores, as float32 (tokens, heads, 1), for merging blocks of keys."""
    if cpu_attention.is_faster(query, key):
        lse = query.new_empty(*query.shape[:2], 1)
        return cpu_attention.attend_by_head(query, key, value, lse), lse
    inputs = _heads_first(query, key, value)
    if query.device.type == "cpu":
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs)
    elif (
        backend := SDPBackend(torch._fused_sdp_choice(inputs[0], inputs[1], inputs[2]))
    ) == SDPBackend.CUDNN_ATTENTION:
        output, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*inputs, None, True)
    elif backend == SDPBackend.FLASH_ATTENTION:
        output, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(*inputs)
    else:
        output, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(*inputs, None, True)
    return output[0].transpose(0, 1), lse[0].flatten(1)[:, : len(query)].T[..., None]  # some kernels pad it


def merge(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Attention over two blocks of keys, from attention over each."""
    (first_output, first_lse), (second_output, second_lse) = first, second
    output = torch.lerp(first_output.float(), second_output.float(), torch.sigmoid(second_lse - first_lse))
    return output, torch.logaddexp(first_lse, second_lse)
