"""Wan 2.1 and 2.2, from text or from pictures. Wan 2.2's larger models change network part of the way.

An input picture becomes more channels; or, in TI2V-5B, the first frame itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor, nn

from impasto.catalog.checkpoint import INDEX
from impasto.catalog.inputs import Picture
from impasto.catalog.video_settings import WanSettings
from impasto.models.config_keys import OneOf, require
from impasto.models.encoders import t5
from impasto.models.family import Branch, Condition, Family, S, State, guide
from impasto.models.loader import Loader
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import fresh_scheduler, initial_latents, pixels_of
from impasto.models.vae import VideoVae, latent_channels
from impasto.models.wan_blocks import Denoiser, WanCondition, from_patches, to_patches
from impasto.parallel.group import to_device
from impasto.request import Noise


def _picture_encoder(config: Any) -> nn.Module:
    """The model reads what goes into CLIP's last layer."""
    clip = transformers.CLIPVisionModel(config)
    clip.encoder.layers, clip.post_layernorm = clip.encoder.layers[:-1], nn.Identity()
    return clip


def _check_configs(loader: Loader, names: Sequence[str]) -> None:
    """Two transformers share their inputs and positions, so they must agree on those."""
    checkpoint, kind = loader.checkpoint, diffusers.WanTransformer3DModel
    first, channels = checkpoint.config(names[0]), latent_channels(loader, diffusers.AutoencoderKLWan)
    with_picture = 2 * channels + VideoVae.frames_per_latent
    for name in names:
        loader.require(name, kind, patch_size=(1, 2, 2), out_channels=channels)
        loader.require(name, kind, in_channels=OneOf(channels, with_picture))
        loader.require(name, **{key: first[key] for key in ("in_channels", "attention_head_dim") if key in first})
        if len(names) == 2 or first.get("image_dim") is None:  # nothing then attends to CLIP's tokens
            loader.require(name, image_dim=None, added_kv_proj_dim=None)
    file, index = checkpoint.folder / INDEX, checkpoint.read(INDEX)
    if first.get("in_channels") == with_picture:
        require(file, index, expand_timesteps=OneOf(False, None))


class WanBase(Family[S]):
    """The text side and the positions, which DreamID-Omni's two networks have too."""

    def __init__(self, loader: Loader, stocks: list[Any]) -> None:
        super().__init__(loader)
        self.rope_widths = stocks[0].rope.t_dim, stocks[0].rope.h_dim, stocks[0].rope.w_dim
        self.text_encoder = t5(loader, "text_encoder", transformers.UMT5EncoderModel)
        self.embed_text = loader.load_text_side(nn.ModuleList(each.condition_embedder.text_embedder for each in stocks))
        self.vae = VideoVae(loader)

    def encode_prompt(self, prompt: str, max_tokens: int) -> Tensor:
        """(networks, max_tokens, width). The model attends to the zeros after the prompt."""
        features = self.text_encoder(self.tokenize(prompt_clean(prompt), max_tokens)["input_ids"]).last_hidden_state[0]
        filled = F.pad(features.to(self.dtype), (0, 0, 0, max_tokens - len(features)))
        return torch.stack([embed(filled) for embed in self.embed_text])


class Wan(WanBase[WanSettings]):
    def __init__(self, loader: Loader) -> None:
        names = [name for name in ("transformer", "transformer_2") if name in loader.checkpoint.components()]
        _check_configs(loader, names)
        stocks = [loader.diffusers_model(name, diffusers.WanTransformer3DModel) for name in names]
        super().__init__(loader, stocks)
        first = stocks[0]
        self.boundary_ratio = loader.checkpoint.read(INDEX).get("boundary_ratio")
        self.has_picture_channels = first.config.in_channels > first.config.out_channels
        if first.config.image_dim is not None:
            self.clip_processor = loader.tokenizer("image_processor")
            self.clip = loader.text_encoder(_picture_encoder, "image_encoder", dtype=torch.float32)  # as the cards do
            self.embed_seen = loader.load_text_side(first.condition_embedder.image_embedder)
        self.denoisers = nn.ModuleList(loader.load_denoiser(Denoiser(stock, loader)) for stock in stocks)

    def see(self, pictures: tuple[Picture, ...]) -> Tensor:
        pixels = self.clip_processor(images=[each.image for each in pictures], return_tensors="pt").pixel_values
        return self.embed_seen(self.clip(to_device(pixels, self.device)).last_hidden_state.to(self.dtype))[0]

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

    def prepare(self, settings: WanSettings, noise: Noise) -> State[WanSettings]:
        frames, inputs = settings.latent_frames, settings.inputs
        height, width = settings.height // self.token_side, settings.width // self.token_side
        shape = (1, self.vae.channels, frames, 2 * height, 2 * width)
        latents = initial_latents(noise, shape, torch.float32, self.device)
        rope = rope_table(grid(range(frames), range(height), range(width), device=self.device), self.rope_widths)
        seen = self.cached(self.see, inputs.glimpses) if inputs.glimpses else None
        clean = range(height * width if inputs.references and not self.has_picture_channels else 0)
        texts = [self.cached(self.encode_prompt, prompt, settings.max_sequence_length) for prompt in settings.prompts]
        conditions: list[Condition] = [WanCondition(text, rope, clean=clean, seen=seen) for text in texts]
        shift_name = "flow_shift" if "flow_shift" in self.scheduler.config else "shift"
        scheduler = fresh_scheduler(self.scheduler, **{shift_name: settings.flow_shift})
        scheduler.set_timesteps(settings.num_inference_steps)
        state = self.new_state(settings, latents, conditions, scheduler)
        if inputs.references:
            state.references = self.cached(self.encode_pictures, inputs.references, settings.frames_made)
        return state

    def branches(self, state: State[WanSettings]) -> list[Branch]:
        latents = self.final_latents(state)
        if state.references is not None and self.has_picture_channels:
            latents = torch.cat([latents, state.references], dim=1)
        tokens, network = to_patches(latents).to(self.dtype), self._network(state)
        conditions = [replace(condition, text=condition.text[network]) for condition in state.conditions]
        return [Branch(tokens, state.timestep, condition, network) for condition in conditions]

    def advance(self, state: State[WanSettings], predictions: list[Tensor]) -> None:
        prediction, settings = predictions[0], state.settings
        if settings.guided:
            second = self._is_low_noise(state) and settings.guidance_scale_2 is not None
            scale = settings.guidance_scale_2 if second else settings.guidance_scale
            prediction = guide(prediction, predictions[1], scale or 0.0)
        state.take_step(from_patches(prediction, state.latents.shape))

    def final_latents(self, state: State[WanSettings]) -> Tensor:
        if state.references is None or self.has_picture_channels:
            return state.latents
        return torch.cat([state.references, state.latents[:, :, 1:]], dim=2)

    def decode(self, state: State[WanSettings]) -> Tensor:
        return self.vae.decode(self.final_latents(state))[0]

    def _network(self, state: State[WanSettings]) -> int:
        """The first at high noise, and the second below the boundary. A lone one runs every step."""
        return int(self._is_low_noise(state) and len(self.denoisers) > 1)

    def _is_low_noise(self, state: State[WanSettings]) -> bool:
        ratio = self.boundary_ratio if state.settings.boundary_ratio is None else state.settings.boundary_ratio
        boundary = (ratio or 0) * state.scheduler.config.num_train_timesteps
        return bool(state.timesteps[state.step] < boundary)
