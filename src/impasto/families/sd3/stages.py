"""Stable Diffusion 3 and 3.5: three text encoders, added positions, and in some blocks a second attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from impasto.families.sd3.settings import Sd3Settings
from impasto.models.config_keys import OneOf, with_defaults
from impasto.models.encoders import t5
from impasto.models.family import Branch, Condition, Encoded, Encoder, Stages, State
from impasto.models.joint import Grid, ImageDecoder, JointDenoiser, pack
from impasto.models.joint_blocks import DoubleBlock, JointTransformer, Stream
from impasto.models.layers import PatchLinear, gelu_mlp
from impasto.models.loader import Loader
from impasto.models.sampling import Schedule, initial_latents, size_shift
from impasto.models.tokens import Tokens
from impasto.parallel.group import SequenceGroup
from impasto.request import Noise
from impasto.tensors import constant


@dataclass(frozen=True)
class SkipLayerCondition(Condition):
    """The condition of the branch for skip-layer guidance."""

    blocks: frozenset[int] = frozenset()


class Block(DoubleBlock):
    """A double block, in which the image may have a second attention of its own."""

    def __init__(self, loader: Loader, stock: Any) -> None:
        split = loader.split
        image = Stream.of_image(split, stock.attn, gelu_mlp(split, stock.ff))
        text_mlp = None if stock.ff_context is None else gelu_mlp(split, stock.ff_context)
        text = Stream.of_text(split, stock.attn, text_mlp)
        super().__init__(loader, image, text, (stock.norm1.linear, stock.norm1_context.linear))
        self.second = None if stock.attn2 is None else Stream.of_image(split, stock.attn2, None)

    def forward(self, image: Tokens, text: Tokens, image_table: Tensor, text_table: Tensor) -> tuple[Tokens, Tokens]:
        width = image.values.shape[1]
        image_table = image_table.unflatten(1, (-1, width))
        text_table = text_table.unflatten(1, (-1, width))
        if self.text.out is None:  # stored as a scale and then a shift
            text_table = text_table.flip(1).repeat(1, 3, 1)
        if self.second is None:
            return self.attend(image, text, image_table, text_table)
        run = self.attention.regions.run
        second_table = image_table[:, 6:].repeat(1, 2, 1)
        (attended,) = self.attention(self.second.inputs.heads, self.second.source(image, second_table))
        added = run(
            Stream.after_attention, self.second, image.values, attended, second_table, image.rows, owners=image.owners
        )
        return self.attend(image, text, image_table[:, :6].contiguous(), text_table, residual=added)


class Transformer(JointTransformer):
    """A joint transformer in which a row may skip blocks."""

    def __init__(self, loader: Loader, stock: Any) -> None:
        blocks: list[DoubleBlock] = [Block(loader, block) for block in stock.transformer_blocks]
        super().__init__(loader, stock, stock.time_text_embed, PatchLinear(stock.pos_embed.proj), blocks, [])

    def embedded(self, branches: list[Branch], group: SequenceGroup) -> Tokens:
        """The image's tokens with their positions added. Nothing is rotated in this model."""
        image = super().embedded(branches, group)
        assert image.rope is not None
        return replace(image, values=(image.values + image.rope).type_as(image.values), rope=None)

    def through_blocks(self, image: Tokens, text: Tokens, tables: Iterator[Tensor], branches: list[Branch]) -> Tensor:
        skipped = [*(getattr(branch.condition, "blocks", ()) for branch in branches), ()]
        for index, block in enumerate(self.blocks):
            # A row that skips the block gets closed gates, so it passes unchanged.
            active = constant([index not in each for each in skipped], image.values.device)[:, None]
            image, text = block(image, text, next(tables) * active, next(tables) * active)
        return image.values


