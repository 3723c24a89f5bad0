"""From the states of a batch to their branches' predictions, with as few forwards as can be."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from impasto.accel.step_cache import StepCache
from impasto.catalog.lora import Loras
from impasto.config.step_cache import StepCacheConfig
from impasto.models.family import Branch, Denoiser, State
from impasto.parallel.group import Group

RunRows = Callable[[list[Branch]], list[Tensor]]


def predict(
    denoiser: Denoiser[Any], states: list[State[Any]], run: RunRows, cache: StepCacheConfig | None, ranks: Group
) -> list[list[Tensor]]:
    """`ranks` are all those that hold these states. A failed forward changes none of them, so it can be tried again."""
    branches = [_adapted(denoiser.branches(state), state.settings.loras) for state in states]
    if cache is None:
        return _run_by_network(branches, run)
    caches = [state.cache or StepCache(cache, state.timesteps) for state in states]
    networks = [[branch.network for branch in own] for own in branches]
    guesses = [own.guess(state.step, used) for own, state, used in zip(caches, states, networks, strict=True)]
    computed = _run_by_network([[] if guess else own for guess, own in zip(guesses, branches, strict=True)], run)
    for state, own, used, predictions in zip(states, caches, networks, computed, strict=True):
        state.cache = own
        if predictions:
            own.learn(state.step, used, predictions, ranks.from_first)
        else:
            own.skipped += 1
    return [guess or predictions for guess, predictions in zip(guesses, computed, strict=True)]


def _adapted(branches: list[Branch], loras: Loras) -> list[Branch]:
    return [replace(branch, loras=loras) for branch in branches] if loras else branches


def _run_by_network(branches: list[list[Branch]], run: RunRows) -> list[list[Tensor]]:
    """With another adapter, it is another network."""
    by_network: dict[tuple[int, Loras], list[Branch]] = {}
    for own in branches:
        for branch in own:
            by_network.setdefault((branch.network, branch.loras), []).append(branch)
    results = {network: iter(run(rows)) for network, rows in by_network.items()}
    return [[next(results[branch.network, branch.loras]) for branch in own] for own in branches]
