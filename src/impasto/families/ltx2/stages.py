"""LTX-2: video with sound, under three kinds of guidance.

The two share a schedule, so their latents are one sequence, filled to one width, and one scheduler steps both.
"""

from dataclasses import replace
from math import prod
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_ltx2_audio import LATENT_DOWNSAMPLE_FACTOR
from diffusers.pipelines import ltx2 as stock_ltx2
from torch import Tensor, nn

from impasto.errors import RequestError
from impasto.families.ltx2.blocks import LtxCondition, Track, Transformer
from impasto.families.ltx2.settings import LtxSettings
from impasto.models.config_keys import OneOf, with_defaults
from impasto.models.encoders import language_model
from impasto.models.family import Branch, Condition, Decoder, Denoised, Denoiser, Encoded, Encoder, Stages, State
from impasto.models.loader import Loader
from impasto.models.sampling import Schedule, draw, even_sigmas, size_shift
from impasto.models.vae import LtxVae, latent_channels, own_half
from impasto.request import Noise, Sound

_SCALES = ("guidance_scale", "stg_scale", "modality_scale", "guidance_rescale")


def _scales(settings: LtxSettings, prefix: str) -> list[float]:
    """A track's values of `_SCALES`. Where the sound's is zero it takes the video's, as in stock."""
    return [getattr(settings, prefix + name) or getattr(settings, name) for name in _SCALES]


def _mel_bins(loader: Loader) -> int:
    """The bins of the sound's latents."""
    return _sound_config(loader)["mel_bins"] // LATENT_DOWNSAMPLE_FACTOR


def _sound_config(loader: Loader) -> dict[str, Any]:
    return with_defaults(loader.checkpoint.config("audio_vae"), diffusers.AutoencoderKLLTX2Audio)


