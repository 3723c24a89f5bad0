"""LTX-2's denoiser: video with sound, under three kinds of guidance, in one stage or in two.

The two tracks share a schedule, so their latents are one sequence, filled to one width, and one scheduler steps both.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_ltx2_audio import LATENT_DOWNSAMPLE_FACTOR
from torch import Tensor, nn

from impasto.errors import RequestError
from impasto.families.ltx2.blocks import LtxCondition, Track, Transformer
from impasto.families.ltx2.decoder import LtxDenoised, mel_bins, sound_config
from impasto.families.ltx2.encoder import LtxEncoded
from impasto.families.ltx2.extras import UPSAMPLER, has_unshifted_scheduler
from impasto.families.ltx2.settings import LtxSettings
from impasto.families.ltx2.upsampler import Upsampler
from impasto.models.config_keys import OneOf
from impasto.models.family import Branch, Condition, Denoised, Denoiser, Encoded, State
from impasto.models.loader import Loader
from impasto.models.sampling import Schedule, continued_from, draw_in_turn, even_sigmas, size_shift
from impasto.models.vae import latent_channels
from impasto.request import Noise

_SCALES = ("guidance_scale", "stg_scale", "modality_scale", "guidance_rescale")


def _scales(settings: LtxSettings, prefix: str) -> list[float]:
    """A track's values of `_SCALES`. Where the sound's is zero it takes the video's, as in stock."""
    return [getattr(settings, prefix + name) or getattr(settings, name) for name in _SCALES]


def _scheduler_for(loader: Loader, pattern: Any) -> Any:
    """The checkpoint's scheduler; or, where that belongs to the transformer's distilled or full twin, its own."""
    checkpoint = loader.checkpoint
    if "scheduler" in checkpoint.replaced or checkpoint.is_distilled == has_unshifted_scheduler(checkpoint):
        return pattern
    if checkpoint.is_distilled:
        return type(pattern).from_config(pattern.config, use_dynamic_shifting=False, shift_terminal=None)
    return type(pattern).from_config(pattern.config, use_dynamic_shifting=True, shift_terminal=0.1)


def _as_tokens(video: Tensor) -> Tensor:
    return video.flatten(2).transpose(1, 2)


def _joined(video: Tensor, sound: Tensor) -> Tensor:
    """Both tracks' tokens as one sequence: (1, tokens, the larger of their channels)."""
    width = max(video.shape[2], sound.shape[2])
    return torch.cat([F.pad(part.float(), (0, width - part.shape[2])) for part in (video, sound)], dim=1)


@dataclass(kw_only=True)
class LtxState(State[LtxSettings]):
    """A request in either stage. Its steps, timesteps and sigmas run on through both, and its scheduler is replaced."""

    runs: list[State[LtxSettings]]  # each stage as it would begin by itself, from pure noise
    decoder_noise: Noise | None = None

    @property
    def turn(self) -> int:
        """The steps of the first stage."""
        return len(self.runs[0].timesteps)

    @property
    def is_refining(self) -> bool:
        return len(self.runs) > 1 and self.step >= self.turn

    @property
    def run(self) -> State[LtxSettings]:
        """The stage that the next step belongs to."""
        return self.runs[1 if self.is_refining else 0]

    @property
    def timestep(self) -> Tensor:
        return self.scheduler.timesteps[self.step - self.turn if self.is_refining else self.step]


