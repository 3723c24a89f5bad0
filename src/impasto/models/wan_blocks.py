"""Wan's transformer: video tokens attend to each other, then to the text, and in Wan 2.1 to any input picture."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.models.family import Branch, Condition, times_of
from impasto.models.layers import PatchLinear, SpanningInputs, gelu_mlp, layer_norm, modulate
from impasto.models.loader import Loader
from impasto.models.tokens import Tokens
from impasto.parallel.attention import cross_attention, self_attention
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tensor import TensorSplit


@dataclass(frozen=True)
class WanCondition(Condition):
    seen: Tensor | None = None  # the input pictures, through CLIP


class Layers(nn.Module):
    """A block's weights. Its norms and residuals run in float32."""

    def __init__(self, stock: Any, split: TensorSplit) -> None:
        super().__init__()
        own, cross = stock.attn1, stock.attn2
        self.eps = stock.norm1.eps
        self.inputs = SpanningInputs(split, own, "qkv")
        self.out = split.rows(own.to_out[0], self.inputs.head_size)
        self.cross_norm, self.cross_query = stock.norm2, SpanningInputs(split, cross, "q")
        self.cross_out = split.rows(cross.to_out[0], self.inputs.head_size)
        self.mlp = gelu_mlp(split, stock.ffn)

    def before_attention(self, tokens: Tensor, table: Tensor, rows: Tensor, rope: Tensor | None) -> Tensor:
        normed = modulate(layer_norm(tokens.float(), self.eps), table[rows, 0], table[rows, 1])
        return self.inputs(normed.type_as(tokens), rope)

    def between_attentions(
        self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens = (tokens.float() + self.out(attended) * table[rows, 2]).type_as(tokens)
        return tokens, self.cross_query(self.cross_norm(tokens.float()).type_as(tokens))[:, 0]

    def after_attention(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        tokens = tokens + self.cross_out(attended)
        normed = modulate(layer_norm(tokens.float(), self.eps), table[rows, 3], table[rows, 4])
        return (tokens.float() + self.mlp(normed.type_as(tokens)) * table[rows, 5]).type_as(tokens)


class Block(nn.Module):
    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.layers = Layers(stock, loader.split)
        sources = [cross := stock.attn2]
        if cross.add_k_proj is not None:
            picture = dict(to_k=cross.add_k_proj, to_v=cross.add_v_proj, norm_k=cross.norm_added_k)
            sources.append(SimpleNamespace(**picture, inner_dim=cross.inner_dim, heads=cross.heads))
        self.keys_and_values = nn.ModuleList(SpanningInputs(loader.split, source, "kv") for source in sources)
        self.offsets = stock.scale_shift_table
        self.compiler = loader.compiler

    def forward(self, video: Tokens, contexts: list[tuple[Tensor, list[int]]], modulation: Tensor) -> Tokens:
        """A context is the packed tokens of all rows, and each row's count."""
        run, layers, table = self.compiler.run, self.layers, self.offsets + modulation
        inputs = run(Layers.before_attention, layers, video.values, table, video.rows, video.rope)
        (attended,) = self_attention((inputs, video.layout))
        tokens, query = run(Layers.between_attentions, layers, video.values, attended, table, video.rows)
        first, *others = (
            cross_attention(query, video.layout, run(type(project).forward, project, context).split(lengths))
            for project, (context, lengths) in zip(self.keys_and_values, contexts, strict=True)
        )
        return video.holding(run(Layers.after_attention, layers, tokens, sum(others, first), table, video.rows))


class Denoiser(nn.Module):
    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        embedder, split = stock.condition_embedder, loader.split
        self.time_features = embedder.timesteps_proj
        self.embed_time, self.modulation = split.gathered(embedder.time_embedder), split.gathered(embedder.time_proj)
        self.embed_video = PatchLinear(stock.patch_embedding)
        self.blocks = nn.ModuleList(Block(block, loader) for block in stock.blocks)
        self.final_offsets, self.final_norm, self.project = stock.scale_shift_table, stock.norm_out, stock.proj_out

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        video = Tokens.of_images(branches, group)
        video = video.holding(self.embed_video(video.values))
        time = self.embed_time(self.time_features(times_of(branches))).type_as(video.values)
        modulation = self.modulation(F.silu(time)).unflatten(1, (6, -1)).float()
        texts = [branch.condition.text for branch in branches]
        pictures = [seen for branch in branches if (seen := getattr(branch.condition, "seen", None)) is not None]
        contexts = [(torch.cat(rows), [len(row) for row in rows]) for rows in (texts, pictures) if rows]
        for block in self.blocks:
            video = block(video, contexts, modulation)
        shift, scale = (self.final_offsets + time[:, None])[video.rows].unbind(1)
        normed = modulate(self.final_norm(video.values.float()), shift, scale)
        return video.layout.gather(self.project(normed.type_as(video.values)))
