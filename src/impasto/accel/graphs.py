"""Replays a whole forward as one CUDA graph, where launching its kernels would take longer than running them.

A graph serves one exact set of shapes. A request keeps its shapes for all its steps, so they are captured when they
come a second time, and nothing is ever padded to fit.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from impasto.errors import one_line

logger = logging.getLogger(__name__)

_MOST_GRAPHS = 32


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    """All that a graph depends on but the tensors' values. Those tensors are appended to the list."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if isinstance(value, list | tuple):
        return tuple(_signature(part, tensors) for part in value)
    if is_dataclass(value):
        return type(value), *(_signature(getattr(value, field.name), tensors) for field in fields(value))
    return value


def _holding(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy of the value, with these tensors in place of its own."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, list | tuple):
        return type(value)(_holding(part, tensors) for part in value)
    if is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: _holding(getattr(value, field.name), tensors) for field in fields(value)}
        return replace(value, **parts)
    return value


@dataclass(frozen=True)
class _Captured:
    """A graph, and the tensors that it reads and writes at each replay."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]


class Graphs:
    """Stands in for `forward(rows, group)`. A row has `tokens`, and is made of dataclasses, tuples and constants.

    It is for one thread. Others may run kernels during a capture, but must not wait for the whole device.
    """

    def __init__(self, forward: Callable[[Any, Any], list[Tensor]], most_tokens: int) -> None:
        self._forward = forward
        self._most_tokens = most_tokens
        self._seen: OrderedDict[Hashable, _Captured | None] = OrderedDict()
        self._stream = torch.cuda.Stream()
        self.replays = 0

    def __call__(self, rows: list[Any], group: Any) -> list[Tensor]:
        if not self._suits_a_graph(rows, group):
            return self._forward(rows, group)
        tensors: list[Tensor] = []
        key = _signature(rows, tensors), group
        if key not in self._seen:
            self._seen[key] = None
            while len(self._seen) > _MOST_GRAPHS:
                self._seen.popitem(last=False)
            return self._forward(rows, group)
        self._seen.move_to_end(key)
        captured = self._seen[key] or self._capture(rows, group, tensors)
        self._seen[key] = captured
        if captured is None:
            return self._forward(rows, group)
        for slot, tensor in zip(captured.inputs, tensors, strict=True):
            slot.copy_(tensor)
        captured.graph.replay()
        self.replays += 1
        return [output.clone() for output in captured.outputs]  # the graphs share their memory

    def clear(self) -> None:
        """Drops every graph, as is needed when the weights move."""
        self._seen.clear()

    def _suits_a_graph(self, rows: list[Any], group: Any) -> bool:
        if getattr(rows[0], "lora", None):  # a graph would outlive the adapter's weights
            return False
        tokens = sum(len(row.tokens) for row in rows)
        return group.whole.size == 1 and tokens <= self._most_tokens

    def _capture(self, rows: list[Any], group: Any, tensors: list[Tensor]) -> _Captured | None:
        inputs = [tensor.clone() for tensor in tensors]
        graph = torch.cuda.CUDAGraph()
        pool = next((other.graph.pool() for other in self._seen.values() if other), None)
        try:
            # torch.cuda.graph would also wait for the device and empty the allocator's cache.
            with torch.cuda.stream(self._stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    outputs = self._forward(_holding(rows, iter(inputs)), group)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            logger.warning("Cannot capture a CUDA graph, so small steps will be slower: %s", one_line(error))
            self._most_tokens = 0
            self.clear()
            return None
        return _Captured(graph, inputs, outputs)
