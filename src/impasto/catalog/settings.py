"""The settings of one picture. A family's subclass adds its own, with its diffusers pipeline's defaults."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import permutations
from math import ceil, prod
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, opaque
from impasto.catalog.lora import Loras
from impasto.catalog.samplers import (
    FULL_NOISE,
    MULTISTEP,
    SamplerName,
    Sigmas,
    Timesteps,
    check_gaps,
    first_rise,
    predictions_for,
    sampler_of,
)
from impasto.config.ceilings import MAX_PROMPT_CHARACTERS, MAX_STEPS
from impasto.errors import RequestError
from impasto.request import merge_settings


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("is not valid Unicode") from None
    return text


SIDES = ("width", "height")
LONGEST_SIDE = 16383  # the most that every output format can hold
LEAST_FPS = 1
MOST_FPS = 240

Prompt = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS), AfterValidator(_encodable)]
Scale = Annotated[float, Field(ge=0, le=1000)]  # far beyond this, guidance overflows
Share = Annotated[float, Field(ge=0, le=1)]
Shift = Annotated[float, Field(ge=0.01, le=100)]  # far beyond these, a schedule's steps round to one another
FrameRate = Annotated[float, Field(ge=LEAST_FPS, le=MOST_FPS)]
Side = Annotated[int, Field(ge=1, le=LONGEST_SIDE)]
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]
_BYTES_PER_TOKEN = 4  # of UTF-8, which is about right for English and for Chinese
_TEMPLATE_TOKENS = 8  # that a chat template leaves around a prompt
_GUIDANCE_NAMES = {"guidance_scale", "true_cfg_scale"}
_NEED_GUIDANCE = {
    "negative_prompt", "negative_prompt_2", "negative_prompt_3", "audio_negative_prompt",
    "skip_guidance_layers", "cfg_normalization", "cfg_normalize", "cfg_renorm_min",
}  # fmt: skip
# vLLM-Omni's defaults, which its clients send to every model. They ask nothing of a model that lacks the setting.
_NEUTRAL = dict(
    guidance_rescale=0.0,
    eta=0.0,
    layers=4,
    resolution=640,
    partial_images=0,
    frame_interpolation_exp=1,
    frame_interpolation_scale=1.0,
    cfg_normalize=False,
    use_en_prompt=False,
    generate_sound=False,
    enable_frame_interpolation=False,
)


def is_neutral(name: str, value: Any) -> bool:
    """Whether a setting asks for nothing, so that a model which lacks it need not refuse it."""
    if name == "bot_task":  # its benchmark sends one to every model
        return True
    return name in _NEUTRAL and (value == _NEUTRAL[name] or str(value).lower() == str(_NEUTRAL[name]).lower())


def too_many_pixels(what: str, most: int, param: str) -> RequestError:
    return RequestError(f"{what} is over the limit of {most} pixels (max_generated_image_size)", param=param)


def check_aspect_ratio(size: Size, most: int, what: str, param: str) -> None:
    """Refuses an input picture that is too narrow, either way."""
    if max(size) > most * min(size):
        raise RequestError(
            f"{what} is {size[0]}x{size[1]}; one side may be at most {most} times the other", param=param
        )


class Extent(NamedTuple):
    """How large one output is, and its inputs."""

    pixels: int  # of one frame
    frames: int = 1  # or layers
    input_pixels: int = 0  # of the largest picture that the VAE encodes
    input_frames: int = 1  # of an input video
    prefix_tokens: int = 0  # whose keys and values the denoiser keeps for every block, over all rows


class Phase(NamedTuple):
    """A run of a job's steps that are all of one size."""

    steps: int
    rows: int
    tokens: int  # of one step, over all rows


