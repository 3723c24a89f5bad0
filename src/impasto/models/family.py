"""What every model family offers. A request between two steps is a `State`: plain data, owned by no module."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from impasto.accel.no_waiting import NoWaiting
from impasto.accel.prompt_cache import DEFAULT_BYTES, PromptCache
from impasto.accel.step_cache import StepCache
from impasto.catalog.lora import Lora
from impasto.catalog.settings import Settings
from impasto.models.loader import Loader
from impasto.parallel.group import SequenceGroup, to_device
from impasto.request import Noise, Sound

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Condition:
    """What one guidance branch keeps over all its steps."""

    text: Tensor  # (text tokens, width), ready for the blocks
    image_rope: Tensor  # (image tokens, 2, head size / 2): cosines and sines
    text_rope: Tensor | None = None
    time_bias: Tensor | None = None  # added to the time's embedding
    clean: range = range(0)  # image tokens that hold no noise, so their time is zero


@dataclass
class State(Generic[S]):
    settings: S
    latents: Tensor
    conditions: list[Condition]  # positive, then negative
    scheduler: Any  # this request's own
    timesteps: list[float]  # on the host, so that choosing by them never waits for the device
    step: int = 0
    references: Tensor | None = None  # the latents of the input pictures
    kept: tuple[Tensor, Tensor, Tensor] | None = None  # under a mask: the canvas, the noise, and what may change
    revised_prompt: str | None = None
    previous: Tensor | None = None  # the latents before the last step
    cache: StepCache | None = None

    @property
    def timestep(self) -> Tensor:
        return self.scheduler.timesteps[self.step]

    @property
    def was_skipped(self) -> bool:
        """The step cache stood in for the last step's forward."""
        return self.cache is not None and self.cache.last_run < self.step - 1

    def take_step(self, prediction: Tensor) -> None:
        self.previous = self.latents
        with NoWaiting():
            self.latents = self.scheduler.step(prediction, self.timestep, self.latents, return_dict=False)[0]
        self.step += 1

    def foreseen(self) -> Self:
        """The picture so far: a flow is nearly straight, so this follows the last step's line down to no noise."""
        assert self.previous is not None
        before, now = map(float, self.scheduler.sigmas[self.step - 1 : self.step + 1])
        stride = before / (before - now) if before > now else 1.0
        return replace(
            self, latents=torch.lerp(self.previous.float(), self.latents.float(), stride).type_as(self.latents)
        )


Preparation = Generator[None, None, State[S]]


@dataclass(frozen=True)
class Branch:
    """One row of a batch."""

    tokens: Tensor  # (image tokens, channels)
    time: Tensor  # a scalar, as the network takes it
    condition: Condition
    network: int = 0  # which of the family's denoisers runs it
    lora: Lora | None = None  # its request's; the predictor sets it


def times_of(branches: list[Branch]) -> Tensor:
    """One for each row, then a zero for clean tokens. That also spares compiled code a graph for a table of one row."""
    return torch.stack([*(branch.time for branch in branches), torch.zeros_like(branches[0].time)])


def guide(positive: Tensor, negative: Tensor, scale: float) -> Tensor:
    return negative + scale * (positive - negative)


class Family(nn.Module, ABC, Generic[S]):
    denoisers: nn.ModuleList
    vae: Any  # a Decoder, or one of its kinds
    can_replay = True  # which kernels a forward launches depends on no tensor's values

    def __init__(self, loader: Loader, tokenizer: str = "tokenizer") -> None:
        super().__init__()
        self.device, self.dtype, self.token_side = loader.device, loader.dtype, loader.token_side
        self.tokenizer = self.load_tokenizer(loader, tokenizer)
        self.scheduler = loader.scheduler()  # a pattern: each request gets its own
        self.offload, self.adapters = loader.offload, loader.adapters
        self.cached = PromptCache(DEFAULT_BYTES * loader.config.enable_prompt_embed_cache)

    def load_tokenizer(self, loader: Loader, component: str) -> Any:
        return loader.tokenizer(component)

    @abstractmethod
    def prepare(self, settings: S, noise: Noise) -> State[S]:
        """A RequestError must depend on the arguments alone, so that every rank raises it at the same point."""

    def preparation(self, settings: S, noise: Noise) -> Preparation[S]:
        """Where `prepare` is long, this pauses now and then, so that others take steps and the job can be cancelled."""
        yield from ()
        if settings.lora is not None:
            self.adapters.admit(settings.lora)
        with self.adapters.applied(settings.lora), self.cached.under(settings.lora):
            return self.prepare(settings, noise)

    @abstractmethod
    def branches(self, state: State[S]) -> list[Branch]:
        """The rows that the next step needs. Their number may change from step to step."""

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        """A prediction for each token of each branch. All of the branches name the same network and adapter."""
        with self.adapters.applied(branches[0].lora):
            return self.denoisers[branches[0].network](branches, group)

    @abstractmethod
    def advance(self, state: State[S], predictions: list[Tensor]) -> None:
        """Combines the branches' predictions, and takes the scheduler's step."""

    @abstractmethod
    def decode(self, state: State[S]) -> Tensor:
        """(channels, height, width), or with frames or layers after the channels; from -1 to 1."""

    def decode_sound(self, state: State[S]) -> Sound | None:
        """Runs on one rank alone."""
        return None

    def final_latents(self, state: State[S]) -> Tensor:
        """As the stock pipeline returns them."""
        return state.latents

    def tokenize(self, text: str, limit: int, tokenizer: Any = None, **options: Any) -> dict[str, Tensor]:
        """A batch of one. Prompts are encoded one at a time, so none depends on another."""
        tokenizer = self.tokenizer if tokenizer is None else tokenizer
        inputs = tokenizer(text, max_length=limit, truncation=True, return_tensors="pt", **options)
        return {name: to_device(values, self.device) for name, values in inputs.items()}

    def user_turn(self, text: str, thinking: bool) -> str:
        turn = {"role": "user", "content": text}
        return self.tokenizer.apply_chat_template(
            [turn], tokenize=False, add_generation_prompt=True, enable_thinking=thinking
        )

    def new_state(self, settings: S, latents: Tensor, conditions: list[Condition], scheduler: Any) -> State[S]:
        """`scheduler` has its timesteps set, on the host."""
        timesteps = scheduler.timesteps.tolist()
        scheduler.timesteps = to_device(scheduler.timesteps, self.device)
        scheduler.set_begin_index(0)
        return State(settings, latents, conditions, scheduler, timesteps)
