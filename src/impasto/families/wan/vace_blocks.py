"""VACE's transformer: Wan's, beside a stream of control tokens whose blocks each add a hint to the video's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from impasto.models.family import Branch
from impasto.models.layers import PatchLinear
from impasto.models.loader import Loader
from impasto.models.tokens import Tokens
from impasto.models.wan_blocks import Block, Context, Transformer, WanCondition


@dataclass(frozen=True, kw_only=True)
class VaceCondition(WanCondition):
    control: Tensor  # (video tokens, channels)
    scales: Tensor  # one for each control block; as numbers, each list would need a CUDA graph of its own


def _with_hint(project: nn.Module, video: Tensor, control: Tensor, scales: Tensor) -> Tensor:
    return video + project(control) * scales[:, None]


class ControlBlock(nn.Module):
    """A block of the control stream, and the layer that makes a hint of its result."""

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.block = Block(stock, loader)
        self.project = stock.proj_out
        self.regions = loader.attention.regions

    def forward(
        self, video: Tokens, control: Tokens, scales: Tensor, contexts: list[Context], modulation: Tensor
    ) -> tuple[Tokens, Tokens]:
        """Both streams after this block. `scales` has one for each token."""
        control = self.block(control, contexts, modulation)
        hinted = self.regions.run(_with_hint, self.project, video.values, control.values, scales, owners=video.owners)
        return video.holding(hinted), control


class VaceTransformer(Transformer):
    """Each control block runs just when its hint is due, so one hint is held at a time where stock holds all.

    The two streams are cut alike among the ranks, so a hint needs no exchange.
    """

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__(stock, loader)
        self.embed_control = nn.Sequential(PatchLinear(stock.vace_patch_embedding), stock.vace_blocks[0].proj_in)
        # One list, in the order in which they run, since offloading fetches the next in its list.
        in_turn = zip(sorted(set(stock.config.vace_layers)), stock.vace_blocks, strict=True)
        for earlier, (layer, block) in enumerate(in_turn):
            self.blocks.insert(earlier + layer + 1, ControlBlock(block, loader))

    def through_blocks(
        self, branches: list[Branch], video: Tokens, contexts: list[Context], modulation: Tensor
    ) -> Tokens:
        conditions: list[Any] = [branch.condition for branch in branches]
        with self.adapters.over(video.owners):
            embedded = self.embed_control(video.layout.take([each.control for each in conditions]))
        control = video.holding(embedded + video.values)
        scales = iter(torch.stack([each.scales for each in conditions], dim=1))  # for each block, one for each row
        for block in self.blocks:
            if isinstance(block, ControlBlock):
                video, control = block(video, control, next(scales)[video.rows], contexts, modulation)
            else:
                video = block(video, contexts, modulation)
        return video
