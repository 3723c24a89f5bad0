"""DreamID-Omni: video with sound, from reference faces and voices, under three kinds of guidance.

Video and sound share a schedule, so their latents are one flat row, the video's first, and one scheduler steps both.
"""

from dataclasses import replace
from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.catalog.inputs import Picture
from impasto.errors import RequestError
from impasto.families.dreamid.blocks import DreamIdCondition, StoredNetwork, Transformer, side_by_side
from impasto.families.dreamid.captions import plain_caption
from impasto.families.dreamid.mmaudio import LATENTS_PER_SECOND, SoundDecoder, SoundEncoder
from impasto.families.dreamid.settings import TEXT_TOKENS, DreamIdSettings
from impasto.families.wan.stages import Umt5Encoder, WanDecoder
from impasto.models.family import Branch, Condition, Denoised, Denoiser, Encoded, Stages, State
from impasto.models.loader import Loader
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import Schedule, draw, pixels_of
from impasto.models.wan_blocks import from_patches, to_patches
from impasto.request import VOICE_RATE, Noise, Sound
from impasto.tensors import to_device

_SOUND_PACE = 0.197265625  # video latents for each sound latent: 31 / 157, which upstream rounds to bfloat16
# In time, reference k, from 1, starts at k times these.
_FACE_SPACING = 150
_VOICE_SPACING = 760