class Settings(BaseModel):
    """What one output is made from: a frozen value, which `resolve_settings` builds through the hooks below."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rounds_size_down: ClassVar[bool] = False  # or else a size off the grid is refused; each as its pipeline does
    min_tokens_across: ClassVar[int] = 1
    max_aspect_ratio: ClassVar[int] = 20  # of an input picture
    aliases: ClassVar[dict[str, str]] = {}  # other names of settings
    voice_counts: ClassVar[range] = range(1)
    video_counts: ClassVar[range] = range(1)  # that it reads as references
    task_of_references: ClassVar[str | None] = None  # the `task` that `reference_images` imply, if the model has tasks
    cfg_scale_name: ClassVar[str] = "guidance_scale"  # the setting that turns the negative branch on
    guidance_counts_from_zero: ClassVar[bool] = False  # so its scale is one less than the same guidance in most models
    takes_mask: ClassVar[bool] = False
    needs_mask: ClassVar[bool] = False
    video_is_control: ClassVar[bool] = False  # an input video steers each frame, and any mask is the video's
    read_by_vllm_omni: ClassVar[frozenset[str]] = frozenset()  # it lacks them, and they are never set aside
    transparent: ClassVar[bool] = False  # its pictures have an alpha channel
    text_in_sequence: ClassVar[bool] = True  # its text passes through the blocks; not so for cross-attention

    prompt: Prompt
    negative_prompt: Prompt | None = None
    height: Side = 1024
    width: Side = 1024
    num_frames: int = Field(default=1, ge=1, le=1)
    num_inference_steps: Steps = 50
    sample_solver: SamplerName | None = None  # None is the checkpoint's scheduler
    sigmas: Sigmas | None = None  # which the model's shift then moves
    timesteps: Timesteps | None = None  # which only `flow_shift` moves
    flow_shift: Shift | None = None  # in place of the model's shift

    # What is derived is private, so that no request can name it.
    _inputs: Inputs = PrivateAttr(Inputs())
    _loras: Loras = PrivateAttr(())
    _warnings: tuple[str, ...] = PrivateAttr(())

    def __setattr__(self, name: str, value: Any) -> None:
        """Pydantic freezes only the fields."""
        if name.startswith("_"):
            raise AttributeError(f"settings are frozen; derive({name}=...) makes a copy with another value")
        super().__setattr__(name, value)

    def derive(self, **values: Any) -> Self:
        """A copy with other values for some fields or private attributes. They stay out of `model_fields_set`."""
        private = {name: value for name, value in values.items() if name.startswith("_")}
        derived = self.model_copy(update={name: value for name, value in values.items() if name not in private})
        derived.model_fields_set.intersection_update(self.model_fields_set)
        for name, value in private.items():
            BaseModel.__setattr__(derived, name, value)
        return derived

    @classmethod
    def guidance_names(cls) -> tuple[str, str] | None:
        """The name of the model's guidance scale and the name that it lacks. None if it has both, or neither."""
        for own, other in permutations(_GUIDANCE_NAMES):
            if own in cls.model_fields and other not in cls.model_fields:
                return own, other
        return None

    @model_validator(mode="before")
    @classmethod
    def _omit_neutral(cls, given: dict[str, Any]) -> dict[str, Any]:
        if cls.model_config.get("extra") == "allow":
            return given
        return {name: value for name, value in given.items() if name in cls.model_fields or not is_neutral(name, value)}

    @model_validator(mode="before")
    @classmethod
    def _one_guidance_scale(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The settings without the guidance scale that the model lacks.

        Scripts written for any model send both names. The wrong one alone is a mistake, unless it means "off".
        """
        if (names := cls.guidance_names()) is None:
            return given
        own, other = names
        if other not in given:
            return given
        if own not in given and given[other] not in (0, 1):
            raise RequestError(f"this model has no {other}; its guidance is set with {own}", param=other)
        return {key: value for key, value in given.items() if key != other}

    @model_validator(mode="before")
    @classmethod
    def _own_names(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The settings with their aliases replaced. This runs first, since it is defined last."""
        if cls.aliases.keys().isdisjoint(given):
            return given
        return merge_settings(*({cls.aliases.get(name, name): value} for name, value in given.items()))

    @property
    @abstractmethod
    def guided(self) -> bool:
        """Whether a step has a negative branch."""

    @property
    def prompts(self) -> list[str]:
        """The positive prompt, then any negative one."""
        return [self.prompt, self.negative_prompt or ""] if self.guided else [self.prompt]

    @property
    def levels_name(self) -> str | None:
        """The setting that spells out the noise levels, if one does."""
        return next((name for name in ("sigmas", "timesteps") if getattr(self, name)), None)

    @property
    def asked_sigmas(self) -> list[float] | None:
        """The noise levels that are spelled out, from 1 downwards."""
        return [timestep / FULL_NOISE for timestep in self.timesteps] if self.timesteps else self.sigmas

    @property
    def expected_steps(self) -> int:
        """The steps that the engine will count: one for each time that the network predicts."""
        return predictions_for(self.steps_run, self.sample_solver)

    @property
    def latent_frames(self) -> int:
        return 1

    @property
    def frames_made(self) -> int:
        """The frames of the output, or its layers."""
        return 1

    @property
    def steps_run(self) -> int:
        """How many of the schedule's steps are taken."""
        return self.num_inference_steps

    @property
    def extent(self) -> Extent:
        if self.inputs.footage is not None:
            return Extent(self.width * self.height, self.frames_made, self.width * self.height, self.frames_made)
        pictures = [picture.image for picture in (*self.inputs.references, self.inputs.canvas) if picture]
        largest = max((picture.width * picture.height for picture in pictures), default=0)
        clips = [clip.frames.shape for clip in self.inputs.clips]
        encoded = [(largest, 1), *((height * width, frames) for frames, height, width, _ in clips)]
        return Extent(self.width * self.height, self.frames_made, *max(encoded, key=prod))

    @property
    def frame_rate(self) -> float | None:
        """Frames per second, or None for a still picture."""
        return None

    @property
    def size(self) -> str:
        """The size as OpenAI writes it: "auto" where only the worker will know."""
        return f"{self.width}x{self.height}"

    @property
    def inputs(self) -> Inputs:
        return self._inputs

    @property
    def loras(self) -> Loras:
        return self._loras

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the request asked for that can have no effect."""
        return self._warnings

    @property
    def rows(self) -> int:
        """The guidance branches of a step."""
        return len(self.prompts)

    @property
    def text_tokens(self) -> int:
        """The expected text tokens of one row. A family that pads or cuts its text overrides this guess."""
        length = sum(len(prompt.encode()) for prompt in self.prompts) / len(self.prompts)
        return ceil(length / _BYTES_PER_TOKEN) + _TEMPLATE_TOKENS

    @property
    def written_tokens(self) -> int:
        """The most text that the encoder may write, where that can take longer than the watchdog would wait."""
        return 0

    def tokens(self, side: int) -> int:
        """The tokens that are expected to pass through the blocks in one step, over all rows."""
        text = self.text_tokens * self.rows if self.text_in_sequence else 0
        return self.picture_tokens(side) + text

    def picture_tokens(self, side: int) -> int:
        """The tokens of the output and of any input pictures in one step, over all rows."""
        pixels = self.height * self.width * self.latent_frames
        pixels += sum(picture.image.width * picture.image.height for picture in self.inputs.references)
        return pixels // side**2 * self.rows

    def phases(self, side: int) -> tuple[Phase, ...]:
        """All the steps, where they differ much in size. `rows` and `tokens` are then those of the largest."""
        return ()

    def idle_settings(self, given: Given) -> set[str]:
        """Those of its fields that `check` would refuse and vLLM-Omni would drop, which may be set aside."""
        return set()

    def vllm_omni_values(self, given: Given) -> dict[str, Any]:
        """Other values for some settings, with which the result is what vLLM-Omni makes of this request."""
        return {}

    def stock_values(self) -> dict[str, Any]:
        """For `impasto check`: other values for some settings, with which the stock pipeline makes the same result.

        None leaves one out. It raises `ConfigError` for a request that no one call of that pipeline can make.
        """
        return {}

    # The hooks of a family, in the order in which `resolve_settings` calls them.

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        """How many input pictures the model reads as references."""
        return range(1)

    @classmethod
    def sample_picture_count(cls, checkpoint: Checkpoint) -> int:
        """How many pictures the warm-up's and the planner's request has: the fewest, where it has no video."""
        return cls.picture_counts(checkpoint)[0]

    @classmethod
    def places_keyframes(cls) -> bool:
        """Whether a request says which frames its pictures are, and so may give the last one alone."""
        return "frame_indices" in cls.model_fields

    @classmethod
    def takes_video(cls, checkpoint: Checkpoint) -> bool:
        """Whether a request may start from a video."""
        return False

    def check_sampling(self, given: Given) -> None:
        """Raises `RequestError` for noise levels that contradict another setting, or that the sampler cannot follow."""
        name = self.levels_name
        sigmas = self.asked_sigmas
        if name is None or sigmas is None:
            return
        if self.sigmas and self.timesteps:
            raise RequestError("sigmas and timesteps both set the noise levels; give one of them", param="timesteps")
        if self.timesteps and max(self.timesteps) <= 1:
            raise RequestError(f"timesteps count from {FULL_NOISE}; levels from 1 are sigmas", param="timesteps")
        if "num_inference_steps" in self.model_fields_set and self.num_inference_steps != len(sigmas):
            raise RequestError(
                f"num_inference_steps is {self.num_inference_steps}, but the {name} make it {len(sigmas)};"
                " leave one of them out",
                param=name,
            )
        sampler = self.sample_solver or sampler_of(given.checkpoint.config("scheduler"))
        may_rise = name == "sigmas" and self.sample_solver is None and sampler not in MULTISTEP  # as in diffusers
        if not may_rise and (rise := first_rise(getattr(self, name))):
            raise RequestError(f"{name} must descend, and {rise}", param=name)
        check_gaps(sigmas, sampler, name)

    def implied_values(self) -> dict[str, Any]:
        """The settings that follow from others."""
        sigmas = self.asked_sigmas
        return {"num_inference_steps": len(sigmas)} if sigmas else {}

    def size_from_pictures(self, given: Given) -> Size | None:
        """The output's size for a request with pictures. None keeps the default."""
        return None

    def chosen_sides(self, given: Given) -> frozenset[str]:
        """Which of width and height the pictures do not decide: those that the request or a default gives."""
        return frozenset(self.model_fields_set.intersection(SIDES))

    def fit_size(self, given: Given) -> Self:
        """A copy with a size that the model can make: by default, whole tokens."""
        return self.derive(height=self._on_grid("height", given), width=self._on_grid("width", given))

    def check(self, given: Given) -> None:
        """Raises `RequestError` for what this checkpoint cannot do."""

    def adapt(self, given: Given) -> Self:
        """A copy with whatever else depends on the checkpoint or on the pictures."""
        return self

    def check_pixels(self, most: int) -> None:
        """Raises `RequestError` if a picture or a frame would have more pixels than the operator allows."""
        if self.width * self.height > most:
            raise too_many_pixels(f"size {self.width}x{self.height}", most, "size")

    def scale_inputs(self, given: Given) -> Inputs:
        """The pictures and voices as the model reads them: by default, at the output's size."""
        return Inputs(tuple(Picture.of(opaque(picture), (self.width, self.height)) for picture in given.pictures))

    def find_warnings(self, given: Given) -> Iterator[str]:
        """The request's warnings: here, one for each guidance setting that was asked for and can have no effect."""
        scale = getattr(self, self.cfg_scale_name, 1)
        if self.guided:
            return
        if self.cfg_scale_name in given.names and 0 < scale < 1:
            yield f"{self.cfg_scale_name} has no effect below 1 (got {scale:g})"
        for name in sorted(given.names):
            value = getattr(self, name, None)
            if name in _NEED_GUIDANCE and (value.strip() if isinstance(value, str) else value):
                yield f"{name} has no effect, since guidance is off at {self.cfg_scale_name}={scale:g}"

    def _on_grid(self, name: str, given: Given) -> int:
        side = given.token_side
        length = getattr(self, name)
        least = side * self.min_tokens_across
        if length < least:
            source = ", from the input image" if given.pictures and name not in given.names else ""
            raise RequestError(f"{name} must be at least {least} (got {length}{source})", param=name)
        lower = length // side * side
        if length != lower and not self.rounds_size_down:
            raise RequestError(
                f"{name} must be a multiple of {side}, such as {lower} or {lower + side} (got {length})", param=name
            )
        return lower
