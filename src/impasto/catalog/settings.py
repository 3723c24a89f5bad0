"""The settings of one picture. A family's subclass adds its own, with its diffusers pipeline's defaults."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, opaque
from impasto.catalog.lora import Lora
from impasto.config.ceilings import MAX_FRAMES, MAX_PROMPT_CHARACTERS, MAX_STEPS
from impasto.errors import RequestError
from impasto.request import merge_settings


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("is not valid Unicode") from None
    return text


Prompt = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS), AfterValidator(_encodable)]
Scale = Annotated[float, Field(ge=0, le=1000)]  # far beyond this, guidance overflows
Share = Annotated[float, Field(ge=0, le=1)]
Shift = Annotated[float, Field(ge=0.01, le=100)]  # far beyond these, a schedule's steps round to one another
Side = Annotated[int, Field(ge=1, le=16383)]  # the most that every output format can hold
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]
_GUIDANCE_NAMES = {"guidance_scale", "true_cfg_scale"}
_NEED_GUIDANCE = {"negative_prompt", "negative_prompt_2", "negative_prompt_3", "audio_negative_prompt"}
_NEED_GUIDANCE |= {"skip_guidance_layers", "cfg_normalization", "cfg_normalize", "cfg_renorm_min"}
# vLLM-Omni's defaults, which its clients send to every model. They ask nothing of a model that lacks the setting.
_NEUTRAL = dict(guidance_rescale=0.0, eta=0.0, layers=4, resolution=640, partial_images=0)
_NEUTRAL |= dict(frame_interpolation_exp=1, frame_interpolation_scale=1.0)
_NEUTRAL |= dict.fromkeys(["cfg_normalize", "use_en_prompt", "generate_sound", "enable_frame_interpolation"], False)


def is_neutral(name: str, value: Any) -> bool:
    if name == "bot_task":  # its benchmark sends one to every model
        return True
    return name in _NEUTRAL and (value == _NEUTRAL[name] or str(value).lower() == str(_NEUTRAL[name]).lower())


def unused_guidance_name(asked: dict[str, Any], settings: "Settings") -> Iterator[str]:
    """A warning for the scale that the model lacks, where it stands beside the model's own and asks for another."""
    if len(others := _GUIDANCE_NAMES.difference(type(settings).model_fields)) == 1:
        (other,), (own,) = others, _GUIDANCE_NAMES - others
        said = {str(asked.get(other)), f"{asked.get(other)}.0"}  # a form or a flag gives text
        if said.isdisjoint(map(str, (None, 0.0, 1.0, getattr(settings, own)))):
            yield f"{other} has no effect: this model's guidance is set with {own}"


