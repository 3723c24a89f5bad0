"""What the front process knows of ControlNets: a family's kind of them, and a request's settings for one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, model_validator

from impasto.catalog.architectures import keys_like
from impasto.catalog.checkpoint import CONTROLNET, Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, sides_for
from impasto.catalog.original_names import Shapes
from impasto.catalog.pipeline import size_within
from impasto.catalog.settings import Extent, Settings, Share, check_aspect_ratio
from impasto.errors import RequestError

PARAM = "control_image"
SETTINGS = ("controlnet_conditioning_scale", "control_guidance_start", "control_guidance_end", "control_mode")

Config = Mapping[str, Any]
ControlScale = Annotated[float, Field(ge=0, le=100)]


class ControlSettings(Settings):
    """What a model with a ControlNet adds to its family's settings. A request with no control picture is plain."""

    controlnet_conditioning_scale: ControlScale = 1.0
    control_guidance_start: Share = 0.0
    control_guidance_end: Share = 1.0

    _control_share: float = PrivateAttr(0.0)

    @model_validator(mode="after")
    def _starts_before_it_ends(self) -> Self:
        start = self.control_guidance_start
        end = self.control_guidance_end
        if start >= end:
            is_start_given = "control_guidance_start" in self.model_fields_set
            raise RequestError(
                f"control_guidance_start must be below control_guidance_end (got {start:g} and {end:g})",
                param="control_guidance_start" if is_start_given else "control_guidance_end",
            )
        return self

    @classmethod
    @abstractmethod
    def control_share(cls, checkpoint: Checkpoint) -> float:
        """The blocks that the ControlNet runs, as a share of the transformer's."""

    def controls(self, step: int, steps: int) -> bool:
        """Whether the ControlNet acts in this step, which must lie wholly inside the range."""
        in_range = step / steps >= self.control_guidance_start and (step + 1) / steps <= self.control_guidance_end
        return in_range and self.controlnet_conditioning_scale != 0

    def control_tokens(self, picture_tokens: int) -> int:
        """The ControlNet's work on so many tokens, as the tokens that would cost the transformer as much."""
        return ceil(picture_tokens * self._control_share)

    def picture_tokens(self, side: int) -> int:
        own = super().picture_tokens(side)
        return own + self.control_tokens(own)

    @property
    def extent(self) -> Extent:
        extent = super().extent
        if self.inputs.control is None:
            return extent
        return extent._replace(input_pixels=max(extent.input_pixels, self.width * self.height))

    def fit_size(self, given: Given) -> Self:
        """The control picture gives its shape, unless the request has a size or a picture to start from."""
        if given.control is None or given.canvas is not None or given.names >= {"width", "height"}:
            return super().fit_size(given)
        width, height = self._size_like(given)
        return super(ControlSettings, self.derive(width=width, height=height)).fit_size(given)

    def adapt(self, given: Given) -> Self:
        adapted = super().adapt(given)
        if given.control is None:
            return adapted
        return adapted.derive(_control_share=self.control_share(given.checkpoint))

    def find_warnings(self, given: Given) -> Iterator[str]:
        yield from super().find_warnings(given)
        steps = self.expected_steps
        is_wanted = given.control is not None and self.controlnet_conditioning_scale != 0
        if is_wanted and not any(self.controls(step, steps) for step in range(steps)):
            yield f"{PARAM} has no effect, since none of the {steps} steps lies within the range of control guidance"

    def _size_like(self, given: Given) -> Size:
        """The control picture's shape: with the side that the request gives, or else with the default area."""
        assert given.control is not None
        ratio = given.control.width / given.control.height

        def on_grid(length: float, rounded: Callable[[float], int] = round) -> int:
            return max(1, rounded(length / given.token_side)) * given.token_side

        if "width" in given.names:
            return self.width, on_grid(self.width / ratio)
        if "height" in given.names:
            return on_grid(self.height * ratio), self.height
        width, height = sides_for(given.control, self.width * self.height)
        if given.max_pixels is not None and on_grid(width) * on_grid(height) > given.max_pixels:
            return on_grid(width, int), on_grid(height, int)
        return on_grid(width), on_grid(height)


