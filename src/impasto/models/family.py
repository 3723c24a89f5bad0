"""What every model family offers. A request between two steps is a `State`: plain data, owned by no module."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from impasto.accel.prompt_cache import DEFAULT_BYTES, PromptCache
from impasto.catalog.settings import Settings
from impasto.models.loader import Loader
from impasto.parallel.group import SequenceGroup, to_device
from impasto.request import Noise

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Condition:
    """What one guidance branch keeps over all its steps."""

    text: Tensor  # (text tokens, width), ready for the blocks
    image_rope: Tensor  # (image tokens, 2, head size / 2): cosines and sines
    text_rope: Tensor | None = None


@dataclass
class State(Generic[S]):
    settings: S
    latents: Tensor  # shaped as in the stock pipeline
    conditions: list[Condition]  # positive, then negative
    scheduler: Any  # this request's own
    timesteps: list[float]  # on the host, so that choosing by them never waits for the device
    step: int = 0

    @property
    def timestep(self) -> Tensor:
        return self.scheduler.timesteps[self.step]

    def take_step(self, prediction: Tensor) -> None:
        self.latents = self.scheduler.step(prediction, self.timestep, self.latents, return_dict=False)[0]
        self.step += 1


@dataclass(frozen=True)
class Branch:
    """One row of a batch."""

    tokens: Tensor  # (image tokens, channels)
    time: Tensor  # a scalar, as the network takes it
    condition: Condition
    network: int = 0  # which of the family's denoisers runs it


def times_of(branches: list[Branch]) -> Tensor:
    """One for each row, and a spare: a compiled region would need another graph for a table of one row."""
    return torch.stack([branch.time for branch in (*branches, branches[0])])


class Family(nn.Module, ABC, Generic[S]):
    denoisers: nn.ModuleList

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self.device, self.dtype, self.token_side = loader.device, loader.dtype, loader.token_side
        self.tokenizer = loader.tokenizer()
        self.scheduler = loader.scheduler()  # a pattern: each request gets its own
        self.embed = PromptCache(self.encode_prompt, DEFAULT_BYTES * loader.config.enable_prompt_embed_cache)

    @abstractmethod
    def encode_prompt(self, prompt: str, max_tokens: int) -> Tensor:
        """Everything that depends on the prompt alone. Call it through `embed`, which caches."""

    @abstractmethod
    def prepare(self, settings: S, noise: Noise) -> State[S]:
        """A RequestError must depend on the arguments alone, so that every rank raises it at the same point."""

    @abstractmethod
    def branches(self, state: State[S]) -> list[Branch]:
        """The rows that the next step needs. Their number may change from step to step."""

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        """A prediction for each token of each branch. All of the branches name the same network."""
        return self.denoisers[branches[0].network](branches, group)

    @abstractmethod
    def advance(self, state: State[S], predictions: list[Tensor]) -> None:
        """Combines the branches' predictions, and takes the scheduler's step."""

    @abstractmethod
    def decode(self, state: State[S]) -> Tensor:
        """(3, height, width) or (3, frames, height, width), from -1 to 1."""

    def token_ids(self, text: str, limit: int) -> Tensor:
        """(1, tokens). Prompts are encoded one at a time and unpadded, so none depends on another."""
        ids = self.tokenizer(text, max_length=limit, truncation=True).input_ids
        return to_device(torch.tensor([ids]), self.device)

    def new_state(self, settings: S, latents: Tensor, conditions: list[Condition], scheduler: Any) -> State[S]:
        """`scheduler` has its timesteps set, on the host."""
        timesteps = scheduler.timesteps.tolist()
        scheduler.timesteps = to_device(scheduler.timesteps, self.device)
        scheduler.set_begin_index(0)
        return State(settings, latents, conditions, scheduler, timesteps)
