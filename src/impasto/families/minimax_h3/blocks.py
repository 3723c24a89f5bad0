"""MiniMax-H3's transformer: one stack of blocks over text, video and sound, modulated by each token's kind."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.models.family import Branch, Condition
from impasto.models.layers import AttentionInputs, modulate, swiglu
from impasto.models.loader import Loader
from impasto.models.modulation import Modulation, TimeEmbedding
from impasto.models.plain_block import PlainBlock
from impasto.models.rope import rotate
from impasto.models.tokens import Tokens
from impasto.parallel.attention import QueryKeyValue
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tensor import TensorSplit, unfuse


class Kind(IntEnum):
    """A token's row among its branch's rows of a modulation table."""

    VIDEO = 0
    TEXT = 1
    SOUND = 2
    GIVEN_VIDEO = 3  # of a keyframe or a reference
    GIVEN_SOUND = 4


# For each kind: which of a step's four times it has, and which of stock's three modalities.
_TIMES = (0, 0, 1, 2, 3)
_MODALITIES = (0, 1, 2, 0, 2)


@dataclass(frozen=True)
class Track:
    """What a branch keeps for the video or for the sound. The generated tokens come first, and then the given ones."""

    given: Tensor  # (given tokens, channels)
    rope: Tensor
    kinds: Tensor

    @property
    def generated(self) -> int:
        return len(self.rope) - len(self.given)


@dataclass(frozen=True, kw_only=True)
class H3Condition(Condition):
    """Its branch's tokens are the generated ones: the video's and then the sound's, at one width."""

    text_kinds: Tensor
    video: Track
    sound: Track

    @property
    def token_count(self) -> int:
        return len(self.text) + len(self.video.rope) + len(self.sound.rope)


class TimeCurve(nn.Module):
    """What ComfyUI's pruned files have for the time's embedding and its activation: a table to interpolate in."""

    def __init__(self, table: nn.Parameter) -> None:
        super().__init__()
        self.table = table

    def forward(self, times: Tensor) -> Tensor:
        places = times * (len(self.table) - 1)
        below = places.long().clamp(max=len(self.table) - 2)
        return torch.lerp(self.table[below], self.table[below + 1], (places - below)[:, None])


class KindModulation(Modulation):
    """The modulation of each kind of token. Its layers are two fifths of the transformer's weights."""

    def __init__(self, stock: Any, dtype: torch.dtype) -> None:
        layers = [*(block.adaln_proj.linear for block in stock.transformer_blocks), stock.norm_out.linear]
        if hasattr(stock, "adaln_t_table"):
            super().__init__(TimeCurve(stock.adaln_t_table), nn.Identity(), layers, by_time_alone=True)
        else:
            embed_time = TimeEmbedding(stock.time_proj, stock.time_embedder, torch.float32)
            super().__init__(embed_time, nn.SiLU(), layers, by_time_alone=True)
        self.dtype = dtype
        self.layer_dtype = layers[0].weight.dtype
        width = stock.config.hidden_size
        self.widths = [6 * width] * len(stock.transformer_blocks) + [2 * width]

    def forward(self, times: Tensor, bias: Tensor | None = None) -> Tensor:
        """From (steps, 4) times to (steps, kinds, all layers' outputs)."""
        time = self.activation(self.embed_time(times.flatten())).to(self.layer_dtype)
        table = time.new_empty(len(times), len(Kind), sum(self.widths), dtype=self.dtype)
        for layer, part in zip(self.layers, table.split(self.widths, dim=2), strict=True):
            outputs = layer(time).view(*times.shape, -1, part.shape[2])
            outputs = outputs.expand(-1, -1, 3, -1)  # the closing layer has one output for all modalities
            for kind in Kind:
                part[:, kind] = outputs[:, _TIMES[kind], _MODALITIES[kind]]
        if self.offload is not None:
            self.offload.clear()
        return table