@dataclass(frozen=True, kw_only=True)
class ControlNetSpec(ABC):
    """The kind of ControlNet that a family takes."""

    class_name: str  # in diffusers
    pipeline: str  # the stock pipeline that has one
    implementation: str  # the family's stages with one, as package.module:Name
    settings: type[ControlSettings]
    signs: tuple[str, ...]  # for `keys_like`: a key matches each of these, and no other kind has them all
    shared_keys: tuple[str, ...]  # of its config, which must be as in the transformer's
    depth_keys: tuple[str, ...]  # of its config, which count blocks
    unsupported: Mapping[str, str] = field(default_factory=dict)  # config keys that must be off, and what each means

    def matches(self, shapes: Shapes) -> bool:
        return all(keys_like(sign, shapes) for sign in self.signs)

    @abstractmethod
    def config_of(self, shapes: Shapes, transformer: Config, is_zero: Callable[[str], bool]) -> dict[str, Any]:
        """What a lone file's tensors say of its config. The `shared_keys` that they leave open are the transformer's.

        It raises ValueError with what cannot be told. `is_zero` reads the tensor of a key.
        """

    def fault(self, config: Config, checkpoint: Checkpoint) -> str | None:
        """Why a ControlNet with this config cannot serve the checkpoint, if it cannot."""
        for key, meaning in self.unsupported.items():
            if config.get(key):
                return f"it has {key}={config[key]!r:.40}: it is {meaning}, which is not supported"
        for key in self.depth_keys:
            if key in config and not (type(config[key]) is int and config[key] >= 0):
                return f"its {key} is {config[key]!r:.40}, which is no number of blocks"
        transformer = checkpoint.config("transformer")
        for key in self.shared_keys:
            if key in config and key in transformer and config[key] != transformer[key]:
                return f"its {key} is {config[key]!r:.40}, and the transformer's is {transformer[key]!r:.40}"
        return None

    @abstractmethod
    def residuals(self, config: Config) -> int:
        """How many tensors it hands to the transformer in a step."""

    def sample_settings(self, config: Config) -> dict[str, Any]:
        """The settings that a request with a control picture cannot do without."""
        return {}


def count_blocks(name: str, shapes: Shapes) -> int:
    """The length of the list of this name."""
    numbered = re.compile(rf"(?:^|\.){name}\.(\d+)\.")
    return len({match[1] for key in shapes if (match := numbered.search(key))})


def shape_of(pattern: str, shapes: Shapes) -> tuple[int, ...]:
    """The shape of the tensor whose key matches."""
    if not (keys := keys_like(pattern, shapes)):
        raise ValueError(f"it has no tensor {pattern!r}")
    return tuple(shapes[keys[0]])


def heads_of(width: int, transformer: Config) -> int:
    """The heads of a joint transformer's ControlNet, whose files do not say how large one is."""
    return width // transformer.get("attention_head_dim", 128)


def check_control(kind: type[Settings], given: Given) -> None:
    """Refuses a control picture that nothing would read, and settings for one that the request lacks."""
    call = given.checkpoint.call  # of a stock pipeline
    has_controlnet = CONTROLNET in given.checkpoint.replaced
    if given.control is None:
        is_its_image = call and PARAM not in call  # Stable Diffusion's pipelines take their control picture as `image`
        if not is_its_image and (asked := [name for name in SETTINGS if name in given.names]):
            advice = "" if call or has_controlnet else ", and a ControlNet (see --controlnet)"
            raise RequestError(f"{asked[0]} needs a {PARAM}{advice}", param=asked[0])
        return
    if call and PARAM not in call:
        raise RequestError(f"this pipeline takes no {PARAM}", param=PARAM)
    if not call and not has_controlnet:
        raise RequestError(f"{PARAM} needs a ControlNet, and this model has none (see --controlnet)", param=PARAM)
    check_aspect_ratio(given.control.size, kind.max_aspect_ratio, PARAM, PARAM)


def with_control(inputs: Inputs, settings: Settings, given: Given) -> Inputs:
    """The inputs with any control picture, at the output's size. A stock pipeline scales its own."""
    if given.control is None:
        return inputs
    size = settings.width, settings.height
    if given.checkpoint.call:
        size = size_within(given.control, given.max_pixels)
    picture = given.control if given.control.mode == "RGB" else given.control.convert("RGB")
    return replace(inputs, control=Picture.of(picture, size))
