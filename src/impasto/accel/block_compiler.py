"""Compiles the repeated blocks of a library's model whole, attention included, for a pipeline that has no family."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import nn

from impasto import torch_private
from impasto.accel.compiler import Compiler
from impasto.errors import one_line


@cache
def _compiled(kind: Any) -> Callable[..., tuple[Any, bool]]:
    """A class's forward for all its instances and sizes. It gives the result, and whether a graph made it."""
    forward = kind.forward  # the compiler does not look inside a class that diffusers has allowed in graphs

    def watched(block: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        return forward(block, *args, **kwargs), torch.compiler.is_compiling()

    # torch keeps graphs by code object, so each class gets its own.
    watched.__code__ = watched.__code__.replace(co_name=kind.__name__)
    # As one graph, a block that cannot be compiled has not begun to run, and so may run eagerly from its start.
    return torch.compile(watched, fullgraph=True, dynamic=True)


class BlockCompiler(Compiler):
    """Runs blocks compiled. A class that cannot be compiled runs eagerly for good, and the others stay compiled."""

    def __init__(self, enabled: bool) -> None:
        super().__init__(enabled)
        self._failed: set[type] = set()
        self._succeeded: set[type] = set()

    def attach(self, block: nn.Module) -> None:
        """Takes over the forward of this instance."""
        eager = block.forward

        @wraps(eager)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._run_block(block, eager, args, kwargs)

        block.forward = forward

    def end_warm_up(self) -> None:
        """From now on no request waits for the compiler: a call that no graph serves runs eagerly."""
        self.enabled = bool(self._succeeded - self._failed)
        if self.enabled:
            torch.compiler.set_stance("eager_on_recompile")

    def _run_block(self, block: nn.Module, eager: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        kind: Any = type(block)
        if not self.enabled or kind in self._failed or self._counts_as_eager():
            return eager(*args, **kwargs)
        self._raise_recompile_limit()
        torch_private.keep_sizes_apart()
        try:
            result, was_compiled = _compiled(kind)(block, *args, **kwargs)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            result = eager(*args, **kwargs)  # which raises if the inputs are at fault, and not the compiler
            self._failed.add(kind)
            message = f"Cannot compile {kind.__name__}, so it runs eagerly, which is slower: {one_line(error)}"
            self.fallbacks.note("compile_error", message)
            return result
        if was_compiled:
            self._succeeded.add(kind)
        else:
            message = f"No graph of the warm-up serves a call of {kind.__name__}, so such calls run eagerly"
            self.fallbacks.note("no_graph", message)
        return result
