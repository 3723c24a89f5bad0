"""The ControlNet of a joint transformer: a few blocks like its own, with embeddings of their own."""

from math import ceil
from typing import Any

from torch import Tensor, nn

from impasto.models.control import Projection
from impasto.models.family import Branch
from impasto.models.joint_blocks import DoubleBlock, SingleBlock, modulation_of
from impasto.models.loader import Loader
from impasto.models.residuals import ControlledRows, Residuals
from impasto.models.tokens import Tokens


class _Double(nn.Module):
    """A double block, and the layer that makes a residual of its picture."""

    def __init__(self, block: DoubleBlock, project: Projection) -> None:
        super().__init__()
        self.block = block
        self.project = project

    def forward(self, image: Tokens, text: Tokens, *tables: Tensor) -> tuple[Tokens, Tokens, Tensor]:
        image, text = self.block(image, text, *tables)
        return image, text, self.project(image.values)


class _Single(nn.Module):
    """The same for a single block, whose first tokens are the picture's."""

    def __init__(self, block: SingleBlock, project: Projection) -> None:
        super().__init__()
        self.block = block
        self.project = project

    def forward(self, both: Tokens, table: Tensor, image_tokens: int) -> tuple[Tokens, Tensor]:
        both = self.block(both, table)
        return both, self.project(both.values[:image_tokens])


class JointControlNet(nn.Module):
    """It reads the positive prompt alone, as in stock, so a job's branches share its result."""

    def __init__(
        self,
        loader: Loader,
        stock: Any,
        embed_image: nn.Module,
        blocks: list[DoubleBlock],
        single_blocks: list[SingleBlock],
        transformer: Any,
    ) -> None:
        super().__init__()
        regions = loader.attention.regions
        by_time_alone = transformer.modulation.by_time_alone
        self.modulation = modulation_of(loader, stock.time_text_embed, [*blocks, *single_blocks], [], by_time_alone)
        self.embed_image = embed_image
        self.embed_control = stock.controlnet_x_embedder
        self.blocks = nn.ModuleList(
            _Double(block, Projection(stock.controlnet_blocks[index], regions)) for index, block in enumerate(blocks)
        )
        self.single_blocks = nn.ModuleList(
            _Single(block, Projection(stock.controlnet_single_blocks[index], regions))
            for index, block in enumerate(single_blocks)
        )
        # For each of the transformer's blocks, the one here whose residual it gets.
        doubles = len(transformer.blocks)
        self._sources = _spread(range(len(blocks)), range(doubles)) | _spread(
            range(len(blocks), len(blocks) + len(single_blocks)),
            range(doubles, doubles + len(transformer.single_blocks)),
        )

    def forward(self, branches: list[Branch], embedded: Tokens) -> Residuals:
        """`embedded` is the transformer's image stream, of which this takes only the layout and the positions."""
        chosen = ControlledRows(branches, embedded.layout, once_per_job=True)
        controls: list[Any] = chosen.controls
        image = chosen.of(embedded)
        noisy = image.layout.take([branches[row].tokens for row in chosen.rows])
        pictures = image.layout.take([each.picture for each in controls])
        image = image.holding(self.embed_image(noisy) + self.embed_control(pictures))
        text = Tokens.of([each.text for each in controls], [each.text_rope for each in controls], image.layout.group)
        tables = self.modulation.tables([each.modulation for each in controls])
        outputs = []
        for block in self.blocks:
            image, text, output = block(image, text, next(tables), next(tables))
            outputs.append(output)
        if self.single_blocks:
            both = image + text
            for block in self.single_blocks:
                both, output = block(both, next(tables), len(image.values))
                outputs.append(output)
        by_block = {block: outputs[source] for block, source in self._sources.items()}
        return chosen.residuals(by_block, image.layout, embedded.layout)


def _spread(sources: range, blocks: range) -> dict[int, int]:
    """The source of each block, where each source serves a run of them."""
    if not sources:
        return {}
    run = ceil(len(blocks) / len(sources))
    return {block: sources[index // run] for index, block in enumerate(blocks)}
