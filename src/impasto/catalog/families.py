"""The supported model families: their settings, their rules and their well-known checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, model_validator

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.settings import MAX_FRAMES, FlowSettings, Scale, Settings, Side

DEMO = "demo"


@dataclass(frozen=True)
class FamilySpec:
    name: str
    implementation: str  # module:class, imported by workers only
    settings: type[Settings]
    token_side: Callable[[Checkpoint], int]  # pixels along one side of a token
    heads_key: str  # in the transformer's config
    cards: dict[str, dict[str, Any]]  # by hub id, what its model card sets differently from the pipeline


class QwenImageSettings(FlowSettings):
    rounds_size_down = True

    true_cfg_scale: Scale = 4.0

    @property
    def guided(self) -> bool:
        return self.true_cfg_scale > 1 and self.negative_prompt is not None


class ZImageSettings(FlowSettings):
    guidance_scale: Scale = 5.0
    cfg_normalization: Scale = 0.0
    cfg_truncation: Scale = 1.0
    flow_shift: float | None = Field(default=None, gt=0)

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 0


class WanSettings(Settings):
    height: Side = 480
    width: Side = 832
    num_frames: int = Field(default=81, ge=1, le=MAX_FRAMES)
    fps: float = Field(default=16.0, ge=1, le=240)
    seconds: float | None = Field(default=None, gt=0)  # sets the frames, unless they are given
    guidance_scale: Scale = 5.0
    guidance_scale_2: Scale | None = None
    boundary_ratio: float | None = Field(default=None, ge=0, le=1)
    flow_shift: float | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _frames_follow_seconds(self) -> Self:
        if self.seconds is not None and "num_frames" not in self.model_fields_set:
            if self.seconds * self.fps > MAX_FRAMES:
                raise ValueError(f"seconds x fps must be at most {MAX_FRAMES} frames")
            vars(self)["num_frames"] = max(1, round(self.seconds * self.fps))  # derived, so it does not count as set
        return self

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 1

    @property
    def latent_frames(self) -> int:
        """The clip has one frame for the first of these, and four for each of the others."""
        return self.num_frames // 4 + 1

    @property
    def frame_rate(self) -> float:
        return self.fps


def _wan_token_side(checkpoint: Checkpoint) -> int:
    return 2 * checkpoint.config("vae").get("scale_factor_spatial", 8)


def _causal_vae_token_side(checkpoint: Checkpoint) -> int:
    return 2 * 2 ** len(checkpoint.config("vae")["temperal_downsample"])


def _image_vae_token_side(checkpoint: Checkpoint) -> int:
    return 2 * 2 ** (len(checkpoint.config("vae")["block_out_channels"]) - 1)


# By the pipeline class that the checkpoint's index names.
FAMILIES = {
    "QwenImagePipeline": FamilySpec(
        name="Qwen-Image",
        implementation="impasto.models.qwen_image:QwenImage",
        settings=QwenImageSettings,
        token_side=_causal_vae_token_side,
        heads_key="num_attention_heads",
        cards={
            DEMO: dict(height=128, width=128, num_inference_steps=20, negative_prompt="", true_cfg_scale=2.0),
            "Qwen/Qwen-Image": dict(height=1328, width=1328, negative_prompt=" "),
        },
    ),
    "ZImagePipeline": FamilySpec(
        name="Z-Image",
        implementation="impasto.models.z_image:ZImage",
        settings=ZImageSettings,
        token_side=_image_vae_token_side,
        heads_key="n_heads",
        cards={
            "Tongyi-MAI/Z-Image-Turbo": dict(num_inference_steps=9, guidance_scale=0.0),
            "Tongyi-MAI/Z-Image": dict(guidance_scale=4.0),
        },
    ),
    "WanPipeline": FamilySpec(
        name="Wan",
        implementation="impasto.models.wan:Wan",
        settings=WanSettings,
        token_side=_wan_token_side,
        heads_key="num_attention_heads",
        cards={
            "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": {},
            "Wan-AI/Wan2.1-T2V-14B-Diffusers": {},
            "Wan-AI/Wan2.2-T2V-A14B-Diffusers": dict(
                height=720, width=1280, num_inference_steps=40, guidance_scale=4.0, guidance_scale_2=3.0
            ),
        },
    ),
}
