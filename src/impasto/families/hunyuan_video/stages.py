"""HunyuanVideo 1.5, from text, a picture or a video.

Qwen2.5-VL reads the prompt, and ByT5 spells out its quotations. An input picture comes in twice: as SigLIP's tokens
beside the text's, and as more channels of the first frame.
"""

from dataclasses import dataclass
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from impasto.catalog.inputs import Picture
from impasto.families.hunyuan_video.blocks import HunyuanCondition, Transformer
from impasto.families.hunyuan_video.guider import Guider, guider_of
from impasto.families.hunyuan_video.settings import (
    MAX_PROMPT_TOKENS,
    MAX_QUOTED_TOKENS,
    HunyuanVideoSettings,
    quoted_text,
)
from impasto.families.hunyuan_video.vae import HunyuanVideoVae
from impasto.models.encoders import language_model, t5
from impasto.models.family import Branch, Condition, Decoder, Denoiser, Encoded, Encoder, Stages, State, guide
from impasto.models.loader import Loader
from impasto.models.modulation import with_ends
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import Schedule, even_sigmas, initial_latents, pixels_of
from impasto.models.vae import latent_channels
from impasto.request import Noise
from impasto.tensors import to_device

_SYSTEM_MESSAGE = (" " * 9).join(
    [
        "You are a helpful assistant. Describe the video by detailing the following aspects:",
        "1. The main content and theme of the video.",
        "2. The color, shape, size, texture, quantity, text, and spatial relationships of the objects.",
        "3. Actions, events, behaviors temporal relationships, physical movement changes of the objects.",
        "4. background environment, light, style and atmosphere.",
        "5. camera angles, movements, and transitions used in the video.",
    ]
)
_TEMPLATE_TOKENS = 108  # before the prompt; encoded with it, then dropped
_UNREAD_LAYERS = 2  # at the end of the language model


@dataclass(frozen=True)
class HunyuanEncoded(Encoded):
    quotations: tuple[Tensor, ...] = ()  # (tokens, width) from ByT5 for each prompt; no tokens if it quotes nothing


def _picture_encoder(config: Any) -> nn.Module:
    """SigLIP without its pooling head."""
    config.vision_use_head = False
    return transformers.SiglipVisionModel(config)


