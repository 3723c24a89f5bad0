"""Wan 2.1 and 2.2, from text, pictures or a video. Wan 2.2's larger models change network part of the way.

An input picture becomes more channels; or, in TI2V-5B, the first frame itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import diffusers
import torch
import torch.nn.functional as F
import transformers
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor, nn

from impasto.catalog.checkpoint import INDEX
from impasto.catalog.inputs import Picture
from impasto.families.wan.settings import WanClipSettings, WanSettings
from impasto.models.config_keys import OneOf, require, with_defaults
from impasto.models.encoders import t5
from impasto.models.family import (
    Branch,
    Condition,
    Decoder,
    Denoised,
    Denoiser,
    Encoded,
    Encoder,
    S,
    Stages,
    State,
    guide,
)
from impasto.models.loader import Loader
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import Schedule, even_sigmas, initial_latents, pixels_of
from impasto.models.vae import VideoVae, latent_channels
from impasto.models.wan_blocks import Transformer, WanCondition, from_patches, to_patches
from impasto.request import Noise
from impasto.tensors import to_device

W = TypeVar("W", bound=WanClipSettings)


def _picture_encoder(config: Any) -> nn.Module:
    """CLIP without its last layer, whose input the model reads."""
    clip = transformers.CLIPVisionModel(config)
    clip.encoder.layers = clip.encoder.layers[:-1]
    clip.post_layernorm = nn.Identity()
    return clip


def transformers_of(loader: Loader) -> list[str]:
    return [name for name in ("transformer", "transformer_2") if name in loader.checkpoint.components()]


def _first_config(loader: Loader) -> dict[str, Any]:
    return with_defaults(loader.checkpoint.config(transformers_of(loader)[0]), diffusers.WanTransformer3DModel)


def _check_configs(loader: Loader, names: Sequence[str], kind: Any) -> None:
    """Refuses unsupported transformers. Two of them share their inputs and positions, so they must agree."""
    checkpoint = loader.checkpoint
    first = checkpoint.config(names[0])
    channels = latent_channels(loader, diffusers.AutoencoderKLWan)
    with_picture = 2 * channels + VideoVae.frames_per_latent
    for name in names:
        loader.require(name, kind, patch_size=(1, 2, 2), out_channels=channels)
        loader.require(name, kind, in_channels=OneOf(channels, with_picture))
        loader.require(name, **{key: first[key] for key in ("in_channels", "attention_head_dim") if key in first})
        if len(names) == 2 or first.get("image_dim") is None:  # nothing then attends to CLIP's tokens
            loader.require(name, image_dim=None, added_kv_proj_dim=None)
    if first.get("in_channels") == with_picture:
        require(checkpoint.index_file, checkpoint.read(INDEX), expand_timesteps=OneOf(False, None))


class Umt5Encoder(Encoder[S]):
    """Wan's text encoder and VAE, which DreamID-Omni has too."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.tokenizer = loader.tokenizer("tokenizer")
        self.text_encoder = t5(loader, "text_encoder", transformers.UMT5EncoderModel)
        if loader.takes_pictures:
            self.vae = VideoVae(loader)

    def encode_prompt(self, prompt: str, max_tokens: int) -> Tensor:
        """The prompt's features, filled to `max_tokens` with zeros, which the model attends to."""
        features = self.text_encoder(self.tokenize(prompt_clean(prompt), max_tokens)["input_ids"]).last_hidden_state[0]
        return F.pad(features.to(self.dtype), (0, 0, 0, max_tokens - len(features)))


