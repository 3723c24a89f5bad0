"""The settings and rules of each family that makes video."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from PIL import Image
from pydantic import Field, NonNegativeInt

from impasto.catalog.checkpoint import INDEX, Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, nearest_size, opaque
from impasto.catalog.settings import ClipSettings, FlowSettings, Prompt, Scale, Share, Shift, Side, Steps
from impasto.config.ceilings import MAX_FRAMES
from impasto.errors import RequestError
from impasto.request import Sound


class WanSettings(ClipSettings):
    frames_per_latent = 4

    height: Side = 480
    width: Side = 832
    guidance_scale: Scale = 5.0
    guidance_scale_2: Scale | None = None
    boundary_ratio: Share | None = None
    flow_shift: Shift | None = None
    max_sequence_length: int = Field(default=512, ge=1, le=1024)

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 1

    def idle_guidance(self, given: Given) -> Iterator[str]:
        yield from super().idle_guidance(given)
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

    @property
    def latent_frames(self) -> int:
        """As in the pipeline, a multiple of four is rounded up."""
        return self.num_frames // 4 + 1

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        """The first frame, then the last."""
        config = checkpoint.config("transformer")
        if config["in_channels"] == config["out_channels"]:
            return range(2 if checkpoint.read(INDEX).get("expand_timesteps") else 1)
        if config.get("image_dim") is None:
            return range(1, 3)
        return range(2, 3) if config.get("pos_embed_seq_len") else range(1, 2)

    def _sizes_chosen(self, given: Given) -> frozenset[str]:
        """A default size gives the area, and the picture the shape, as on the model cards."""
        return given.names

    def _size_from_pictures(self, given: Given) -> Size:
        return nearest_size(given.pictures[0], self.height * self.width, given.token_side)

    def _adapt(self, given: Given) -> None:
        for name in ("guidance_scale_2", "boundary_ratio"):
            if getattr(self, name) is not None and not given.checkpoint.has_two_stages:
                raise RequestError(f"{name} needs a checkpoint with two transformers, such as Wan2.2-T2V-A14B")
        if len(given.pictures) > self.latent_frames:
            raise RequestError("a first and a last image need at least 5 frames")

    def _scale(self, given: Given) -> Inputs:
        seen = given.pictures if "image_encoder" in given.checkpoint.components() else ()
        return Inputs(super()._scale(given).references, tuple(Picture.of(opaque(picture)) for picture in seen))


class LtxSettings(ClipSettings, FlowSettings):
    aliases: ClassVar = {"frame_rate": "fps"}
    frames_per_latent = 8
    min_tokens_across = 2  # its VAE pads by reflection

    height: Side = 512
    width: Side = 768
    num_frames: int = Field(default=121, ge=1, le=MAX_FRAMES)
    fps: float = Field(default=24.0, ge=1, le=240)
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

    @property
    def guided(self) -> bool:
        return max(self.guidance_scale, self.audio_guidance_scale) > 1

    def idle_guidance(self, given: Given) -> Iterator[str]:
        yield from super().idle_guidance(given)
        can_perturb = given.checkpoint.config("transformer").get("perturbed_attn")
        for name in sorted(given.names & {"stg_scale", "audio_stg_scale"}):
            if getattr(self, name) > 0 and not can_perturb:
                yield f"{name} has no effect, since this checkpoint cannot perturb its attention"
        for name in sorted(given.names & {"modality_scale", "audio_modality_scale"}):
            if 0 < getattr(self, name) < 1 and max(self.modality_scale, self.audio_modality_scale) <= 1:
                yield f"{name} has no effect below 1"

    @property
    def rows(self) -> int:
        return super().rows * 2  # the two other kinds of guidance

    def _adapt(self, given: Given) -> None:
        blocks = given.checkpoint.config("transformer")["num_layers"]
        if "spatio_temporal_guidance_blocks" in given.names and max(self.spatio_temporal_guidance_blocks) >= blocks:
            raise RequestError(f"spatio_temporal_guidance_blocks must be below {blocks}, the number of blocks")
        if self.num_frames / self.fps < 0.04:
            raise RequestError("num_frames / fps must be at least 0.04 s, the length of one sound token")


class DreamIdSettings(ClipSettings):
    aliases: ClassVar = dict(video_cfg_scale="guidance_scale", video_negative_prompt="negative_prompt") | dict(
        shift="flow_shift", sample_steps="num_inference_steps"
    )
    frames_per_latent = 4
    voice_counts = range(1, 3)

    height: Side = 704
    width: Side = 1280
    num_frames: int = Field(default=121, ge=1, le=597)  # the faces have the positions after that
    fps: float = 24.0
    negative_prompt: Prompt | None = "jitter, bad hands, blur, distortion"
    audio_negative_prompt: Prompt = "robotic, muffled, echo, distorted"
    guidance_scale: Scale = 3.0
    video_ref_cfg_scale: Scale = 1.5
    audio_cfg_scale: Scale = 4.0
    audio_ref_cfg_scale: Scale = 2.0
    flow_shift: Shift = 5.0
    solver_name: Literal["unipc"] = "unipc"
    generate_sound: bool = True

    @property
    def guided(self) -> bool:
        return (self.guidance_scale, self.audio_cfg_scale) != (1, 1)

    @property
    def rows(self) -> int:
        return super().rows * 2  # guidance by the faces and by the voices

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(1, 3)

    def _adapt(self, given: Given) -> None:
        if self.fps != 24:
            raise RequestError(f"fps must be 24, or the sound would drift from the lips (got {self.fps:g})")

    def _scale(self, given: Given) -> Inputs:
        """The model hears the second second of a voice."""
        for voice in given.voices:
            if (seconds := voice.samples.shape[1] / voice.rate) < 1.25:
                raise RequestError(
                    f"an audio reference lasts {seconds:.2f} s; it needs 1.25 s, since the part from 1 s to 2 s is used"
                )
        voices = (Sound(voice.samples[:, voice.rate : 2 * voice.rate].copy(), voice.rate) for voice in given.voices)
        return Inputs(tuple(Picture.of(self._on_white(opaque(face))) for face in given.pictures), voices=tuple(voices))

    def _on_white(self, face: Image.Image) -> Image.Image:
        ratio = face.width / face.height
        is_wider = ratio > self.width / self.height
        width, height = (self.width, int(self.width / ratio)) if is_wider else (int(self.height * ratio), self.height)
        page = Image.new("RGB", (self.width, self.height), "white")
        scaled = face.resize((width, height), Image.Resampling.LANCZOS)
        page.paste(scaled, ((self.width - width) // 2, (self.height - height) // 2))
        return page