class Sd3Encoder(Encoder[Sd3Settings]):
    """Two CLIPs and, in most checkpoints, T5."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        config = with_defaults(loader.checkpoint.config("transformer"), diffusers.SD3Transformer2DModel)
        self.text_width = config["joint_attention_dim"]
        self.tokenizer = loader.tokenizer("tokenizer")
        self.clip_tokenizers = (self.tokenizer, loader.tokenizer("tokenizer_2"))
        clip = transformers.CLIPTextModelWithProjection
        self.clips = nn.ModuleList(loader.text_encoder(clip, name) for name in ("text_encoder", "text_encoder_2"))
        self.text_encoder = None  # some checkpoints do without T5
        if "text_encoder_3" in loader.checkpoint.components():
            self.t5_tokenizer = loader.tokenizer("tokenizer_3")
            self.text_encoder = t5(loader, "text_encoder_3")

    def encode(self, settings: Sd3Settings) -> Encoded:
        limit = settings.max_sequence_length
        positive = _for_each_encoder(settings.prompt, settings.prompt_2, settings.prompt_3)
        pairs = [self.cached(self.encode_prompt, positive, limit, settings.clip_skip)]
        if settings.guided:
            negative = _for_each_encoder(settings.prompts[1], settings.negative_prompt_2, settings.negative_prompt_3)
            pairs.append(self.cached(self.encode_prompt, negative, limit, 0))
        texts, pooled = zip(*pairs, strict=True)
        return Encoded(texts, pooled)

    def encode_prompt(self, prompts: tuple[str, ...], max_tokens: int, clip_skip: int) -> tuple[Tensor, Tensor]:
        """The CLIPs' features followed by T5's, and the CLIPs' pooled ones."""
        outputs = []
        for clip, tokenizer, prompt in zip(self.clips, self.clip_tokenizers, prompts[:2], strict=True):
            ids = self.tokenize(prompt, self.tokenizer.model_max_length, tokenizer, padding="max_length")["input_ids"]
            outputs.append(clip(ids, output_hidden_states=True))
        words = torch.cat([output.hidden_states[-2 - clip_skip][0] for output in outputs], dim=1)
        text = F.pad(words, (0, self.text_width - words.shape[1], 0, max_tokens))
        if self.text_encoder is not None:
            ids = self.tokenize(prompts[2], max_tokens, self.t5_tokenizer, padding="max_length")["input_ids"]
            text[len(words) :] = self.text_encoder(ids).last_hidden_state[0]
        return text, torch.cat([each.text_embeds for each in outputs], dim=1)


def _for_each_encoder(prompt: str, second: str | None, third: str | None) -> tuple[str, ...]:
    return prompt, second or prompt, third or prompt


class Sd3Denoiser(JointDenoiser[Sd3Settings]):
    """The denoiser, with a third branch in the steps that have skip-layer guidance."""

    samples_canvas = True

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        kind = diffusers.SD3Transformer2DModel
        channels = self.channels
        loader.require("transformer", kind, patch_size=2, in_channels=channels, out_channels=OneOf(channels, None))
        loader.require("transformer", qk_norm=OneOf(None, "rms_norm", "layer_norm", "fp32_layer_norm"))  # for each head
        stock = loader.diffusers_model("transformer", kind)
        if stock.config.pos_embed_max_size is None:  # stock then computes positions for each size
            loader.require("transformer", pos_embed_max_size=OneOf(192, 384))
        self.embed_text = loader.load_text_side(stock.context_embedder)
        self.embed_pooled = loader.load_text_side(stock.time_text_embed.text_embedder)
        self.networks = nn.ModuleList([loader.load_transformer(Transformer(loader, stock))])
        del stock.pos_embed.proj  # the transformer has it
        self.positions = loader.load_whole(stock.pos_embed)

    def schedule(self, settings: Sd3Settings, image_tokens: int) -> Schedule:
        mu = settings.mu
        if mu is None and self.scheduler.config.get("use_dynamic_shifting"):
            mu = size_shift(self.scheduler.config, image_tokens, max_shift=1.16)
        return Schedule(settings.num_inference_steps, mu=mu, needs_begin_index=False)

    def conditions(self, settings: Sd3Settings, encoded: Encoded, grids: list[Grid]) -> list[Condition]:
        rows, columns = grids[0]
        positions = self.positions.cropped_pos_embed(2 * rows, 2 * columns)[0]
        return [
            Condition(self.embed_text(text), positions, time_bias=self.embed_pooled(pooled)[0])
            for text, pooled in zip(encoded.texts, encoded.pooled, strict=True)
        ]

    def active_conditions(self, state: State[Sd3Settings]) -> list[Condition]:
        settings = state.settings
        if not settings.guided or not settings.skip_guidance_layers:
            return state.conditions
        start = settings.num_inference_steps * settings.skip_layer_guidance_start
        stop = settings.num_inference_steps * settings.skip_layer_guidance_stop
        if not start < state.steps_left_out + state.step < stop:
            return state.conditions
        skipping = SkipLayerCondition(**vars(state.conditions[0]), blocks=frozenset(settings.skip_guidance_layers))
        return [*state.conditions, skipping]

    def velocity(self, state: State[Sd3Settings], predictions: list[Tensor]) -> Tensor:
        # The network writes a patch with its channels last.
        return super().velocity(state, [each.unflatten(1, (4, -1)).transpose(1, 2).flatten(1) for each in predictions])

    def combine(self, settings: Sd3Settings, *predictions: Tensor) -> Tensor:
        guided = super().combine(settings, *predictions)
        if len(predictions) == 2:
            return guided
        return guided + (predictions[0] - predictions[2]) * settings.skip_layer_guidance_scale

    def starting_latents(self, noise: Noise, shape: tuple[int, ...]) -> Tensor:
        return pack(initial_latents(noise, shape, self.dtype, self.device))

    def network_time(self, timestep: Tensor) -> Tensor:
        return timestep


Sd3 = Stages(Sd3Encoder, Sd3Denoiser, ImageDecoder)
