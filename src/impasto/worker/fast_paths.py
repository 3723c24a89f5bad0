"""Turns on the fast paths that depend on the card and its libraries, each once it has agreed with the plain path."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from impasto.accel.compiler import Compiler
from impasto.accel.fallbacks import Fallbacks
from impasto.accel.graphs import Graphs
from impasto.attention.choice import Needs, choose_kernel, generation_of
from impasto.attention.kernel import Heads
from impasto.config.engine import EngineConfig
from impasto.errors import one_line
from impasto.models.family import Branch, Denoiser
from impasto.parallel.group import Group, SequenceGroup
from impasto.parallel.mesh import Mesh
from impasto.parallel.routes import LEAST_WAVE
from impasto.weights.packed import Packed
from impasto.worker.denoising import DenoiserRunner

MOST_GRAPHED_TOKENS = 4096  # for each rank. A larger step outlasts the launching of its kernels.
# A relative error. Rounding stays far below it, and a tensor that is read too early is far above.
_TOLERANCE = 0.1


def choose_attention(denoiser: Denoiser[Any], config: EngineConfig, compiler: Compiler) -> None:
    """Gives the denoiser the fastest kernel that works for its heads on this device."""
    heads = (getattr(module, "heads", None) for module in denoiser.networks.modules())
    # The number of key heads matters to no kernel.
    kinds = frozenset(replace(each, keys=1) for each in heads if isinstance(each, Heads))
    is_ring = config.parallel_config.ring_degree > 1
    needs = Needs(denoiser.device, generation_of(denoiser.device), denoiser.dtype, kinds, is_ring)
    denoiser.attention.kernel = choose_kernel(config.diffusion_attention_backend, needs, compiler)


def try_fast_paths(runner: DenoiserRunner, config: EngineConfig, mesh: Mesh, row: Branch, fallbacks: Fallbacks) -> None:
    """Turns on overlapped exchanges and CUDA graphs, where they apply and pass. Every rank must call this."""
    denoiser = runner.denoiser
    trials = Trials(denoiser, mesh, row, fallbacks)
    trials.overlap_exchanges()
    if denoiser.device.type == "cuda" and can_replay(denoiser, config):
        runner.forward = graphs = Graphs(denoiser, MOST_GRAPHED_TOKENS, fallbacks)
        trials.replay_graphs(graphs)


def can_replay(denoiser: Denoiser[Any], config: EngineConfig) -> bool:
    """Whether a forward can be captured as a CUDA graph."""
    if config.offloads or config.parallel_config.use_hsdp:  # a graph needs its weights to stay where they are
        return False
    if config.quantization == "int8":  # outside compiled code, torchao's product reads its input on the host
        return False
    packed = [part for part in denoiser.networks.modules() if isinstance(part, Packed)]
    return denoiser.can_replay and all(part.can_replay for part in packed)


def _all_agree(axes: list[Group], device: torch.device, agrees: bool) -> bool:
    """Whether every rank along these axes does. On several ranks, this waits for the device."""
    if all(axis.size == 1 for axis in axes):
        return agrees
    against = torch.full((1,), float(not agrees), device=device)
    for axis in axes:
        axis.sum(against)
    return against.item() == 0


class Trials:
    """Runs a row of the warm-up both ways. Every rank makes the same trials, and all come to the same verdict."""

    def __init__(self, denoiser: Denoiser[Any], mesh: Mesh, row: Branch, fallbacks: Fallbacks) -> None:
        self._denoiser = denoiser
        self._mesh = mesh
        self._row = row
        self._fallbacks = fallbacks

    @torch.no_grad()
    def overlap_exchanges(self) -> None:
        """Lets Ulysses exchange one wave while it attends to another: the halves of the heads, or several rows."""
        group = self._mesh.wide_sequence
        if group.ulysses.size == 1:
            return
        attention = self._denoiser.attention

        def forwards(least_wave: int | None) -> list[Tensor]:
            attention.least_wave = least_wave
            return [*self._denoiser([self._row], group), *self._denoiser([self._row] * 2, group)]

        expected = forwards(least_wave=None)
        problem = self._problem(lambda: forwards(least_wave=0), expected)
        attention.least_wave = None if problem else LEAST_WAVE
        if problem:
            self._fallbacks.note("overlap", f"Ulysses will not overlap its exchanges, which is slower: {problem}")

    @torch.no_grad()
    def replay_graphs(self, graphs: Graphs) -> None:
        """Lets the graphs serve each group whose forward they replay correctly. Under CFG parallelism there are two.

        The trials' graphs are kept, so that their memory is taken before the token budget is measured.
        """
        for group in dict.fromkeys([self._mesh.sequence, self._mesh.wide_sequence]):
            graphs.serve(group, partial(_all_agree, [group.whole, self._mesh.tensor], self._denoiser.device))
            expected = self._denoiser([self._row], group)
            if problem := self._problem(partial(self._replayed, graphs, group), expected):
                graphs.stop_serving(group)
                ranks = group.whole.size * self._mesh.tensor.size
                self._fallbacks.note("cuda_graph", f"No CUDA graphs for a forward on {ranks} ranks: {problem}")

    def _replayed(self, graphs: Graphs, group: SequenceGroup) -> list[Tensor]:
        """The row's result from a graph that was captured with other values."""
        other = replace(self._row, tokens=-self._row.tokens)
        most_tokens = graphs.most_tokens
        graphs.most_tokens = len(other.tokens)
        replays = graphs.replays
        try:
            graphs([other], group)
            graphs([other], group)
            results = graphs([self._row], group)
        finally:
            graphs.most_tokens = most_tokens
        if graphs.replays == replays:
            raise RuntimeError("the capture failed")
        return results

    def _problem(self, fast: Callable[[], list[Tensor]], expected: list[Tensor]) -> str | None:
        """Why the fast path cannot be used, if it fails on any rank."""
        try:
            plain = torch.cat(expected).float()
            error = float((torch.cat(fast()).float() - plain).norm() / plain.norm())
            problem = None if error <= _TOLERANCE else f"its result is off by {error:.0%}"
        except RuntimeError as failure:
            problem = one_line(failure)
        failures = self._mesh.hosts.sum(torch.tensor([float(problem is not None)]))
        return problem or ("it failed on another rank" if failures.item() else None)
