"""MiniMax-H3: video with sound, from text, keyframes or references, with no guidance.

Video and sound have the same schedule under different shifts, whose ratio is `lag`. Where the video's noise level is
sigma, the sound's is sigma / gain, with gain = lag + (1 - lag) * sigma. So the sound times its gain is a flow over the
video's levels, from noise to `lag` times the clean sound. A state holds it so, and one sampler of any kind steps both.
"""

from math import prod
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.modular_pipelines.minimax_h3 import before_denoise as stock_layout
from torch import Tensor, nn

from impasto.catalog.checkpoint import FOR_REFERENCES
from impasto.errors import CheckpointError, RequestError
from impasto.families.minimax_h3.blocks import H3Condition, Kind, Track, Transformer
from impasto.families.minimax_h3.encoder import H3Encoded, H3Encoder, references_of
from impasto.families.minimax_h3.settings import H3Settings
from impasto.families.minimax_h3.vae import H3Vae, SoundVae
from impasto.families.minimax_h3.weights import stock_transformer
from impasto.models.adapter_mixer import changing
from impasto.models.config_keys import config_path, with_defaults
from impasto.models.family import Branch, Decoder, Denoised, Denoiser, Encoded, Stages, State
from impasto.models.loader import Loader
from impasto.models.modulation import STEPS_AT_ONCE, StepModulation
from impasto.models.sampling import Schedule, draw, even_sigmas
from impasto.models.vae import latent_channels
from impasto.request import Noise, Sound
from impasto.tensors import to_device

_PATCH = (1, 2, 2)
_GIVEN_TIME = 0.999  # of a keyframe or a reference, which keeps a trace of noise. Here time runs from noise to 1