class DreamIdEncoder(Umt5Encoder[DreamIdSettings]):
    """UMT5 for the prompts, Wan's VAE for the faces and MMAudio's for the voices."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.sound_encoder = SoundEncoder(loader)

    def encode(self, settings: DreamIdSettings) -> Encoded:
        texts = sound_texts = [self._text(plain_caption(settings.prompt))]
        if settings.guided:
            texts = [*texts, self._text(settings.prompts[1])]
            sound_texts = [*sound_texts, self._text(settings.audio_negative_prompt)]
        faces = tuple(self.cached(self.encode_face, face) for face in settings.inputs.references)
        voices = tuple(map(self.encode_voice, settings.inputs.voices))
        return Encoded(tuple(texts), sound_texts=tuple(sound_texts), references=faces, voices=voices)

    def encode_face(self, face: Picture) -> Tensor:
        return self.vae.latents_of(pixels_of(face.image, self.device).unsqueeze(2))

    def encode_voice(self, voice: Sound) -> Tensor:
        return self.sound_encoder(to_device(torch.tensor(voice.samples), self.device))

    def _text(self, prompt: str) -> Tensor:
        return self.cached(self.encode_prompt, prompt, TEXT_TOKENS)


class DreamIdDenoiser(Denoiser[DreamIdSettings]):
    """The denoiser, with a branch for each kind of guidance that has any weight."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        config = loader.checkpoint.config
        self.channels = config("vae")["z_dim"]
        self.sound_channels = config("sound_vae")["latent_channels"]
        stock = loader.model(
            "transformer", lambda: StoredNetwork(config("transformer"), self.channels, self.sound_channels)
        )
        rope = stock.video.rope
        self.rope_widths = (rope.t_dim, rope.h_dim, rope.w_dim)
        self.embed_text = loader.load_text_side(stock.video.condition_embedder.text_embedder)
        self.embed_sound_text = loader.load_text_side(stock.sound.condition_embedder.text_embedder)
        self.networks = nn.ModuleList([loader.load_transformer(Transformer(stock, loader))])

    def schedule(self, settings: DreamIdSettings, image_tokens: int) -> Schedule:
        steps = settings.num_inference_steps
        return Schedule(steps, np.linspace(0.999, 0, steps + 1)[:-1], shift=5.0)

    def prepare(self, settings: DreamIdSettings, encoded: Encoded, noise: Noise) -> State[DreamIdSettings]:
        if noise.latents is not None:
            raise RequestError("DreamID-Omni takes a seed or a generator, not latents", param="latents")
        faces = [to_patches(face).to(self.dtype) for face in encoded.references]
        voices = [voice.to(self.dtype) for voice in encoded.voices]
        _, channels, frames, height, width = self._video_shape(settings)
        length = max(1, int(settings.frames_made / settings.fps * LATENTS_PER_SECOND))

        # Upstream draws both from the same seed, and for the references' places too.
        (video,) = draw(noise, [(channels, frames + len(faces), height, width)], self.dtype, self.device)
        (sound,) = draw(noise, [(length + sum(map(len, voices)), self.sound_channels)], self.dtype, self.device)
        latents = torch.cat([video[:, :frames].flatten(), sound[:length].flatten()])[None].float()

        spans = _spans(frames, [1] * len(faces), _FACE_SPACING)
        places = [grid(span, range(height // 2), range(width // 2), device=self.device) for span in spans]
        positive = DreamIdCondition(
            self.embed_text(encoded.texts[0]),
            rope_table(torch.cat(places), self.rope_widths),
            sound_text=self.embed_sound_text(encoded.sound_texts[0]),
            sound_rope=self._sound_rope(_spans(length, list(map(len, voices)), _VOICE_SPACING)),
            faces=torch.cat(faces),
            voices=torch.cat(voices),
        )
        conditions = self._conditions(settings, encoded, positive)
        return self.new_state(settings, noise, latents, conditions, len(places[0]))

    def branches(self, state: State[DreamIdSettings]) -> list[Branch]:
        tokens = side_by_side(to_patches(self._video(state)), self._sound(state)).to(self.dtype)
        return [Branch(tokens, state.timestep, condition) for condition in state.conditions]

    def velocity(self, state: State[DreamIdSettings], predictions: list[Tensor]) -> Tensor:
        shape = self._video_shape(state.settings)
        count = prod(shape[2:]) // 4
        positive = predictions[0].float()
        video = positive[:count]
        sound = positive[count:]
        weights = [pair for pair in _guidance(state.settings) if any(pair)]
        for (of_video, of_sound), prediction in zip(weights, predictions[1:], strict=True):
            away = positive - prediction
            video = video + of_video * away[:count]
            sound = sound + of_sound * away[count:]
        return torch.cat([from_patches(video, shape).flatten(), sound[:, : self.sound_channels].flatten()])[None]

    def denoised(self, state: State[DreamIdSettings]) -> Denoised:
        return Denoised(self._video(state), state.revised_prompt, self._sound(state))

    def _conditions(self, settings: DreamIdSettings, encoded: Encoded, positive: DreamIdCondition) -> list[Condition]:
        """The positive condition, then one for each part of `_guidance` that has any weight."""
        by_text, by_faces, by_voices = map(any, _guidance(settings))
        conditions: list[Condition] = [positive]
        if by_text:
            text = self.embed_text(encoded.texts[1])
            sound_text = self.embed_sound_text(encoded.sound_texts[1])
            conditions.append(replace(positive, text=text, sound_text=sound_text))
        if by_faces:
            conditions.append(replace(positive, faces=torch.zeros_like(positive.faces)))
        if by_voices:
            conditions.append(replace(positive, voices=torch.zeros_like(positive.voices)))
        return conditions

    def _sound_rope(self, spans: list[range]) -> Tensor:
        """The sound's table, in which only the features of the time axis turn."""
        times = torch.cat([grid(span, device=self.device) for span in spans]).double() * _SOUND_PACE
        return rope_table(F.pad(times, (0, 2)), self.rope_widths)

    def _video_shape(self, settings: DreamIdSettings) -> tuple[int, ...]:
        sides = (2 * side // self.token_side for side in (settings.height, settings.width))
        return 1, self.channels, settings.latent_frames, *sides

    def _video(self, state: State[DreamIdSettings]) -> Tensor:
        shape = self._video_shape(state.settings)
        return state.latents[0, : prod(shape)].view(shape)

    def _sound(self, state: State[DreamIdSettings]) -> Tensor:
        return state.latents[0, prod(self._video_shape(state.settings)) :].view(-1, self.sound_channels)


class DreamIdDecoder(WanDecoder[DreamIdSettings]):
    """Wan's decoder, and MMAudio's for the sound."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.sound_decoder = SoundDecoder(loader)

    def decode_sound(self, settings: DreamIdSettings, denoised: Denoised) -> Sound | None:
        if not settings.generate_sound:
            return None
        return Sound(self.sound_decoder(denoised.sound_latents).cpu().numpy(), VOICE_RATE)


def _guidance(settings: DreamIdSettings) -> list[tuple[float, float]]:
    """How far video and sound move away from the branch with the negative texts, with no faces, and with no voices."""
    by_text = settings.guidance_scale - 1, settings.audio_cfg_scale - 1
    return [by_text, (settings.video_ref_cfg_scale, 0), (0, settings.audio_ref_cfg_scale)]


def _spans(length: int, references: list[int], spacing: int) -> list[range]:
    """The positions in time of a track of this length, and then of each of its references."""
    return [range(length), *(range(k * spacing, k * spacing + each) for k, each in enumerate(references, 1))]


DreamId = Stages(DreamIdEncoder, DreamIdDenoiser, DreamIdDecoder)