class Layers(nn.Module):
    """A block's weights. `table[row]` has a shift, a scale and a gate for its attention, and then for its MLP."""

    def __init__(self, split: TensorSplit, stock: Any) -> None:
        super().__init__()
        attn = stock.attn
        projections = [attn.to_q, attn.to_k, attn.to_v]
        self.inputs = AttentionInputs(split, attn.head_dim, projections, [attn.norm_q, attn.norm_k])
        self.out = split.rows(attn.to_out[0], attn.head_dim)
        hidden, _, output = stock.ff.net
        value, gate = unfuse(hidden.proj, [output.in_features] * 2)
        self.mlp = nn.Sequential(swiglu(split, gate, value), split.rows(output))
        self.attention_norm = stock.norm1
        self.mlp_norm = stock.norm2

    def before_attention(self, tokens: Tensor, table: Tensor, rows: Tensor, rope: Any) -> QueryKeyValue:
        query, key, value = self.inputs(modulate(self.attention_norm(tokens), table[rows, 0], table[rows, 1]), None)
        return _rotate_start(query, rope), _rotate_start(key, rope), value

    def after_attention(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        tokens = tokens + table[rows, 2] * self.out(attended)
        return tokens + table[rows, 5] * self.mlp(modulate(self.mlp_norm(tokens), table[rows, 3], table[rows, 4]))


def _rotate_start(features: Tensor, rope: Tensor) -> Tensor:
    """Only the first features of a head turn."""
    turning = 2 * rope.shape[-1]
    return torch.cat([rotate(features[..., :turning], rope, halves=True), features[..., turning:]], dim=-1)


class Transformer(nn.Module):
    """MiniMax-H3's transformer, over a batch of packed rows. Its first and last projections are in float32."""

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.adapters = loader.attention.regions.adapters
        self.dtype = loader.dtype
        self.modulation = KindModulation(stock, loader.dtype)
        self.embed_video = stock.proj_in
        self.embed_sound = stock.audio_proj_in
        self.blocks = nn.ModuleList(
            PlainBlock(Layers(loader.split, block), loader.attention) for block in stock.transformer_blocks
        )
        self.final_norm = stock.norm_out.norm
        self.project_video = stock.proj_out
        self.project_sound = stock.audio_proj_out

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        conditions = [branch.condition for branch in branches if isinstance(branch.condition, H3Condition)]
        videos = [condition.video for condition in conditions]
        sounds = [condition.sound for condition in conditions]
        parts = [branch.tokens.tensor_split([own.generated]) for branch, own in zip(branches, videos, strict=True)]
        video = self._embedded(self.embed_video, [each for each, _ in parts], videos, group)
        sound = self._embedded(self.embed_sound, [each for _, each in parts], sounds, group)
        text = _by_kind(Tokens.of_texts(branches, group), [condition.text_kinds for condition in conditions])

        tables = torch.cat([branch.modulation.noisy for branch in branches if branch.modulation])
        *block_tables, closing = tables.split(self.modulation.widths, dim=1)
        tokens = video + sound + text
        for block, table in zip(self.blocks, block_tables, strict=True):
            tokens = block(tokens, table.unflatten(1, (6, -1)))

        video_values, sound_values, _ = tokens.values.split([len(each.rows) for each in (video, sound, text)])
        width = branches[0].tokens.shape[1]
        video_outputs = self._projected(self.project_video, video.holding(video_values), closing, videos, width)
        sound_outputs = self._projected(self.project_sound, sound.holding(sound_values), closing, sounds, width)
        return [torch.cat(pair) for pair in zip(video_outputs, sound_outputs, strict=True)]

    def _embedded(self, embed: nn.Module, generated: list[Tensor], tracks: list[Track], group: SequenceGroup) -> Tokens:
        channels = tracks[0].given.shape[1]
        values = [torch.cat([own[:, :channels], track.given]) for own, track in zip(generated, tracks, strict=True)]
        tokens = Tokens.of(values, [track.rope for track in tracks], group)
        with self.adapters.over(tokens.owners):
            tokens = tokens.holding(embed(tokens.values).to(self.dtype))
        return _by_kind(tokens, [track.kinds for track in tracks])

    def _projected(
        self, project: nn.Module, tokens: Tokens, table: Tensor, tracks: list[Track], width: int
    ) -> list[Tensor]:
        """Each row's prediction for its generated tokens, filled to the width."""
        shift, scale = table[tokens.rows].chunk(2, dim=1)
        with self.adapters.over(tokens.owners):
            output = project(modulate(self.final_norm(tokens.values), shift, scale).float())
        rows = tokens.layout.gather(F.pad(output, (0, width - output.shape[1])))
        return [row[: track.generated] for row, track in zip(rows, tracks, strict=True)]


def _by_kind(tokens: Tokens, kinds: list[Tensor]) -> Tokens:
    """The tokens, each pointing to the row of its own kind."""
    return replace(tokens, rows=tokens.rows * len(Kind) + tokens.layout.take(kinds))
