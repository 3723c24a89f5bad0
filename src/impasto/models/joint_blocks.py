"""The blocks of the transformers that attend over image and text together, as FLUX's, Qwen-Image's and SD3's do."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from impasto.models.family import Branch
from impasto.models.layers import AttentionInputs, GeluLinear, clip_float16, gelu_mlp, layer_norm, modulate, swiglu
from impasto.models.loader import Loader
from impasto.models.modulation import Modulation, TimeEmbedding
from impasto.models.plain_block import PlainBlock
from impasto.models.residuals import NO_RESIDUALS, Steer
from impasto.models.tokens import Tokens
from impasto.parallel.attention import QueryKeyValue, Source
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tensor import TensorSplit, unfuse

MlpBuilder = Callable[[TensorSplit, Any], nn.Module]

# The columns of a modulation table. Each shift is followed by its scale.
_ATTENTION_SHIFT = 0
_ATTENTION_GATE = 2
_MLP_SHIFT = 3
_MLP_GATE = 5


def gated_features(split: TensorSplit, stock: Any) -> nn.Module:
    """A gated MLP up to its hidden features, where the stock one has the gate and the value in one layer."""
    return swiglu(split, *unfuse(stock.linear_in, [stock.linear_out.in_features] * 2))


class Stream(nn.Module):
    """One stream's weights in a block. `table[row]` has a shift, a scale and a gate for attention, then for the MLP."""

    def __init__(self, inputs: AttentionInputs, out: Any = None, mlp: Any = None) -> None:
        super().__init__()
        self.inputs = inputs
        self.out = out
        self.mlp = mlp
        self.eps = 1e-6  # of its layer norms

    @classmethod
    def of_image(cls, split: TensorSplit, attn: Any, mlp: nn.Module | None) -> "Stream":
        head_size = attn.inner_dim // attn.heads
        inputs = AttentionInputs(split, head_size, [attn.to_q, attn.to_k, attn.to_v], [attn.norm_q, attn.norm_k])
        return cls(inputs, split.rows(attn.to_out[0], head_size), mlp)

    @classmethod
    def of_text(cls, split: TensorSplit, attn: Any, mlp: nn.Module | None) -> "Stream":
        """The text's stream. With no MLP, it only feeds the attention."""
        head_size = attn.inner_dim // attn.heads
        projections = [attn.add_q_proj, attn.add_k_proj, attn.add_v_proj]
        inputs = AttentionInputs(split, head_size, projections, [attn.norm_added_q, attn.norm_added_k])
        return cls(inputs) if mlp is None else cls(inputs, split.rows(attn.to_add_out, head_size), mlp)

    def source(self, tokens: Tokens, table: Tensor) -> Source:
        """Its part in the block's attention."""
        return Source(Stream.before_attention, (self, tokens.values, table, tokens.rows, tokens.rope), tokens.layout)

    def before_attention(self, tokens: Tensor, table: Tensor, rows: Tensor, rope: Tensor | None) -> QueryKeyValue:
        return self.inputs(self._modulated(tokens, table, rows, _ATTENTION_SHIFT), rope)

    def after_attention(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        tokens = tokens + table[rows, _ATTENTION_GATE] * self.out(attended)
        if self.mlp is not None:
            tokens = tokens + table[rows, _MLP_GATE] * self.mlp(self._modulated(tokens, table, rows, _MLP_SHIFT))
        return clip_float16(tokens)

    def _modulated(self, tokens: Tensor, table: Tensor, rows: Tensor, column: int) -> Tensor:
        return modulate(layer_norm(tokens, self.eps), table[rows, column], table[rows, column + 1])


class DoubleBlock(nn.Module):
    """A block in which image and text have their own weights. The two streams share compiled code."""

    def __init__(self, loader: Loader, image: Stream, text: Stream, modulations: tuple[nn.Module, nn.Module]) -> None:
        super().__init__()
        self.image = image
        self.text = text
        self.modulations: tuple[nn.Module, ...] = modulations  # which the transformer takes over
        self.attention = loader.attention

    @classmethod
    def like_flux(
        cls, loader: Loader, stock: Any, mlp: MlpBuilder = gelu_mlp, shared: tuple[nn.Module, nn.Module] | None = None
    ) -> "DoubleBlock":
        """`shared` are the image's and the text's modulation, where all blocks have the same."""
        split = loader.split
        image = Stream.of_image(split, stock.attn, mlp(split, stock.ff))
        text = Stream.of_text(split, stock.attn, mlp(split, stock.ff_context))
        return cls(loader, image, text, shared or (stock.norm1.linear, stock.norm1_context.linear))

    def forward(self, image: Tokens, text: Tokens, image_table: Tensor, text_table: Tensor) -> tuple[Tokens, Tokens]:
        return self.attend(image, text, image_table.unflatten(1, (6, -1)), text_table.unflatten(1, (6, -1)))

    def attend(
        self, image: Tokens, text: Tokens, image_table: Tensor, text_table: Tensor, residual: Tensor | None = None
    ) -> tuple[Tokens, Tokens]:
        """Both streams after the block. The image's results are added to `residual`, by default the image."""
        residual = image.values if residual is None else residual
        sources = self.image.source(image, image_table), self.text.source(text, text_table)
        image_attended, text_attended = self.attention(self.image.inputs.heads, *sources)
        after = Stream.after_attention
        run = self.attention.regions.run
        image = image.holding(
            run(after, self.image, residual, image_attended, image_table, image.rows, owners=image.owners)
        )
        if self.text.out is not None:
            text = text.holding(
                run(after, self.text, text.values, text_attended, text_table, text.rows, owners=text.owners)
            )
        return image, text


class SingleStream(Stream):
    """A stream whose attention and MLP read the same input, and share their output layer and their gate."""

    def after_attention(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        hidden = self.mlp(self._modulated(tokens, table, rows, _ATTENTION_SHIFT))
        return clip_float16(tokens + table[rows, _ATTENTION_GATE] * self.out(attended, hidden))


class SingleStreamBlock(PlainBlock):
    """A block of one `SingleStream`. `table[row]` has a shift, a scale and a gate."""

    def forward(self, tokens: Tokens, table: Tensor) -> Tokens:
        return super().forward(tokens, table.unflatten(1, (3, -1)))


class SingleBlock(SingleStreamBlock):
    """A block that runs image and text as one stream."""

    def __init__(
        self, loader: Loader, attn: Any, qkv: list[nn.Linear], hidden: nn.Module, out: nn.Linear, modulation: nn.Module
    ) -> None:
        inputs = AttentionInputs(loader.split, attn.head_dim, qkv, [attn.norm_q, attn.norm_k])
        stream = SingleStream(inputs, loader.split.paired_rows(out, attn.inner_dim, attn.head_dim), hidden)
        super().__init__(stream, loader.attention)
        self.modulations: tuple[nn.Module, ...] = (modulation,)  # which the transformer takes over

    @classmethod
    def like_flux(cls, loader: Loader, stock: Any, hidden: nn.Module | None = None) -> "SingleBlock":
        attn = stock.attn
        hidden = hidden or GeluLinear(loader.split.columns(stock.proj_mlp))
        return cls(loader, attn, [attn.to_q, attn.to_k, attn.to_v], hidden, stock.proj_out, stock.norm.linear)


def modulation_of(
    loader: Loader, timing: Any, blocks: list[nn.Module], last: list[nn.Module], by_time_alone: bool
) -> Modulation:
    """Takes over the blocks' modulation layers. `timing` is the stock module that embeds the time."""
    layers = [layer for block in blocks for layer in vars(block).pop("modulations")]
    embed_time = TimeEmbedding(timing.time_proj, timing.timestep_embedder, loader.dtype)
    return Modulation(embed_time, nn.SiLU(), [*layers, *last], by_time_alone)


class JointTransformer(nn.Module):
    """A transformer of double blocks, then any single ones. `timing` is the stock module that embeds the time."""

    steer: Steer | None = None  # a ControlNet

    def __init__(
        self,
        loader: Loader,
        stock: Any,
        timing: Any,
        embed_image: nn.Module,
        blocks: list[DoubleBlock],
        single_blocks: list[SingleBlock],
        by_time_alone: bool = False,
    ) -> None:
        super().__init__()
        self.time_features = timing.time_proj
        self.modulation = modulation_of(
            loader, timing, [*blocks, *single_blocks], [stock.norm_out.linear], by_time_alone
        )
        self.embed_image = embed_image
        self.blocks = nn.ModuleList(blocks)
        self.single_blocks = nn.ModuleList(single_blocks)
        self.final_eps = stock.norm_out.norm.eps
        self.project = stock.proj_out
        self.adapters = loader.attention.regions.adapters

    @classmethod
    def like_flux(cls, loader: Loader, stock: Any, timing: Any) -> "JointTransformer":
        blocks = [DoubleBlock.like_flux(loader, block) for block in stock.transformer_blocks]
        single_blocks = [SingleBlock.like_flux(loader, block) for block in stock.single_transformer_blocks]
        return cls(loader, stock, timing, stock.x_embedder, blocks, single_blocks)

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        image = self.embedded(branches, group)
        text = Tokens.of_texts(branches, group)
        tables = self.modulation.tables([branch.modulation for branch in branches])
        values = self.through_blocks(image, text, tables, branches)
        scale, shift = next(tables)[image.rows].chunk(2, dim=1)
        with self.adapters.over(image.owners):
            return image.layout.gather(self.project(modulate(layer_norm(values, self.final_eps), shift, scale)))

    def embedded(self, branches: list[Branch], group: SequenceGroup) -> Tokens:
        image = Tokens.of_images(branches, group)
        with self.adapters.over(image.owners):
            return image.holding(self.embed_image(image.values))

    def through_blocks(self, image: Tokens, text: Tokens, tables: Iterator[Tensor], branches: list[Branch]) -> Tensor:
        residuals = self.steer(branches, image) if self.steer else NO_RESIDUALS
        for index, block in enumerate(self.blocks):
            image, text = block(image, text, next(tables), next(tables))
            image = residuals.added_to(image, index)
        if not self.single_blocks:
            return image.values
        both = image + text
        for index, block in enumerate(self.single_blocks, start=len(self.blocks)):
            both = residuals.added_to(block(both, next(tables)), index)
        return both.values[: len(image.values)]
