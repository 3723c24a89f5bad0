"""FLUX 3's transformer. The image, the text and the references each pass through blocks of their own, then as one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.accel.compiler import Compiler
from impasto.accel.regions import Regions
from impasto.models.family import Branch, Condition
from impasto.models.joint_blocks import SingleStream, SingleStreamBlock, gated_features
from impasto.models.layers import AttentionInputs, layer_norm, modulate
from impasto.models.loader import Loader
from impasto.models.modulation import Modulation, StepModulation, TimeEmbedding
from impasto.models.tokens import Tokens
from impasto.parallel.attention import Attention
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tensor import PairLinear, TensorSplit

# The modes, which are the kinds of token, with the stock model's names. Each has its own part of a modulation table.
_MODES = {"image": "image", "text": "txt", "reference": "image_cond"}
_CLEAN_MODES = ("text", "reference")


@dataclass(frozen=True)
class Flux3Condition(Condition):
    """A condition with the features of any references, whose positions are the last of `image_rope`."""

    references: Tensor | None = None  # (tokens, width)


class _InFloat32(nn.Module):
    """A norm whose weight is kept in float32, as is its result until RoPE has turned it."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(features.float())


def _block(stock: Any, split: TensorSplit, attention: Attention) -> SingleStreamBlock:
    attn = stock.attn
    norms = [_InFloat32(attn.norm_q), _InFloat32(attn.norm_k)]
    inputs = AttentionInputs(split, attn.head_dim, [attn.to_q, attn.to_k, attn.to_v], norms)
    weights = split.row_weight(attn.to_out[0], attn.head_dim), split.row_weight(stock.ff.linear_out)
    stream = SingleStream(inputs, PairLinear(*weights, None, split.group), gated_features(split, stock.ff))
    stream.eps = stock.norm.eps
    return SingleStreamBlock(stream, attention)


class ModeBlock(nn.Module):
    """One layer of some modes' own blocks.

    It runs as a whole even where a rank's rows have no references, since ranks that shard it must all gather it.
    """

    def __init__(self, stock: Any, layer: int, modes: Sequence[str], split: TensorSplit, attention: Attention) -> None:
        super().__init__()
        for mode in modes:
            blocks = stock.txt_mode_blocks if mode == "text" else stock.mode_blocks[_MODES[mode]]
            self.add_module(mode, _block(blocks[layer], split, attention))

    def forward(self, modes: dict[str, Tokens], table: Tensor) -> dict[str, Tokens]:
        return modes | {mode: block(modes[mode], table) for mode, block in self.named_children() if mode in modes}


def _mode_blocks(stock: Any, modes: Sequence[str], split: TensorSplit, attention: Attention) -> nn.ModuleList:
    return nn.ModuleList(ModeBlock(stock, layer, modes, split, attention) for layer in range(stock.config.num_layers))


class ModeModulation(Modulation):
    """The modulation of each mode. Only the image is at the step's time; the others are at zero.

    A flow map, as the distilled model is, adds to every mode the time that the step goes to.
    """

    def __init__(self, stock: Any, dtype: torch.dtype) -> None:
        by_mode = stock.early_stream_modulations, stock.single_stream_modulations
        layers = [each[name].linear for each in by_mode for name in _MODES.values()]
        embed_time = TimeEmbedding(stock.time_proj, stock.timestep_embedder, dtype)
        super().__init__(embed_time, nn.SiLU(), [*layers, stock.norm_out.linear])
        target = stock.target_timestep_embedder
        self.embed_target = None if target is None else TimeEmbedding(stock.time_proj, target, dtype)
        self._modes = [*_MODES, *_MODES, "image"]  # of each layer

    def forward(self, times: Tensor, bias: Tensor | None = None) -> Tensor:
        """A row for each step. `times` is (steps, 2): the time that the step starts at, and the one that it goes to."""
        start, target = times.unbind(1)
        shift = 0 if self.embed_target is None else self.embed_target(target)
        noisy = self.activation(self.embed_time(start) + shift)
        clean = self.activation(self.embed_time(torch.zeros_like(start)) + shift)
        pairs = zip(self.layers, self._modes, strict=True)
        table = torch.cat([layer(clean if mode in _CLEAN_MODES else noisy) for layer, mode in pairs], dim=1)
        if self.offload is not None:
            self.offload.clear()
        return table

    def block_tables(self, steps: Sequence[StepModulation | None]) -> tuple[Tensor, Tensor, Tensor]:
        """The tables of the modes' own blocks and of the joint ones, with each mode's rows in turn; and the last."""
        *tables, last = self.tables(steps)
        return torch.cat(tables[: len(_MODES)]), torch.cat(tables[len(_MODES) :]), last


