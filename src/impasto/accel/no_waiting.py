"""Runs a stock scheduler's arithmetic, unchanged, without the calls that make the host wait for the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_STAGED_BYTES = 2**16  # CUDA takes up to this much from pageable memory without waiting


def _pinned_if_large(values: torch.Tensor, target: Any) -> torch.Tensor:
    goes_to_gpu = isinstance(target, torch.device) and target.type == "cuda" and torch.cuda.is_available()
    return values.pin_memory() if goes_to_gpu and values.nbytes > _STAGED_BYTES else values


class NoWaiting(TorchFunctionMode):
    """A mode that replaces a scheduler's blocking calls with ones that do not block.

    UniPC uploads each sigma with a blocking copy, and reads back whether its small linear system was singular.
    A singular one gives latents that are not finite, which fail the request anyway.
    A stochastic sampler uploads its noise, which is drawn on the host so that every device gets the same.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.linalg.solve:
            return torch.linalg.solve_ex(*args, **kwargs).result
        if func is torch.Tensor.to and args[0].is_cpu and len(args) == 2:
            args = (_pinned_if_large(*args), args[1])
            kwargs = kwargs | {"non_blocking": True}
        return func(*args, **kwargs)
