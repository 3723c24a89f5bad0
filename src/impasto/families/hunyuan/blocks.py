"""The language model's layers. They run a request's prefix once, and in each step its picture's tokens alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from impasto.families.hunyuan.stored import of_layer
from impasto.models.layers import GroupedInputs, swiglu
from impasto.models.loader import Loader
from impasto.models.rope import rotate
from impasto.parallel.attention import QueryKeyValue
from impasto.parallel.experts import Experts
from impasto.parallel.tensor import TensorSplit, fuse, unfuse

# From a layer's index, its weights and its tokens' values, to the result of its attention.
Attend = Callable[[int, "Layers", Tensor], Tensor]


def _projections(fused: nn.Linear, config: dict[str, Any]) -> list[nn.Linear]:
    """The query, key and value layers. Each key head is stored with its queries before it and its value after."""
    size = config["attention_head_dim"]
    groups = config["num_key_value_heads"]
    parts = unfuse(fused, [config["num_attention_heads"] // groups * size, size, size] * groups)
    return [fuse([(part, range(len(part.weight))) for part in parts[at::3]]) for at in range(3)]


def _gate_value_output(mlp: Any) -> tuple[nn.Linear, nn.Linear, nn.Linear]:
    value, gate = unfuse(mlp.gate_and_up_proj, [mlp.down_proj.in_features] * 2)  # in this order, despite the name
    return gate, value, mlp.down_proj


class Layers(nn.Module):
    """A block's weights, but for its routed experts."""

    def __init__(self, stored: Any, config: dict[str, Any], index: int, split: TensorSplit) -> None:
        super().__init__()
        attn = stored.self_attn
        head_size = config["attention_head_dim"]
        norms = [attn.query_layernorm, attn.key_layernorm]
        self.inputs = GroupedInputs(split, head_size, _projections(attn.qkv_proj, config), norms)
        self.out = split.rows(attn.o_proj, unit=head_size)
        gate, value, output = _gate_value_output(stored.mlp.shared_mlp)
        self.shared_expert = nn.Sequential(swiglu(split, gate, value), split.rows(output))
        self.router = stored.mlp.gate.wg
        self.choices = of_layer(config["moe_topk"], index)
        self.attention_norm = stored.input_layernorm
        self.mlp_norm = stored.post_attention_layernorm

    def before_attention(self, tokens: Tensor, rope: Tensor) -> QueryKeyValue:
        inputs = self.inputs
        query, key, value = inputs.projected(self.attention_norm(tokens))
        query = rotate(query, rope, halves=True)
        key = rotate(key, rope, halves=True)
        return inputs.query_norm(query), inputs.key_norm(key), value  # the norms follow the rotation

    def after_attention(self, tokens: Tensor, attended: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """All but the routed experts' part; and their input, with each token's choices and weights."""
        tokens = tokens + self.out(attended)
        normed = self.mlp_norm(tokens)
        scores, choices = self.router(normed.float()).topk(self.choices)
        return tokens + self.shared_expert(normed), normed, choices, scores.softmax(1)


class Block(nn.Module):
    """One layer: attention, a shared expert and routed experts."""

    def __init__(self, stored: Any, config: dict[str, Any], index: int, loader: Loader) -> None:
        super().__init__()
        self.index = index
        self.regions = loader.attention.regions
        self.layers = Layers(stored, config, index, loader.split)
        self.experts = Experts([_gate_value_output(expert) for expert in stored.mlp.experts], loader.mesh)

    def forward(self, tokens: Tensor, attend: Attend, everywhere: bool) -> Tensor:
        attended = attend(self.index, self.layers, tokens)
        tokens, *routed = self.regions.run(Layers.after_attention, self.layers, tokens, attended)
        return tokens + self.experts(*routed, everywhere=everywhere)


class Transformer(nn.Module):
    """The stack of layers. Its caller says how they attend."""

    def __init__(self, stored: Any, config: dict[str, Any], loader: Loader) -> None:
        super().__init__()
        blocks = [Block(layer, config, index, loader) for index, layer in enumerate(stored.layers)]
        self.blocks = nn.ModuleList(blocks)
        self.regions = loader.attention.regions
        self.key_heads = blocks[0].layers.inputs.heads.keys
        self.head_size: int = config["attention_head_dim"]
        self.theta: float = config["rope_theta"]

    def forward(self, tokens: Tensor, attend: Attend, everywhere: bool = False) -> Tensor:
        """The tokens after every layer. `everywhere` says that all ranks bring the same tokens."""
        for block in self.blocks:
            tokens = block(tokens, attend, everywhere)
        return tokens

    def rope_at(self, positions: Tensor) -> Tensor:
        """The rotary table for each token's row and column, which take the frequencies in turn."""
        frequencies = self.theta ** -(torch.arange(0, self.head_size, 2, device=positions.device) / self.head_size)
        angles = positions.repeat(1, self.head_size // 4) * frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1)
