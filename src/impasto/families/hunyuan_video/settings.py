"""The settings and size rules of HunyuanVideo 1.5."""

import re
from math import sqrt
from typing import Any

from PIL import Image, ImageOps
from pydantic import Field

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, opaque
from impasto.catalog.settings import LONGEST_SIDE, FrameRate, Scale, Share, Side
from impasto.catalog.settings_kinds import CfgSettings, ClipSettings
from impasto.config.ceilings import MAX_FRAMES
from impasto.errors import CheckpointError, RequestError
from impasto.families.hunyuan_video.guider import guider_of

IMAGE_TO_VIDEO = "HunyuanVideo15ImageToVideoPipeline"
MAX_PROMPT_TOKENS = 1000
MAX_QUOTED_TOKENS = 256
_SIGLIP_TOKENS = 729
_WIDEST_BUCKET = 4  # times its height, or the other way round
_MOST_ENLARGED = 8  # times the output's area, which a picture may have before it is cropped
_QUOTATION = re.compile('"([^"\n]*+)"|“([^”\n]*+)”')


def quoted_text(prompt: str) -> str:
    """What ByT5 reads of a prompt: each quotation once, in a sentence of its own. It is empty if there is none."""
    quotations = dict.fromkeys(straight or curly for straight, curly in _QUOTATION.findall(prompt))
    return "".join(f'Text "{quotation}". ' for quotation in quotations)


def token_side(checkpoint: Checkpoint) -> int:
    return checkpoint.config("vae").get("spatial_compression_ratio", 16)


def _target_size(checkpoint: Checkpoint) -> int:
    """The side of a square with the area that the model was trained for."""
    size = checkpoint.config("transformer").get("target_size", 640)
    if not isinstance(size, int) or not token_side(checkpoint) <= size <= 4096:
        raise CheckpointError(f"the transformer of {checkpoint.folder} has target_size={size!r:.20}, as no model does")
    return size


def nearest_bucket(shape: Size, target_size: float, side: int) -> Size:
    """The size of the training bucket that is nearest to this shape, without being further from a square."""
    tokens = max(1, round((target_size / side) ** 2))
    ratios = {
        (columns * side, rows * side): round(rows / columns, 5)
        for rows in range(tokens, 0, -1)
        for columns in range(max(1, tokens // (rows + 1)), tokens // rows + 1)
        if max(rows, columns) <= _WIDEST_BUCKET * min(rows, columns)
    }
    wanted = shape[1] / shape[0]
    allowed = [size for size, ratio in ratios.items() if (ratio <= wanted if wanted >= 1 else ratio >= wanted)]
    return min(allowed, key=lambda size: abs(ratios[size] - wanted))


def _default_size(checkpoint: Checkpoint) -> Size:
    return nearest_bucket((16, 9), _target_size(checkpoint), token_side(checkpoint))


def checkpoint_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """What the stock pipeline takes from the transformer's config and from the guider."""
    width, height = _default_size(checkpoint)
    defaults: dict[str, Any] = dict(width=width, height=height)
    if guider := guider_of(checkpoint):
        defaults |= dict(guidance_scale=guider.scale, guidance_rescale=guider.guidance_rescale)
    return defaults


def _cropped(picture: Image.Image, width: int, height: int) -> Image.Image:
    """The middle of the picture at this size. As in stock, it is scaled to cover the size, and then cut."""
    covering_width = max(width, picture.width * height // picture.height)
    covering_height = max(height, picture.height * width // picture.width)
    if covering_width * covering_height > _MOST_ENLARGED * width * height:
        return ImageOps.fit(picture, (width, height), Image.Resampling.LANCZOS)  # which cuts first
    left = covering_width // 2 - width // 2
    top = covering_height // 2 - height // 2
    covering = picture.resize((covering_width, covering_height), Image.Resampling.LANCZOS)
    return covering.crop((left, top, left + width, top + height))


class HunyuanVideoSettings(ClipSettings, CfgSettings):
    """The arguments of both pipelines, and the guider's."""

    frames_per_latent = 4
    rounds_size_down = True
    takes_mask = False
    starts_from_pictures = False
    default_strength = 0.8

    height: Side = 480
    width: Side = 848
    num_frames: int = Field(default=121, ge=1, le=MAX_FRAMES)
    fps: FrameRate = 24.0
    guidance_scale: Scale = 7.5  # of the guider that a modular pipeline makes for itself
    guidance_rescale: Share = 0.0
    cfg_normalize: bool = False  # vLLM-Omni's

    @property
    def text_tokens(self) -> int:
        quoted = sum(min(len(quoted_text(prompt).encode()), MAX_QUOTED_TOKENS) for prompt in self.prompts)
        seen = _SIGLIP_TOKENS * len(self.inputs.vision_inputs)
        return min(super().text_tokens, MAX_PROMPT_TOKENS) + quoted // self.rows + seen

    def picture_tokens(self, side: int) -> int:
        """An input picture's latents are more channels of the clip's tokens, and not more tokens."""
        return self.height * self.width * self.latent_frames // side**2 * self.rows

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        """A modular pipeline with an image encoder may do without a picture, unless it is the step-distilled one."""
        if not {"image_encoder", "feature_extractor"} <= set(checkpoint.components()):
            return range(1)
        needs_one = checkpoint.pipeline == IMAGE_TO_VIDEO or checkpoint.config("transformer").get("use_meanflow")
        return range(1, 2) if needs_one else range(2)

    @classmethod
    def takes_video(cls, checkpoint: Checkpoint) -> bool:
        return 0 in cls.picture_counts(checkpoint)

    def chosen_sides(self, given: Given) -> frozenset[str]:
        """Only the request's: a default size gives the area, and the picture the shape."""
        return given.names & {"width", "height"}

    def size_from_pictures(self, given: Given) -> Size:
        (picture,) = given.pictures
        side = given.token_side
        if chosen := self.chosen_sides(given):
            zoom = self.width / picture.width if "width" in chosen else self.height / picture.height
            width, height = (min(max(1, round(length * zoom / side)) * side, LONGEST_SIDE) for length in picture.size)
            return width, height
        if (self.width, self.height) == _default_size(given.checkpoint):
            return nearest_bucket(picture.size, _target_size(given.checkpoint), side)
        return nearest_bucket(picture.size, sqrt(self.width * self.height), side)

    def check(self, given: Given) -> None:
        is_meanflow = given.checkpoint.config("transformer").get("use_meanflow")
        if is_meanflow and self.sample_solver not in (None, "euler"):
            raise RequestError(
                f"this model predicts the mean velocity of a whole step, so {self.sample_solver} cannot apply;"
                " use euler",
                param="sample_solver",
            )

    def scale_inputs(self, given: Given) -> Inputs:
        first_frame = Picture.of(_cropped(opaque(given.pictures[0]), self.width, self.height))
        return Inputs((first_frame,), (first_frame,))
