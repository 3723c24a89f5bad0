"""One stream of blocks that share a modulation. They read a prompt once, and in each step run the picture alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from impasto.families.qwen_image21.prefix import PrefixReader, Span
from impasto.models.family import Branch
from impasto.models.layers import AttentionInputs, clip_float16, layer_norm, swiglu
from impasto.models.loader import Loader
from impasto.models.modulation import Modulation, StepModulation, TimeEmbedding
from impasto.models.tokens import Tokens
from impasto.parallel.attention import Keys, QueryKeyValue, Source
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tensor import TensorSplit
from impasto.tensors import join

_ATTENTION_SCALE, _ATTENTION_GATE, _MLP_SCALE, _MLP_GATE = range(4)  # the columns of the modulation's table


class Layers(nn.Module):
    """A block's weights. In `table`, a scale has its 1 added, and a gate its tanh taken."""

    def __init__(self, split: TensorSplit, stock: Any) -> None:
        super().__init__()
        attn = stock.attn
        mlp = stock.img_mlp
        head_size = attn.inner_dim // attn.heads
        self.inputs = AttentionInputs(split, head_size, [attn.to_q, attn.to_k, attn.to_v], [attn.norm_q, attn.norm_k])
        self.out = split.rows(attn.to_out[0], head_size)
        self.mlp = nn.Sequential(swiglu(split, mlp.gate_layer, mlp.proj), split.rows(mlp.out))
        self.eps = stock.img_norm1.eps

    def before_attention(self, tokens: Tensor, table: Tensor, rows: Tensor, rope: Tensor) -> QueryKeyValue:
        return self.inputs(layer_norm(tokens, self.eps) * table[rows, _ATTENTION_SCALE], rope)

    def after_attention(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        tokens = tokens + table[rows, _ATTENTION_GATE] * self.out(attended)
        tokens = tokens + table[rows, _MLP_GATE] * self.mlp(layer_norm(tokens, self.eps) * table[rows, _MLP_SCALE])
        return clip_float16(tokens)


class Block(nn.Module):
    """Attention and an MLP. Its caller says how it attends, and gives None where only the keys and values are read."""

    def __init__(self, loader: Loader, stock: Any) -> None:
        super().__init__()
        self.layers = Layers(loader.split, stock)
        self.regions = loader.attention.regions

    def forward(self, tokens: Tokens, table: Tensor, attend: Callable[[Source], Tensor | None]) -> Tokens:
        arguments = self.layers, tokens.values, table, tokens.rows, tokens.rope
        attended = attend(Source(Layers.before_attention, arguments, tokens.layout))
        if attended is None:
            return tokens
        values = self.regions.run(
            Layers.after_attention, self.layers, tokens.values, attended, table, tokens.rows, owners=tokens.owners
        )
        return tokens.holding(values)


@dataclass(frozen=True)
class Prompt:
    """All that comes before the picture that is drawn, and its modulation: that of time zero."""

    spans: list[Span]
    modulation: StepModulation


class Transformer(nn.Module):
    """The blocks, with the layers that bring latents in and take them out."""

    def __init__(self, loader: Loader, stock: Any) -> None:
        super().__init__()
        timing = stock.time_text_embed
        embed_time = TimeEmbedding(timing.time_proj, timing.timestep_embedder, loader.dtype)
        self.modulation = Modulation(embed_time, nn.SiLU(), [stock.modulation[1], stock.norm_out.linear])
        self.embed_image = stock.img_in
        blocks = [Block(loader, block) for block in stock.transformer_blocks]
        self.blocks = nn.ModuleList(blocks)
        self.heads = blocks[0].layers.inputs.heads
        self.final_eps = stock.norm_out.norm.eps
        self.project = stock.proj_out
        self.attention = loader.attention

    def forward(self, work: list[Branch] | Prompt, group: SequenceGroup) -> list[Tensor] | Tensor:
        """Each branch's prediction, or a prompt's keys and values. HSDP has the weights only inside this method."""
        return self._read(work, group) if isinstance(work, Prompt) else self._predict(work, group)

    def _read(self, prompt: Prompt, group: SequenceGroup) -> Tensor:
        embed = partial(self.attention.regions.adapters.for_row, 0, self.embed_image)
        values = [embed(span.tokens) if span.is_picture else span.tokens for span in prompt.spans]
        tokens = Tokens.of(values, [span.rope for span in prompt.spans], group)
        as_one_row = replace(tokens.layout, rows=(0,) * len(values))
        tokens = replace(tokens, rows=torch.zeros_like(tokens.rows), layout=as_one_row)
        table, _ = self._tables([prompt.modulation])
        reader = PrefixReader(self.attention, prompt.spans, tokens, len(self.blocks), self.heads)
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, table, partial(reader.attend, index))
        return reader.keys_and_values

    def _predict(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        adapters = self.attention.regions.adapters
        tokens = Tokens.of_images(branches, group)
        with adapters.over(tokens.owners):
            tokens = tokens.holding(self.embed_image(tokens.values))
        table, final_scale = self._tables([branch.modulation for branch in branches])
        prefixes = [branch.condition.text for branch in branches]
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, table, partial(self._attend, [prefix[index] for prefix in prefixes]))
        normed = layer_norm(tokens.values, self.final_eps) * final_scale[tokens.rows]
        with adapters.over(tokens.owners):
            return tokens.layout.gather(self.project(normed))

    def _attend(self, prefixes: list[Tensor], source: Source) -> Tensor:
        return self.attention(self.heads, source, prefix=Keys(join(prefixes), tuple(map(len, prefixes))))[0]

    def _tables(self, steps: list[StepModulation | None]) -> tuple[Tensor, Tensor]:
        """The blocks' table, (rows, 4, width), and the closing scale."""
        of_blocks, final_scale = self.modulation.tables(steps)
        scales, gates = of_blocks.unflatten(1, (2, 2, -1)).unbind(2)
        return torch.stack([1 + scales, gates.tanh()], dim=2).flatten(1, 2), 1 + final_scale
