"""LTX-2: video with sound, under three kinds of guidance.

The two share a schedule, so their latents are one sequence, filled to one width, and one scheduler steps both.
"""

from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.pipelines import ltx2 as stock_ltx2
from torch import Tensor, nn

from impasto.catalog.video_settings import LtxSettings
from impasto.errors import RequestError
from impasto.models.config_keys import OneOf
from impasto.models.encoders import language_model
from impasto.models.family import Branch, Condition, Family, State
from impasto.models.loader import Loader
from impasto.models.ltx2_blocks import Denoiser, LtxCondition, Track
from impasto.models.sampling import draw, even_sigmas, flow_scheduler
from impasto.models.vae import LtxVae
from impasto.request import Noise, Sound

_SCALES = ("guidance_scale", "stg_scale", "modality_scale", "guidance_rescale")


class Ltx2(Family[LtxSettings]):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        patches = dict.fromkeys(["patch_size", "patch_size_t", "audio_patch_size", "audio_patch_size_t"], 1)
        loader.require("transformer", activation_fn="gelu-approximate", qk_norm="rms_norm_across_heads", **patches)
        stock = loader.diffusers_model("transformer", diffusers.LTX2VideoTransformer3DModel)
        self.config, self.head_group = stock.config, loader.split.group
        self.ropes = (stock.rope, stock.cross_attn_rope), (stock.audio_rope, stock.cross_attn_audio_rope)
        self.text_encoder = language_model(loader)
        self.connectors = loader.load_text_side(loader.diffusers_model("connectors", diffusers.LTX2TextConnectors))
        projections = (getattr(stock, f"{prefix}caption_projection", nn.Identity()) for prefix in ("", "audio_"))
        self.embed_text = loader.load_text_side(nn.ModuleList(projections))
        self.denoisers = nn.ModuleList([loader.load_denoiser(Denoiser(stock, loader))])
        self.vae = LtxVae(loader)
        loader.require("transformer", in_channels=self.vae.channels, out_channels=OneOf(self.vae.channels, None))
        sound_vae = loader.diffusers_model("audio_vae", diffusers.AutoencoderKLLTX2Audio)
        del sound_vae.encoder
        self.sound_vae = loader.load_whole(sound_vae)
        vocoder = getattr(stock_ltx2, loader.checkpoint.class_name("vocoder"), stock_ltx2.LTX2Vocoder)
        self.vocoder = loader.load_whole(loader.diffusers_model("vocoder", vocoder))

    def encode_prompt(self, prompt: str, max_tokens: int) -> tuple[Tensor, ...]:
        """For the video and for the sound. Stock pads on the left; the encoder gives the same without the padding."""
        ids = self.tokenize(prompt.strip(), max_tokens)["input_ids"]
        positions, start = torch.arange(max_tokens, device=self.device)[None], max_tokens - ids.shape[1]
        output = self.text_encoder(ids, position_ids=positions[:, start:], output_hidden_states=True, use_cache=False)
        padded = F.pad(torch.stack(output.hidden_states, dim=-1).flatten(2), (0, 0, start, 0))
        *texts, _ = self.connectors(padded, (positions >= start).long())  # which put learned tokens in the padding
        return tuple(embed(text[0]) for embed, text in zip(self.embed_text, texts, strict=True))

    def prepare(self, settings: LtxSettings, noise: Noise) -> State[LtxSettings]:
        if noise.latents is not None:
            raise RequestError("LTX-2 takes a seed or a generator, not latents")
        sides, (video_rope, _), (sound_rope, _) = self._sides(settings), *self.ropes
        length = round(settings.num_frames / settings.fps * self._sound_latents_per_second)
        sound_shape = (1, self.sound_vae.config.latent_channels, length, self._mel_bins)
        video, sound = draw(noise, [(1, self.vae.channels, *sides), sound_shape], torch.float32, self.device)
        parts = video.flatten(2).transpose(1, 2), sound.transpose(1, 2).flatten(2)
        width = max(part.shape[2] for part in parts)
        latents = torch.cat([F.pad(part, (0, width - part.shape[2])) for part in parts], dim=1)

        coordinates = (
            video_rope.prepare_video_coords(1, *sides, self.device, fps=settings.fps / settings.motion_speed),
            sound_rope.prepare_audio_coords(1, length, self.device),
        )
        tables = [
            (self._rope_table(own, where), self._rope_table(by_time, where[:, :1]))
            for (own, by_time), where in zip(self.ropes, coordinates, strict=True)
        ]
        conditions: list[Condition] = []
        for prompt in settings.prompts:
            texts = self.cached(self.encode_prompt, prompt, settings.max_sequence_length)
            tracks = Track(texts[0], *tables[0]), Track(texts[1], *tables[1])
            conditions.append(LtxCondition(texts[0], tracks[0].rope, tracks=tracks))
        scheduler = flow_scheduler(self.scheduler, even_sigmas(settings), parts[0].shape[1])
        return self.new_state(settings, latents, conditions + self._other_guidance(settings, conditions[0]), scheduler)

    def branches(self, state: State[LtxSettings]) -> list[Branch]:
        tokens = state.latents[0].to(self.dtype)
        return [Branch(tokens, state.timestep, condition) for condition in state.conditions]

    def advance(self, state: State[LtxSettings], predictions: list[Tensor]) -> None:
        """Guidance works on each branch's estimate of the clean sample."""
        settings, latents, sigma = state.settings, state.latents[0], float(state.scheduler.sigmas[state.step])
        estimates = [latents - prediction.float() * sigma for prediction in predictions]
        guided = torch.zeros_like(latents)
        for prefix, region in zip(("", "audio_"), self._regions(settings), strict=True):
            cfg, stg, modality, rescale = (
                getattr(settings, prefix + name) or getattr(settings, name) for name in _SCALES
            )
            total = positive = estimates[0][region]
            for condition, estimate in zip(state.conditions[1:], estimates[1:], strict=True):
                assert isinstance(condition, LtxCondition)
                weight = stg if condition.perturbed else modality - 1 if condition.isolated else cfg - 1
                total = total + weight * (positive - estimate[region])
            guided[region] = torch.lerp(total, total * (positive.std() / total.std()), rescale)
        state.take_step(((latents - guided) / sigma)[None])

    def decode(self, state: State[LtxSettings]) -> Tensor:
        return self.vae.decode(self._video(state))[0]

    def final_latents(self, state: State[LtxSettings]) -> Tensor:
        return self.vae.denormalise(self._video(state))

    def decode_sound(self, state: State[LtxSettings]) -> Sound | None:
        if not state.settings.generate_sound:
            return None
        tokens = state.latents[0][self._regions(state.settings)[1]]
        tokens = tokens * self.sound_vae.latents_std + self.sound_vae.latents_mean
        latents = tokens.unflatten(1, (-1, self._mel_bins)).transpose(0, 1)[None].to(self.dtype)
        samples = self.vocoder(self.sound_vae.decoder(latents))[0]
        return Sound(samples.float().cpu().numpy(), self.vocoder.config.output_sampling_rate)

    @property
    def _sound_latents_per_second(self) -> float:
        config = self.sound_vae.config
        return config.sample_rate / config.mel_hop_length / self.sound_vae.temporal_compression_ratio

    @property
    def _mel_bins(self) -> int:
        return self.sound_vae.config.mel_bins // self.sound_vae.mel_compression_ratio

    def _other_guidance(self, settings: LtxSettings, positive: Any) -> list[Condition]:
        """Stock also runs a perturbed branch where the checkpoint cannot perturb. That equals the positive one."""
        blocks = frozenset(settings.spatio_temporal_guidance_blocks).intersection(range(self.config.num_layers))
        perturbs = self.config.perturbed_attn and blocks and max(settings.stg_scale, settings.audio_stg_scale) > 0
        isolates = max(settings.modality_scale, settings.audio_modality_scale) > 1
        return [replace(positive, perturbed=blocks)] * bool(perturbs) + [replace(positive, isolated=True)] * isolates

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

    def _video(self, state: State[LtxSettings]) -> Tensor:
        return state.latents[0][self._regions(state.settings)[0]].T.unflatten(1, self._sides(state.settings))[None]

    def _rope_table(self, rope: Any, coordinates: Tensor) -> Tensor:
        """Every head has its own angles."""
        table = torch.stack(rope(coordinates))[:, 0]
        if rope.rope_type == "split":
            table = table.permute(2, 0, 1, 3)
        else:
            table = table[..., ::2].transpose(0, 1).unflatten(2, (rope.num_attention_heads, -1))
        heads = self.head_group.share(rope.num_attention_heads)
        return table[:, :, heads.start : heads.stop].contiguous()
