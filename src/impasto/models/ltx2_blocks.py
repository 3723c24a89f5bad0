"""LTX-2's transformer. Video and sound each attend to themselves, then to the text, and then to each other.

The video's tokens are shared among the ranks. The sound has few, so every rank holds them all.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.models.family import Branch, Condition, times_of
from impasto.models.layers import SpanningInputs, gelu_mlp, layer_norm, modulate
from impasto.models.loader import Loader
from impasto.models.tokens import Tokens
from impasto.parallel.attention import cross_attention, self_attention, spread_attention
from impasto.parallel.group import SequenceGroup, constant
from impasto.parallel.tensor import TensorSplit


@dataclass(frozen=True)
class Track:
    """What one branch keeps for the video, or for the sound."""

    text: Tensor
    rope: Tensor  # (tokens, 2, this rank's heads, head size / 2)
    time_rope: Tensor  # by time alone, for attention between the two


@dataclass(frozen=True, kw_only=True)
class LtxCondition(Condition):
    """Its branch's tokens are the video's and then the sound's, filled to one width."""

    tracks: tuple[Track, Track]
    isolated: bool = False  # video and sound do not attend to each other
    perturbed: frozenset[int] = field(default_factory=frozenset)  # blocks whose self-attention passes its values on


class Output(nn.Module):
    """An attention's output layer. Later checkpoints gate each head by the attention's input."""

    def __init__(self, split: TensorSplit, attn: Any) -> None:
        super().__init__()
        self.gates = attn.to_gate_logits and split.columns(attn.to_gate_logits, unit=1)
        self.project, self.head_size = split.rows(attn.to_out[0], attn.head_dim), attn.head_dim

    def forward(self, attended: Tensor, inputs: Tensor) -> Tensor:
        if self.gates is not None:
            heads = attended.unflatten(1, (-1, self.head_size))
            attended = (heads * (2 * self.gates(inputs).sigmoid())[..., None]).flatten(1)
        return self.project(attended)


