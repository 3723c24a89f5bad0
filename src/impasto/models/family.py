"""A model family is three stages: an encoder, a denoiser and a decoder.

Each loads only its own weights, and may run on a thread or a device of its own. So they share no mutable object, and
what passes between them is plain data, which its reader never changes in place.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.accel.prompt_cache import DEFAULT_BYTES, PromptCache
from impasto.accel.row_adapters import Owners
from impasto.accel.step_cache import StepCache
from impasto.catalog.inputs import Footage, Picture
from impasto.catalog.lora import Loras
from impasto.catalog.settings import Settings
from impasto.errors import RequestError
from impasto.models.adapter_mixer import AdapterMixer, changing
from impasto.models.canvas import Mask, clip_pixels, noised, white_pixels
from impasto.models.loader import Loader
from impasto.models.modulation import STEPS_AT_ONCE, StepModulation
from impasto.models.sampling import Schedule, Trajectory, continued_from, generator_of, pixels_of, sample_of
from impasto.models.schedulers import requested_scheduler
from impasto.models.vae import Autoencoder, Vae
from impasto.parallel.group import SequenceGroup
from impasto.request import Noise, Sound
from impasto.tensors import to_device

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Encoded:
    """What the encoder makes of a request. It is the same for every rank and every layout."""

    texts: tuple[Tensor, ...] = ()  # (text tokens, width) for each prompt: the positive one, then any negative one
    pooled: tuple[Tensor, ...] = ()  # (1, width) for each prompt, from CLIP
    sound_texts: tuple[Tensor, ...] = ()  # for each prompt, where the sound has features of its own
    references: tuple[Tensor, ...] = ()  # the latents of the input pictures
    vision_features: tuple[Tensor, ...] = ()  # the input pictures through a vision encoder
    canvas: Tensor | None = None  # the latents of the picture or the clip that the sample starts from
    voices: tuple[Tensor, ...] = ()  # the latents of the input voices
    revised_prompt: str | None = None
    canvas_deviation: Tensor | None = None  # around `canvas`, for a denoiser that draws a sample with its seed

    def __post_init__(self) -> None:
        if isinstance(self.texts, Tensor):
            raise TypeError("Encoded.texts must be a tuple with a tensor for each prompt, and is a tensor")
        for text in self.texts:
            if text.ndim != 2:
                raise ValueError(f"each of Encoded.texts must be (tokens, width), and one is {tuple(text.shape)}")


@dataclass(frozen=True)
class Denoised:
    """What the denoiser hands to the decoder."""

    latents: Tensor  # as the VAE takes them, but still normalised
    revised_prompt: str | None = None
    sound_latents: Tensor | None = None


@dataclass(frozen=True)
class Condition:
    """What one guidance branch keeps over all its steps."""

    text: Tensor  # (text tokens, width), ready for the blocks
    image_rope: Tensor  # (image tokens, 2, head size / 2): cosines and sines
    text_rope: Tensor | None = None
    time_bias: Tensor | None = None  # added to the time's embedding
    clean: range = range(0)  # image tokens that hold no noise, so their time is zero

    @property
    def token_count(self) -> int:
        """How many tokens pass through the blocks in this branch."""
        return len(self.image_rope) + len(self.text)

    @property
    def prefix_tokens(self) -> int:
        """How many more are only attended to, and are kept as every block's keys and values."""
        return 0


@dataclass(kw_only=True)
class State(Trajectory, Generic[S]):
    """A request between two steps: plain data, owned by no module."""

    settings: S
    conditions: list[Condition]  # positive, then negative
    references: Tensor | None = None  # the latents of the input pictures
    revised_prompt: str | None = None
    cache: StepCache | None = None
    times: Tensor | None = None  # of every step, for a network that is told others than the scheduler's
    # The modulation of some steps, by the first of them and the first condition that has this bias.
    tables: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    @property
    def was_skipped(self) -> bool:
        """Whether the step cache stood in for the last step's forward."""
        return self.cache is not None and self.cache.last_run < self.step - 1


Preparation = Generator[None, None, State[S]]