def _check_count(what: str, count: int, allowed: range) -> None:
    if count not in allowed:
        least, most = allowed[0], allowed[-1]
        number = "no" if most == 0 else str(most) if least == most else f"{least} to {most}"
        raise RequestError(f"this model takes {number} {what}{'s' * (most > 1)} (got {count})")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    rounds_size_down: ClassVar[bool] = False  # or else a size off the grid is refused; each as its pipeline does
    min_tokens_across: ClassVar[int] = 1
    max_aspect_ratio: ClassVar[int] = 20  # of an input picture
    aliases: ClassVar[dict[str, str]] = {}  # other names of settings
    voice_counts: ClassVar[range] = range(1)
    cfg_scale_name: ClassVar[str] = "guidance_scale"  # the setting that turns the negative branch on
    takes_mask: ClassVar[bool] = False
    transparent: ClassVar[bool] = False  # its pictures have an alpha channel

    prompt: Prompt
    negative_prompt: Prompt | None = None
    height: Side = 1024
    width: Side = 1024
    num_frames: int = Field(default=1, ge=1, le=1)
    num_inference_steps: Steps = 50

    _inputs: Inputs = PrivateAttr(Inputs())  # private, so that no request can name it
    _lora: Lora | None = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def _omit_neutral(cls, given: dict[str, Any]) -> dict[str, Any]:
        if cls.model_config.get("extra") == "allow":
            return given
        return {name: value for name, value in given.items() if name in cls.model_fields or not is_neutral(name, value)}

    @model_validator(mode="before")
    @classmethod
    def _one_guidance_scale(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Scripts written for any model send both names. The other one alone is a mistake, unless it means "off"."""
        others = _GUIDANCE_NAMES.difference(cls.model_fields)
        if len(others) != 1 or (other := others.pop()) not in given:
            return given
        (own,) = _GUIDANCE_NAMES - {other}
        if own not in given and given[other] not in (0, 1):
            raise ValueError(f"this model has no {other}; its guidance is set with {own}")
        return {key: value for key, value in given.items() if key != other}

    @model_validator(mode="before")
    @classmethod
    def _own_names(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Runs first, since it is defined last."""
        if cls.aliases.keys().isdisjoint(given):
            return given
        return merge_settings(*({cls.aliases.get(name, name): value} for name, value in given.items()))

    @property
    @abstractmethod
    def guided(self) -> bool:
        """Whether a step has a negative branch."""

    def idle_guidance(self, given: Given) -> Iterator[str]:
        """A warning for each guidance setting that was asked for, and can have no effect."""
        scale = getattr(self, self.cfg_scale_name, 1)
        if self.guided:
            return
        if self.cfg_scale_name in given.names and 0 < scale < 1:
            yield f"{self.cfg_scale_name} has no effect below 1 (got {scale:g})"
        for name in sorted(given.names):
            value = getattr(self, name, None)
            if name in _NEED_GUIDANCE and (value.strip() if isinstance(value, str) else value):
                yield f"{name} has no effect, since guidance is off at {self.cfg_scale_name}={scale:g}"

    @property
    def prompts(self) -> list[str]:
        """The positive one, then any negative one."""
        return [self.prompt, self.negative_prompt or ""] if self.guided else [self.prompt]

    @property
    def latent_frames(self) -> int:
        return 1

    @property
    def frame_rate(self) -> float | None:
        """None for a still picture."""
        return None

    @property
    def size(self) -> str:
        """As OpenAI writes it: "auto" where only the worker will know."""
        return f"{self.width}x{self.height}"

    @property
    def inputs(self) -> Inputs:
        return self._inputs

    @property
    def lora(self) -> Lora | None:
        return self._lora

    def take_lora(self, lora: Lora) -> None:
        self._lora = lora

    @property
    def rows(self) -> int:
        """The branches of a step."""
        return len(self.prompts)

    def tokens(self, side: int) -> int:
        """In one step, over all branches."""
        pixels = self.height * self.width * self.latent_frames
        pixels += sum(picture.image.width * picture.image.height for picture in self.inputs.references)
        return pixels // side**2 * self.rows

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        """How many input pictures a request may have."""
        return range(1)

    def fit(self, given: Given) -> None:
        """Applies the rules that depend on the checkpoint or on the pictures."""
        if given.pictures and (size := self._size_from_pictures(given)):
            for name, length in zip(("width", "height"), size, strict=True):
                if name not in self._sizes_chosen(given):
                    vars(self)[name] = length
        self._fit_to_grid(given)
        self._adapt(given)

    def take_pictures(self, given: Given) -> None:
        """After `fit`, which settles the size."""
        if given.pictures:
            self._inputs = self._scale(given)
        if given.mask is not None:
            canvas = Picture.of(opaque(given.pictures[0]), (self.width, self.height))
            self._inputs = replace(self._inputs, canvas=canvas, mask=given.mask.resize(canvas.image.size))

    @classmethod
    def check_pictures(cls, given: Given) -> None:
        _check_count("input image", len(given.pictures), cls.picture_counts(given.checkpoint))
        _check_count("audio reference", len(given.voices), cls.voice_counts)
        for picture in given.pictures:
            if max(picture.size) > cls.max_aspect_ratio * min(picture.size):
                raise RequestError(
                    f"an input image is {picture.width}x{picture.height};"
                    f" one side may be at most {cls.max_aspect_ratio} times the other"
                )
        if given.mask is None:
            return
        if not cls.takes_mask:
            raise RequestError("this model cannot use a mask")
        if not given.pictures:
            raise RequestError("a mask needs an input image")
        if (mask := given.mask.size) != (size := given.pictures[0].size):
            raise RequestError(f"the mask is {mask[0]}x{mask[1]}, but the first image is {size[0]}x{size[1]}")

    def _sizes_chosen(self, given: Given) -> frozenset[str]:
        """By the request or the operator. The pictures decide the others."""
        return frozenset(self.model_fields_set)

    def _size_from_pictures(self, given: Given) -> Size | None:
        return None

    def _adapt(self, given: Given) -> None:
        """Refuses, or adjusts, what this checkpoint cannot do."""

    def _scale(self, given: Given) -> Inputs:
        """By default the model reads its pictures at the output's size."""
        return Inputs(tuple(Picture.of(opaque(picture), (self.width, self.height)) for picture in given.pictures))

    def _fit_to_grid(self, given: Given) -> None:
        side = given.token_side
        for name in ("height", "width"):
            length, least = getattr(self, name), side * self.min_tokens_across
            if length < least:
                source = ", from the input image" if given.pictures and name not in given.names else ""
                raise RequestError(f"{name} must be at least {least} (got {length}{source})")
            lower = length // side * side
            if length != lower and not self.rounds_size_down:
                raise RequestError(
                    f"{name} must be a multiple of {side}, such as {lower} or {lower + side} (got {length})"
                )
            vars(self)[name] = lower  # derived, so it does not count as set


class FlowSettings(Settings):
    """For models whose schedule the caller may spell out."""

    sigmas: list[Annotated[float, Field(gt=0, le=1)]] | None = Field(default=None, min_length=1, max_length=MAX_STEPS)

    @model_validator(mode="after")
    def _steps_follow_sigmas(self) -> Self:
        if self.sigmas is not None:
            self.num_inference_steps = len(self.sigmas)
        return self


class ClipSettings(Settings):
    frames_per_latent: ClassVar[int] = 1  # after the first, which has one frame

    num_frames: int = Field(default=81, ge=1, le=MAX_FRAMES)
    fps: float = Field(default=16.0, ge=1, le=240)
    seconds: float | None = Field(default=None, gt=0)  # sets the frames, unless they are given

    @model_validator(mode="after")
    def _frames_follow_seconds(self) -> Self:
        if self.seconds is not None and "num_frames" not in self.model_fields_set:
            if (frames := self.seconds * self.fps) > MAX_FRAMES:
                raise ValueError(f"seconds x fps must be at most {MAX_FRAMES} frames")
            vars(self)["num_frames"] = max(0, round((frames - 1) / self.frames_per_latent)) * self.frames_per_latent + 1
        return self

    @property
    def frame_rate(self) -> float:
        return self.fps

    @property
    def latent_frames(self) -> int:
        return (self.num_frames - 1) // self.frames_per_latent + 1

    @property
    def frames_made(self) -> int:
        return (self.latent_frames - 1) * self.frames_per_latent + 1
