"""Compiles regions: parts of a network that treat every token alike.

One graph with a dynamic token count then serves all blocks, sizes and batches. Attention runs between the regions as
plain code, free to use any lengths and any group of ranks.
"""

import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch

from impasto import torch_private
from impasto.accel.fallbacks import Fallbacks, Reason
from impasto.errors import one_line

Arguments = ParamSpec("Arguments")
T = TypeVar("T")

_MOST_GRAPHS = 64  # for one region. A file that mixes formats block by block needs one for each mixture.


def _name(region: Callable[..., Any]) -> str:
    return getattr(region, "__qualname__", type(region).__name__)


@cache
def _compiled(region: Callable[..., T]) -> Callable[..., tuple[T, bool]]:
    """The region's result, and whether a graph made it. After the warm-up torch runs any other call eagerly, unseen."""

    def watched(*args: Any, **kwargs: Any) -> tuple[T, bool]:
        return region(*args, **kwargs), torch.compiler.is_compiling()

    # torch keeps graphs by code object, so each region gets its own.
    watched.__code__ = watched.__code__.replace(co_name=_name(region).rpartition(".")[2])
    return torch.compile(watched, fullgraph=True, dynamic=False)


def _standing_alone(view: torch.Tensor) -> torch.Tensor:
    """The same memory as a tensor of its own. A graph would be bound to what a view was cut from, and where."""
    if not view.storage_offset():
        return view.detach()
    if view.untyped_storage().device.type == "meta":  # a tensor that is only traced has no memory to share
        return view.new_empty_strided(view.shape, view.stride())
    storage = view.untyped_storage()[int(view.storage_offset()) * view.itemsize :]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def _remove_damaged_kernel(error: str) -> bool:
    """Removes the cached kernel that this error could not load, if it names one.

    A kill while a kernel is linked leaves half a file, which torch would take for the kernel at every later start.
    """
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    found = cache and re.search(rf"({re.escape(str(Path(cache).absolute()))}/[\w/.]+\.so): ", error)
    if not found:
        return False
    with suppress(OSError):  # another rank may have come first
        Path(found[1]).unlink()
    return not Path(found[1]).exists()


class Compiler:
    """Runs regions compiled, and falls back to eager code for good if one cannot be compiled.

    While it compiles, torch changes state that all threads share, so no other thread may run a network. A graph then
    serves any thread that has the same grad mode and the same `torch.get_num_threads()` as the one that compiled it.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.fallbacks = Fallbacks()
        self._threads_with_limit: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._eager_threads: dict[int, int] = {}  # how many regions each has run, while in `eagerly`

    def run(self, region: Callable[Arguments, T], *args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        """`region(*args)`. The first dimension of every tensor argument may vary from call to call."""
        if not self.enabled or self._counts_as_eager():
            return region(*args, **kwargs)
        if any(isinstance(arg, torch.Tensor) and len(arg) < 2 for arg in args):  # 0 and 1 would each need a graph
            return region(*args, **kwargs)
        self._raise_recompile_limit()
        inputs = [_standing_alone(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        for tensor in inputs:
            if isinstance(tensor, torch.Tensor):
                torch_private.mark_dynamic(tensor, 0)
        try:
            result, was_compiled = _compiled(region)(*inputs, **kwargs)
        except torch_private.compile_errors() as error:
            message = f"Cannot compile, so running eagerly, which is slower: {one_line(error)}"
            if _remove_damaged_kernel(str(error)):
                message += ". That file has been removed, so the next start compiles again"
            self.fallbacks.note("compile_error", message)
            self.enabled = False
            return region(*args, **kwargs)
        if not was_compiled:
            message = f"No graph of the warm-up serves a call of {_name(region)}, so such calls run eagerly"
            self.fallbacks.note("no_graph", message)
        return result

    @contextmanager
    def eagerly(self, reason: Reason, message: str) -> Iterator[None]:
        """Runs this thread's regions as plain code for a while. If it has any, that counts as one fall-back."""
        thread = threading.get_ident()
        if not self.enabled or thread in self._eager_threads:
            yield
            return
        self._eager_threads[thread] = 0
        try:
            yield
        finally:
            if self._eager_threads.pop(thread):
                self.fallbacks.note(reason, message)

    def _counts_as_eager(self) -> bool:
        """Whether this thread is inside `eagerly`, which then learns of one more call."""
        thread = threading.get_ident()
        if thread in self._eager_threads:
            self._eager_threads[thread] += 1
        return thread in self._eager_threads

    def _raise_recompile_limit(self) -> None:
        """Sets the limit once in each thread, since torch keeps its settings by thread."""
        thread = threading.current_thread()
        if thread not in self._threads_with_limit:
            torch_private.set_recompile_limit(_MOST_GRAPHS)
            self._threads_with_limit.add(thread)
