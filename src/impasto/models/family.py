"""A model family is three stages: an encoder, a denoiser and a decoder.

Each loads only its own weights, and may run on a thread or a device of its own. So they share no mutable object, and
what passes between them is plain data, which its reader never changes in place.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from impasto.accel.compiler import Compiler
from impasto.accel.offload import Offload
from impasto.accel.prompt_cache import DEFAULT_BYTES, PromptCache
from impasto.accel.row_adapters import Owners
from impasto.accel.step_cache import StepCache
from impasto.catalog.lora import Loras
from impasto.catalog.model import Model
from impasto.catalog.settings import Settings
from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.errors import CheckpointError, one_line
from impasto.models.adapter_mixer import AdapterMixer, changing
from impasto.models.config_keys import config_path
from impasto.models.loader import Loader, ModelLoad, NamesOnlyLoader
from impasto.models.modulation import STEPS_AT_ONCE, Modulation, StepModulation
from impasto.models.sampling import Schedule, Trajectory, new_scheduler, rehearse
from impasto.models.vae import Vae
from impasto.parallel.group import SequenceGroup
from impasto.parallel.mesh import Mesh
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
    canvas: Tensor | None = None  # the latents of the picture under a mask
    voices: tuple[Tensor, ...] = ()  # the latents of the input voices
    revised_prompt: str | None = None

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


@dataclass(kw_only=True)
class State(Trajectory, Generic[S]):
    """A request between two steps: plain data, owned by no module."""

    settings: S
    conditions: list[Condition]  # positive, then negative
    references: Tensor | None = None  # the latents of the input pictures
    revised_prompt: str | None = None
    cache: StepCache | None = None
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
        """`encode`, under the request's adapter."""
        self.adapters.admit(settings.loras)
        with self.adapters.applied(settings.loras), self.cached.under(changing(self.adapters, settings.loras)):
            return self.encode(settings)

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

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.adapters = loader.adapters
        self.attention = loader.attention
        self.mixer = AdapterMixer(loader.adapters, loader.attention.regions.adapters)
        self.scheduler = loader.scheduler()  # a pattern: each request gets its own

    @abstractmethod
    def schedule(self, settings: S, image_tokens: int) -> Schedule:
        """What the request asks of the scheduler."""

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
                    return modulation(self.network_time(state.scheduler.timesteps[steps]), bias)

            with modulation.cached.under(loras):
                table = modulation.cached(compute, state.timesteps[steps])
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
        with self.adapters.applied(settings.loras):
            state = self.prepare(settings, encoded, noise)
        state.revised_prompt = encoded.revised_prompt
        return state

    def new_state(
        self, settings: S, noise: Noise, latents: Tensor, conditions: list[Condition], image_tokens: int
    ) -> State[S]:
        """A state at the start of the request's schedule."""
        scheduler = new_scheduler(self.scheduler, self.schedule(settings, image_tokens))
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


class Decoder(_StageModule, Generic[S]):
    """The last stage: the VAE's decoder, and for sound its decoder and a vocoder."""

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


class Family(nn.Module):
    """The stages that one rank holds. The others are None.

    With `offload`, the encoder's and the denoiser's layers take turns on the device, so those two must not run at once.
    """

    def __init__(self, stages: Mapping[Stage, Any], load: ModelLoad, compiler: Compiler) -> None:
        super().__init__()
        self.compiler = compiler
        self.encoder: Encoder[Any] | None = stages.get(Stage.ENCODE)
        self.denoiser: Denoiser[Any] | None = stages.get(Stage.DENOISE)
        self.decoder: Decoder[Any] | None = stages.get(Stage.DECODE)
        self.device = load.device
        self.dtype = load.dtype
        self.offload: Offload | None = load.offload

    def release(self) -> None:
        """Frees what the device holds besides the weights themselves. No stage may be running."""
        if self.offload is not None:
            self.offload.clear()
        if self.encoder is not None:
            self.encoder.cached.clear()
            self.encoder.adapters.clear()
        if self.denoiser is not None:
            self.denoiser.adapters.clear()
        for module in self.modules():
            if isinstance(module, Modulation):
                module.cached.clear()


def stages_of(model: Model) -> Stages:
    """The model's family, imported."""
    stages = resolve_name(model.family.implementation)
    if not isinstance(stages, Stages):
        raise TypeError(f"{model.family.implementation} must be a Stages(encoder, denoiser, decoder)")
    return stages


@torch.no_grad()
def load_family(
    model: Model,
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    meshes: Mapping[Stage, Mesh],
    compiler: Compiler,
    keep_16_bits: bool = False,
    shared_folder: Path | None = None,
) -> Family:
    """The stages that `meshes` names, each loaded for its own mesh."""
    stages = stages_of(model)
    # The denoiser comes first: a checkpoint or an adapter for another model nearly always shows there.
    builders = {Stage.DENOISE: stages.denoiser, Stage.ENCODE: stages.encoder, Stage.DECODE: stages.decoder}
    is_first_rank = all(mesh.world.index == 0 for mesh in meshes.values())
    load = ModelLoad(model, config, device, dtype, keep_16_bits, is_first_rank, shared_folder)
    loaded: dict[Stage, Any] = {}
    for stage, build in builders.items():
        if stage in meshes:
            loaded[stage] = build(Loader(load, stage, meshes[stage], compiler))
            _check_stage(loaded[stage], stage, model)
        elif config.lora_path or config.lora_dir:  # an adapter is judged against the whole model
            build(NamesOnlyLoader(load, stage))
    load.startup_adapters.finish()
    family = Family(loaded, load, compiler)
    if family.denoiser is not None:
        _check_scheduler(family.denoiser, model)
    return family


def _check_stage(built: object, stage: Stage, model: Model) -> None:
    """Names a slip in a new family, which would otherwise show far from its cause."""
    kind = {Stage.ENCODE: Encoder, Stage.DENOISE: Denoiser, Stage.DECODE: Decoder}[stage]
    if not isinstance(built, kind):
        raise TypeError(
            f"{model.family.implementation} has {type(built).__name__} as its {kind.__name__};"
            " the order is Stages(encoder, denoiser, decoder)"
        )
    if kind is Denoiser and not hasattr(built, "networks"):
        raise TypeError(f"{type(built).__name__}.__init__ must set self.networks, a ModuleList with its transformer")


def _check_scheduler(denoiser: Denoiser[Any], model: Model) -> None:
    """Refuses a scheduler that cannot follow the family's schedule, with which the stock pipeline fails too."""
    settings = model.family.settings.model_construct(prompt="", num_inference_steps=4)
    schedule = denoiser.schedule(settings, image_tokens=256)
    try:
        rehearse(denoiser.scheduler, schedule)
    except Exception as error:  # each scheduler fails in its own way
        raise CheckpointError(
            f"{model.family.name} cannot run with the {type(denoiser.scheduler).__name__} of"
            f" {config_path(model.checkpoint, 'scheduler')} ({one_line(error)}); use the scheduler that it came with"
        ) from None
