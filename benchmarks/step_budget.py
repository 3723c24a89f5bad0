"""Counts one rank's work in one step, at released sizes, on fake H100s: `python -m benchmarks.step_budget`.

Outside the compiled regions every operation is counted as it is dispatched. Inside one, no GPU code is generated, so
each matrix product, collective and norm counts as a launch, and so does each run of pointwise operations before a
product or at the region's end.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from impasto.accel.graphs import Graphs
from impasto.attention.kernel import Attended, Kernel, Lengths
from impasto.attention.pytorch import Cudnn, Flash
from impasto.parallel import mesh
from impasto.parallel.group import Group
from impasto.parallel.routes import LEAST_WAVE
from impasto.worker.fast_paths import MOST_GRAPHED_TOKENS
from tests.support.checkpoints import build
from tests.support.rank import Rank
from tests.support.released import FakeCuda, silence_streams, write_released

_SQUARE = dict(height=1024, width=1024)
REQUESTS: dict[str, dict[str, Any]] = {
    "z-image": dict(_SQUARE, guidance_scale=0.0),
    "qwen-image": dict(_SQUARE, negative_prompt="blurry, low quality", true_cfg_scale=4.0),
    "flux1": _SQUARE,
}
_PROMPT = "a red fox in deep snow, seen from far away on a clear morning"

_PRODUCTS = {"mm", "addmm", "bmm"}
_NORMS = {"native_layer_norm", "_fused_rms_norm", "mean"}
_COPIES = {"copy_", "cat", "stack", "clone", "index_select", "index_copy_", "index"}
_ALLOCATIONS = {"empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "_unsafe_view"}


@dataclass
class Budget:
    launches: int = 0
    by_host: int = 0  # those of the launches that remain the host's when a CUDA graph replays the forward
    copies: int = 0  # of activations, outside the regions
    copied: int = 0  # bytes
    exchanged: int = 0  # bytes sent to other ranks

    def __str__(self) -> str:
        return f"{self.launches:9}{self.by_host:9}{self.copies:8}{self.copied / 1e6:11.0f}{self.exchanged / 1e6:14.0f}"


class Counter(TorchDispatchMode):
    """Adds up what is dispatched. `in_region` stands in for the compiler's `run`."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.budget = Budget()
        self._ranks = ranks
        self._is_in_region = False
        self._has_pointwise = False  # since the region's last launch

    def in_region(self, region: Callable[..., Any], *args: Any) -> Any:
        if any(isinstance(arg, Tensor) and len(arg) < 2 for arg in args):  # which is never compiled
            return region(*args)
        self._is_in_region = True
        result = region(*args)
        self._end_pointwise_run()
        self._is_in_region = False
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_cuda and leaf.numel()]
        if func.namespace == "c10d":
            self._end_pointwise_run()
            self.budget.launches += 1
            self.budget.exchanged += self._sent(name, args)
        elif outputs and not func.is_view and name not in _ALLOCATIONS:
            self._count_kernel(name, outputs[0])
        return result

    def _count_kernel(self, name: str, output: Tensor) -> None:
        if not self._is_in_region:
            self.budget.launches += 1
            if name in _COPIES and output.dtype == torch.bfloat16:
                self.budget.copies += 1
                self.budget.copied += output.nbytes
        elif name in _PRODUCTS:
            self._end_pointwise_run()
            self.budget.launches += 1
        elif name in _NORMS and output.ndim == 3:  # over each head; one over the whole width fuses with its run
            self.budget.launches += 1
        else:
            self._has_pointwise = True

    def _end_pointwise_run(self) -> None:
        self.budget.launches += self._has_pointwise
        self._has_pointwise = False

    def _sent(self, name: str, args: Any) -> int:
        if name == "alltoall_base_":
            _, outgoing, _, _, sizes, *_ = args
            return outgoing.nbytes * (sum(sizes) - sizes[0]) // max(1, sum(sizes))  # this is the first rank
        if name == "allgather_":
            return args[1][0].nbytes * (self._ranks - 1)
        raise NotImplementedError(f"{name} is not counted")


class OneCall(Kernel):
    """Launches what FlashAttention 3 does: one kernel, and before it a scheduler if there are several rows."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, with_lse: bool = False) -> Attended:
        if len(lengths.queries) > 1:
            lengths.query_bounds.neg()
        return Attended(query.new_zeros(query.shape))


@torch.no_grad()
def count(folder: Path, family: str, ranks: int) -> dict[str, Budget]:
    """The first rank's budget for a request's second step under Ulysses, with each kernel. Call it in a new process."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    mesh._over_gloo = lambda size: Group(size, 0, dist.new_group())  # real gloo would look for real peers
    silence_streams()
    budgets = {}
    with FakeCuda():
        settings = dict(dtype="bfloat16", diffusion_load_format="dummy", offload_modulation=False)
        rank = Rank(folder, device=torch.device("cuda", 0), ulysses_degree=ranks, **settings)
        denoiser = rank.family.denoiser
        denoiser.attention.least_wave = LEAST_WAVE
        state = rank.prepared(rank.job("only", _PROMPT, 0, **REQUESTS[family]))
        denoiser.branches(state)  # the first step also computes the schedule's modulation
        for name, kernel in {"cuDNN": Cudnn(Flash(), rank.compiler), "FlashAttention 3": OneCall()}.items():
            denoiser.attention.kernel = kernel
            budgets[name] = _count_step(rank, state)
        graphs = Graphs(denoiser, MOST_GRAPHED_TOKENS, recorder=lambda work: (lambda: None, work()))
        graphs.serve(rank.mesh.sequence)
        rank.runner.denoising.forward = graphs
        for _ in range(2):  # the shapes are seen, and then captured
            rank.runner.denoising.predict([state])
        around_graph = _count_step(rank, state).launches
    for budget in budgets.values():
        budget.by_host = around_graph + 1 if graphs.replays else budget.launches
    return budgets


def _count_step(rank: Rank, state: Any) -> Budget:
    counter = Counter(rank.mesh.world.size)
    with counter, patch.object(rank.compiler, "run", counter.in_region):
        rank.family.denoiser.advance(state, *rank.runner.denoising.predict([state]))
    return counter.budget


def count_apart(folder: Path, family: str, ranks: int) -> dict[str, Budget]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(count, folder, family, ranks).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(REQUESTS), help=", ".join(REQUESTS))
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 4, 8], help="Ulysses degrees")
    args = parser.parse_args()
    print("             ranks  attention          launches  by host  copies  copied MB  exchanged MB")
    with tempfile.TemporaryDirectory() as scratch:
        for family in args.families:
            folder = write_released(family, build(family, Path(scratch)), Path(scratch, f"full-{family}"), False)
            for ranks in args.ranks:
                for kernel, budget in count_apart(folder, family, ranks).items():
                    print(f"{family:12}{ranks:6}  {kernel:18}{budget}", flush=True)


if __name__ == "__main__":
    main()
