"""Compiles the parts of a block on either side of attention.

Those parts treat every token alike, so one graph with a dynamic token count serves all blocks, sizes and batches.
Attention runs between them as plain code, free to use any lengths and any group of ranks.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from impasto import torch_private
from impasto.accel.fallbacks import Fallbacks
from impasto.errors import one_line

Arguments = ParamSpec("Arguments")
T = TypeVar("T")

_MOST_GRAPHS = 64  # for one region. A file that mixes formats block by block needs one for each mixture.


class Compiler:
    """Runs regions compiled, and falls back to eager code for good if one cannot be compiled.

    While it compiles, torch changes state that all threads share, so no other thread may run a network. A graph then
    serves any thread that has the same grad mode and the same `torch.get_num_threads()` as the one that compiled it.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.fallbacks = Fallbacks()
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._threads_with_limit: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def run(self, region: Callable[Arguments, T], *args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        """`region(*args)`. The first dimension of every tensor argument may vary from call to call."""
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if not self.enabled or any(len(tensor) < 2 for tensor in tensors):  # 0 and 1 would each need their own graph
            return region(*args, **kwargs)
        self._raise_recompile_limit()
        if region not in self._compiled:
            self._compiled[region] = torch.compile(region, fullgraph=True, dynamic=False)
        # Detached, a view brings no guards on the tensor that it was cut from.
        inputs = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
        for tensor in inputs:
            if isinstance(tensor, torch.Tensor):
                torch_private.mark_dynamic(tensor, 0)
        try:
            return self._compiled[region](*inputs, **kwargs)
        except torch_private.compile_errors() as error:
            message = f"Cannot compile, so running eagerly, which is slower: {one_line(error)}"
            self.fallbacks.note("compile_error", message)
            self.enabled = False
            return region(*args, **kwargs)

    def _raise_recompile_limit(self) -> None:
        """Sets the limit once in each thread, since torch keeps its settings by thread."""
        thread = threading.current_thread()
        if thread not in self._threads_with_limit:
            torch_private.set_recompile_limit(_MOST_GRAPHS)
            self._threads_with_limit.add(thread)
