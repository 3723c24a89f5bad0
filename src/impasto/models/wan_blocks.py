"""Wan's transformer: video tokens attend to each other, then to the text, and in Wan 2.1 to any input picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.models.family import Branch, Condition, time_owners, times_of
from impasto.models.layers import PatchLinear, SpanningInputs, gelu_mlp, layer_norm, modulate
from impasto.models.loader import Loader
from impasto.models.tokens import Tokens
from impasto.parallel.attention import Keys, QueryKeyValue, Source
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tensor import TensorSplit

Context = tuple[Tensor, tuple[int, ...]]  # the packed tokens of all rows, and each row's count


@dataclass(frozen=True)
class WanCondition(Condition):
    """A condition whose text, and any picture's CLIP tokens, are reached by cross-attention."""

    clip_tokens: Tensor | None = None  # of the input pictures

    @property
    def token_count(self) -> int:
        return len(self.image_rope)  # the text is only attended to


class Layers(nn.Module):
    """A block's weights. Its norms and residuals run in float32.

    `table[row]` has a shift, a scale and a gate for self-attention (0 to 2), then for the MLP (3 to 5).
    """

    def __init__(self, stock: Any, split: TensorSplit) -> None:
        super().__init__()
        own = stock.attn1
        cross = stock.attn2
        self.eps = stock.norm1.eps
        self.inputs = SpanningInputs(split, own, "qkv")
        self.out = split.rows(own.to_out[0], self.inputs.head_size)
        self.cross_norm = stock.norm2
        self.cross_query = SpanningInputs(split, cross, "q")
        self.cross_out = split.rows(cross.to_out[0], self.inputs.head_size)
        self.mlp = gelu_mlp(split, stock.ffn)

    def before_attention(self, tokens: Tensor, table: Tensor, rows: Tensor, rope: Tensor | None) -> QueryKeyValue:
        normed = modulate(layer_norm(tokens.float(), self.eps), table[rows, 0], table[rows, 1])
        return self.inputs.query_key_value(normed.type_as(tokens), rope)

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
    """One block: self-attention, cross-attention to each context, and an MLP."""

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.layers = Layers(stock, loader.split)
        cross = stock.attn2
        sources = [cross]
        if cross.add_k_proj is not None:
            picture = dict(to_k=cross.add_k_proj, to_v=cross.add_v_proj, norm_k=cross.norm_added_k)
            sources.append(SimpleNamespace(**picture, inner_dim=cross.inner_dim, heads=cross.heads))
        self.keys_and_values = nn.ModuleList(SpanningInputs(loader.split, source, "kv") for source in sources)
        self.offsets = stock.scale_shift_table
        self.attention = loader.attention

    def forward(self, video: Tokens, contexts: list[Context], modulation: Tensor) -> Tokens:
        table = self.offsets + modulation
        video, query = self.attend(video, table)
        return self.finish(video, self.cross_attend(query, video, contexts), table)

    def attend(self, tokens: Tokens, table: Tensor) -> tuple[Tokens, Tensor]:
        """The tokens after self-attention, and their queries for the contexts."""
        run = self.attention.regions.run
        layers = self.layers
        source = Source(
            Layers.before_attention, (layers, tokens.values, table, tokens.rows, tokens.rope), tokens.layout
        )
        (attended,) = self.attention(layers.inputs.heads, source)
        values, query = run(
            Layers.between_attentions, layers, tokens.values, attended, table, tokens.rows, owners=tokens.owners
        )
        return tokens.holding(values), query

    def cross_attend(self, query: Tensor, tokens: Tokens, contexts: list[Context]) -> Tensor:
        """The sum of the queries' attention to each context."""
        results = []
        for project, (context, lengths) in zip(self.keys_and_values, contexts, strict=True):
            owners = tuple(enumerate(lengths))
            keys_and_values = self.attention.regions.run(type(project).forward, project, context, owners=owners)
            results.append(self.attention.cross(query, tokens.layout, Keys(keys_and_values, lengths)))
        return sum(results[1:], results[0])

    def finish(self, tokens: Tokens, attended: Tensor, table: Tensor) -> Tokens:
        """The tokens after cross-attention's output layer and the MLP."""
        run = self.attention.regions.run
        values = run(
            Layers.after_attention, self.layers, tokens.values, attended, table, tokens.rows, owners=tokens.owners
        )
        return tokens.holding(values)


class OuterLayers(nn.Module):
    """The layers outside the blocks: the time's embedding and the output layer."""

    def __init__(self, stock: Any, split: TensorSplit) -> None:
        super().__init__()
        embedder = stock.condition_embedder
        self.time_features = embedder.timesteps_proj
        self.embed_time = split.gathered(embedder.time_embedder)
        self.modulation = split.gathered(embedder.time_proj)
        self.final_offsets = stock.scale_shift_table
        self.final_norm = stock.norm_out
        self.project = stock.proj_out

    def timing(self, branches: list[Branch]) -> tuple[Tensor, Tensor]:
        """The embedded times, and the blocks' modulation."""
        time = self.embed_time(self.time_features(times_of(branches))).type_as(branches[0].tokens)
        return time, self.modulation(F.silu(time)).unflatten(1, (6, -1)).float()

    def finish(self, tokens: Tokens, time: Tensor) -> list[Tensor]:
        shift, scale = (self.final_offsets + time[:, None])[tokens.rows].unbind(1)
        normed = modulate(self.final_norm(tokens.values.float()), shift, scale)
        return tokens.layout.gather(self.project(normed.type_as(tokens.values)))


class Transformer(nn.Module):
    """Wan's transformer, over a batch of packed rows."""

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.embed_video = PatchLinear(stock.patch_embedding)
        self.ends = OuterLayers(stock, loader.split)
        self.blocks = nn.ModuleList(Block(block, loader) for block in stock.blocks)
        self.adapters = loader.attention.regions.adapters

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        video = Tokens.of_images(branches, group)
        with self.adapters.over(video.owners):
            video = video.holding(self.embed_video(video.values))
        with self.adapters.over(time_owners(branches)):
            time, modulation = self.ends.timing(branches)
        texts = [branch.condition.text for branch in branches]
        clip_tokens = [getattr(branch.condition, "clip_tokens", None) for branch in branches]
        pictures = [tokens for tokens in clip_tokens if tokens is not None]
        contexts = [context_of(rows) for rows in (texts, pictures) if rows]
        video = self.through_blocks(branches, video, contexts, modulation)
        with self.adapters.over(video.owners):
            return self.ends.finish(video, time)

    def through_blocks(
        self, branches: list[Branch], video: Tokens, contexts: list[Context], modulation: Tensor
    ) -> Tokens:
        for block in self.blocks:
            video = block(video, contexts, modulation)
        return video


def context_of(rows: list[Tensor]) -> Context:
    return torch.cat(rows), tuple(map(len, rows))


def to_patches(latents: Tensor) -> Tensor:
    """(1, channels, frames, height, width) as (tokens, channels x 2 x 2)."""
    return F.pixel_unshuffle(latents[0].transpose(0, 1), 2).movedim(1, -1).flatten(0, 2)


def from_patches(prediction: Tensor, shape: Sequence[int]) -> Tensor:
    """A prediction as latents of this shape. Its features are in the other order: 2 x 2 x channels."""
    _, channels, frames, height, width = shape
    return prediction.reshape(frames, height // 2, width // 2, 2, 2, channels).permute(5, 0, 1, 3, 2, 4).reshape(*shape)