class Ltx2Encoder(Encoder[LtxSettings]):
    """Gemma, and the connectors that make the video's and the sound's text from all of its layers."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.tokenizer = loader.tokenizer("tokenizer")
        self.text_encoder = language_model(loader)
        self.connectors = loader.load_text_side(loader.diffusers_model("connectors", diffusers.LTX2TextConnectors))

    def encode(self, settings: LtxSettings) -> Encoded:
        pairs = [self.cached(self.encode_prompt, prompt, settings.max_sequence_length) for prompt in settings.prompts]
        texts, sound_texts = zip(*pairs, strict=True)
        return Encoded(texts, sound_texts=sound_texts)

    def encode_prompt(self, prompt: str, max_tokens: int) -> tuple[Tensor, Tensor]:
        """The features for the video and for the sound. Stock pads on the left; the encoder gives the same without."""
        ids = self.tokenize(prompt.strip(), max_tokens)["input_ids"]
        positions = torch.arange(max_tokens, device=self.device)[None]
        start = max_tokens - ids.shape[1]
        output = self.text_encoder(ids, position_ids=positions[:, start:], output_hidden_states=True, use_cache=False)
        padded = F.pad(torch.stack(output.hidden_states, dim=-1).flatten(2), (0, 0, start, 0))
        video, sound, _ = self.connectors(padded, (positions >= start).long())  # they put learned tokens in the padding
        return video[0], sound[0]


class Ltx2Denoiser(Denoiser[LtxSettings]):
    """The denoiser of video and sound together."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.channels = latent_channels(loader, diffusers.AutoencoderKLLTX2Video)
        patches = dict.fromkeys(["patch_size", "patch_size_t", "audio_patch_size", "audio_patch_size_t"], 1)
        loader.require("transformer", activation_fn="gelu-approximate", qk_norm="rms_norm_across_heads", **patches)
        loader.require("transformer", in_channels=self.channels, out_channels=OneOf(self.channels, None))
        sound = _sound_config(loader)
        self.sound_channels = sound["latent_channels"]
        self.sound_latents_per_second = sound["sample_rate"] / sound["mel_hop_length"] / LATENT_DOWNSAMPLE_FACTOR
        self.mel_bins = _mel_bins(loader)
        stock = loader.diffusers_model("transformer", diffusers.LTX2VideoTransformer3DModel)
        self.config = stock.config
        self.head_group = loader.split.group
        self.video_ropes = (stock.rope, stock.cross_attn_rope)
        self.sound_ropes = (stock.audio_rope, stock.cross_attn_audio_rope)
        self.embed_text = loader.load_text_side(getattr(stock, "caption_projection", nn.Identity()))
        self.embed_sound_text = loader.load_text_side(getattr(stock, "audio_caption_projection", nn.Identity()))
        self.networks = nn.ModuleList([loader.load_transformer(Transformer(stock, loader))])

    def schedule(self, settings: LtxSettings, image_tokens: int) -> Schedule:
        steps = settings.num_inference_steps
        mu = size_shift(self.scheduler.config, image_tokens, base_image_seq_len=1024, base_shift=0.95, max_shift=2.05)
        return Schedule(steps, even_sigmas(steps), mu)

    def prepare(self, settings: LtxSettings, encoded: Encoded, noise: Noise) -> State[LtxSettings]:
        if noise.latents is not None:
            raise RequestError("LTX-2 takes a seed or a generator, not latents", param="latents")
        sides = self._sides(settings)
        length = round(settings.num_frames / settings.network_fps * self.sound_latents_per_second)
        shapes = [(1, self.channels, *sides), (1, self.sound_channels, length, self.mel_bins)]
        video, sound = draw(noise, shapes, torch.float32, self.device)
        parts = [video.flatten(2).transpose(1, 2), sound.transpose(1, 2).flatten(2)]
        width = max(part.shape[2] for part in parts)
        latents = torch.cat([F.pad(part, (0, width - part.shape[2])) for part in parts], dim=1)

        fps = settings.network_fps / settings.motion_speed
        video_coordinates = self.video_ropes[0].prepare_video_coords(1, *sides, self.device, fps=fps)
        sound_coordinates = self.sound_ropes[0].prepare_audio_coords(1, length, self.device)
        video_tables = self._rope_tables(self.video_ropes, video_coordinates)
        sound_tables = self._rope_tables(self.sound_ropes, sound_coordinates)
        conditions: list[Condition] = []
        for text, sound_text in zip(encoded.texts, encoded.sound_texts, strict=True):
            video_track = Track(self.embed_text(text), *video_tables)
            sound_track = Track(self.embed_sound_text(sound_text), *sound_tables)
            conditions.append(LtxCondition(video_track.text, video_track.rope, tracks=(video_track, sound_track)))
        conditions += self._other_guidance(settings, conditions[0])
        return self.new_state(settings, noise, latents, conditions, prod(sides))

    def branches(self, state: State[LtxSettings]) -> list[Branch]:
        tokens = state.latents[0].to(self.dtype)
        return [Branch(tokens, state.timestep, condition) for condition in state.conditions]

    def velocity(self, state: State[LtxSettings], predictions: list[Tensor]) -> Tensor:
        """The velocity after guidance, which works on each branch's estimate of the clean sample."""
        settings = state.settings
        latents = state.latents[0]
        estimates = [latents - prediction.float() * state.sigma for prediction in predictions]
        guided = torch.zeros_like(latents)
        for prefix, region in zip(("", "audio_"), self._regions(settings), strict=True):
            cfg, stg, modality, rescale = _scales(settings, prefix)
            total = positive = estimates[0][region]
            for condition, estimate in zip(state.conditions[1:], estimates[1:], strict=True):
                assert isinstance(condition, LtxCondition)
                if condition.perturbed:
                    weight = stg
                elif condition.isolated:
                    weight = modality - 1
                else:
                    weight = cfg - 1
                total = total + weight * (positive - estimate[region])
            guided[region] = torch.lerp(total, total * (positive.std() / total.std()), rescale)
        return ((latents - guided) / state.sigma)[None]

    def denoised(self, state: State[LtxSettings]) -> Denoised:
        video, sound = (state.latents[0][region] for region in self._regions(state.settings))
        return Denoised(video.T.unflatten(1, self._sides(state.settings))[None], state.revised_prompt, sound)

    def _other_guidance(self, settings: LtxSettings, positive: Any) -> list[Condition]:
        """The conditions of the perturbed and the isolated branch, where they are needed.

        Stock also runs a perturbed branch where the checkpoint cannot perturb. That equals the positive one.
        """
        conditions = []
        blocks = frozenset(settings.spatio_temporal_guidance_blocks).intersection(range(self.config.num_layers))
        if self.config.perturbed_attn and blocks and max(settings.stg_scale, settings.audio_stg_scale) > 0:
            conditions.append(replace(positive, perturbed=blocks))
        if max(settings.modality_scale, settings.audio_modality_scale) > 1:
            conditions.append(replace(positive, isolated=True))
        return conditions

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


class Ltx2Decoder(Decoder[LtxSettings]):
    """The video's VAE, the sound's VAE and the vocoder."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, LtxVae(loader))
        self.mel_bins = _mel_bins(loader)
        sound_vae = loader.diffusers_model("audio_vae", diffusers.AutoencoderKLLTX2Audio)
        self.sound_vae = loader.load_whole(own_half(sound_vae, loader.stage))
        vocoder = getattr(stock_ltx2, loader.checkpoint.class_name("vocoder"), stock_ltx2.LTX2Vocoder)
        self.vocoder = loader.load_whole(loader.diffusers_model("vocoder", vocoder))

    def decode_sound(self, settings: LtxSettings, denoised: Denoised) -> Sound | None:
        if not settings.generate_sound or denoised.sound_latents is None:
            return None
        tokens = denoised.sound_latents * self.sound_vae.latents_std + self.sound_vae.latents_mean
        latents = tokens.unflatten(1, (-1, self.mel_bins)).transpose(0, 1)[None].to(self.dtype)
        samples = self.vocoder(self.sound_vae.decoder(latents))[0]
        return Sound(samples.float().cpu().numpy(), self.vocoder.config.output_sampling_rate)

    def final_latents(self, settings: LtxSettings, denoised: Denoised) -> Tensor:
        return self.vae.denormalise(denoised.latents)


Ltx2 = Stages(Ltx2Encoder, Ltx2Denoiser, Ltx2Decoder)
