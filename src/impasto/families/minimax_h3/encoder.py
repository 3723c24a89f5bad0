"""MiniMax-H3's first stage. Qwen3-VL reads the keyframes or the references, each under a label, and then the prompt."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from impasto.catalog.checkpoint import FOR_REFERENCES
from impasto.catalog.inputs import Footage, Picture
from impasto.errors import CheckpointError, RequestError
from impasto.families.minimax_h3.references import FPS, FRAMES_PER_GLIMPSE
from impasto.families.minimax_h3.settings import H3Settings, encoded_frames
from impasto.families.minimax_h3.vae import H3Vae, SoundVae
from impasto.models.family import Encoded, Encoder
from impasto.models.loader import Loader
from impasto.models.qwen3_vl import Qwen3Vl
from impasto.request import Sound
from impasto.tensors import to_device

_HIDDEN_STATE = 50


@dataclass(frozen=True)
class Reference:
    """A keyframe or a reference, under the names by which diffusers lays out a sequence."""

    kind: str
    has_audio: bool
    shown: Picture | Footage | None


@dataclass(frozen=True, kw_only=True)
class H3Encoded(Encoded):
    """`references` and `voices` are in the order of `references_of`. A video's own sound is among the voices."""

    is_vision: Tensor  # for each token of the text, whether it stands for a picture


def references_of(settings: H3Settings) -> list[tuple[Reference, Sound | None]]:
    """The request's inputs in the order in which the model reads them, each with any sound."""
    inputs = settings.inputs
    waiting: dict[str, Iterator[tuple[Picture | Footage | None, Sound | None]]] = {
        "image": iter([(picture, None) for picture in inputs.references]),
        "video": iter([(clip, clip.sound) for clip in inputs.clips]),
        "audio": iter([(None, voice) for voice in inputs.voices]),
    }
    ordered = [(kind, *next(waiting[kind])) for kind in settings.kinds]
    return [(Reference(kind, sound is not None, shown), sound) for kind, shown, sound in ordered]


class H3Encoder(Encoder[H3Settings]):
    """Qwen3-VL, and the encoders of both VAEs."""

    vae: H3Vae

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.tokenizer = loader.tokenizer("tokenizer")
        self.processor = loader.tokenizer("processor")
        self.text_encoder = Qwen3Vl(loader, _HIDDEN_STATE, sees=True, normalises=False)
        if self.text_encoder.depth < _HIDDEN_STATE and loader.config.diffusion_load_format != "dummy":
            raise CheckpointError(
                f"the text_encoder has {self.text_encoder.depth} layers, and MiniMax-H3 reads layer {_HIDDEN_STATE}"
            )
        self.vae = H3Vae(loader)
        if FOR_REFERENCES in loader.checkpoint.components():
            self.sound_vae = SoundVae(loader)

    def encode(self, settings: H3Settings) -> Encoded:
        inputs = references_of(settings)
        if not settings.prompt and not inputs:
            raise RequestError("the prompt is empty, and there is no image or video", param="prompt")
        text, is_vision = self.cached(self.encode_prompt, settings.prompt, [each for each, _ in inputs])
        latents = tuple(self.cached(self.encode_frames, each.shown) for each, _ in inputs if each.shown)
        voices = tuple(self.sound_vae.tokens_of(sound) for _, sound in inputs if sound)
        return H3Encoded((text,), references=latents, voices=voices, is_vision=is_vision)

    def encode_frames(self, shown: Picture | Footage) -> Tensor:
        if isinstance(shown, Picture):
            frames = np.array(shown.image)[None]
        else:
            frames = shown.frames[: encoded_frames(len(shown.frames))].copy()
        return self.vae.latents_of_frames(to_device(torch.from_numpy(frames), self.device))

    def encode_prompt(self, prompt: str, references: list[Reference]) -> tuple[Tensor, Tensor]:
        """The features, and which of their tokens stand for pictures."""
        vision = self._vision_inputs(references)
        parts = [*self._presented(references, vision), (self._ids(Qwen3Vl.plain(prompt)), False)]
        ids = [token for tokens, _ in parts for token in tokens]
        is_vision = torch.tensor([flag for tokens, flag in parts for _ in tokens])
        types = self.processor.create_mm_token_type_ids([ids])
        inputs = dict(vision, input_ids=torch.tensor([ids]), mm_token_type_ids=torch.tensor(types))
        return self.text_encoder(inputs)[:, 0], to_device(is_vision, self.device)

    def _vision_inputs(self, references: list[Reference]) -> dict[str, Tensor]:
        shown = [reference.shown for reference in references]
        inputs: dict[str, Tensor] = {}
        if images := [each.image for each in shown if isinstance(each, Picture)]:
            inputs |= self.processor.image_processor(images=images, return_tensors="pt")
        if videos := [each.frames[::FRAMES_PER_GLIMPSE].copy() for each in shown if isinstance(each, Footage)]:
            seen = self.processor.video_processor(videos=videos, do_sample_frames=False, return_tensors="pt")
            inputs |= {name: seen[name] for name in ("pixel_values_videos", "video_grid_thw")}
        return inputs

    def _presented(self, references: list[Reference], vision: dict[str, Tensor]) -> list[tuple[list[int], bool]]:
        """The runs of tokens that come before the prompt, each with whether it stands for a picture."""
        parts: list[tuple[list[int], bool]] = []
        numbers: Counter[str] = Counter()

        def label(name: str) -> None:
            numbers[name] += 1
            parts.append((self._ids(f"<{name} {numbers[name]}>: "), False))

        def show(pad: str, grid: Tensor) -> None:
            count = int(grid[1:].prod()) // self.processor.image_processor.merge_size**2
            parts.append(
                (self.tokenizer.convert_tokens_to_ids(["<|vision_start|>", *[pad] * count, "<|vision_end|>"]), True)
            )

        for reference in references:
            if reference.has_audio:
                label("Audio")
            if isinstance(reference.shown, Picture):
                label("Picture")
                show("<|image_pad|>", vision["image_grid_thw"][numbers["Picture"] - 1])
            elif isinstance(reference.shown, Footage):
                label("Video")
                times = [frame / FPS for frame in range(0, len(reference.shown.frames), FRAMES_PER_GLIMPSE)]
                for first in range(0, len(times), 2):  # the vision tower joins two frames
                    parts.append((self._ids(f"<{np.mean(times[first : first + 2]):.1f} seconds>"), False))
                    show("<|video_pad|>", vision["video_grid_thw"][numbers["Video"] - 1])
        return parts

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]
