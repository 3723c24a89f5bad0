"""LTX-2's transformer. Video and sound each attend to themselves, then to the text, and then to each other.

The video's tokens are shared among the ranks. The sound has few, so every rank holds them all.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.accel.row_adapters import RowAdapters
from impasto.models.family import Branch, Condition, time_owners, times_of
from impasto.models.layers import SpanningInputs, gelu_mlp, layer_norm, modulate
from impasto.models.loader import Loader
from impasto.models.tokens import Tokens
from impasto.parallel.attention import Keys, QueryKeyValue, Source
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tensor import TensorSplit
from impasto.tensors import constant

# The columns of a block's `table`. Each shift is followed by its scale.
_ATTENTION_SHIFT = 0
_ATTENTION_GATE = 2
_MLP_SHIFT = 3
_MLP_GATE = 5
_TEXT_SHIFT = 6  # these last ones only in later checkpoints
_TEXT_GATE = 8
# The columns of `exchange`, for attention between the tracks. Each scale is followed by its shift.
_SOUND_TO_VIDEO_SCALE = 0
_VIDEO_TO_SOUND_SCALE = 2
_EXCHANGE_GATE = 4


@dataclass(frozen=True)
class Track:
    """What one branch keeps for the video, or for the sound."""

    text: Tensor
    rope: Tensor  # (tokens, 2, this rank's heads, head size / 2)
    time_rope: Tensor  # by time alone, for attention between the two


@dataclass(frozen=True, kw_only=True)
class LtxCondition(Condition):
    """A condition for both tracks. Its branch's tokens are the video's and then the sound's, at one width."""

    tracks: tuple[Track, Track]
    isolated: bool = False  # video and sound do not attend to each other
    perturbed: frozenset[int] = field(default_factory=frozenset)  # blocks whose self-attention passes its values on
    crosses_time: bool = True  # in attention between the tracks, clean tokens take the sound's time, and not zero

    @property
    def token_count(self) -> int:
        return sum(len(track.rope) for track in self.tracks)  # the text is only attended to


class Output(nn.Module):
    """An attention's output layer. Later checkpoints gate each head by the attention's input."""

    def __init__(self, split: TensorSplit, attn: Any) -> None:
        super().__init__()
        self.gates = None if attn.to_gate_logits is None else split.columns(attn.to_gate_logits, unit=1)
        self.project = split.rows(attn.to_out[0], attn.head_dim)
        self.head_size = attn.head_dim

    def forward(self, attended: Tensor, inputs: Tensor) -> Tensor:
        if self.gates is not None:
            heads = attended.unflatten(1, (-1, self.head_size))
            attended = (heads * (2 * self.gates(inputs).sigmoid())[..., None]).flatten(1)
        return self.project(attended)


