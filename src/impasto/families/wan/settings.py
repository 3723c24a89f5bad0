"""The settings and rules of Wan."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field

from impasto.catalog.checkpoint import INDEX, Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, nearest_size, opaque
from impasto.catalog.settings import Scale, Share, Side
from impasto.catalog.settings_kinds import CanvasSettings, ClipSettings
from impasto.errors import RequestError

_BARELY_GUIDED = 1.000001  # a scale that turns guidance on, and changes no pixel


class WanClipSettings(ClipSettings):
    """What all of Wan's pipelines share: their sizes, and a scale for each of up to two transformers."""

    frames_per_latent = 4
    text_in_sequence = False

    height: Side = 480
    width: Side = 832
    guidance_scale: Scale = 5.0
    guidance_scale_2: Scale | None = None
    boundary_ratio: Share | None = None
    max_sequence_length: int = Field(default=512, ge=1, le=1024)

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 1

    @property
    def text_tokens(self) -> int:
        return self.max_sequence_length

    def find_warnings(self, given: Given) -> Iterator[str]:
        yield from super().find_warnings(given)
        if self.guidance_scale_2 is None:
            return
        ratio = self.boundary_ratio
        if ratio is None:
            ratio = given.checkpoint.read(INDEX).get("boundary_ratio")
        if "guidance_scale_2" in given.names and self.guidance_scale_2 not in (0, 1):
            if not self.guided:
                yield f"guidance_scale_2 has no effect, since guidance is off at guidance_scale={self.guidance_scale:g}"
            elif not ratio:
                yield "guidance_scale_2 has no effect, since no step lies below the boundary_ratio"
        if "guidance_scale" in given.names and self.guided and ratio == 1:
            yield "guidance_scale only turns guidance on: at boundary_ratio=1 the steps take guidance_scale_2"

    def idle_settings(self, given: Given) -> set[str]:
        """With one transformer, vLLM-Omni's text-to-video pipeline still changes to the second scale half-way."""
        changes_scale = self.guidance_scale_2 not in (None, self.guidance_scale)
        if given.checkpoint.has_two_stages or (changes_scale and given.checkpoint.pipeline == "WanPipeline"):
            return set()
        return {"guidance_scale_2", "boundary_ratio"}

    def vllm_omni_values(self, given: Given) -> dict[str, Any]:
        """It rounds a size down. And where stock's first scale turns guidance on for both, it asks each scale apart."""
        side = given.token_side
        lengths = {name: getattr(self, name) for name in given.names & {"width", "height"}}
        values: dict[str, Any] = {name: each // side * side for name, each in lengths.items() if each > side}
        if self.guidance_scale_2 is not None and self.guided != (self.guidance_scale_2 > 1):
            values["guidance_scale"] = max(self.guidance_scale, _BARELY_GUIDED)
            values["guidance_scale_2"] = max(self.guidance_scale_2, 1.0)
        return {name: value for name, value in values.items() if value != getattr(self, name)}

    @property
    def latent_frames(self) -> int:
        """The latent frames. As in the pipeline, a multiple of four is rounded up."""
        return self.num_frames // 4 + 1

    @property
    def denoised_frames(self) -> int:
        """The latent frames that pass through the transformer."""
        return self.latent_frames

    def chosen_sides(self, given: Given) -> frozenset[str]:
        """Only the request's: a default size gives the area, and the picture the shape, as on the model cards."""
        return given.names & {"width", "height"}

    def size_from_pictures(self, given: Given) -> Size:
        return nearest_size(given.pictures[0], self.height * self.width, given.token_side)

    def fit_size(self, given: Given) -> Self:
        """As in stock, a side must be a multiple of 16, which TI2V-5B then rounds down to its tokens of 32."""
        side = given.token_side
        lengths = dict(width=self.width, height=self.height)
        rounded = {name: each // side * side for name, each in lengths.items() if each % 16 == 0 and each > side}
        return super(WanClipSettings, self.derive(**rounded)).fit_size(given)

    def check(self, given: Given) -> None:
        for name in ("guidance_scale_2", "boundary_ratio"):
            if getattr(self, name) is not None and not given.checkpoint.has_two_stages:
                raise RequestError(
                    f"{name} needs a checkpoint with two transformers, such as Wan2.2-T2V-A14B", param=name
                )


class WanSettings(WanClipSettings, CanvasSettings):
    """For a clip from text, from pictures at its ends, or from a video that is partly noised."""

    takes_mask = False
    starts_from_pictures = False
    default_strength = 0.8

    @property
    def steps_run(self) -> int:
        """The last `strength` of the steps, which its stock pipeline rounds down."""
        return int(self.num_inference_steps * (self.strength or 1))

    @classmethod
    def takes_video(cls, checkpoint: Checkpoint) -> bool:
        """Only a checkpoint that can do without a picture."""
        return 0 in cls.picture_counts(checkpoint)

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        """How many pictures it takes: the first frame, then the last."""
        config = checkpoint.config("transformer")
        if config["in_channels"] == config["out_channels"]:
            return range(2 if checkpoint.read(INDEX).get("expand_timesteps") else 1)
        if config.get("image_dim") is None:
            return range(1, 3)
        return range(2, 3) if config.get("pos_embed_seq_len") else range(1, 2)

    def check(self, given: Given) -> None:
        super().check(given)
        if len(given.pictures) > self.latent_frames:
            raise RequestError("a first and a last image need at least 5 frames", param="num_frames")

    def scale_inputs(self, given: Given) -> Inputs:
        inputs = super().scale_inputs(given)
        if "image_encoder" not in given.checkpoint.components():
            return inputs
        unscaled = tuple(Picture.of(opaque(picture)) for picture in given.pictures)
        return Inputs(inputs.references, unscaled)
