"""Stable Diffusion 3 and 3.5: three text encoders, added positions, and in some blocks a second attention."""

from dataclasses import dataclass, replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from impasto.catalog.image_settings import Sd3Settings
from impasto.models.config_keys import OneOf
from impasto.models.encoders import t5
from impasto.models.family import Branch, Condition, State
from impasto.models.joint import Grid, JointFamily, pack
from impasto.models.joint_blocks import DoubleBlock, JointDenoiser, Stream
from impasto.models.layers import PatchLinear, gelu_mlp
from impasto.models.loader import Loader
from impasto.models.sampling import flow_scheduler, initial_latents
from impasto.models.tokens import Tokens
from impasto.models.vae import ImageVae, latent_channels
from impasto.parallel.attention import self_attention
from impasto.parallel.group import SequenceGroup, constant
from impasto.request import Noise


@dataclass(frozen=True)
class Skipping(Condition):
    """For skip-layer guidance."""

    blocks: frozenset[int] = frozenset()


class Block(DoubleBlock):
    def __init__(self, loader: Loader, stock: Any) -> None:
        split = loader.split
        image = Stream.of_image(split, stock.attn, gelu_mlp(split, stock.ff))
        text = Stream.of_text(split, stock.attn, stock.ff_context and gelu_mlp(split, stock.ff_context))
        super().__init__(loader, image, text, (stock.norm1.linear, stock.norm1_context.linear))
        self.second = stock.attn2 and Stream.of_image(split, stock.attn2, None)

    def forward(self, image: Tokens, text: Tokens, time: Tensor, active: Tensor) -> tuple[Tokens, Tokens]:
        """A row that is not active gets closed gates, so it passes unchanged."""
        image_table, text_table = (
            (modulation(time) * active).unflatten(1, (-1, image.values.shape[1]))
            for modulation in (self.image_modulation, self.text_modulation)
        )
        if self.text.out is None:  # stored as a scale and then a shift
            text_table = text_table.flip(1).repeat(1, 3, 1)
        if self.second is None:
            return self.attend(image, text, image_table, text_table)
        run, second_table = self.compiler.run, image_table[:, 6:].repeat(1, 2, 1)
        inputs = run(Stream.before_attention, self.second, image.values, second_table, image.rows, None)
        (attended,) = self_attention((inputs, image.layout))
        added = run(Stream.after_attention, self.second, image.values, attended, second_table, image.rows)
        return self.attend(image, text, image_table[:, :6].contiguous(), text_table, residual=added)


class Denoiser(JointDenoiser):
    def __init__(self, loader: Loader, stock: Any) -> None:
        blocks: list[DoubleBlock] = [Block(loader, block) for block in stock.transformer_blocks]
        super().__init__(loader, stock, stock.time_text_embed, PatchLinear(stock.pos_embed.proj), blocks, [])

    def embedded(self, branches: list[Branch], group: SequenceGroup) -> Tokens:
        """This model's table of positions is added once, and nothing is rotated."""
        image = super().embedded(branches, group)
        assert image.rope is not None
        return replace(image, values=(image.values + image.rope).type_as(image.values), rope=None)

    def through_blocks(self, image: Tokens, text: Tokens, time: Tensor, branches: list[Branch]) -> Tensor:
        skipped = [*(getattr(branch.condition, "blocks", ()) for branch in branches), ()]
        for index, block in enumerate(self.blocks):
            active = constant([index not in each for each in skipped], time.device)
            image, text = block(image, text, time, active[:, None])
        return image.values