class H3Denoiser(Denoiser[H3Settings]):
    """The transformer for text and keyframes, the one for references, or both."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        video, sound = (_scheduler_config(loader, name) for name in ("scheduler", "audio_scheduler"))
        loader.require(
            "audio_scheduler", diffusers.MiniMaxH3Scheduler, stochastic_sampling=video["stochastic_sampling"]
        )
        # Stock's scheduler takes these very steps, but counts its time and its velocity the other way.
        euler: Any = diffusers.FlowMatchEulerDiscreteScheduler
        self.scheduler = euler(shift=video["shift"], stochastic_sampling=video["stochastic_sampling"])
        self.sound_shift = sound["shift"]
        self.channels = latent_channels(loader, diffusers.AutoencoderKLMiniMaxH3)
        self.sound_channels = loader.checkpoint.config("audio_vae")["latent_channels"]
        self.components = [name for name in ("transformer", FOR_REFERENCES) if name in loader.checkpoint.components()]
        self.ropes = []
        self.embed_texts = nn.ModuleList()
        self.networks = nn.ModuleList()
        for name in self.components:
            loader.require(name, patch_size=_PATCH, in_channels=self.channels, audio_in_channels=self.sound_channels)
            stock = stock_transformer(loader, name)
            self.ropes.append(stock.rope)  # which stays on the host, with the positions
            self.embed_texts.append(loader.load_text_side(nn.Sequential(stock.context_embedder, stock.token_refiner)))
            self.networks.append(loader.load_transformer(Transformer(stock, loader)))

    def schedule(self, settings: H3Settings, image_tokens: int) -> Schedule:
        return Schedule(settings.steps_run, even_sigmas(settings.steps_run))

    def prepare(self, settings: H3Settings, encoded: Encoded, noise: Noise) -> State[H3Settings]:
        assert isinstance(encoded, H3Encoded)
        if noise.latents is not None:
            raise RequestError("MiniMax-H3 takes a seed or a generator, not latents", param="latents")
        shapes = [tuple(each.shape) for each in encoded.references]
        shapes += [(1, self.channels, *self._sides(settings)), (2 * settings.sound_latents, self.sound_channels)]
        *traces, video, sound = draw(noise, shapes, torch.float32, self.device)
        given = [torch.lerp(trace, each, _GIVEN_TIME) for trace, each in zip(traces, encoded.references, strict=True)]
        parts = [_to_tokens(video), sound]
        width = max(part.shape[1] for part in parts)
        latents = torch.cat([F.pad(part, (0, width - part.shape[1])) for part in parts])[None]

        text_rope, video_rope, sound_rope = self._rope_tables(settings, encoded)
        condition = H3Condition(
            self.embed_texts[self._network(settings)](encoded.texts[0][None])[0],
            video_rope,
            text_rope,
            text_kinds=torch.where(encoded.is_vision, int(Kind.VIDEO), int(Kind.TEXT)),
            video=_track(parts[0], list(map(_to_tokens, given)), video_rope, Kind.VIDEO, Kind.GIVEN_VIDEO),
            sound=_track(sound, list(encoded.voices), sound_rope, Kind.SOUND, Kind.GIVEN_SOUND),
        )
        state = self.new_state(settings, noise, latents, [condition], len(parts[0]))
        state.latents[0, len(parts[0]) :] *= self._gain(settings, state.sigma)
        state.times = to_device(torch.tensor(self._times(state)), self.device)  # now, so that no step uploads
        return state

    def branches(self, state: State[H3Settings]) -> list[Branch]:
        video, sound = self._split(state.settings, state.latents[0])
        tokens = torch.cat([video, sound / self._gain(state.settings, state.sigma)])
        row = state.step % STEPS_AT_ONCE
        modulation = StepModulation(self._table_by_kind(state, state.step - row)[row], None)
        network = self._network(state.settings)
        return [Branch(tokens, state.timestep, state.conditions[0], network, modulation=modulation)]

    def velocity(self, state: State[H3Settings], predictions: list[Tensor]) -> Tensor:
        """The network's velocity points away from the noise, and a sampler's towards it."""
        settings = state.settings
        video, sound = self._split(settings, predictions[0])
        _, held = self._split(settings, state.latents[0])
        lag = self._gain(settings, 0.0)
        return -torch.cat([video, (lag * sound + (lag - 1) * held) / self._gain(settings, state.sigma)])[None]

    def denoised(self, state: State[H3Settings]) -> Denoised:
        video, sound = self._split(state.settings, state.latents[0])
        frames, height, width = self._sides(state.settings)
        patches = video[:, : 4 * self.channels].reshape(frames, height // 2, width // 2, self.channels, 2, 2)
        latents = patches.permute(3, 0, 1, 4, 2, 5).reshape(1, self.channels, frames, height, width)
        return Denoised(
            latents, state.revised_prompt, sound[:, : self.sound_channels] / self._gain(state.settings, 0.0)
        )

    def _times(self, state: State[H3Settings]) -> list[tuple[float, ...]]:
        """For each step, the times of the video, the sound, the given video and the given sound."""
        return [
            (1 - sigma, 1 - sigma / self._gain(state.settings, sigma), max(1 - sigma, _GIVEN_TIME), 1.0)
            for sigma in state.sigmas[:-1]
        ]

    def _table_by_kind(self, state: State[H3Settings], first_step: int) -> Tensor:
        """The modulation of the steps from this one on: (steps, kinds, all layers' outputs)."""
        if (first_step, 0) not in state.tables:
            modulation: Any = self.networks[self._network(state.settings)].modulation
            steps = slice(first_step, first_step + STEPS_AT_ONCE)
            loras = changing(self.adapters, state.settings.loras, modulation)

            def compute(_times: list[tuple[float, ...]]) -> Tensor:
                assert state.times is not None
                with self.adapters.applied(loras):
                    return modulation(state.times[steps])

            with modulation.cached.under(loras):
                state.tables = {(first_step, 0): modulation.cached(compute, self._times(state)[steps])}
        return state.tables[first_step, 0]

    def _rope_tables(self, settings: H3Settings, encoded: Encoded) -> list[Tensor]:
        """The tables of the text, the video and the sound, from stock's positions. Generated tokens come first."""
        tags = torch.zeros(len(encoded.texts[0]))  # only their number counts
        frames, height, width = self._sides(settings)
        sizes: dict[str, Any] = dict(num_latent_frames=frames, latent_height=height, latent_width=width)
        sizes |= dict(patch_size=_PATCH, num_audio_latents=settings.sound_latents, audio_channels=2)
        sizes |= dict(audio_tag=0, video_tag=0)  # the tags that come back are not read
        if settings.task == "ref2va":
            references: list[Any] = [reference for reference, _ in references_of(settings)]
            build = stock_layout.MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence
            layout = build(tags, references, list(encoded.references), list(encoded.voices), **sizes)
        else:
            anchors = tuple("first" if index == 0 else "last" for index in settings.frame_indices or ())
            step = stock_layout.MiniMaxH3PrepareLayoutStep
            layout = step.build_packed_sequence(tags, keyframe_anchors=anchors, **sizes)
        positions, _, video, sound, text, given_video, given_sound = layout
        table = torch.stack(self.ropes[self._network(settings)](positions), dim=1).chunk(2, dim=2)[0]
        orders = (text, video.roll(-given_video), sound.roll(-given_sound))
        return [to_device(table[order], self.device) for order in orders]

    def _network(self, settings: H3Settings) -> int:
        return self.components.index(FOR_REFERENCES if settings.task == "ref2va" else "transformer")

    def _gain(self, settings: H3Settings, sigma: float) -> float:
        """The video's noise level over the sound's."""
        lag = (settings.flow_shift or self.scheduler.config.shift) / (settings.audio_flow_shift or self.sound_shift)
        return lag + (1 - lag) * sigma

    def _sides(self, settings: H3Settings) -> tuple[int, int, int]:
        """The frames, rows and columns of the video's latents."""
        return settings.latent_frames, 2 * settings.height // self.token_side, 2 * settings.width // self.token_side

    def _split(self, settings: H3Settings, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The video's tokens, and the sound's."""
        count = prod(self._sides(settings)) // prod(_PATCH)
        return tokens[:count], tokens[count:]


def _scheduler_config(loader: Loader, component: str) -> dict[str, Any]:
    """The config of one of the two schedulers. Any other class would step away from the picture."""
    checkpoint = loader.checkpoint
    config = checkpoint.config(component)
    named = config.get("_class_name") if component in checkpoint.replaced else checkpoint.class_name(component)
    if named != "MiniMaxH3Scheduler":
        raise CheckpointError(
            f"MiniMax-H3 cannot run with the {named!s:.80} of {config_path(checkpoint, component)}; use the scheduler"
            " that it came with, and choose a sampler with sample_solver"
        )
    return with_defaults(config, diffusers.MiniMaxH3Scheduler)


def _to_tokens(latents: Tensor) -> Tensor:
    return stock_layout.patchify_video_latents(latents, _PATCH)


def _track(generated: Tensor, given: list[Tensor], rope: Tensor, kind: Kind, given_kind: Kind) -> Track:
    is_generated = torch.arange(len(rope), device=rope.device) < len(generated)
    return Track(torch.cat([generated[:0], *given]), rope, torch.where(is_generated, int(kind), int(given_kind)))


class H3Decoder(Decoder[H3Settings]):
    """The decoders of both VAEs."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, H3Vae(loader))
        self.sound_vae = SoundVae(loader)

    def decode_sound(self, settings: H3Settings, denoised: Denoised) -> Sound | None:
        if not settings.generate_sound or denoised.sound_latents is None:
            return None
        return self.sound_vae.sound_of(denoised.sound_latents)


MiniMaxH3 = Stages(H3Encoder, H3Denoiser, H3Decoder)