class TrackLayers(nn.Module):
    """One track's weights in a block."""

    def __init__(self, split: TensorSplit, stock: Any, is_sound: bool) -> None:
        super().__init__()

        def own(name: str) -> Any:
            return getattr(stock, f"audio_{name}" if is_sound else name, None)

        incoming = stock.video_to_audio_attn if is_sound else stock.audio_to_video_attn
        outgoing = stock.audio_to_video_attn if is_sound else stock.video_to_audio_attn
        halves = incoming.rope_type == "split"
        self.attention_norm = own("norm1")
        self.text_norm = own("norm2")
        self.exchange_norm = stock.video_to_audio_norm if is_sound else stock.audio_to_video_norm
        self.mlp_norm = own("norm3")
        self.inputs = SpanningInputs(split, own("attn1"), "qkv", halves)
        self.out = Output(split, own("attn1"))
        self.text_query = SpanningInputs(split, own("attn2"), "q")
        self.text_out = Output(split, own("attn2"))
        self.text_inputs = SpanningInputs(split, own("attn2"), "kv")
        self.other_query = SpanningInputs(split, incoming, "q", halves)
        self.other_out = Output(split, incoming)
        self.for_other = SpanningInputs(split, outgoing, "kv", halves)
        self.mlp = gelu_mlp(split, own("ff"))
        self.offsets = own("scale_shift_table")
        self.text_offsets = own("prompt_scale_shift_table")
        self.exchange_offsets = getattr(stock, f"{'audio' if is_sound else 'video'}_a2v_cross_attn_scale_shift_table")
        self.query_column = _VIDEO_TO_SOUND_SCALE if is_sound else _SOUND_TO_VIDEO_SCALE
        self.key_column = _SOUND_TO_VIDEO_SCALE if is_sound else _VIDEO_TO_SOUND_SCALE

    def before_attention(self, tokens: Tensor, table: Tensor, rows: Tensor, rope: Tensor | None) -> QueryKeyValue:
        return self.inputs.query_key_value(_modulated(self.attention_norm(tokens), table, rows, _ATTENTION_SHIFT), rope)

    def before_text(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        inputs = _modulated(self.attention_norm(tokens), table, rows, _ATTENTION_SHIFT)
        tokens = tokens + table[rows, _ATTENTION_GATE] * self.out(attended, inputs)
        return tokens, self.text_query(_modulated(self.text_norm(tokens), table, rows, _TEXT_SHIFT))[:, 0]

    def before_exchange(
        self, tokens: Tensor, attended: Tensor, table: Tensor, exchange: Tensor, rows: Tensor, rope: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        from_text = self.text_out(attended, _modulated(self.text_norm(tokens), table, rows, _TEXT_SHIFT))
        if table.shape[1] > _TEXT_GATE:
            from_text = from_text * table[rows, _TEXT_GATE]
        tokens = tokens + from_text
        query = self.other_query(self._for_exchange(tokens, exchange, rows, self.query_column), rope)[:, 0]
        return tokens, query, self.for_other(self._for_exchange(tokens, exchange, rows, self.key_column), rope)

    def after_exchange(self, tokens: Tensor, attended: Tensor, table: Tensor, exchange: Tensor, rows: Tensor) -> Tensor:
        from_other = self.other_out(attended, self._for_exchange(tokens, exchange, rows, self.query_column))
        tokens = tokens + exchange[rows, _EXCHANGE_GATE] * from_other
        return tokens + table[rows, _MLP_GATE] * self.mlp(_modulated(self.mlp_norm(tokens), table, rows, _MLP_SHIFT))

    def _for_exchange(self, tokens: Tensor, exchange: Tensor, rows: Tensor, column: int) -> Tensor:
        return modulate(self.exchange_norm(tokens), exchange[rows, column + 1], exchange[rows, column])


def _modulated(normed: Tensor, table: Tensor, rows: Tensor, column: int) -> Tensor:
    """The tokens under the shift in this column and the scale after it, if the table has them."""
    if column >= table.shape[1]:
        return normed
    return modulate(normed, table[rows, column], table[rows, column + 1])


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
    """One block for both tracks."""

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.video = TrackLayers(loader.split, stock, is_sound=False)
        self.sound = TrackLayers(loader.split, stock, is_sound=True)
        self.attention = loader.attention

    def forward(self, tracks: list[Tokens], contexts: list[Context], perturbed: Tensor | None) -> list[Tokens]:
        """Both tracks after the block. Each list has the video's and then the sound's.

        `perturbed` says for each row of the tables whether its self-attention is skipped.
        """
        video, sound = tracks
        video_tables = self._tables(self.video, contexts[0])
        sound_tables = self._tables(self.sound, contexts[1])
        video_values, video_query, video_keys = self._alone(self.video, video, contexts[0], video_tables, perturbed)
        sound_values, sound_query, sound_keys = self._alone(self.sound, sound, contexts[1], sound_tables, perturbed)

        sound_lengths = sound.layout.local_counts
        from_sound = self.attention.cross(video_query, video.layout, Keys(sound_keys, sound_lengths))
        from_video = self.attention.spread(sound_query, sound_lengths, video_keys, video.layout)
        run = self.attention.regions.run
        video_values = run(
            TrackLayers.after_exchange,
            self.video,
            video_values,
            from_sound,
            *video_tables,
            video.rows,
            owners=video.owners,
        )
        sound_values = run(
            TrackLayers.after_exchange,
            self.sound,
            sound_values,
            from_video,
            *sound_tables,
            sound.rows,
            owners=sound.owners,
        )
        return [video.holding(video_values), sound.holding(sound_values)]

    @staticmethod
    def _tables(layers: TrackLayers, context: Context) -> tuple[Tensor, Tensor]:
        """A track's `table` and `exchange` in this block."""
        return layers.offsets + context.table, (layers.exchange_offsets + context.exchange) * context.open_gates

    def _alone(
        self,
        layers: TrackLayers,
        track: Tokens,
        context: Context,
        tables: tuple[Tensor, Tensor],
        perturbed: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A track after attention to itself and the text, with its queries, keys and values for the exchange."""
        run = partial(self.attention.regions.run, owners=track.owners)
        table, exchange = tables
        rows = track.rows
        source = Source(TrackLayers.before_attention, (layers, track.values, table, rows, track.rope), track.layout)
        projected = self.attention.project(layers.inputs.heads, source)
        (attended,) = self.attention.attend(projected)
        if perturbed is not None:
            attended = torch.where(perturbed[rows, None], projected.values()[0], attended)
        tokens, query = run(TrackLayers.before_text, layers, track.values, attended, table, rows)
        text = context.text.values
        if layers.text_offsets is not None:
            text = modulate(text, *(layers.text_offsets + context.text_table)[context.text.rows].unbind(1))
        keys = run(SpanningInputs.forward, layers.text_inputs, text, owners=context.text.owners)
        attended = self.attention.cross(query, track.layout, Keys(keys, context.text.layout.local_counts))
        return run(TrackLayers.before_exchange, layers, tokens, attended, table, exchange, rows, context.time_rope)


class OuterLayers(nn.Module):
    """One track's layers outside the blocks."""

    def __init__(self, split: TensorSplit, adapters: RowAdapters, stock: Any, is_sound: bool) -> None:
        super().__init__()
        self.adapters = adapters
        prefix = "audio_" if is_sound else ""
        name = "audio" if is_sound else "video"
        config = stock.config
        self.embed = getattr(stock, f"{prefix}proj_in")
        self.project = getattr(stock, f"{prefix}proj_out")
        self.final_offsets = getattr(stock, f"{prefix}scale_shift_table")
        self.timing = split.gathered(getattr(stock, f"{prefix}time_embed"))
        self.exchange_timing = split.gathered(getattr(stock, f"av_cross_attn_{name}_scale_shift"))
        self.gate_timing = split.gathered(getattr(stock, f"av_cross_attn_{name}_{'v2a' if is_sound else 'a2v'}_gate"))
        text_timing = getattr(stock, f"{prefix}prompt_adaln", None)
        self.text_timing = None if text_timing is None else split.gathered(text_timing)
        self.gate_time_scale = config.cross_attn_timestep_scale_multiplier / config.timestep_scale_multiplier

    def begin(
        self, tokens: Tokens, tracks: list[Track], time: Tensor, exchange_time: Tensor, open_gates: Tensor
    ) -> tuple[Tokens, Context, Tensor]:
        """The track's embedded tokens, what its blocks share, and its embedded time."""
        with self.adapters.over(tokens.owners):
            tokens = tokens.holding(self.embed(tokens.values[:, : self.embed.in_features].contiguous()))

        def table(timing: Any, times: Tensor) -> Tensor:
            return timing(times, hidden_dtype=tokens.values.dtype)[0].unflatten(1, (-1, self.embed.out_features))

        gate = table(self.gate_timing, exchange_time * self.gate_time_scale)
        own, embedded_time = self.timing(time, hidden_dtype=tokens.values.dtype)
        context = Context(
            text=Tokens.of([track.text for track in tracks], [], SequenceGroup()),
            time_rope=tokens.layout.take([track.time_rope for track in tracks]),
            table=own.unflatten(1, (-1, self.embed.out_features)),
            exchange=torch.cat([table(self.exchange_timing, exchange_time), gate], dim=1),
            text_table=table(self.text_timing, time) if self.text_timing else own.new_zeros(len(time), 1, 1),
            open_gates=open_gates,
        )
        return tokens, context, embedded_time

    def finish(self, tokens: Tokens, embedded_time: Tensor, width: int) -> list[Tensor]:
        shift, scale = (self.final_offsets + embedded_time[:, None])[tokens.rows].unbind(1)
        with self.adapters.over(tokens.owners):
            output = self.project(modulate(layer_norm(tokens.values), shift, scale))
        return tokens.layout.gather(F.pad(output, (0, width - output.shape[1])))


class Transformer(nn.Module):
    """LTX-2's transformer, over a batch of packed rows."""

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.adapters = loader.attention.regions.adapters
        self.video = OuterLayers(loader.split, self.adapters, stock, is_sound=False)
        self.sound = OuterLayers(loader.split, self.adapters, stock, is_sound=True)
        self.blocks = nn.ModuleList(Block(block, loader) for block in stock.transformer_blocks)

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        conditions = [branch.condition for branch in branches if isinstance(branch.condition, LtxCondition)]
        time = times_of(branches)
        width = branches[0].tokens.shape[1]
        by_time = (conditions * 2)[: len(time)]  # after the rows' own times come those of their clean tokens
        crossed = constant([each.crosses_time for each in by_time], time.device)
        exchange_time = torch.where(crossed, time[: len(branches)].repeat(2)[: len(time)], time)
        joined = constant([not each.isolated for each in by_time], time.device)
        open_gates = F.pad(joined[:, None], (_EXCHANGE_GATE, 0), value=True)[..., None]
        parts = [
            branch.tokens.split([len(track.rope) for track in condition.tracks])
            for branch, condition in zip(branches, conditions, strict=True)
        ]
        videos, sounds = zip(*parts, strict=True)
        video_tracks = [each.tracks[0] for each in conditions]
        sound_tracks = [each.tracks[1] for each in conditions]
        video = Tokens.of_images([replace(each, tokens=own) for each, own in zip(branches, videos, strict=True)], group)
        sound = Tokens.of(list(sounds), [track.rope for track in sound_tracks], SequenceGroup())
        with self.adapters.over(time_owners(branches)):
            video, video_context, video_time = self.video.begin(video, video_tracks, time, exchange_time, open_gates)
            sound, sound_context, sound_time = self.sound.begin(sound, sound_tracks, time, exchange_time, open_gates)
        for index, block in enumerate(self.blocks):
            is_perturbed = [index in condition.perturbed for condition in by_time]
            perturbed = constant(is_perturbed, time.device) if any(is_perturbed) else None
            video, sound = block([video, sound], [video_context, sound_context], perturbed)
        video_outputs = self.video.finish(video, video_time, width)
        sound_outputs = self.sound.finish(sound, sound_time, width)
        return [torch.cat(pair) for pair in zip(video_outputs, sound_outputs, strict=True)]