class Sd3(JointFamily[Sd3Settings]):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        kind, channels = diffusers.SD3Transformer2DModel, latent_channels(loader)
        loader.require("transformer", kind, patch_size=2, in_channels=channels, out_channels=OneOf(channels, None))
        loader.require("transformer", qk_norm=OneOf(None, "rms_norm", "layer_norm", "fp32_layer_norm"))  # for each head
        stock = loader.diffusers_model("transformer", kind)
        if stock.config.pos_embed_max_size is None:  # stock then computes positions for each size
            loader.require("transformer", pos_embed_max_size=OneOf(192, 384))
        self.text_width = stock.config.joint_attention_dim
        clip = transformers.CLIPTextModelWithProjection
        self.clips = nn.ModuleList(loader.text_encoder(clip, name) for name in ("text_encoder", "text_encoder_2"))
        self.clip_tokenizers = self.tokenizer, loader.tokenizer("tokenizer_2")
        self.text_encoder = None  # some checkpoints do without T5
        if "text_encoder_3" in loader.checkpoint.components():
            self.text_encoder, self.t5_tokenizer = t5(loader, "text_encoder_3"), loader.tokenizer("tokenizer_3")
        self.embed_text = loader.load_text_side(stock.context_embedder)
        self.embed_pooled = loader.load_text_side(stock.time_text_embed.text_embedder)
        self.denoisers = nn.ModuleList([loader.load_denoiser(Denoiser(loader, stock))])
        del stock.pos_embed.proj  # the denoiser has it
        self.positions = loader.load_whole(stock.pos_embed)
        self.vae = ImageVae(loader)

    def encode_prompt(self, prompts: tuple[str, ...], max_tokens: int, clip_skip: int) -> tuple[Tensor, Tensor]:
        outputs = []
        for clip, tokenizer, prompt in zip(self.clips, self.clip_tokenizers, prompts[:2], strict=True):
            ids = self.tokenize(prompt, self.tokenizer.model_max_length, tokenizer, padding="max_length")["input_ids"]
            outputs.append(clip(ids, output_hidden_states=True))
        words = torch.cat([output.hidden_states[-2 - clip_skip][0] for output in outputs], dim=1)
        text = F.pad(words, (0, self.text_width - words.shape[1], 0, max_tokens))
        if self.text_encoder is not None:
            ids = self.tokenize(prompts[2], max_tokens, self.t5_tokenizer, padding="max_length")["input_ids"]
            text[len(words) :] = self.text_encoder(ids).last_hidden_state[0]
        return self.embed_text(text), self.embed_pooled(torch.cat([each.text_embeds for each in outputs], dim=1))[0]

    def conditions(self, settings: Sd3Settings, grids: list[Grid]) -> list[Condition]:
        positions = self.positions.cropped_pos_embed(2 * grids[0][0], 2 * grids[0][1])[0]
        others = (settings.prompt_2, settings.prompt_3), (settings.negative_prompt_2, settings.negative_prompt_3)
        conditions = []
        for prompt, own, clip_skip in zip(settings.prompts, others, (settings.clip_skip, 0), strict=False):
            prompts = (prompt, *(each or prompt for each in own))
            text, pooled = self.cached(self.encode_prompt, prompts, settings.max_sequence_length, clip_skip)
            conditions.append(Condition(text, positions, time_bias=pooled))
        return conditions

    def branches(self, state: State[Sd3Settings]) -> list[Branch]:
        branches, settings = super().branches(state), state.settings
        start, stop = (
            settings.num_inference_steps * share
            for share in (settings.skip_layer_guidance_start, settings.skip_layer_guidance_stop)
        )
        if settings.guided and settings.skip_guidance_layers and start < state.step < stop:
            skipping = Skipping(**vars(state.conditions[0]), blocks=frozenset(settings.skip_guidance_layers))
            branches.append(replace(branches[0], condition=skipping))
        return branches

    def advance(self, state: State[Sd3Settings], predictions: list[Tensor]) -> None:
        """The network writes a patch with its channels last."""
        super().advance(state, [each.unflatten(1, (4, -1)).transpose(1, 2).flatten(1) for each in predictions])

    def combine(self, settings: Sd3Settings, *predictions: Tensor) -> Tensor:
        guided = super().combine(settings, *predictions)
        if len(predictions) == 2:
            return guided
        return guided + (predictions[0] - predictions[2]) * settings.skip_layer_guidance_scale

    def starting_latents(self, noise: Noise, shape: tuple[int, ...]) -> Tensor:
        return pack(initial_latents(noise, shape, self.dtype, self.device))

    def final_latents(self, state: State[Sd3Settings]) -> Tensor:
        return self.unpacked(state)

    def schedule(self, settings: Sd3Settings, image_tokens: int) -> Any:
        sigmas = settings.sigmas or settings.num_inference_steps
        return flow_scheduler(self.scheduler, sigmas, image_tokens, settings.flow_shift, settings.mu)

    def network_time(self, timestep: Tensor) -> Tensor:
        return timestep
