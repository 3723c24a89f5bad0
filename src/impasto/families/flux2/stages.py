"""FLUX.2, dev and klein: all blocks share their modulation, and input pictures are more tokens."""

from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu, format_input
from torch import Tensor, nn

from impasto.families.flux2.settings import Flux2KleinSettings, Flux2Settings
from impasto.models.encoders import language_model
from impasto.models.family import Condition, Decoder, Denoised, Encoded, Stages
from impasto.models.joint import Grid, JointDenoiser, JointEncoder, noise_in_patches, pack, stock_transformer
from impasto.models.joint_blocks import DoubleBlock, JointTransformer, SingleBlock, Stream, gated_features
from impasto.models.layers import swiglu
from impasto.models.loader import Loader
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import Schedule, even_sigmas
from impasto.models.vae import Flux2Vae
from impasto.parallel.tensor import TensorSplit, unfuse
from impasto.request import Noise

REFERENCE_SPACING = 10  # between pictures, on the first axis


def _mlp(split: TensorSplit, stock: Any) -> nn.Module:
    return nn.Sequential(gated_features(split, stock), split.rows(stock.linear_out))


def _single_block(loader: Loader, attn: Any, modulation: nn.Module) -> SingleBlock:
    *qkv, gate, value = unfuse(attn.to_qkv_mlp_proj, [attn.inner_dim] * 3 + [attn.mlp_hidden_dim] * 2)
    return SingleBlock(loader, attn, qkv, swiglu(loader.split, gate, value), attn.to_out, modulation)


class Transformer(JointTransformer):
    """A joint transformer whose blocks share their modulation."""

    def __init__(self, loader: Loader, stock: Any) -> None:
        double = stock.double_stream_modulation_img.linear, stock.double_stream_modulation_txt.linear
        single = stock.single_stream_modulation.linear
        blocks = [DoubleBlock.like_flux(loader, block, _mlp, double) for block in stock.transformer_blocks]
        single_blocks = [_single_block(loader, block.attn, single) for block in stock.single_transformer_blocks]
        super().__init__(loader, stock, stock.time_guidance_embed, stock.x_embedder, blocks, single_blocks)
        for module in self.modules():
            if isinstance(module, Stream):
                module.eps = stock.config.eps


class Flux2Encoder(JointEncoder[Flux2Settings]):
    """Mistral, up to the deepest layer that is read, and the VAE's encoder."""

    depth = Flux2Settings.deepest_layer()

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.tokenizer = loader.tokenizer("tokenizer")
        self.text_encoder = language_model(loader, self.depth)
        self.vae = Flux2Vae(loader)

    def encode_prompts(self, settings: Flux2Settings) -> Encoded:
        limit = settings.max_sequence_length
        layers = settings.text_encoder_out_layers
        return Encoded(tuple(self.cached(self.encode_prompt, prompt, limit, layers) for prompt in settings.prompts))

    def encode_prompt(self, prompt: str, max_tokens: int, layers: tuple[int, ...]) -> Tensor:
        """These layers' features, side by side. The encoder masks the padding, but the model attends to it."""
        chat = self.chat(prompt, max_tokens)
        inputs = dict(input_ids=chat["input_ids"], attention_mask=chat["attention_mask"])
        hidden = self.text_encoder(**inputs, output_hidden_states=True, use_cache=False).hidden_states
        return torch.cat([hidden[layer][0] for layer in layers], dim=1)

    def chat(self, prompt: str, max_tokens: int) -> dict[str, Tensor]:
        (text,) = self.tokenizer.apply_chat_template(
            format_input([prompt]), add_generation_prompt=False, tokenize=False
        )
        inner = self.tokenizer.tokenizer  # of the processor
        special = not (inner.bos_token and text.startswith(inner.bos_token))  # as the processor decides
        return self.tokenize(text, max_tokens, inner, padding="max_length", add_special_tokens=special)


class Flux2Denoiser(JointDenoiser[Flux2Settings]):
    """FLUX.2's transformer, with each input picture on its own plane of positions."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, diffusers.AutoencoderKLFlux2)
        stock = stock_transformer(loader, diffusers.Flux2Transformer2DModel, diffusers.AutoencoderKLFlux2)
        self.config = stock.config
        guidance = stock.time_guidance_embed.guidance_embedder
        self.embed_text = loader.load_text_side(stock.context_embedder)
        self.embed_guidance = None if guidance is None else loader.load_text_side(guidance)
        self.networks = nn.ModuleList([loader.load_transformer(Transformer(loader, stock))])

    def schedule(self, settings: Flux2Settings, image_tokens: int) -> Schedule:
        steps = settings.num_inference_steps
        return Schedule(steps, even_sigmas(steps), compute_empirical_mu(image_tokens, steps), yields_spacing=True)

    def conditions(self, settings: Flux2Settings, encoded: Encoded, grids: list[Grid]) -> list[Condition]:
        starts = range(0, REFERENCE_SPACING * len(grids), REFERENCE_SPACING)
        positions = [
            grid(range(start, start + 1), *map(range, sides), range(1), device=self.device)
            for start, sides in zip(starts, grids, strict=True)
        ]
        image_rope = self._rope(torch.cat(positions))
        text_rope = self._rope(
            grid(range(1), range(1), range(1), range(settings.max_sequence_length), device=self.device)
        )
        bias = None
        if self.embed_guidance is not None:
            bias = self.guidance_embedding(self.embed_guidance, settings.guidance_scale)
        return [Condition(self.embed_text(text), image_rope, text_rope, bias) for text in encoded.texts]

    def starting_latents(self, noise: Noise, shape: tuple[int, ...]) -> Tensor:
        return noise_in_patches(noise, shape, self.dtype, self.device)

    def scale_mask(self, mask: Tensor, rows: int, columns: int) -> Tensor:
        """One share for each token, from the pixels at its middle."""
        shares = F.interpolate(mask, (rows // 2, columns // 2), mode="bilinear")
        return super().scale_mask(shares, rows, columns)

    def _rope(self, positions: Tensor) -> Tensor:
        return rope_table(positions, self.config.axes_dims_rope, self.config.rope_theta)


class Flux2Decoder(Decoder[Flux2Settings]):
    """The VAE's decoder."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, Flux2Vae(loader))

    def final_latents(self, settings: Flux2Settings, denoised: Denoised) -> Tensor:
        return pack(denoised.latents)


class KleinEncoder(Flux2Encoder):
    """The same with Qwen3 and its chat template."""

    depth = Flux2KleinSettings.deepest_layer()

    def chat(self, prompt: str, max_tokens: int) -> dict[str, Tensor]:
        return self.tokenize(self.user_turn(prompt, thinking=False), max_tokens, padding="max_length")


class KleinDenoiser(Flux2Denoiser):
    """FLUX.2's denoiser, with no embedded guidance scale."""

    def __init__(self, loader: Loader) -> None:
        # Its stock pipeline gives the network no guidance scale.
        loader.require("transformer", diffusers.Flux2Transformer2DModel, guidance_embeds=False)
        super().__init__(loader)


class KleinDecoder(Flux2Decoder):
    """FLUX.2's decoder, where the stock pipeline returns its latents denormalised."""

    def final_latents(self, settings: Flux2Settings, denoised: Denoised) -> Tensor:
        return self.vae.denormalise(denoised.latents)


Flux2 = Stages(Flux2Encoder, Flux2Denoiser, Flux2Decoder)
Flux2Klein = Stages(KleinEncoder, KleinDenoiser, KleinDecoder)