def _pointing_into(table: Tensor, modes: dict[str, Tokens]) -> dict[str, Tokens]:
    """The tokens, with their rows moved to their own mode's part of the table."""
    starts = dict(zip(_MODES, range(0, len(table), len(table) // len(_MODES)), strict=True))
    return {mode: replace(tokens, rows=tokens.rows + starts[mode]) for mode, tokens in modes.items()}


class Refiner(nn.Module):
    """The base model's blocks for the text and the references. No step's time enters, so they run once, eagerly."""

    def __init__(self, stock: Any, split: TensorSplit) -> None:
        super().__init__()
        self.blocks = _mode_blocks(stock, _CLEAN_MODES, split, Attention(Regions(Compiler(enabled=False))))

    def forward(self, mode: str, features: Tensor, rope: Tensor, table: Tensor) -> Tensor:
        modes = _pointing_into(table, {mode: Tokens.of([features], [rope], SequenceGroup())})
        for block in self.blocks:
            modes = block(modes, table)
        return modes[mode].values


class Transformer(nn.Module):
    """What runs in every step: for the base model, all but its `Refiner`."""

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        modes = list(_MODES) if stock.config.flow_map else ["image"]
        self.modulation = ModeModulation(stock, loader.dtype)
        self.embed_image = stock.x_embedders["image"]
        self.mode_blocks = _mode_blocks(stock, modes, loader.split, loader.attention)
        self.blocks = nn.ModuleList(
            _block(block, loader.split, loader.attention) for block in stock.single_transformer_blocks
        )
        self.final_eps = stock.norm_out.norm.eps
        self.project = stock.proj_out
        self.adapters = loader.attention.regions.adapters

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        own_table, joint_table, last_table = self.modulation.block_tables([branch.modulation for branch in branches])
        modes = _tokens_by_mode(branches, group)
        image = modes["image"]
        with self.adapters.over(image.owners):
            modes["image"] = image.holding(self.embed_image(image.values))
        modes = _pointing_into(own_table, modes)
        for block in self.mode_blocks:
            modes = block(modes, own_table)
        tokens = reduce(add, map(_among_all_rows, modes.values()))
        for block in self.blocks:
            tokens = block(tokens, joint_table)
        scale, shift = last_table[image.rows].chunk(2, dim=1)
        normed = layer_norm(tokens.values[: len(scale)], self.final_eps)
        with self.adapters.over(image.owners):
            outputs = image.layout.gather(self.project(modulate(normed, shift, scale)))
        # Nothing is predicted for a reference's tokens.
        pairs = zip(outputs, branches, strict=True)
        return [F.pad(output, (0, 0, 0, len(branch.tokens) - len(output))) for output, branch in pairs]


def _tokens_by_mode(branches: list[Branch], group: SequenceGroup) -> dict[str, Tokens]:
    """This rank's tokens. The references are a batch of their own, of only those rows that have some."""
    noisy, noisy_ropes = [], []
    owners, references, reference_ropes = [], [], []
    for row, branch in enumerate(branches):
        condition = branch.condition
        assert isinstance(condition, Flux3Condition)
        count = len(branch.tokens)
        if condition.references is not None:
            count -= len(condition.references)
            owners.append(row)
            references.append(condition.references)
            reference_ropes.append(condition.image_rope[count:])
        noisy.append(branch.tokens[:count])
        noisy_ropes.append(condition.image_rope[:count])
    modes = {"image": Tokens.of(noisy, noisy_ropes, group), "text": Tokens.of_texts(branches, group)}
    if owners:
        tokens = Tokens.of(references, reference_ropes, group)
        tokens = replace(tokens, layout=replace(tokens.layout, batch_rows=tuple(owners)))
        modes["reference"] = replace(tokens, rows=_among_all_rows(tokens).layout.row_index(tokens.values.device))
    return modes


def _among_all_rows(tokens: Tokens) -> Tokens:
    """The same tokens, to attend together with the others of their rows."""
    layout = tokens.layout
    return replace(tokens, layout=replace(layout, rows=layout.batch_rows or layout.rows, batch_rows=None))
