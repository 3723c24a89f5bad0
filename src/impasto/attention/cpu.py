"""Attention as two oneDNN products for each head. PyTorch's fused kernel multiplies with MKL, which is slow on AMD."""

from functools import cache
from itertools import product
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from impasto.attention.kernel import Attended
from impasto.torch_private import onednn_linear

_FEWEST_PRODUCTS = 2**22  # in one head's scores; below this the calls cost more than they save
_SCORES_AT_ONCE = 2**21  # so that they stay in the cache
_LEAST_WEIGHT = 1e-30  # of a key; float32 loses digits below it


@cache
def _mkl_is_slow() -> bool:
    info = Path("/proc/cpuinfo")
    has_avx512_onednn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512_onednn and info.is_file() and "AuthenticAMD" in info.read_text()


def is_faster(query: Tensor, key: Tensor) -> bool:
    """Whether `attend_by_head` beats PyTorch's fused kernel for these tensors."""
    if not query.is_cpu or query.dtype != torch.float32:
        return False
    return len(query) * len(key) * query.shape[-1] >= _FEWEST_PRODUCTS and _mkl_is_slow()


def attend_by_head(query: Tensor, key: Tensor, value: Tensor, with_lse: bool) -> Attended:
    """One row's attention."""
    output = query.new_empty(query.shape)
    lse = query.new_empty(query.shape[:2]) if with_lse else None
    parts = ceil(len(query) * len(key) / _SCORES_AT_ONCE)
    length = ceil(len(query) / parts)
    group = query.shape[1] // key.shape[1]
    # Each head's tokens together, as the products want them.
    queries = query.transpose(0, 1).contiguous()
    values = value.transpose(0, 1).contiguous()
    keys = torch.mul(key.transpose(0, 1), query.shape[2] ** -0.5, out=key.new_empty(values.shape))
    for head, start in product(range(len(queries)), range(0, len(query), length)):
        tokens = slice(start, start + length)
        own_queries = queries[head, tokens]
        own_keys = keys[head // group]
        weights = onednn_linear(own_queries, own_keys, None)
        if lse is None:
            torch.softmax(weights, 1, out=weights)
        else:
            lse[tokens, head] = _softmax_with_lse(weights, own_queries, own_keys)
        output[tokens, head] = onednn_linear(weights, values[head // group].T, None)
    return Attended(output, lse)


def _softmax_with_lse(scores: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """Turns the scores into weights, in place. One key's score and weight then give the log-sum-exp, with no pass."""
    first_score = scores[:, 0].clone()
    first_weight = torch.softmax(scores, 1, out=scores)[:, 0]
    if first_weight.min() < _LEAST_WEIGHT:
        return onednn_linear(queries, keys, None).logsumexp(1)
    return first_score - first_weight.log()
