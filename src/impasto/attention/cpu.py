"""Attention as two oneDNN products for each head. PyTorch's fused kernel multiplies with MKL, which is slow on AMD."""

from functools import cache
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from impasto.attention.kernel import Attended
from impasto.torch_private import onednn_linear

_FEWEST_SCORES = 2**18  # of one head; below this the calls cost more than they save
_SCORES_AT_ONCE = 2**21  # so that they stay in the cache


@cache
def _mkl_is_slow() -> bool:
    info = Path("/proc/cpuinfo")
    has_avx512_onednn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512_onednn and info.is_file() and "AuthenticAMD" in info.read_text()


def is_faster(query: Tensor, key: Tensor) -> bool:
    """Whether `attend_by_head` beats PyTorch's fused kernel for these tensors."""
    if not query.is_cpu or query.dtype != torch.float32:
        return False
    return len(query) * len(key) >= _FEWEST_SCORES and _mkl_is_slow()


def attend_by_head(query: Tensor, key: Tensor, value: Tensor, with_lse: bool) -> Attended:
    """One row's attention."""
    output = query.new_empty(query.shape)
    lse = query.new_empty(query.shape[:2]) if with_lse else None
    parts = ceil(len(query) * len(key) / _SCORES_AT_ONCE)
    length = ceil(len(query) / parts)
    group = query.shape[1] // key.shape[1]
    for head in range(query.shape[1]):
        keys = (key[:, head // group] * query.shape[2] ** -0.5).contiguous()
        values = value[:, head // group].T.contiguous()
        for start in range(0, len(query), length):
            own = slice(start, start + length), head
            scores = onednn_linear(query[own].contiguous(), keys, None)
            if lse is not None:
                lse[own] = scores.amax(1)
            torch.softmax(scores, 1, out=scores)
            if lse is not None:
                lse[own] -= scores.amax(1).log()
            output[own] = onednn_linear(scores, values, None)
    return Attended(output, lse)