class HunyuanVideoEncoder(Encoder[HunyuanVideoSettings]):
    """Qwen2.5-VL's language model, ByT5, the VAE's encoder, and for an input picture SigLIP."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        layers = loader.from_folder(transformers.AutoConfig, "text_encoder").get_text_config().num_hidden_layers
        self.tokenizer = loader.tokenizer("tokenizer")
        self.text_encoder = language_model(loader, layers - _UNREAD_LAYERS)
        self.byte_tokenizer = loader.tokenizer("tokenizer_2")
        self.byt5 = t5(loader, "text_encoder_2")
        self.vae = HunyuanVideoVae(loader)
        if loader.takes_pictures:
            self.siglip_processor = loader.tokenizer("feature_extractor")
            self.siglip = loader.text_encoder(_picture_encoder, "image_encoder")

    def encode(self, settings: HunyuanVideoSettings) -> Encoded:
        inputs = settings.inputs
        return HunyuanEncoded(
            tuple(self.cached(self.encode_prompt, prompt) for prompt in settings.prompts),
            quotations=tuple(self.cached(self.encode_quotations, quoted_text(prompt)) for prompt in settings.prompts),
            references=tuple(self.cached(self.first_frame, picture) for picture in inputs.references),
            vision_features=tuple(self.cached(self.siglip_features, picture) for picture in inputs.vision_inputs),
        )

    def encode_prompt(self, prompt: str) -> Tensor:
        turns = [{"role": "system", "content": _SYSTEM_MESSAGE}, {"role": "user", "content": prompt or " "}]
        text = self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        ids = self.tokenize(text, _TEMPLATE_TOKENS + MAX_PROMPT_TOKENS, add_special_tokens=False)["input_ids"]
        return self.text_encoder(ids, use_cache=False).last_hidden_state[0, _TEMPLATE_TOKENS:]

    def encode_quotations(self, text: str) -> Tensor:
        if not text:
            return torch.empty(0, self.byt5.config.d_model, dtype=self.dtype, device=self.device)
        ids = self.tokenize(text, MAX_QUOTED_TOKENS, self.byte_tokenizer)["input_ids"]
        return self.byt5(ids).last_hidden_state[0].to(self.dtype)

    def first_frame(self, picture: Picture) -> Tensor:
        return self.vae.latents_of(pixels_of(picture.image, self.device).unsqueeze(2))

    def siglip_features(self, picture: Picture) -> Tensor:
        pixels = self.siglip_processor(images=picture.image, do_resize=True, return_tensors="pt").pixel_values
        return self.siglip(to_device(pixels, self.device).to(self.dtype)).last_hidden_state[0]


def _as_tokens(latents: Tensor) -> Tensor:
    """(1, channels, frames, height, width) as (tokens, channels)."""
    return latents[0].flatten(1).T


class HunyuanVideoDenoiser(Denoiser[HunyuanVideoSettings]):
    """The transformer, with the guidance of the checkpoint's guider."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        kind = diffusers.HunyuanVideo15Transformer3DModel
        self.channels = latent_channels(loader, diffusers.AutoencoderKLHunyuanVideo15)
        loader.require("transformer", kind, patch_size=1, patch_size_t=1, qk_norm="rms_norm")
        loader.require("transformer", kind, in_channels=2 * self.channels + 1, out_channels=self.channels)
        if not loader.takes_pictures:  # the stock pipeline for text would not tell it where a step ends
            loader.require("transformer", use_meanflow=False)
        stock = loader.diffusers_model("transformer", kind)
        self.guider = guider_of(loader.checkpoint) or Guider()
        self.is_mean_flow = stock.config.use_meanflow
        self.rope_widths = stock.config.rope_axes_dim
        self.rope_theta = stock.config.rope_theta
        self.markers = loader.load_whole(stock.cond_type_embed)
        self.embed_prompt = loader.load_text_side(stock.context_embedder.proj_in)
        self.embed_summary = loader.load_text_side(stock.context_embedder.time_text_embed.text_embedder)
        self.embed_quotations = loader.load_text_side(stock.context_embedder_2)
        if loader.takes_pictures:
            self.embed_picture = loader.load_text_side(stock.image_embedder)
        self.networks = nn.ModuleList([loader.load_transformer(Transformer(loader, stock))])

    def schedule(self, settings: HunyuanVideoSettings, image_tokens: int) -> Schedule:
        steps = settings.num_inference_steps
        return Schedule(steps, even_sigmas(steps), needs_begin_index=False)

    def prepare(self, settings: HunyuanVideoSettings, encoded: Encoded, noise: Noise) -> State[HunyuanVideoSettings]:
        assert isinstance(encoded, HunyuanEncoded)
        sides = settings.latent_frames, settings.height // self.token_side, settings.width // self.token_side
        latents = initial_latents(noise, (1, self.channels, *sides), self.dtype, self.device)
        rope = rope_table(grid(*map(range, sides), device=self.device), self.rope_widths, self.rope_theta)
        state = self.new_state(settings, noise, latents, self._conditions(encoded, rope), len(rope))
        if encoded.references:  # with a last channel of ones, which says that this frame is given
            state.references = F.pad(_as_tokens(encoded.references[0]), (0, 1), value=1)
        return state

    def _conditions(self, encoded: HunyuanEncoded, rope: Tensor) -> list[Condition]:
        of_prompt, of_quotations, of_picture = self.markers(torch.arange(3, device=self.device))
        seen = [self.embed_picture(features) + of_picture for features in encoded.vision_features]
        conditions: list[Condition] = []
        for features, quotations in zip(encoded.texts, encoded.quotations, strict=True):
            prompt = self.embed_prompt(features)
            summary = self.embed_summary(features.float().mean(0, keepdim=True).to(self.dtype))[0]
            spelled = self.embed_quotations(quotations) + of_quotations if len(quotations) else prompt[:0]
            text = torch.cat([*seen, spelled])
            # Text has no positions. The first latent's turn nothing, and let both streams share compiled code.
            unturned = rope[:1].repeat(len(text) + len(prompt), 1, 1)
            conditions.append(HunyuanCondition(text, rope, unturned, prompt=prompt, summary=summary, marker=of_prompt))
        return conditions

    def active_conditions(self, state: State[HunyuanVideoSettings]) -> list[Condition]:
        guided = self.guider.guided_steps(state.steps_left_out + len(state.timesteps))
        return state.conditions if state.steps_left_out + state.step in guided else state.conditions[:1]

    def network_time(self, timestep: Tensor) -> Tensor:
        return timestep.to(self.dtype)

    def modulation_times(self, state: State[HunyuanVideoSettings]) -> Tensor:
        times = super().modulation_times(state)
        return with_ends(times) if self.is_mean_flow else times

    def branches(self, state: State[HunyuanVideoSettings]) -> list[Branch]:
        tokens = F.pad(_as_tokens(state.latents), (0, self.channels + 1))
        if state.references is not None:
            tokens[: len(state.references), self.channels :] = state.references
        return self.modulated(state, tokens)

    def velocity(self, state: State[HunyuanVideoSettings], predictions: list[Tensor]) -> Tensor:
        settings = state.settings
        positive, *negative = (prediction.T.reshape(state.latents.shape) for prediction in predictions)
        if not negative:
            return positive
        guided = guide(positive, negative[0], settings.guidance_scale)
        if settings.cfg_normalize:  # as in vLLM-Omni, along each row of latents
            guided = guided * (positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))
        if settings.guidance_rescale:
            guided = torch.lerp(guided, guided * (positive.std() / guided.std()), settings.guidance_rescale)
        return guided


class HunyuanVideoDecoder(Decoder[HunyuanVideoSettings]):
    """The VAE's decoder."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, HunyuanVideoVae(loader))


HunyuanVideo = Stages(HunyuanVideoEncoder, HunyuanVideoDenoiser, HunyuanVideoDecoder)
