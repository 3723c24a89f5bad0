"""DreamID-Omni: video with sound, from reference faces and voices, under three kinds of guidance.

The two share a schedule, so their latents are one flat row, the video's first, and one scheduler steps both.
"""

from dataclasses import replace
from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.catalog.inputs import Picture
from impasto.catalog.video_settings import DreamIdSettings
from impasto.errors import RequestError
from impasto.models.dreamid_blocks import Denoiser, DreamIdCondition, StoredNetwork, side_by_side
from impasto.models.family import Branch, Condition, State
from impasto.models.loader import Loader
from impasto.models.mmaudio import LATENTS_PER_SECOND, SoundVae
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import draw, fresh_scheduler, pixels_of
from impasto.models.wan import WanBase
from impasto.models.wan_blocks import from_patches, to_patches
from impasto.parallel.group import to_device
from impasto.request import VOICE_RATE, Noise, Sound

_TEXT_TOKENS = 512
_SOUND_PACE = 0.197265625  # video latents for each sound latent: 31 / 157, which upstream rounds to bfloat16
_FACE_SPACING, _VOICE_SPACING = 150, 760  # in time; reference k, from 1, starts at k times this


class DreamId(WanBase[DreamIdSettings]):
    def __init__(self, loader: Loader) -> None:
        config = loader.checkpoint.config
        channels = config("vae")["z_dim"], config("sound_vae")["latent_channels"]
        stock = loader.model("transformer", lambda: StoredNetwork(config("transformer"), *channels))
        super().__init__(loader, [stock.video, stock.sound])
        self.denoisers = nn.ModuleList([loader.load_denoiser(Denoiser(stock, loader))])
        self.sound_vae = SoundVae(loader)

    def encode_face(self, face: Picture) -> Tensor:
        return to_patches(self.vae.latents_of(pixels_of(face.image, self.device).unsqueeze(2))).to(self.dtype)

    def prepare(self, settings: DreamIdSettings, noise: Noise) -> State[DreamIdSettings]:
        if noise.latents is not None:
            raise RequestError("DreamID-Omni takes a seed or a generator, not latents")
        faces = [self.cached(self.encode_face, face) for face in settings.inputs.references]
        voices = [to_device(torch.tensor(voice.samples), self.device) for voice in settings.inputs.voices]
        voices = [self.sound_vae.latents_of(samples).to(self.dtype) for samples in voices]
        _, channels, frames, height, width = self._video_shape(settings)
        length = max(1, int(settings.frames_made / settings.fps * LATENTS_PER_SECOND))

        # Upstream draws both from the same seed, and for the references' places too.
        (video,) = draw(noise, [(channels, frames + len(faces), height, width)], self.dtype, self.device)
        (sound,) = draw(noise, [(length + sum(map(len, voices)), self.sound_vae.channels)], self.dtype, self.device)
        latents = torch.cat([video[:, :frames].flatten(), sound[:length].flatten()])[None].float()

        spans = _spans(frames, [1] * len(faces), _FACE_SPACING)
        places = [grid(span, range(height // 2), range(width // 2), device=self.device) for span in spans]
        text, sound_text = self._texts(settings.prompt)
        positive = DreamIdCondition(
            text,
            rope_table(torch.cat(places), self.rope_widths),
            sound_text=sound_text,
            sound_rope=self._sound_rope(_spans(length, list(map(len, voices)), _VOICE_SPACING)),
            faces=torch.cat(faces),
            voices=torch.cat(voices),
        )
        scheduler = fresh_scheduler(self.scheduler, flow_shift=settings.flow_shift)
        scheduler.set_timesteps(sigmas=np.linspace(0.999, 0, settings.num_inference_steps + 1)[:-1])
        return self.new_state(settings, latents, self._conditions(settings, positive), scheduler)

    def branches(self, state: State[DreamIdSettings]) -> list[Branch]:
        tokens = side_by_side(to_patches(self.final_latents(state)), self._sound(state)).to(self.dtype)
        return [Branch(tokens, state.timestep, condition) for condition in state.conditions]

    def advance(self, state: State[DreamIdSettings], predictions: list[Tensor]) -> None:
        shape = self._video_shape(state.settings)
        count, positive = prod(shape[2:]) // 4, predictions[0].float()
        video, sound = positive[:count], positive[count:]
        weights = [pair for pair in _guidance(state.settings) if any(pair)]
        for (of_video, of_sound), prediction in zip(weights, predictions[1:], strict=True):
            away = positive - prediction
            video, sound = video + of_video * away[:count], sound + of_sound * away[count:]
        parts = from_patches(video, shape), sound[:, : self.sound_vae.channels]
        state.take_step(torch.cat([part.flatten() for part in parts])[None])

    def final_latents(self, state: State[DreamIdSettings]) -> Tensor:
        shape = self._video_shape(state.settings)
        return state.latents[0, : prod(shape)].view(shape)

    def decode(self, state: State[DreamIdSettings]) -> Tensor:
        return self.vae.decode(self.final_latents(state))[0]

    def decode_sound(self, state: State[DreamIdSettings]) -> Sound | None:
        if not state.settings.generate_sound:
            return None
        return Sound(self.sound_vae.decode(self._sound(state)).cpu().numpy(), VOICE_RATE)

    def _conditions(self, settings: DreamIdSettings, positive: DreamIdCondition) -> list[Condition]:
        """The positive one, then one for each part of `_guidance` that has any weight."""
        by_text, by_faces, by_voices = map(any, _guidance(settings))
        conditions: list[Condition] = [positive]
        if by_text:
            text, sound_text = self._texts(settings.prompts[1])[0], self._texts(settings.audio_negative_prompt)[1]
            conditions.append(replace(positive, text=text, sound_text=sound_text))
        conditions += [replace(positive, faces=torch.zeros_like(positive.faces))] * by_faces
        return conditions + [replace(positive, voices=torch.zeros_like(positive.voices))] * by_voices

    def _texts(self, prompt: str) -> Tensor:
        return self.cached(self.encode_prompt, prompt, _TEXT_TOKENS)

    def _sound_rope(self, spans: list[range]) -> Tensor:
        """Only the features of the time axis turn."""
        times = torch.cat([grid(span, device=self.device) for span in spans]).double() * _SOUND_PACE
        return rope_table(F.pad(times, (0, 2)), self.rope_widths)

    def _video_shape(self, settings: DreamIdSettings) -> tuple[int, ...]:
        sides = (side // self.vae.zoom for side in (settings.height, settings.width))
        return 1, self.vae.channels, settings.latent_frames, *sides

    def _sound(self, state: State[DreamIdSettings]) -> Tensor:
        return state.latents[0, prod(self._video_shape(state.settings)) :].view(-1, self.sound_vae.channels)


def _guidance(settings: DreamIdSettings) -> list[tuple[float, float]]:
    """How far video and sound move away from the branch with the negative texts, with no faces, and with no voices."""
    by_text = settings.guidance_scale - 1, settings.audio_cfg_scale - 1
    return [by_text, (settings.video_ref_cfg_scale, 0), (0, settings.audio_ref_cfg_scale)]


def _spans(length: int, references: list[int], spacing: int) -> list[range]:
    return [range(length), *(range(k * spacing, k * spacing + each) for k, each in enumerate(references, 1))]
