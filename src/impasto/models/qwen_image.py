"""Qwen-Image: two streams, image and text, with their own weights and one joint attention."""

from typing import Any

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from impasto.catalog.families import QwenImageSettings
from impasto.models.family import Branch, Condition, Family, State, times_of
from impasto.models.layers import AttentionInputs, gelu_mlp, layer_norm, modulate
from impasto.models.loader import Loader
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import flow_scheduler, initial_latents
from impasto.models.tokens import Tokens
from impasto.models.vae import FrameVae
from impasto.parallel.attention import self_attention
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tensor import TensorSplit
from impasto.request import Noise

TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial"
    " relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
TEMPLATE_TOKENS = 34  # before the prompt; encoded with it, then dropped
ROPE_THETA = 10_000


class Stream(nn.Module):
    """One stream's half of a block. The halves are alike, so they share compiled code."""

    def __init__(self, split: TensorSplit, modulation: nn.Module, inputs: AttentionInputs, out: Any, mlp: Any) -> None:
        super().__init__()
        self.modulation = split.gathered(modulation)
        self.inputs = inputs
        self.out = split.rows(out, unit=inputs.head_size)
        self.mlp = gelu_mlp(split, mlp)

    def before_attention(self, tokens: Tensor, table: Tensor, rows: Tensor, rope: Tensor) -> Tensor:
        return self.inputs(modulate(layer_norm(tokens), table[rows, 0], table[rows, 1]), rope)

    def after_attention(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        tokens = tokens + table[rows, 2] * self.out(attended)
        tokens = tokens + table[rows, 5] * self.mlp(modulate(layer_norm(tokens), table[rows, 3], table[rows, 4]))
        return tokens.clip(-65504, 65504) if tokens.dtype == torch.float16 else tokens


class Block(nn.Module):
    def __init__(self, stock: Any, loader: Loader, last: bool) -> None:
        super().__init__()
        split, attn, head_size = loader.split, stock.attn, stock.attention_head_dim
        image = AttentionInputs(split, head_size, [attn.to_q, attn.to_k, attn.to_v], [attn.norm_q, attn.norm_k])
        text_projections = [attn.add_q_proj, attn.add_k_proj, attn.add_v_proj]
        text = AttentionInputs(split, head_size, text_projections, [attn.norm_added_q, attn.norm_added_k])
        self.image = Stream(split, stock.img_mod, image, attn.to_out[0], stock.img_mlp)
        self.text = Stream(split, stock.txt_mod, text, attn.to_add_out, stock.txt_mlp)
        self.compiler = loader.compiler
        self.last = last

    def forward(self, image: Tokens, text: Tokens, time: Tensor) -> tuple[Tokens, Tokens]:
        image_table, text_table = (side.modulation(time).unflatten(1, (6, -1)) for side in (self.image, self.text))
        before, after, run = Stream.before_attention, Stream.after_attention, self.compiler.run
        image_attended, text_attended = self_attention(
            (run(before, self.image, image.values, image_table, image.rows, image.rope), image.layout),
            (run(before, self.text, text.values, text_table, text.rows, text.rope), text.layout),
        )
        image = image.holding(run(after, self.image, image.values, image_attended, image_table, image.rows))
        if not self.last:  # nothing reads the last block's text
            text = text.holding(run(after, self.text, text.values, text_attended, text_table, text.rows))
        return image, text


class Denoiser(nn.Module):
    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        blocks = stock.transformer_blocks
        self.embed_time = loader.split.gathered(stock.time_text_embed)
        self.embed_image = stock.img_in
        self.blocks = nn.ModuleList(Block(block, loader, last=block is blocks[-1]) for block in blocks)
        self.final_modulation = loader.split.gathered(stock.norm_out.linear)
        self.project = stock.proj_out

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        image, text = Tokens.of_images(branches, group), Tokens.of_texts(branches, group)
        image = image.holding(self.embed_image(image.values))
        time = self.embed_time(times_of(branches), image.values)
        for block in self.blocks:
            image, text = block(image, text, time)
        scale, shift = self.final_modulation(F.silu(time))[image.rows].chunk(2, dim=1)
        return image.layout.gather(self.project(modulate(layer_norm(image.values), shift, scale)))


class QwenImage(Family[QwenImageSettings]):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        stock = loader.diffusers_model("transformer", diffusers.QwenImageTransformer2DModel)
        self.rope_widths = stock.config.axes_dims_rope
        self.text_encoder = loader.load_text_side(
            loader.text_encoder(lambda config: transformers.Qwen2_5_VLTextModel(config.text_config))
        )
        self.embed_text = loader.load_text_side(nn.Sequential(stock.txt_norm, stock.txt_in))
        self.denoisers = nn.ModuleList([loader.load_denoiser(Denoiser(stock, loader))])
        self.vae = FrameVae(loader)

    def encode_prompt(self, prompt: str, max_tokens: int) -> Tensor:
        ids = self.token_ids(TEMPLATE.format(prompt), TEMPLATE_TOKENS + max_tokens)
        return self.embed_text(self.text_encoder(ids, use_cache=False).last_hidden_state[0, TEMPLATE_TOKENS:])

    def prepare(self, settings: QwenImageSettings, noise: Noise) -> State[QwenImageSettings]:
        height, width = settings.height // self.token_side, settings.width // self.token_side
        latents = initial_latents(noise, (1, self.vae.channels, 2 * height, 2 * width), self.dtype, self.device, _pack)
        # The picture is centred on position 0, and the text runs diagonally outwards from its edge.
        rows, columns = (range(length // 2 - length, length // 2) for length in (height, width))
        image_rope = rope_table(grid(range(1), rows, columns, device=self.device), self.rope_widths, ROPE_THETA)
        conditions = []
        for prompt in settings.prompts:
            text = self.embed(prompt, settings.max_sequence_length)
            diagonal = torch.arange(len(text), device=self.device)[:, None].expand(-1, 3) + max(height, width) // 2
            conditions.append(Condition(text, image_rope, rope_table(diagonal, self.rope_widths, ROPE_THETA)))
        steps = settings.num_inference_steps
        sigmas = settings.sigmas or np.linspace(1.0, 1 / steps, steps).tolist()
        return self.new_state(settings, latents, conditions, flow_scheduler(self.scheduler, sigmas, height * width))

    def branches(self, state: State[QwenImageSettings]) -> list[Branch]:
        time = state.timestep.to(self.dtype) / 1000
        return [Branch(state.latents[0], time, condition) for condition in state.conditions]

    def advance(self, state: State[QwenImageSettings], predictions: list[Tensor]) -> None:
        prediction = predictions[0]
        if state.settings.guided:
            positive, negative = predictions
            guided = negative + state.settings.true_cfg_scale * (positive - negative)
            prediction = guided * (positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))
        state.take_step(prediction[None])

    def decode(self, state: State[QwenImageSettings]) -> Tensor:
        patches = state.latents.transpose(1, 2).unflatten(2, (state.settings.height // self.token_side, -1))
        return self.vae.decode(F.pixel_shuffle(patches, 2).unsqueeze(2))[0, :, 0]


def _pack(latents: Tensor) -> Tensor:
    """(1, channels, height, width) to (1, tokens, channels * 2 * 2)"""
    return F.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2).contiguous()
