"""From the states of a batch to their branches' predictions, with as few forwards as can be."""

import functools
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
    """For each state, its branches' predictions: from a forward, or guessed by its step cache.

    `ranks` are all those that hold these states. A failed forward changes no state, so it can be tried again.
    """
    branches = [_adapted(denoiser.branches(state), state.settings.loras) for state in states]
    if cache is None:
        return _run_by_network(denoiser, branches, run)
    caches = [state.cache or StepCache(cache, state.timesteps) for state in states]
    networks = [[branch.network for branch in own] for own in branches]
    guesses = [own.guess(state.step, used) for own, state, used in zip(caches, states, networks, strict=True)]
    needed = [[] if guess else own for guess, own in zip(guesses, branches, strict=True)]
    computed = _run_by_network(denoiser, needed, run)
    for state, own, used, predictions in zip(states, caches, networks, computed, strict=True):
        state.cache = own
        if predictions:
            own.learn(state.step, used, predictions, ranks.from_first)
        else:
            own.skipped += 1
    return [guess or predictions for guess, predictions in zip(guesses, computed, strict=True)]


def _adapted(branches: list[Branch], loras: Loras) -> list[Branch]:
    return [replace(branch, loras=loras + branch.loras) for branch in branches] if loras else branches


def _run_by_network(denoiser: Denoiser[Any], branches: list[list[Branch]], run: RunRows) -> list[list[Tensor]]:
    """One forward for each network; and one more for each list of adapters that cannot share that."""

    @functools.cache
    def forward_of(network: int, loras: Loras) -> tuple[int, Loras]:
        return network, () if denoiser.mixer.can_share(denoiser.networks[network], loras) else loras

    forwards: dict[tuple[int, Loras], list[Branch]] = {}
    for own in branches:
        for branch in own:
            forwards.setdefault(forward_of(branch.network, branch.loras), []).append(branch)
    results = {forward: iter(run(rows)) for forward, rows in forwards.items()}
    return [[next(results[forward_of(branch.network, branch.loras)]) for branch in own] for own in branches]