class Side(nn.Module):
    """One track's weights in a block.

    `table[row]` has shift, scale and gate for self-attention (0) and the MLP (3), and in later checkpoints for the
    text's attention (6). `exchange[row]` has scale and shift for each direction, and then the gate.
    """

    def __init__(self, split: TensorSplit, stock: Any, is_sound: bool) -> None:
        super().__init__()

        def own(name: str) -> Any:
            return getattr(stock, "audio_" * is_sound + name, None)

        hears, speaks = [stock.audio_to_video_attn, stock.video_to_audio_attn][:: -1 if is_sound else 1]
        halves = hears.rope_type == "split"
        exchange_norm = stock.video_to_audio_norm if is_sound else stock.audio_to_video_norm
        self.norms = nn.ModuleList([own("norm1"), own("norm2"), exchange_norm, own("norm3")])
        self.inputs, self.out = SpanningInputs(split, own("attn1"), "qkv", halves), Output(split, own("attn1"))
        self.text_query, self.text_out = SpanningInputs(split, own("attn2"), "q"), Output(split, own("attn2"))
        self.text_inputs = SpanningInputs(split, own("attn2"), "kv")
        self.other_query, self.other_out = SpanningInputs(split, hears, "q", halves), Output(split, hears)
        self.for_other = SpanningInputs(split, speaks, "kv", halves)
        self.mlp = gelu_mlp(split, own("ff"))
        self.offsets, self.text_offsets = own("scale_shift_table"), own("prompt_scale_shift_table")
        self.exchange_offsets = getattr(stock, f"{'audio' if is_sound else 'video'}_a2v_cross_attn_scale_shift_table")
        self.as_query, self.as_key = (2, 0) if is_sound else (0, 2)  # in `exchange`

    def before_attention(self, tokens: Tensor, table: Tensor, rows: Tensor, rope: Tensor | None) -> Tensor:
        return self.inputs(self._modulated(0, tokens, table, rows, 0), rope)

    def before_text(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        tokens = tokens + table[rows, 2] * self.out(attended, self._modulated(0, tokens, table, rows, 0))
        return tokens, self.text_query(self._modulated(1, tokens, table, rows, 6))[:, 0]

    def before_exchange(
        self, tokens: Tensor, attended: Tensor, table: Tensor, exchange: Tensor, rows: Tensor, rope: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        read = self.text_out(attended, self._modulated(1, tokens, table, rows, 6))
        tokens = tokens + (read * table[rows, 8] if table.shape[1] > 6 else read)
        query = self.other_query(self._for_exchange(tokens, exchange, rows, self.as_query), rope)[:, 0]
        return tokens, query, self.for_other(self._for_exchange(tokens, exchange, rows, self.as_key), rope)

    def after_exchange(self, tokens: Tensor, attended: Tensor, table: Tensor, exchange: Tensor, rows: Tensor) -> Tensor:
        heard = self.other_out(attended, self._for_exchange(tokens, exchange, rows, self.as_query))
        tokens = tokens + exchange[rows, 4] * heard
        return tokens + table[rows, 5] * self.mlp(self._modulated(3, tokens, table, rows, 3))

    def _modulated(self, norm: int, tokens: Tensor, table: Tensor, rows: Tensor, at: int) -> Tensor:
        normed = self.norms[norm](tokens)
        return modulate(normed, table[rows, at], table[rows, at + 1]) if at < table.shape[1] else normed

    def _for_exchange(self, tokens: Tensor, exchange: Tensor, rows: Tensor, at: int) -> Tensor:
        return modulate(self.norms[2](tokens), exchange[rows, at + 1], exchange[rows, at])


@dataclass(frozen=True)
class Context:
    """What a track brings to every block of one forward."""

    text: Tokens
    time_rope: Tensor
    table: Tensor
    exchange: Tensor
    text_table: Tensor
    open_gates: Tensor  # multiplies `exchange`, and closes the gate of an isolated row


class Block(nn.Module):
    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.video, self.sound = Side(loader.split, stock, is_sound=False), Side(loader.split, stock, is_sound=True)
        self.compiler = loader.compiler

    def forward(self, tracks: list[Tokens], contexts: list[Context], perturbed: Tensor | None) -> list[Tokens]:
        """Video, then sound. `perturbed` says for each row whether its self-attention is skipped."""
        run, sides = self.compiler.run, (self.video, self.sound)
        tables = [
            (side.offsets + context.table, (side.exchange_offsets + context.exchange) * context.open_gates)
            for side, context in zip(sides, contexts, strict=True)
        ]
        (video, video_query, video_keys), (sound, sound_query, sound_keys) = (
            self._alone(*each, perturbed) for each in zip(sides, tracks, contexts, tables, strict=True)
        )
        layout, sound_lengths = tracks[0].layout, tracks[1].layout.local_counts
        heard = cross_attention(video_query, layout, sound_keys.split(sound_lengths))
        seen = spread_attention(sound_query.split(sound_lengths), video_keys, layout)
        return [
            track.holding(run(Side.after_exchange, side, values, attended, table, exchange, track.rows))
            for side, track, values, attended, (table, exchange) in zip(
                sides, tracks, (video, sound), (heard, seen), tables, strict=True
            )
        ]

    def _alone(
        self, side: Side, track: Tokens, context: Context, tables: tuple[Tensor, Tensor], perturbed: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        run, (table, exchange), rows = self.compiler.run, tables, track.rows
        inputs = run(Side.before_attention, side, track.values, table, rows, track.rope)
        (attended,) = self_attention((inputs, track.layout))
        if perturbed is not None:
            attended = torch.where(perturbed[rows, None], inputs[:, 2].flatten(1), attended)
        tokens, query = run(Side.before_text, side, track.values, attended, table, rows)
        text = context.text.values
        if side.text_offsets is not None:
            text = modulate(text, *(side.text_offsets + context.text_table)[context.text.rows].unbind(1))
        keys = run(SpanningInputs.forward, side.text_inputs, text).split(context.text.layout.local_counts)
        attended = cross_attention(query, track.layout, keys)
        return run(Side.before_exchange, side, tokens, attended, table, exchange, rows, context.time_rope)


class Ends(nn.Module):
    """One track's layers outside the blocks."""

    def __init__(self, split: TensorSplit, stock: Any, is_sound: bool) -> None:
        super().__init__()
        prefix, name, config = "audio_" * is_sound, "audio" if is_sound else "video", stock.config
        self.embed, self.project = getattr(stock, f"{prefix}proj_in"), getattr(stock, f"{prefix}proj_out")
        self.final_offsets = getattr(stock, f"{prefix}scale_shift_table")
        self.timing = split.gathered(getattr(stock, f"{prefix}time_embed"))
        self.exchange_timing = split.gathered(getattr(stock, f"av_cross_attn_{name}_scale_shift"))
        self.gate_timing = split.gathered(getattr(stock, f"av_cross_attn_{name}_{'v2a' if is_sound else 'a2v'}_gate"))
        self.text_timing = (adaln := getattr(stock, f"{prefix}prompt_adaln", None)) and split.gathered(adaln)
        self.gate_time_scale = config.cross_attn_timestep_scale_multiplier / config.timestep_scale_multiplier

    def begin(
        self, values: list[Tensor], tracks: list[Track], time: Tensor, open_gates: Tensor, group: SequenceGroup
    ) -> tuple[Tokens, Context, Tensor]:
        tokens = Tokens.of([each[:, : self.embed.in_features] for each in values], [t.rope for t in tracks], group)
        tokens = tokens.holding(self.embed(tokens.values))

        def table(timing: Any, scale: float = 1.0) -> Tensor:
            return timing(time * scale, hidden_dtype=tokens.values.dtype)[0].unflatten(1, (-1, self.embed.out_features))

        own, embedded_time = self.timing(time, hidden_dtype=tokens.values.dtype)
        context = Context(
            text=Tokens.of([track.text for track in tracks], [], SequenceGroup()),
            time_rope=tokens.layout.take([track.time_rope for track in tracks]),
            table=own.unflatten(1, (-1, self.embed.out_features)),
            exchange=torch.cat([table(self.exchange_timing), table(self.gate_timing, self.gate_time_scale)], dim=1),
            text_table=table(self.text_timing) if self.text_timing else own.new_zeros(len(time), 1, 1),
            open_gates=open_gates,
        )
        return tokens, context, embedded_time

    def finish(self, tokens: Tokens, embedded_time: Tensor, width: int) -> list[Tensor]:
        shift, scale = (self.final_offsets + embedded_time[:, None])[tokens.rows].unbind(1)
        output = self.project(modulate(layer_norm(tokens.values), shift, scale))
        return tokens.layout.gather(F.pad(output, (0, width - output.shape[1])))


class Denoiser(nn.Module):
    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.video, self.sound = Ends(loader.split, stock, is_sound=False), Ends(loader.split, stock, is_sound=True)
        self.blocks = nn.ModuleList(Block(block, loader) for block in stock.transformer_blocks)

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        conditions = [branch.condition for branch in branches if isinstance(branch.condition, LtxCondition)]
        time, width = times_of(branches), branches[0].tokens.shape[1]
        joined = constant([not each.isolated for each in (*conditions, conditions[0])], time.device)
        open_gates = F.pad(joined[:, None], (4, 0), value=True)[..., None]
        parts = [
            branch.tokens.split([len(track.rope) for track in condition.tracks])
            for branch, condition in zip(branches, conditions, strict=True)
        ]
        begun = [
            ends.begin([each[at] for each in parts], [each.tracks[at] for each in conditions], time, open_gates, own)
            for at, (ends, own) in enumerate([(self.video, group), (self.sound, SequenceGroup())])
        ]
        tracks, contexts = [each[0] for each in begun], [each[1] for each in begun]
        for index, block in enumerate(self.blocks):
            flags = [index in condition.perturbed for condition in conditions]
            tracks = block(tracks, contexts, constant(flags, time.device) if any(flags) else None)
        videos, sounds = (
            self.video.finish(tracks[0], begun[0][2], width),
            self.sound.finish(tracks[1], begun[1][2], width),
        )
        return [torch.cat(pair) for pair in zip(videos, sounds, strict=True)]
