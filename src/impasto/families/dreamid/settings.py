"""The settings and rules of DreamID-Omni."""

from typing import ClassVar

from PIL import Image
from pydantic import Field

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, opaque
from impasto.catalog.settings import Prompt, Scale, Side
from impasto.catalog.settings_kinds import ClipSettings
from impasto.errors import RequestError
from impasto.request import Sound

TEXT_TOKENS = 512  # every prompt is cut or filled to this


class DreamIdSettings(ClipSettings):
    aliases: ClassVar = ClipSettings.aliases | dict(
        video_cfg_scale="guidance_scale",
        video_negative_prompt="negative_prompt",
        solver_name="sample_solver",
        shift="flow_shift",
        sample_steps="num_inference_steps",
    )
    frames_per_latent = 4
    text_in_sequence = False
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
    generate_sound: bool = True

    @property
    def guided(self) -> bool:
        return (self.guidance_scale, self.audio_cfg_scale) != (1, 1)

    @property
    def text_tokens(self) -> int:
        return TEXT_TOKENS

    @property
    def rows(self) -> int:
        """The text's rows, and one each for guidance by the faces and by the voices, unless its scale is zero."""
        reference_scales = [scale for scale in (self.video_ref_cfg_scale, self.audio_ref_cfg_scale) if scale != 0]
        return super().rows + len(reference_scales)

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(1, 3)

    def check(self, given: Given) -> None:
        if self.fps != 24:
            raise RequestError(
                f"fps must be 24, or the sound would drift from the lips (got {self.fps:g})", param="fps"
            )

    def scale_inputs(self, given: Given) -> Inputs:
        """Each face on a white page of the output's size, and the second second of each voice."""
        for voice in given.voices:
            if (seconds := voice.samples.shape[1] / voice.rate) < 1.25:
                raise RequestError(
                    f"an audio reference lasts {seconds:.2f} s; it needs 1.25 s,"
                    " since the part from 1 s to 2 s is used",
                    param="audio",
                )
        voices = (Sound(voice.samples[:, voice.rate : 2 * voice.rate].copy(), voice.rate) for voice in given.voices)
        faces = (Picture.of(self._on_white(opaque(face))) for face in given.pictures)
        return Inputs(tuple(faces), voices=tuple(voices))

    def _on_white(self, face: Image.Image) -> Image.Image:
        ratio = face.width / face.height
        is_wider = ratio > self.width / self.height
        width = self.width if is_wider else int(self.height * ratio)
        height = int(self.width / ratio) if is_wider else self.height
        page = Image.new("RGB", (self.width, self.height), "white")
        scaled = face.resize((width, height), Image.Resampling.LANCZOS)
        page.paste(scaled, ((self.width - width) // 2, (self.height - height) // 2))
        return page
