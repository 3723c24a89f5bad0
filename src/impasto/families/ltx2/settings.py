"""The settings and rules of LTX-2."""

from collections.abc import Iterator
from typing import Self

from pydantic import Field, NonNegativeInt

from impasto.catalog.inputs import Given
from impasto.catalog.settings import FrameRate, Scale, Share, Side, Steps
from impasto.catalog.settings_kinds import ClipSettings
from impasto.config.ceilings import MAX_FRAMES
from impasto.errors import RequestError

_GUIDANCE_KEYS = ("cfg_scale", "cfg_guidance_scale", "stg_scale", "stg_guidance_scale", "rescale_scale", "stg_blocks")
_READ_BY_VLLM_OMNI = frozenset(
    {f"{modality}_{key}" for modality in ("video", "audio") for key in _GUIDANCE_KEYS}
    | {"video_modality_scale", "a2v_guidance_scale", "v2a_guidance_scale", "stage_1_sigmas", "stage_2_sigmas"}
    | {"image_crf", "audio_latents", "decode_timestep", "decode_noise_scale"}
)


class LtxSettings(ClipSettings):
    reads_frame_rate = True
    frames_per_latent = 8
    read_by_vllm_omni = _READ_BY_VLLM_OMNI
    text_in_sequence = False
    min_tokens_across = 2  # its VAE pads by reflection

    height: Side = 512
    width: Side = 768
    num_frames: int = Field(default=121, ge=1, le=MAX_FRAMES)
    fps: FrameRate = 24.0
    num_inference_steps: Steps = 30
    max_sequence_length: int = Field(default=1024, ge=128, le=1024, multiple_of=128)
    guidance_scale: Scale = 3.0
    stg_scale: Scale = 1.0
    modality_scale: Scale = 3.0
    guidance_rescale: Share = 0.7
    # As in the pipeline, a zero here takes the video's value.
    audio_guidance_scale: Scale = 7.0
    audio_stg_scale: Scale = 1.0
    audio_modality_scale: Scale = 3.0
    audio_guidance_rescale: Share = 0.7
    spatio_temporal_guidance_blocks: list[NonNegativeInt] = Field(default=[28], min_length=1)
    motion_speed: float = Field(default=1.0, ge=0.01, le=100)
    generate_sound: bool = True

    _can_perturb: bool = False  # the checkpoint, in any of the chosen blocks

    @property
    def guided(self) -> bool:
        return max(self.guidance_scale, self.audio_guidance_scale) > 1

    @property
    def text_tokens(self) -> int:
        return self.max_sequence_length

    def guidance_warnings(self, given: Given) -> Iterator[str]:
        yield from super().guidance_warnings(given)
        can_perturb = given.checkpoint.config("transformer").get("perturbed_attn")
        for name in sorted(given.names & {"stg_scale", "audio_stg_scale"}):
            if getattr(self, name) > 0 and not can_perturb:
                yield f"{name} has no effect, since this checkpoint cannot perturb its attention"
        for name in sorted(given.names & {"modality_scale", "audio_modality_scale"}):
            if 0 < getattr(self, name) < 1 and max(self.modality_scale, self.audio_modality_scale) <= 1:
                yield f"{name} has no effect below 1"

    @property
    def rows(self) -> int:
        """The text's rows, and one each for spatio-temporal and modality guidance where they have an effect."""
        rows = super().rows
        if self._can_perturb and max(self.stg_scale, self.audio_stg_scale) > 0:
            rows += 1
        if max(self.modality_scale, self.audio_modality_scale) > 1:
            rows += 1
        return rows

    def check(self, given: Given) -> None:
        blocks = given.checkpoint.config("transformer")["num_layers"]
        if "spatio_temporal_guidance_blocks" in given.names and max(self.spatio_temporal_guidance_blocks) >= blocks:
            raise RequestError(
                f"spatio_temporal_guidance_blocks must be below {blocks}, the number of blocks",
                param="spatio_temporal_guidance_blocks",
            )
        if self.num_frames / self.network_fps < 0.04:
            raise RequestError(
                "num_frames / fps must be at least 0.04 s, the length of one sound token", param="num_frames"
            )

    def adapt(self, given: Given) -> Self:
        config = given.checkpoint.config("transformer")
        names_a_block = min(self.spatio_temporal_guidance_blocks) < config["num_layers"]
        return self.derive(_can_perturb=bool(config.get("perturbed_attn")) and names_a_block)
