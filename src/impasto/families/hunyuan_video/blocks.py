"""HunyuanVideo 1.5's transformer: FLUX's double blocks, after a small one that refines the prompt in every step."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.models.family import Branch, Condition
from impasto.models.joint_blocks import DoubleBlock, JointTransformer, Stream
from impasto.models.layers import AttentionInputs, PatchLinear, gelu_mlp
from impasto.models.loader import Loader
from impasto.models.modulation import TimeEmbedding
from impasto.parallel.attention import Keys
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tokens import TokenLayout


@dataclass(frozen=True, kw_only=True)
class HunyuanCondition(Condition):
    """A condition whose `text` has only what is the same in every step: the picture's tokens, and the quotations'."""

    prompt: Tensor  # (tokens, width), before the refiner
    summary: Tensor  # (width,): the prompt's mean, embedded
    marker: Tensor  # (width,): added to the refined prompt, to tell it from the other tokens

    @property
    def token_count(self) -> int:
        return super().token_count + len(self.prompt)


class RefinerBlock(nn.Module):
    """Self-attention and an MLP, each gated by the time."""

    def __init__(self, loader: Loader, stock: Any) -> None:
        super().__init__()
        split = loader.split
        attn = stock.attn
        head_size = attn.inner_dim // attn.heads
        self.gates = split.gathered(stock.norm_out.linear)
        self.attention_norm = stock.norm1
        self.inputs = AttentionInputs(split, head_size, [attn.to_q, attn.to_k, attn.to_v], [None, None])
        self.out = split.rows(attn.to_out[0], head_size)
        self.mlp_norm = stock.norm2
        self.mlp = nn.Sequential(split.columns(stock.ff.net[0].proj), nn.SiLU(), split.rows(stock.ff.net[2]))
        self.attention = loader.attention

    def forward(self, tokens: Tensor, layout: TokenLayout, time: Tensor) -> Tensor:
        adapters = self.attention.regions.adapters
        with adapters.over([(row, 1) for row in layout.rows]):
            gates = self.gates(F.silu(time))
        attention_gate, mlp_gate = gates[layout.derived(layout.row_index, tokens.device)].chunk(2, dim=1)
        with adapters.over(layout.owners):
            query, key, value = self.inputs(self.attention_norm(tokens), None)
            attended = self.attention.cross(query, layout, Keys(torch.stack([key, value], dim=1), layout.local_counts))
            tokens = tokens + self.out(attended) * attention_gate
            return tokens + self.mlp(self.mlp_norm(tokens)) * mlp_gate


class Refiner(nn.Module):
    """The token refiner. A prompt is short beside a clip, so each rank refines all of it."""

    def __init__(self, loader: Loader, stock: Any) -> None:
        super().__init__()
        timing = stock.time_text_embed
        self.embed_time = TimeEmbedding(timing.time_proj, timing.timestep_embedder, loader.dtype)
        self.blocks = nn.ModuleList(RefinerBlock(loader, block) for block in stock.token_refiner.refiner_blocks)
        self.adapters = loader.attention.regions.adapters

    def forward(self, conditions: list[HunyuanCondition], times: Tensor) -> list[Tensor]:
        """Each condition's prompt, ready for the blocks."""
        prompts = [condition.prompt for condition in conditions]
        layout = TokenLayout.of(prompts, SequenceGroup())
        with self.adapters.over([(row, 1) for row in layout.rows]):
            time = self.embed_time(times) + torch.stack([condition.summary for condition in conditions])
        tokens = torch.cat(prompts)
        for block in self.blocks:
            tokens = block(tokens, layout, time)
        return [own + each.marker for own, each in zip(tokens.split(layout.local_counts), conditions, strict=True)]


class MeanFlowEmbedding(nn.Module):
    """The embedding of each step's start and end, which come as (steps, 2)."""

    def __init__(self, start: nn.Module, end: nn.Module) -> None:
        super().__init__()
        self.start = start
        self.end = end

    def forward(self, times: Tensor) -> Tensor:
        return self.start(times[:, 0]) + self.end(times[:, 1])


def _block(loader: Loader, stock: Any, is_last: bool) -> DoubleBlock:
    split = loader.split
    video = Stream.of_image(split, stock.attn, gelu_mlp(split, stock.ff))
    text_mlp = None if is_last else gelu_mlp(split, stock.ff_context)  # nothing reads the last block's text
    text = Stream.of_text(split, stock.attn, text_mlp)
    return DoubleBlock(loader, video, text, (stock.norm1.linear, stock.norm1_context.linear))


class Transformer(JointTransformer):
    """The refiner and the double blocks, over a batch of packed rows. A token is one latent."""

    def __init__(self, loader: Loader, stock: Any) -> None:
        timing = stock.time_embed
        blocks = [_block(loader, block, block is stock.transformer_blocks[-1]) for block in stock.transformer_blocks]
        super().__init__(loader, stock, timing, PatchLinear(stock.x_embedder.proj), blocks, [], by_time_alone=True)
        self.refiner = Refiner(loader, stock.context_embedder)
        if timing.use_meanflow:
            end = TimeEmbedding(timing.time_proj_r, timing.timestep_embedder_r, loader.dtype)
            self.modulation.embed_time = MeanFlowEmbedding(self.modulation.embed_time, end)

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        prompts = self.refiner([each.condition for each in branches], torch.stack([each.time for each in branches]))
        refined = [
            replace(branch, condition=replace(branch.condition, text=torch.cat([branch.condition.text, prompt])))
            for branch, prompt in zip(branches, prompts, strict=True)
        ]
        return super().forward(refined, group)