class Ltx2Denoiser(Denoiser[LtxSettings]):
    """The denoiser of video and sound together."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.scheduler = _scheduler_for(loader, self.scheduler)
        self.channels = latent_channels(loader, diffusers.AutoencoderKLLTX2Video)
        patches = dict.fromkeys(["patch_size", "patch_size_t", "audio_patch_size", "audio_patch_size_t"], 1)
        loader.require("transformer", activation_fn="gelu-approximate", qk_norm="rms_norm_across_heads", **patches)
        loader.require("transformer", in_channels=self.channels, out_channels=OneOf(self.channels, None))
        sound = sound_config(loader)
        self.sound_channels = sound["latent_channels"]
        self.sound_latents_per_second = sound["sample_rate"] / sound["mel_hop_length"] / LATENT_DOWNSAMPLE_FACTOR
        self.mel_bins = mel_bins(loader)
        stock = loader.diffusers_model("transformer", diffusers.LTX2VideoTransformer3DModel)
        self.config = stock.config
        self.head_group = loader.split.group
        self.video_ropes = (stock.rope, stock.cross_attn_rope)
        self.sound_ropes = (stock.audio_rope, stock.cross_attn_audio_rope)
        self.embed_text = loader.load_text_side(getattr(stock, "caption_projection", nn.Identity()))
        self.embed_sound_text = loader.load_text_side(getattr(stock, "audio_caption_projection", nn.Identity()))
        self.networks = nn.ModuleList([loader.load_transformer(Transformer(stock, loader))])
        self.refining_loras = self.adapters.targets.own_loras
        if UPSAMPLER in loader.checkpoint.components():
            self.upsampler = Upsampler(loader, self.channels)

    def schedule(self, settings: LtxSettings, image_tokens: int) -> Schedule:
        steps = settings.num_inference_steps
        if settings.stage_1_sigmas:
            return Schedule(steps, settings.stage_1_sigmas, shift=1.0, shift_only=True)
        mu = size_shift(self.scheduler.config, image_tokens, base_image_seq_len=1024, base_shift=0.95, max_shift=2.05)
        return Schedule(steps, even_sigmas(steps), mu)

    def prepare(self, settings: LtxSettings, encoded: Encoded, noise: Noise) -> State[LtxSettings]:
        assert isinstance(encoded, LtxEncoded)
        if noise.latents is not None:
            raise RequestError("LTX-2 takes a seed or a generator, not latents", param="latents")
        settings = settings.derive(num_frames=encoded.num_frames)
        noises, decoder_noise = self._draw(settings, noise)
        first = self._start(settings.stages[0], noise, noises[0], encoded.texts, encoded.sound_texts)
        for frame in encoded.references:
            first.latents[:, : prod(frame.shape[2:]), : self.channels] = _as_tokens(frame)
        runs = [first]
        if settings.two_stage:
            text, sound_text = encoded.refining_texts
            self.adapters.admit(self.refining_loras)
            with self.adapters.applied(self.refining_loras):
                runs.append(self._start(settings.stages[1], noise, noises[1], (text,), (sound_text,)))
        return LtxState(
            latents=first.latents,
            scheduler=first.scheduler,
            timesteps=[timestep for run in runs for timestep in run.timesteps],
            sigmas=[*(sigma for run in runs for sigma in run.sigmas[:-1]), 0.0],
            seed=first.seed,
            settings=settings,
            conditions=first.conditions,
            runs=runs,
            decoder_noise=decoder_noise,
        )

    def active_conditions(self, state: State[LtxSettings]) -> list[Condition]:
        assert isinstance(state, LtxState)
        return state.run.conditions

    def branches(self, state: State[LtxSettings]) -> list[Branch]:
        assert isinstance(state, LtxState)
        tokens = state.latents[0].to(self.dtype)
        loras = self.refining_loras if state.is_refining else ()
        return [Branch(tokens, state.timestep, condition, loras=loras) for condition in state.run.conditions]

    def velocity(self, state: State[LtxSettings], predictions: list[Tensor]) -> Tensor:
        """The velocity after guidance, which works on each branch's estimate of the clean sample."""
        assert isinstance(state, LtxState)
        settings = state.run.settings
        conditions = state.run.conditions
        latents = state.latents[0]
        estimates = [latents - prediction.float() * state.sigma for prediction in predictions]
        guided = torch.zeros_like(latents)
        for prefix, region in zip(("", "audio_"), self._regions(settings), strict=True):
            cfg, stg, modality, rescale = _scales(settings, prefix)
            total = positive = estimates[0][region]
            for condition, estimate in zip(conditions[1:], estimates[1:], strict=True):
                assert isinstance(condition, LtxCondition)
                if condition.perturbed:
                    weight = stg
                elif condition.isolated:
                    weight = modality - 1
                else:
                    weight = cfg - 1
                total = total + weight * (positive - estimate[region])
            guided[region] = torch.lerp(total, total * (positive.std() / total.std()), rescale)
        kept = len(conditions[0].clean)
        guided[:kept] = latents[:kept]
        return ((latents - guided) / state.sigma)[None]

    def advance(self, state: State[LtxSettings], predictions: list[Tensor]) -> None:
        """A step that keeps any first frame, whatever noise the sampler adds; and after the first stage, the turn."""
        assert isinstance(state, LtxState)
        first_frame = state.latents[:, : len(state.run.conditions[0].clean)]
        super().advance(state, predictions)
        if first_frame.numel():
            state.latents = torch.cat([first_frame, state.latents[:, first_frame.shape[1] :]], dim=1)
        if not state.settings.two_stage:
            return
        if state.cache is not None and state.step in (state.turn - 1, state.turn):
            state.cache.start_afresh()  # a stage's last step always runs, and says nothing of the next stage
        if state.step == state.turn:
            self._begin_refining(state)

    def denoised(self, state: State[LtxSettings]) -> Denoised:
        """The latents at the output's size, even for a preview of the first stage."""
        assert isinstance(state, LtxState)
        if state.latents.shape == state.runs[-1].latents.shape:
            video, sound = self._tracks(state.latents, state.settings)
        else:
            video, sound = self._tracks(state.latents, state.runs[0].settings)
            video = self.upsampler(video).float()
        is_final = state.step == len(state.timesteps)
        return LtxDenoised(video, state.revised_prompt, sound, state.decoder_noise if is_final else None)

    def _begin_refining(self, state: LtxState) -> None:
        """Enlarges the first stage's result, and puts it back under noise. A first frame stays clean."""
        first, second = state.runs
        video, sound = self._tracks(state.latents, first.settings)
        clean = _joined(_as_tokens(self.upsampler(video)), sound[None])
        kept = len(second.conditions[0].clean)
        state.latents = torch.lerp(clean, second.latents, state.sigma)
        state.latents[:, :kept] = clean[:, :kept]
        state.scheduler = second.scheduler

    def _draw(self, settings: LtxSettings, noise: Noise) -> tuple[list[Tensor], Noise | None]:
        """Each stage's noise, and where a decoder goes on with it: from one generator, as the stock pipelines draw."""
        length = round(settings.num_frames / settings.network_fps * self.sound_latents_per_second)
        kinds = [
            ((1, self.channels, *self._sides(settings.stages[0])), torch.float32),
            ((1, self.sound_channels, length, self.mel_bins), torch.float32),
        ]
        if settings.two_stage:
            sides = self._sides(settings)
            shape = (1, self.channels, *sides) if settings.inputs.references else (1, prod(sides), self.channels)
            kinds += [(shape, self.dtype), ((1, length, self.sound_channels * self.mel_bins), torch.float32)]
        drawn, generator = draw_in_turn(noise, kinds, self.device)
        videos = [each if each.ndim == 3 else _as_tokens(each) for each in drawn[::2]]
        sounds = [each if each.ndim == 3 else each.transpose(1, 2).flatten(2) for each in drawn[1::2]]
        noises = list(map(_joined, videos, sounds))
        if not settings.use_diffusion_decoder:
            return noises, None
        return noises, continued_from(noise, generator)

    def _start(
        self,
        settings: LtxSettings,
        noise: Noise,
        latents: Tensor,
        texts: tuple[Tensor, ...],
        sound_texts: tuple[Tensor, ...],
    ) -> State[LtxSettings]:
        """One stage before its first step."""
        sides = self._sides(settings)
        fps = settings.network_fps / settings.motion_speed
        video_coordinates = self.video_ropes[0].prepare_video_coords(1, *sides, self.device, fps=fps)
        sound_coordinates = self.sound_ropes[0].prepare_audio_coords(1, latents.shape[1] - prod(sides), self.device)
        video_tables = self._rope_tables(self.video_ropes, video_coordinates)
        sound_tables = self._rope_tables(self.sound_ropes, sound_coordinates)
        clean = range(prod(sides[1:]) if settings.inputs.references else 0)
        conditions = []
        for text, sound_text in zip(texts, sound_texts, strict=True):
            video = Track(self.embed_text(text), *video_tables)
            sound = Track(self.embed_sound_text(sound_text), *sound_tables)
            crosses_time = settings.use_cross_timestep
            conditions.append(
                LtxCondition(video.text, video.rope, clean=clean, tracks=(video, sound), crosses_time=crosses_time)
            )
        # Stock also runs a perturbed branch where the checkpoint cannot perturb. That equals the positive one.
        if settings.perturbs:
            conditions.append(replace(conditions[0], perturbed=frozenset(settings.spatio_temporal_guidance_blocks)))
        if settings.isolates:
            conditions.append(replace(conditions[0], isolated=True))
        return self.new_state(settings, noise, latents, list(conditions), prod(sides))

    def _tracks(self, latents: Tensor, settings: LtxSettings) -> tuple[Tensor, Tensor]:
        """The video's latents as the VAE has them, and the sound's tokens."""
        video, sound = (latents[0][region] for region in self._regions(settings))
        return video.T.unflatten(1, self._sides(settings))[None], sound

    def _sides(self, settings: LtxSettings) -> tuple[int, int, int]:
        return settings.latent_frames, settings.height // self.token_side, settings.width // self.token_side

    def _regions(self, settings: LtxSettings) -> list[tuple[slice, slice]]:
        """The video's part of the latents, and the sound's."""
        frames, height, width = self._sides(settings)
        count = frames * height * width
        return [
            (slice(count), slice(self.config.in_channels)),
            (slice(count, None), slice(self.config.audio_in_channels)),
        ]

    def _rope_tables(self, ropes: tuple[Any, Any], coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """A track's table over all of its axes, and its table over time alone."""
        own, by_time = ropes
        return self._rope_table(own, coordinates), self._rope_table(by_time, coordinates[:, :1])

    def _rope_table(self, rope: Any, coordinates: Tensor) -> Tensor:
        """The table for this rank's heads, each of which has its own angles."""
        table = torch.stack(rope(coordinates))[:, 0]
        if rope.rope_type == "split":
            table = table.permute(2, 0, 1, 3)
        else:
            table = table[..., ::2].transpose(0, 1).unflatten(2, (rope.num_attention_heads, -1))
        heads = self.head_group.share(rope.num_attention_heads)
        return table[:, :, heads.start : heads.stop].contiguous()
