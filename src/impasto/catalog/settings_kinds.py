"""The kinds of settings that families build on: for clips, for a start from a canvas, and for each kind of guidance."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

from PIL import Image
from pydantic import Field, model_validator

from impasto.catalog.inputs import Given, Picture, opaque
from impasto.catalog.settings import LONGEST_SIDE, FrameRate, Scale, Settings
from impasto.config.ceilings import MAX_FRAMES
from impasto.errors import RequestError
from impasto.request import merge_settings


class ClipSettings(Settings):
    """The settings of a model that makes video."""

    aliases: ClassVar[dict[str, str]] = {"frame_rate": "fps"}
    frames_per_latent: ClassVar[int] = 1  # after the first, which has one frame
    reads_frame_rate: ClassVar[bool] = False  # its network is told the rate

    num_frames: int = Field(default=81, ge=1, le=MAX_FRAMES)
    fps: FrameRate = 16.0
    model_fps: FrameRate | None = None  # the rate that the network is told, where that is not the file's
    seconds: float | None = Field(default=None, gt=0)  # sets the frames, unless they are given

    @model_validator(mode="before")
    @classmethod
    def _two_rates(cls, given: dict[str, Any]) -> dict[str, Any]:
        """As in vLLM-Omni, where both are given `frame_rate` is the model's rate and `fps` the file's."""
        if cls.model_config.get("extra") == "allow" or given.get("fps") is None or "frame_rate" not in given:
            return given
        others = {name: value for name, value in given.items() if name != "frame_rate"}
        return merge_settings(others, {"model_fps": given["frame_rate"]})

    @model_validator(mode="after")
    def _not_too_long(self) -> Self:
        if (self._frames_by_seconds() or 0) > MAX_FRAMES:
            raise RequestError(f"seconds x fps must be at most {MAX_FRAMES} frames", param="seconds")
        return self

    def _frames_by_seconds(self) -> float | None:
        if self.seconds is None or "num_frames" in self.model_fields_set:
            return None
        return self.seconds * self.fps

    def implied_values(self) -> dict[str, Any]:
        if (frames := self._frames_by_seconds()) is None:
            return super().implied_values()
        later_latents = max(0, round((frames - 1) / self.frames_per_latent))
        return super().implied_values() | {"num_frames": 1 + later_latents * self.frames_per_latent}

    def find_warnings(self, given: Given) -> Iterator[str]:
        yield from super().find_warnings(given)
        if self.network_fps != self.fps and not self.reads_frame_rate:
            yield "frame_rate has no effect beside fps, since this model is not told its rate"

    @property
    def frame_rate(self) -> float:
        return self.fps

    @property
    def network_fps(self) -> float:
        return self.model_fps or self.fps

    @property
    def latent_frames(self) -> int:
        return (self.num_frames - 1) // self.frames_per_latent + 1

    @property
    def frames_made(self) -> int:
        return (self.latent_frames - 1) * self.frames_per_latent + 1


class CanvasSettings(Settings):
    """The settings of a model that can start part of the way, from a picture or a video. See `catalog.canvas`."""

    takes_mask = True
    starts_from_pictures: ClassVar[bool] = True
    default_strength: ClassVar[float] = 0.6
    masked_strength: ClassVar[float] = 1.0  # the default with a mask

    strength: float | None = Field(default=None, gt=0, le=1)  # once resolved, None means that there is no canvas

    @property
    def steps_run(self) -> int:
        """The last `strength` of the steps, rounded up in the arithmetic of the stock pipelines for pictures."""
        steps = self.num_inference_steps
        return steps - int(steps - steps * (self.strength or 1))

    def longest_side(self, given: Given) -> int:
        """The most that a side may be which follows from the canvas."""
        return LONGEST_SIDE

    def scale_canvas(self, picture: Image.Image) -> Picture:
        """The picture at the size that is drawn."""
        return Picture.of(opaque(picture), (self.width, self.height))


class TrueCfgSettings(CanvasSettings):
    """The settings of a model whose pipeline guides only with a negative prompt. Here, a scale is enough."""

    rounds_size_down = True
    cfg_scale_name = "true_cfg_scale"
    blank_prompt: ClassVar[str] = ""

    @property
    def guided(self) -> bool:
        return getattr(self, self.cfg_scale_name) > 1 and self.negative_prompt is not None

    def adapt(self, given: Given) -> Self:
        is_asked = self.model_fields_set & {"true_cfg_scale", "negative_prompt_2"}
        if is_asked and self.negative_prompt is None and getattr(self, self.cfg_scale_name) > 1:
            return self.derive(negative_prompt=self.blank_prompt)
        return self


class CfgSettings(CanvasSettings):
    """The settings of a model with classifier-free guidance, which a scale above 1 turns on."""

    guidance_scale: Scale

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 1
