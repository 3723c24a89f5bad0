"""Replays a whole forward as one CUDA graph, where launching its kernels would take longer than running them.

A graph serves one exact set of shapes. A request keeps its shapes for all its steps, so they are captured when they
come a second time, and nothing is ever padded to fit. A graph holds the forward's collectives too.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from impasto.accel.fallbacks import Fallbacks
from impasto.errors import one_line

_MOST_GRAPHS = 32
_MOST_PREFIX_TOKENS = 512  # a graph keeps a copy of its inputs, and a token's keys and values may take half a megabyte
_MOST_FAILURES = 3  # of a group's captures, in a row


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    """All that a graph depends on but the tensors' values. Those tensors are appended to the list."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if isinstance(value, list | tuple):
        return tuple(_signature(part, tensors) for part in value)
    if is_dataclass(value):
        return type(value), *(_signature(getattr(value, each.name), tensors) for each in fields(value))
    return value


def _holding(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy of the value, with these tensors in place of its own."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, list | tuple):
        return type(value)(_holding(part, tensors) for part in value)
    if is_dataclass(value) and not isinstance(value, type):
        parts = {each.name: _holding(getattr(value, each.name), tensors) for each in fields(value)}
        return replace(value, **parts)
    return value


Forward = Callable[[Any, Any], list[Tensor]]


class Recorder:
    """Captures CUDA graphs, which share their memory."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._live: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def __call__(self, work: Callable[[], list[Tensor]]) -> tuple[Callable[[], None], list[Tensor]]:
        """The function that replays the work, and the tensors that it then fills. The work itself is not done."""
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other in self._live), None)
        # torch.cuda.graph would also wait for the device and empty the allocator's cache.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = work()
            finally:
                graph.capture_end()
        self._live.add(graph)
        return graph.replay, outputs


@dataclass(frozen=True)
class _Captured:
    """A graph, and the tensors that it reads and writes at each replay."""

    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclass
class _Served:
    """What is kept for one group. Its ranks see the same rows in the same order, so this is alike on all of them."""

    all_agree: Callable[[bool], bool]
    seen: OrderedDict[Hashable, _Captured | None] = field(default_factory=OrderedDict)
    failures: int = 0


class Graphs:
    """Stands in for `forward(rows, group)`. A row has `tokens`, and is made of dataclasses, tuples and constants.

    NCCL needs all ranks of a collective to replay it, or none. So they vote on each capture before they use it.
    It is for one thread. Others may run kernels during a capture, but must not wait for the whole device.
    """

    def __init__(
        self, forward: Forward, most_tokens: int, fallbacks: Fallbacks | None = None, recorder: Any = None
    ) -> None:
        """`most_tokens` is for each rank of a group."""
        self.most_tokens = most_tokens
        self.replays = 0
        self._forward = forward
        self._fallbacks = fallbacks or Fallbacks()
        self._record = recorder or Recorder()
        self._served: dict[Hashable, _Served] = {}

    def serve(self, group: Hashable, all_agree: Callable[[bool], bool] = bool) -> None:
        """Starts to use graphs for this group's forwards. `all_agree` is the vote of all the ranks that run one."""
        self._served[group] = _Served(all_agree)

    def stop_serving(self, group: Hashable) -> None:
        self._served.pop(group, None)

    def clear(self) -> None:
        """Drops every graph, as is needed when the weights move."""
        for served in self._served.values():
            served.seen.clear()

    def __call__(self, rows: list[Any], group: Any) -> list[Tensor]:
        if not self._suits_a_graph(rows, group):
            return self._forward(rows, group)
        seen = self._served[group].seen
        tensors: list[Tensor] = []
        key = _signature(rows, tensors)
        if key not in seen:
            seen[key] = None
            while len(seen) > _MOST_GRAPHS:
                seen.popitem(last=False)
            return self._forward(rows, group)
        seen.move_to_end(key)
        captured = seen[key] or self._capture(rows, group, tensors)
        if captured is None:
            return self._forward(rows, group)
        seen[key] = captured
        for slot, tensor in zip(captured.inputs, tensors, strict=True):
            slot.copy_(tensor)
        captured.replay()
        self.replays += 1
        return [output.clone() for output in captured.outputs]  # the graphs share their memory

    def _suits_a_graph(self, rows: list[Any], group: Any) -> bool:
        if any(getattr(row, "loras", None) for row in rows):  # a graph would outlive the adapters' weights
            return False
        if sum(row.condition.prefix_tokens for row in rows if hasattr(row, "condition")) > _MOST_PREFIX_TOKENS:
            return False
        tokens = sum(len(row.tokens) for row in rows)
        return group in self._served and tokens <= self.most_tokens * group.whole.size

    def _capture(self, rows: list[Any], group: Any, tensors: list[Tensor]) -> _Captured | None:
        served = self._served[group]
        captured = None
        reason = "it failed on another rank"
        try:
            inputs = [tensor.clone() for tensor in tensors]
            replay, outputs = self._record(lambda: self._forward(_holding(rows, iter(inputs)), group))
            captured = _Captured(replay, inputs, outputs)
        except RuntimeError as error:
            reason = one_line(error)
        if served.all_agree(captured is not None):
            served.failures = 0
            return captured
        self._fallbacks.note("cuda_graph", f"Cannot capture a CUDA graph, so small steps will be slower: {reason}")
        served.failures += 1
        served.seen.clear()
        torch.cuda.empty_cache()  # a capture can run out of memory beside a full cache, which it may not free itself
        if served.failures == _MOST_FAILURES:
            self.stop_serving(group)
        return None