@dataclass(frozen=True)
class Branch:
    """One row of a batch."""

    tokens: Tensor  # (image tokens, channels)
    time: Tensor  # a scalar, as the network takes it
    condition: Condition
    network: int = 0  # which of the denoiser's networks runs it
    loras: Loras = ()  # its request's; the predictor sets it
    modulation: StepModulation | None = None  # for a network that takes this in place of the time


def times_of(branches: list[Branch]) -> Tensor:
    """A time for each row, then zeros: one for each row where there are clean tokens, since adapters may differ.

    Otherwise there is a single zero, which spares compiled code a graph for a lone row.
    """
    zeros = [torch.zeros_like(branches[0].time)] * (len(time_owners(branches)) - len(branches))
    return torch.stack([*(branch.time for branch in branches), *zeros])


def time_owners(branches: list[Branch]) -> Owners:
    """Whose adapters each of `times_of` gets."""
    rows = [(row, 1) for row in range(len(branches))]
    return rows + (rows if any(branch.condition.clean for branch in branches) else rows[:1])


def all_loras(branches: list[Branch]) -> Loras:
    """The adapters of all the rows, once each."""
    return tuple(dict.fromkeys(lora for branch in branches for lora in branch.loras))


def guide(positive: Tensor, negative: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance."""
    return negative + scale * (positive - negative)


class _StageModule(nn.Module, ABC):
    """What every stage knows: its device, its dtype, and the pixels along one side of a token."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self.device = loader.device
        self.dtype = loader.dtype
        self.token_side = loader.token_side


class Encoder(_StageModule, Generic[S]):
    """The first stage: text encoders, vision encoders, the VAE's encoder and prompt rewriting."""

    tokenizer: Any
    vae: Autoencoder  # where the checkpoint reads pictures, or can start from a canvas

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.adapters = loader.adapters
        self.cached = PromptCache(DEFAULT_BYTES if loader.config.enable_prompt_embed_cache else 0)

    @abstractmethod
    def encode(self, settings: S) -> Encoded:
        """The request's prompts and pictures, as features and latents.

        A RequestError must depend on the settings alone, so that every rank raises it at the same point.
        """

    @torch.no_grad()
    def run(self, settings: S) -> Encoded:
        """`encode`, under the request's adapter, with the latents of any canvas."""
        self.adapters.admit(settings.loras)
        with self.adapters.applied(settings.loras), self.cached.under(changing(self.adapters, settings.loras)):
            encoded = self.encode(settings)
            if settings.inputs.canvas is None and (settings.inputs.footage is None or settings.video_is_control):
                return encoded
            if not isinstance(getattr(self, "vae", None), Autoencoder):
                raise _cannot_start()
            mean, deviation = self.encode_canvas(settings)
            return replace(encoded, canvas=mean, canvas_deviation=deviation)

    def encode_canvas(self, settings: S) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of the canvas's latents. No seed enters, so they can be cached."""
        return self.cached(self.distribution_of, settings.inputs.canvas or settings.inputs.footage)

    def distribution_of(self, source: Picture | Footage) -> tuple[Tensor, Tensor]:
        if isinstance(source, Footage):
            return self.vae.distribution_of(clip_pixels(source.frames, self.device))
        return self.vae.distribution_of(pixels_of(source.image, self.device))

    def tokenize(self, text: str, limit: int, tokenizer: Any = None, **options: Any) -> dict[str, Tensor]:
        """The text as a batch of one. Prompts are encoded one at a time, so none depends on another."""
        tokenizer = self.tokenizer if tokenizer is None else tokenizer
        inputs = tokenizer(text, max_length=limit, truncation=True, return_tensors="pt", **options)
        return {name: to_device(values, self.device) for name, values in inputs.items()}

    def user_turn(self, text: str, thinking: bool) -> str:
        """The text in the tokenizer's chat template."""
        turn = {"role": "user", "content": text}
        return self.tokenizer.apply_chat_template(
            [turn], tokenize=False, add_generation_prompt=True, enable_thinking=thinking
        )


class Denoiser(_StageModule, Generic[S]):
    """The second stage: the whole transformer. A family gives its schedule and its guidance; the sampler is shared."""

    networks: nn.ModuleList  # of which a branch runs one
    can_replay = True  # which kernels a forward launches depends on no tensor's values
    samples_canvas = False  # its stock pipeline starts from a sample of the canvas's latents, and not from their mean

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.adapters = loader.adapters
        self.attention = loader.attention
        self.mixer = AdapterMixer(loader.adapters, loader.attention.regions.adapters)
        self.scheduler = loader.scheduler()  # a pattern: each request gets its own

    @abstractmethod
    def schedule(self, settings: S, image_tokens: int) -> Schedule:
        """The default schedule for these steps and this size. The request's own wishes are laid over it."""

    @abstractmethod
    def prepare(self, settings: S, encoded: Encoded, noise: Noise) -> State[S]:
        """The request before its first step, from `new_state`.

        A RequestError must depend on the arguments alone, so that every rank raises it at the same point.
        """

    @abstractmethod
    def branches(self, state: State[S]) -> list[Branch]:
        """The rows that the next step needs: one for each of `active_conditions`."""

    @abstractmethod
    def velocity(self, state: State[S], predictions: list[Tensor]) -> Tensor:
        """The guidance rule: the branches' predictions as one, in the shape of the latents."""

    def active_conditions(self, state: State[S]) -> list[Condition]:
        """The conditions of the next step's branches, which may change from step to step. It launches no kernel."""
        return state.conditions

    def network_time(self, timestep: Tensor) -> Tensor:
        """The scheduler's timesteps, one or many, as the network takes them."""
        return timestep

    def modulation_times(self, state: State[S]) -> Tensor:
        """What the network's `Modulation` takes for each of the state's steps."""
        return self.network_time(state.scheduler.timesteps[state.steps_left_out :])

    def modulated(self, state: State[S], tokens: Tensor) -> list[Branch]:
        """`branches`, for a network with a `Modulation`. Every rank calls this, since they may share its weights."""
        row = state.step % STEPS_AT_ONCE
        time = self.network_time(state.timestep)
        branches = []
        for condition in self.active_conditions(state):
            table = self._table(state, state.step - row, condition.time_bias)
            clean = table[-1] if condition.clean else None
            branches.append(Branch(tokens, time, condition, modulation=StepModulation(table[row], clean)))
        return branches

    def _table(self, state: State[S], first_step: int, bias: Tensor | None) -> Tensor:
        """The modulation of the steps from this one on, which the state keeps while it takes them."""
        key = first_step, [each.time_bias is bias for each in state.conditions].index(True)
        if key not in state.tables:
            modulation: Any = self.networks[0].modulation
            steps = slice(first_step, first_step + STEPS_AT_ONCE)
            loras = changing(self.adapters, state.settings.loras, modulation)

            def compute(_timesteps: list[float]) -> Tensor:
                with self.adapters.applied(loras):
                    return modulation(self.modulation_times(state)[steps], bias)

            with modulation.cached.under(loras):  # a network may also be told where the last step ends
                table = modulation.cached(compute, state.timesteps[steps.start : steps.stop + 1])
            state.tables = {other: own for other, own in state.tables.items() if other[0] == first_step} | {key: table}
        return state.tables[key]

    def denoised(self, state: State[S]) -> Denoised:
        """The state's latents, for the decoder."""
        return Denoised(state.latents, state.revised_prompt)

    def preparation(self, settings: S, encoded: Encoded, noise: Noise) -> Preparation[S]:
        """`prepare`, under the request's adapter.

        Where that is long, this pauses now and then, so that others take steps and the job can be cancelled.
        """
        yield from ()
        self.adapters.admit(settings.loras)
        if self.samples_canvas:
            encoded, noise = _with_sampled_canvas(encoded, noise)
        with self.adapters.applied(settings.loras):
            state = self.prepare(settings, encoded, noise)
        self.start_from_canvas(state, encoded)
        state.revised_prompt = encoded.revised_prompt
        return state

    def start_from_canvas(self, state: State[S], encoded: Encoded) -> None:
        """Moves a new state, whose latents are noise, to the step that its strength asks for. It needs a canvas."""
        if encoded.canvas is None:
            return
        settings = state.settings
        noise = state.latents
        canvas = self.packed(encoded.canvas).type_as(noise)
        if canvas.shape != noise.shape:
            raise _cannot_start()
        state.leave_out(settings.num_inference_steps - settings.steps_run)
        state.latents = noised(canvas, noise, state.sigma)
        if settings.inputs.mask is not None:
            rows, columns = encoded.canvas.shape[-2:]
            may_change = self.scale_mask(white_pixels(settings.inputs.mask, self.device), rows, columns)
            state.mask = Mask(canvas, noise, self.packed(may_change.expand_as(encoded.canvas)))

    def packed(self, latents: Tensor) -> Tensor:
        """The VAE's latents as a state holds them: the reverse of `denoised`."""
        return latents

    def scale_mask(self, mask: Tensor, rows: int, columns: int) -> Tensor:
        """A mask of pixels as one of latents. In most stock pipelines a latent follows its top left pixel."""
        return F.interpolate(mask, (rows, columns), mode="nearest")

    def new_state(
        self, settings: S, noise: Noise, latents: Tensor, conditions: list[Condition], image_tokens: int
    ) -> State[S]:
        """A state at the start of the request's schedule."""
        scheduler = requested_scheduler(self.scheduler, self.schedule(settings, image_tokens), settings)
        return State.start(scheduler, latents, noise, settings=settings, conditions=conditions)

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        """A prediction for each token of each branch. All of the branches name the same network."""
        network = self.networks[branches[0].network]
        with self.mixer.applied(network, [branch.loras for branch in branches]):
            return network(branches, group)

    def advance(self, state: State[S], predictions: list[Tensor]) -> None:
        """Combines the branches' predictions, and takes the sampler's step."""
        state.take_step(self.velocity(state, predictions))

    def next_step(self, state: State[S]) -> tuple[int, int]:
        """The rows of the next step, and the tokens that pass through its blocks. Both are zero after the last."""
        if state.step == len(state.timesteps):
            return 0, 0
        conditions = self.active_conditions(state)
        return len(conditions), sum(condition.token_count for condition in conditions)


def _with_sampled_canvas(encoded: Encoded, noise: Noise) -> tuple[Encoded, Noise]:
    """A sample in place of the canvas's mean, and the generator after that draw, which stock makes before the noise."""
    mean = encoded.canvas
    if mean is None or encoded.canvas_deviation is None:
        return encoded, noise
    generator = generator_of(noise, mean.device)
    sample = sample_of(mean, encoded.canvas_deviation, generator)
    return replace(encoded, canvas=sample), continued_from(noise, generator)


def _cannot_start() -> RequestError:
    """For a family of another package, whose settings allow what its own VAE or its own packing does not."""
    return RequestError("this model cannot start from an input image", param="image")


class Decoder(_StageModule, Generic[S]):
    """The last stage: the VAE's decoder, and for sound its decoder and a vocoder."""

    autoencoder: Callable[[Loader], Autoencoder] | None = None  # its VAE, whose other half encodes a canvas

    def __init__(self, loader: Loader, vae: Vae) -> None:
        super().__init__(loader)
        self.vae = vae

    def decode(self, settings: S, denoised: Denoised) -> Tensor:
        """Pixels from -1 to 1: (channels, height, width), or with frames or layers after the channels."""
        return self.vae.decode(denoised.latents)[0]

    def decode_sound(self, settings: S, denoised: Denoised) -> Sound | None:
        """The clip's sound, if it has any. One rank alone calls this."""
        return None

    def final_latents(self, settings: S, denoised: Denoised) -> Tensor:
        """The latents as the stock pipeline returns them."""
        return denoised.latents


@dataclass(frozen=True)
class Stages:
    """How to build each stage of a family. A spec's `implementation` names one of these."""

    encoder: Callable[[Loader], Encoder[Any]]
    denoiser: Callable[[Loader], Denoiser[Any]]
    decoder: Callable[[Loader], Decoder[Any]]
