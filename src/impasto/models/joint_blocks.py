"""The blocks of the transformers that attend over image and text together: Qwen-Image, FLUX, SD3, LongCat and Ovis."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.models.family import Branch, times_of
from impasto.models.layers import AttentionInputs, TanhGelu, gelu_mlp, layer_norm, modulate
from impasto.models.loader import Loader
from impasto.models.tokens import Tokens
from impasto.parallel.attention import self_attention
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tensor import TensorSplit

MlpBuilder = Callable[[TensorSplit, Any], nn.Module]


def _in_range(tokens: Tensor) -> Tensor:
    return tokens.clip(-65504, 65504) if tokens.dtype == torch.float16 else tokens


class Stream(nn.Module):
    """One stream's weights in a block. `table[row]` has a shift, a scale and a gate for attention, then for the MLP."""

    def __init__(self, inputs: AttentionInputs, out: Any = None, mlp: Any = None) -> None:
        super().__init__()
        self.inputs, self.out, self.mlp = inputs, out, mlp
        self.eps = 1e-6  # of its layer norms

    @classmethod
    def of_image(cls, split: TensorSplit, attn: Any, mlp: nn.Module | None) -> "Stream":
        head_size = attn.inner_dim // attn.heads
        inputs = AttentionInputs(split, head_size, [attn.to_q, attn.to_k, attn.to_v], [attn.norm_q, attn.norm_k])
        return cls(inputs, split.rows(attn.to_out[0], head_size), mlp)

    @classmethod
    def of_text(cls, split: TensorSplit, attn: Any, mlp: nn.Module | None) -> "Stream":
        """With no MLP, it only feeds the attention."""
        head_size, projections = attn.inner_dim // attn.heads, [attn.add_q_proj, attn.add_k_proj, attn.add_v_proj]
        inputs = AttentionInputs(split, head_size, projections, [attn.norm_added_q, attn.norm_added_k])
        return cls(inputs) if mlp is None else cls(inputs, split.rows(attn.to_add_out, head_size), mlp)

    def before_attention(self, tokens: Tensor, table: Tensor, rows: Tensor, rope: Tensor | None) -> Tensor:
        return self.inputs(self._modulated(tokens, table, rows, 0), rope)

    def after_attention(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        tokens = tokens + table[rows, 2] * self.out(attended)
        if self.mlp is not None:
            tokens = tokens + table[rows, 5] * self.mlp(self._modulated(tokens, table, rows, 3))
        return _in_range(tokens)

    def _modulated(self, tokens: Tensor, table: Tensor, rows: Tensor, at: int) -> Tensor:
        return modulate(layer_norm(tokens, self.eps), table[rows, at], table[rows, at + 1])


class DoubleBlock(nn.Module):
    """Image and text have their own weights. The streams are alike, so they share compiled code."""

    def __init__(self, loader: Loader, image: Stream, text: Stream, modulations: tuple[nn.Module, nn.Module]) -> None:
        super().__init__()
        self.image, self.text = image, text
        self.image_modulation, self.text_modulation = map(loader.split.gathered, modulations)
        self.compiler = loader.compiler

    @classmethod
    def like_flux(cls, loader: Loader, stock: Any, mlp: MlpBuilder = gelu_mlp) -> "DoubleBlock":
        split, own = loader.split, hasattr(stock.norm1, "linear")  # or else the blocks share their modulation
        image = Stream.of_image(split, stock.attn, mlp(split, stock.ff))
        text = Stream.of_text(split, stock.attn, mlp(split, stock.ff_context))
        modulations = (stock.norm1.linear, stock.norm1_context.linear) if own else (nn.Identity(), nn.Identity())
        return cls(loader, image, text, modulations)

    def forward(self, image: Tokens, text: Tokens, image_time: Tensor, text_time: Tensor) -> tuple[Tokens, Tokens]:
        tables = self.image_modulation(image_time), self.text_modulation(text_time)
        return self.attend(image, text, *(table.unflatten(1, (6, -1)) for table in tables))

    def attend(
        self, image: Tokens, text: Tokens, image_table: Tensor, text_table: Tensor, residual: Tensor | None = None
    ) -> tuple[Tokens, Tokens]:
        """The image's results are added to `residual`, which by default is the image."""
        residual = image.values if residual is None else residual
        before, after, run = Stream.before_attention, Stream.after_attention, self.compiler.run
        image_attended, text_attended = self_attention(
            (run(before, self.image, image.values, image_table, image.rows, image.rope), image.layout),
            (run(before, self.text, text.values, text_table, text.rows, text.rope), text.layout),
        )
        image = image.holding(run(after, self.image, residual, image_attended, image_table, image.rows))
        if self.text.out is not None:
            text = text.holding(run(after, self.text, text.values, text_attended, text_table, text.rows))
        return image, text


class SingleStream(Stream):
    """Attention and the MLP read the same input, and share their output layer and their gate."""

    def after_attention(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        hidden = self.mlp(self._modulated(tokens, table, rows, 0))
        return _in_range(tokens + table[rows, 2] * self.out(attended, hidden))


class SingleBlock(nn.Module):
    def __init__(
        self, loader: Loader, attn: Any, qkv: list[nn.Linear], hidden: nn.Module, out: nn.Linear, modulation: nn.Module
    ) -> None:
        super().__init__()
        inputs = AttentionInputs(loader.split, attn.head_dim, qkv, [attn.norm_q, attn.norm_k])
        self.stream = SingleStream(inputs, loader.split.paired_rows(out, attn.inner_dim, attn.head_dim), hidden)
        self.modulation = loader.split.gathered(modulation)
        self.compiler = loader.compiler

    @classmethod
    def like_flux(cls, loader: Loader, stock: Any, hidden: nn.Module | None = None) -> "SingleBlock":
        attn, hidden = stock.attn, hidden or nn.Sequential(loader.split.columns(stock.proj_mlp), TanhGelu())
        return cls(loader, attn, [attn.to_q, attn.to_k, attn.to_v], hidden, stock.proj_out, stock.norm.linear)

    def forward(self, tokens: Tokens, time: Tensor) -> Tokens:
        run, table = self.compiler.run, self.modulation(time).unflatten(1, (3, -1))
        inputs = run(Stream.before_attention, self.stream, tokens.values, table, tokens.rows, tokens.rope)
        (attended,) = self_attention((inputs, tokens.layout))
        values = run(SingleStream.after_attention, self.stream, tokens.values, attended, table, tokens.rows)
        return tokens.holding(values)


class JointDenoiser(nn.Module):
    """Double blocks, then any single ones. `timing` is the stock module that embeds the time."""

    def __init__(
        self,
        loader: Loader,
        stock: Any,
        timing: Any,
        embed_image: nn.Module,
        blocks: list[DoubleBlock],
        single_blocks: list[SingleBlock],
    ) -> None:
        super().__init__()
        self.time_features, self.embed_time = timing.time_proj, loader.split.gathered(timing.timestep_embedder)
        self.embed_image = embed_image
        self.blocks, self.single_blocks = nn.ModuleList(blocks), nn.ModuleList(single_blocks)
        self.final_modulation = loader.split.gathered(stock.norm_out.linear)
        self.final_eps, self.project = stock.norm_out.norm.eps, stock.proj_out

    @classmethod
    def like_flux(cls, loader: Loader, stock: Any, timing: Any) -> "JointDenoiser":
        blocks = [DoubleBlock.like_flux(loader, block) for block in stock.transformer_blocks]
        single_blocks = [SingleBlock.like_flux(loader, block) for block in stock.single_transformer_blocks]
        return cls(loader, stock, timing, stock.x_embedder, blocks, single_blocks)

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        image, text = self.embedded(branches, group), Tokens.of_texts(branches, group)
        time = self.embed_time(self.time_features(times_of(branches)).type_as(image.values))
        if biases := [bias for branch in branches if (bias := branch.condition.time_bias) is not None]:
            time = time + torch.stack([*biases, biases[0]])
        time = F.silu(time)
        values = self.through_blocks(image, text, time, branches)
        scale, shift = self.final_modulation(time)[image.rows].chunk(2, dim=1)
        return image.layout.gather(self.project(modulate(layer_norm(values, self.final_eps), shift, scale)))

    def embedded(self, branches: list[Branch], group: SequenceGroup) -> Tokens:
        image = Tokens.of_images(branches, group)
        return image.holding(self.embed_image(image.values))

    def through_blocks(self, image: Tokens, text: Tokens, time: Tensor, branches: list[Branch]) -> Tensor:
        image_time, text_time, single_time = self.times_for_blocks(time)
        for block in self.blocks:
            image, text = block(image, text, image_time, text_time)
        if not self.single_blocks:
            return image.values
        both = image + text
        for block in self.single_blocks:
            both = block(both, single_time)
        return both.values[: len(image.values)]

    def times_for_blocks(self, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What modulates the image, the text and the single blocks."""
        return time, time, time