class WanEncoder(Umt5Encoder[WanSettings]):
    """UMT5, and for input pictures the VAE's encoder and, in Wan 2.1, CLIP."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        config = _first_config(loader)
        self.has_picture_channels = config["in_channels"] > config["out_channels"]
        if config["image_dim"] is not None:
            self.clip_processor = loader.tokenizer("image_processor")
            self.clip = loader.text_encoder(_picture_encoder, "image_encoder", dtype=torch.float32)  # as the cards do

    def encode(self, settings: WanSettings) -> Encoded:
        inputs = settings.inputs
        limit = settings.max_sequence_length
        encoded = Encoded(tuple(self.cached(self.encode_prompt, prompt, limit) for prompt in settings.prompts))
        if inputs.vision_inputs:
            encoded = replace(encoded, vision_features=(self.cached(self.clip_features, inputs.vision_inputs),))
        if inputs.references:
            latents = self.cached(self.encode_pictures, inputs.references, settings.frames_made)
            encoded = replace(encoded, references=(latents,))
        return encoded

    def clip_features(self, pictures: tuple[Picture, ...]) -> Tensor:
        pixels = self.clip_processor(images=[each.image for each in pictures], return_tensors="pt").pixel_values
        return self.clip(to_device(pixels, self.device)).last_hidden_state.to(self.dtype)

    def encode_pictures(self, pictures: tuple[Picture, ...], frames: int) -> Tensor:
        """A grey clip with the pictures at its ends, after channels that say which of its frames are given."""
        first, *last = (pixels_of(each.image, self.device).unsqueeze(2) for each in pictures)
        if not self.has_picture_channels:
            return self.vae.latents_of(first)
        clip = torch.cat([F.pad(first, (0, 0, 0, 0, 0, frames - len(pictures))), *last], dim=2)
        latents = self.vae.latents_of(clip)
        given = latents.new_zeros(1, self.vae.frames_per_latent, *latents.shape[2:])
        given[:, :, 0] = 1
        if last:
            given[:, -1, -1] = 1
        return torch.cat([given, latents], dim=1)


class WanDenoiser(Denoiser[W]):
    """One transformer, or two: one for high noise and one for low."""

    stock_class: Any = diffusers.WanTransformer3DModel
    network_class = Transformer

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        names = transformers_of(loader)
        _check_configs(loader, names, self.stock_class)
        stocks = [loader.diffusers_model(name, self.stock_class) for name in names]
        first = stocks[0]
        self.channels = first.config.out_channels
        self.rope_widths = (first.rope.t_dim, first.rope.h_dim, first.rope.w_dim)
        self.boundary_ratio = loader.checkpoint.read(INDEX).get("boundary_ratio")
        self.has_picture_channels = first.config.in_channels > first.config.out_channels
        self.embed_text = nn.ModuleList(loader.load_text_side(each.condition_embedder.text_embedder) for each in stocks)
        if first.config.image_dim is not None:
            self.embed_clip = loader.load_text_side(first.condition_embedder.image_embedder)
        self.networks = nn.ModuleList(loader.load_transformer(self.network_class(stock, loader)) for stock in stocks)

    def schedule(self, settings: W, image_tokens: int) -> Schedule:
        is_text_to_video = not self.has_picture_channels
        steps = settings.num_inference_steps
        # As in vLLM-Omni. Left to itself, diffusers' Euler spends its last step on next to no noise.
        sigmas = even_sigmas(steps) if settings.sample_solver in ("euler", "stochastic") else None
        return Schedule(steps, sigmas, needs_begin_index=is_text_to_video)

    def prepare(self, settings: W, encoded: Encoded, noise: Noise) -> State[W]:
        frames = settings.denoised_frames
        rows = settings.height // self.token_side
        columns = settings.width // self.token_side
        latents = initial_latents(noise, (1, self.channels, frames, 2 * rows, 2 * columns), torch.float32, self.device)
        rope = rope_table(grid(range(frames), range(rows), range(columns), device=self.device), self.rope_widths)
        clip_tokens = self.embed_clip(encoded.vision_features[0])[0] if encoded.vision_features else None
        is_first_frame_given = bool(encoded.references) and not self.has_picture_channels
        clean = range(rows * columns if is_first_frame_given else 0)
        # Each network has its own embedding of a text, and `branches` picks one.
        texts = [torch.stack([embed(text) for embed in self.embed_text]) for text in encoded.texts]
        conditions: list[Condition] = [WanCondition(text, rope, clean=clean, clip_tokens=clip_tokens) for text in texts]
        state = self.new_state(settings, noise, latents, conditions, len(rope))
        if encoded.references:
            (state.references,) = encoded.references
        return state

    def branches(self, state: State[W]) -> list[Branch]:
        latents = self._clip(state)
        if state.references is not None and self.has_picture_channels:
            latents = torch.cat([latents, state.references], dim=1)
        tokens = to_patches(latents).to(self.dtype)
        network = self._network(state)
        conditions = [replace(condition, text=condition.text[network]) for condition in state.conditions]
        return [Branch(tokens, state.timestep, condition, network) for condition in conditions]

    def velocity(self, state: State[W], predictions: list[Tensor]) -> Tensor:
        settings = state.settings
        prediction = predictions[0]
        if settings.guided:
            scale = settings.guidance_scale
            if settings.guidance_scale_2 is not None and self._is_low_noise(state):
                scale = settings.guidance_scale_2
            prediction = guide(prediction, predictions[1], scale)
        return from_patches(prediction, state.latents.shape)

    def denoised(self, state: State[W]) -> Denoised:
        return Denoised(self._clip(state), state.revised_prompt)

    def _clip(self, state: State[W]) -> Tensor:
        """The latents, with TI2V-5B's input picture as their first frame."""
        if state.references is None or self.has_picture_channels:
            return state.latents
        return torch.cat([state.references, state.latents[:, :, 1:]], dim=2)

    def _network(self, state: State[W]) -> int:
        """The first network at high noise, and the second below the boundary. A lone one runs every step."""
        return len(self.networks) - 1 if self._is_low_noise(state) else 0

    def _is_low_noise(self, state: State[W]) -> bool:
        ratio = self.boundary_ratio if state.settings.boundary_ratio is None else state.settings.boundary_ratio
        if not ratio:
            return False
        return bool(state.timesteps[state.step] < ratio * self.scheduler.config.num_train_timesteps)


class WanDecoder(Decoder[S]):
    """The video VAE's decoder."""

    autoencoder = VideoVae

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, VideoVae(loader))


Wan = Stages(WanEncoder, WanDenoiser, WanDecoder)
