"""The kernels of packages that a user may install."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from impasto.attention.kernel import Attended, Kernel, Lengths, RowKernel

FLASH_3_MODULES = ("flash_attn_interface", "fa3_fwd_interface")  # as built from source, and from `pip install fa3-fwd`
SAGE_MODULE = "sageattention"

_FEWEST_SAGE_KEYS = 1024  # with fewer, quantizing them takes longer than it saves


def installed(*modules: str) -> str | None:
    """The first of these modules that is there."""
    return next((name for name in modules if find_spec(name)), None)


class Flash3(Kernel):
    """FlashAttention 3, for Hopper. It takes all rows in one call, and needs no plans."""

    name = "FlashAttention 3"

    def __init__(self, module: str, for_empty_rows: Kernel) -> None:
        self._library: Any = import_module(module)
        self._for_empty_rows = for_empty_rows

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, with_lse: bool = False) -> Attended:
        if not (query.numel() and all(lengths.queries) and all(lengths.keys)):
            return self._for_empty_rows(query, key, value, lengths, with_lse)
        if len(lengths.queries) == 1:  # which spares the kernel that schedules uneven rows
            output, lse = self._library.flash_attn_func(query[None], key[None], value[None], return_attn_probs=True)
            return Attended(output[0], lse[0].T)
        bounds = lengths.query_bounds, lengths.key_bounds
        longest = max(lengths.queries), max(lengths.keys)
        output, lse = self._library.flash_attn_varlen_func(query, key, value, *bounds, *longest, return_attn_probs=True)
        return Attended(output, lse.T)


class Sage(RowKernel):
    """SageAttention, which multiplies in 8 bits and so changes the picture.

    Each row is a call of its own, since the kernel smooths the keys by their mean, and no row may see another's.
    """

    name = "SageAttention"
    tolerance = 0.1

    def __init__(self, exact: RowKernel) -> None:
        self._library: Any = import_module(SAGE_MODULE)
        self._exact = exact
        self.is_version_1 = not hasattr(self._library, "sageattn_qk_int8_pv_fp16_triton")

    def attend(self, query: Tensor, key: Tensor, value: Tensor, with_lse: bool) -> Attended:
        if len(key) < _FEWEST_SAGE_KEYS or (with_lse and self.is_version_1):  # which gives no log-sum-exp
            return self._exact.attend(query, key, value, with_lse)
        if self.is_version_1:  # which smooths the keys in place
            key = key.clone()
        batch = query[None], key[None], value[None]
        if not with_lse:
            return Attended(self._library.sageattn(*batch, tensor_layout="NHD")[0])
        output, lse = self._library.sageattn(*batch, tensor_layout="NHD", return_lse=True)
        return Attended(output[0], lse[0].T)
