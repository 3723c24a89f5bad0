"""FLUX.2, dev and klein: all blocks share their modulation, and input pictures are more tokens."""

from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu, format_input
from torch import Tensor, nn

from impasto.catalog.image_settings import Flux2KleinSettings, Flux2Settings
from impasto.models.encoders import language_model
from impasto.models.family import Condition, State
from impasto.models.joint import Grid, JointFamily, pack, refuse_own_spacing, stock_transformer
from impasto.models.joint_blocks import DoubleBlock, JointDenoiser, SingleBlock, Stream
from impasto.models.layers import swiglu
from impasto.models.loader import Loader
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import even_sigmas, flow_scheduler, initial_latents
from impasto.models.vae import Flux2Vae
from impasto.parallel.tensor import TensorSplit, unfuse
from impasto.request import Noise

REFERENCE_SPACING = 10  # between pictures, on the first axis


def _mlp(split: TensorSplit, stock: Any) -> nn.Module:
    gate, value = unfuse(stock.linear_in, [stock.linear_out.in_features] * 2)
    return nn.Sequential(swiglu(split, gate, value), split.rows(stock.linear_out))


def _single_block(loader: Loader, attn: Any) -> SingleBlock:
    *qkv, gate, value = unfuse(attn.to_qkv_mlp_proj, [attn.inner_dim] * 3 + [attn.mlp_hidden_dim] * 2)
    return SingleBlock(loader, attn, qkv, swiglu(loader.split, gate, value), attn.to_out, nn.Identity())


class Denoiser(JointDenoiser):
    def __init__(self, loader: Loader, stock: Any) -> None:
        blocks = [DoubleBlock.like_flux(loader, block, _mlp) for block in stock.transformer_blocks]
        single_blocks = [_single_block(loader, block.attn) for block in stock.single_transformer_blocks]
        super().__init__(loader, stock, stock.time_guidance_embed, stock.x_embedder, blocks, single_blocks)
        self.image_modulation = loader.split.gathered(stock.double_stream_modulation_img.linear)
        self.text_modulation = loader.split.gathered(stock.double_stream_modulation_txt.linear)
        self.single_modulation = loader.split.gathered(stock.single_stream_modulation.linear)
        for module in self.modules():
            if isinstance(module, Stream):
                module.eps = stock.config.eps

    def times_for_blocks(self, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.image_modulation(time), self.text_modulation(time), self.single_modulation(time)


class Flux2(JointFamily[Flux2Settings]):
    depth = Flux2Settings.deepest_layer()

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        refuse_own_spacing(loader)
        stock = stock_transformer(loader, diffusers.Flux2Transformer2DModel, diffusers.AutoencoderKLFlux2)
        self.config, guidance = stock.config, stock.time_guidance_embed.guidance_embedder
        self.text_encoder = language_model(loader, self.depth)
        self.embed_text = loader.load_text_side(stock.context_embedder)
        self.embed_guidance = None if guidance is None else loader.load_text_side(guidance)
        self.denoisers = nn.ModuleList([loader.load_denoiser(Denoiser(loader, stock))])
        self.vae = Flux2Vae(loader)

    def chat(self, prompt: str, max_tokens: int) -> dict[str, Tensor]:
        (text,) = self.tokenizer.apply_chat_template(
            format_input([prompt]), add_generation_prompt=False, tokenize=False
        )
        inner = self.tokenizer.tokenizer  # of the processor
        special = not (inner.bos_token and text.startswith(inner.bos_token))  # as the processor decides
        return self.tokenize(text, max_tokens, inner, padding="max_length", add_special_tokens=special)

    def encode_prompt(self, prompt: str, max_tokens: int, layers: tuple[int, ...]) -> Tensor:
        """The encoder masks the padding, but the model attends to what comes out for it."""
        chat = self.chat(prompt, max_tokens)
        inputs = dict(input_ids=chat["input_ids"], attention_mask=chat["attention_mask"])
        hidden = self.text_encoder(**inputs, output_hidden_states=True, use_cache=False).hidden_states
        return self.embed_text(torch.cat([hidden[layer][0] for layer in layers], dim=1))

    def conditions(self, settings: Flux2Settings, grids: list[Grid]) -> list[Condition]:
        starts = range(0, REFERENCE_SPACING * len(grids), REFERENCE_SPACING)
        positions = [
            grid(range(start, start + 1), *map(range, sides), range(1), device=self.device)
            for start, sides in zip(starts, grids, strict=True)
        ]
        limit, layers = settings.max_sequence_length, settings.text_encoder_out_layers
        image_rope, text_rope = (
            rope_table(each, self.config.axes_dims_rope, self.config.rope_theta)
            for each in (torch.cat(positions), grid(range(1), range(1), range(1), range(limit), device=self.device))
        )
        bias = self.embed_guidance and self.guidance_embedding(self.embed_guidance, settings.guidance_scale)
        texts = [self.cached(self.encode_prompt, prompt, limit, layers) for prompt in settings.prompts]
        return [Condition(text, image_rope, text_rope, bias) for text in texts]

    def starting_latents(self, noise: Noise, shape: tuple[int, ...]) -> Tensor:
        """The noise is drawn with its patches already in the channels."""
        _, channels, height, width = shape
        patches = initial_latents(noise, (1, 4 * channels, height // 2, width // 2), self.dtype, self.device)
        return pack(F.pixel_shuffle(patches, 2))

    def schedule(self, settings: Flux2Settings, image_tokens: int) -> Any:
        mu = compute_empirical_mu(image_tokens, settings.num_inference_steps)
        return flow_scheduler(self.scheduler, even_sigmas(settings), image_tokens, mu=mu)


class Flux2Klein(Flux2):
    depth = Flux2KleinSettings.deepest_layer()

    def __init__(self, loader: Loader) -> None:
        # Its stock pipeline gives the network no guidance scale.
        loader.require("transformer", diffusers.Flux2Transformer2DModel, guidance_embeds=False)
        super().__init__(loader)

    def chat(self, prompt: str, max_tokens: int) -> dict[str, Tensor]:
        return self.tokenize(self.user_turn(prompt, thinking=False), max_tokens, padding="max_length")

    def final_latents(self, state: State[Flux2Settings]) -> Tensor:
        return self.vae.denormalise(self.unpacked(state))
