"""Z-Image with a ControlNet, which borrows the transformer's embeddings of the text, the time and the picture."""

from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.catalog.checkpoint import CONTROLNET
from impasto.families.z_image.control_settings import BY_MAIN_BLOCKS
from impasto.families.z_image.stages import PATCH, ZImageDenoiser, ZImageEncoder, block_of, filled
from impasto.models.control import ControlDenoiser, ControlEncoder, ControlInputs, Projection, stock_controlnet
from impasto.models.family import Branch, Encoded, Stages, State
from impasto.models.joint import ImageDecoder
from impasto.models.loader import Loader
from impasto.models.lumina_blocks import ScalesAndGates, to_patches
from impasto.models.modulation import Modulation
from impasto.models.residuals import ControlledRows, Residuals
from impasto.models.tokens import Tokens

# A saved pipeline's ControlNet has copies of these parts of the transformer. Stock replaces them as it loads.
_SHARED = r"(t_embedder|all_x_embedder|cap_embedder|noise_refiner|context_refiner)\..+|(x|cap)_pad_token"
_UNTRAINED_REFINER = r"control_noise_refiner\..+"  # which version 2.0 stores, and never runs


class _ControlBlock(nn.Module):
    """A block, with the layers that join it to the transformer if it has any."""

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        regions = loader.attention.regions
        self.before = Projection(stock.before_proj, regions) if hasattr(stock, "before_proj") else None
        self.block = block_of(stock, loader.split, loader.attention)
        self.after = Projection(stock.after_proj, regions) if hasattr(stock, "after_proj") else None

    def forward(self, control: Tokens, noisy: Tensor, table: Tensor, is_read: bool) -> tuple[Tokens, Tensor | None]:
        """The control stream after the block, and its residual if that `is_read`."""
        if self.before is not None:
            control = control.holding(self.before(control.values) + noisy)
        control = self.block(control, table)
        return control, self.after(control.values) if self.after is not None and is_read else None


def _through(
    blocks: nn.ModuleList, tables: Sequence[Tensor], control: Tokens, noisy: Tokens, places: Sequence[int]
) -> tuple[Tokens, dict[int, Tensor]]:
    """The control stream after the blocks, and the residuals of the first ones by the places that they go to."""
    residuals = {}
    for index, (block, table) in enumerate(zip(blocks, tables, strict=True)):
        control, residual = block(control, noisy.values, table, index < len(places))
        if residual is not None:
            residuals[places[index]] = residual
    return control, residuals


class ControlNet(nn.Module):
    """The control picture is refined, and then runs through its own blocks with the caption."""

    def __init__(self, stock: Any, loader: Loader, transformer: Any) -> None:
        super().__init__()
        config = stock.config
        own_refiner = list(stock.control_noise_refiner or ())
        self.embed_control = stock.control_all_x_embedder[PATCH]
        self.refiner = nn.ModuleList(_ControlBlock(block, loader) for block in own_refiner)
        self.blocks = nn.ModuleList(_ControlBlock(block, loader) for block in stock.control_layers)
        tables = [
            nn.Sequential(each.adaLN_modulation, ScalesAndGates()) for each in (*own_refiner, *stock.control_layers)
        ]
        self.modulation = Modulation(nn.Identity(), nn.Identity(), tables)  # the denoiser gives it the time's embedding
        self._design = config.add_control_noise_refiner
        self._places = config.control_layers_places
        self._refiner_places = config.control_refiner_layers_places if self._design else []
        self._transformer: Callable[[], Any] = lambda: transformer  # not a part of this module, to load or to shard

    def forward(self, branches: list[Branch], embedded: Tokens, refined: Tokens, text: Tokens) -> Residuals:
        """It takes the transformer's image stream from before and after its refiner, and its text stream."""
        transformer = self._transformer()
        chosen = ControlledRows(branches, embedded.layout)
        tables = list(self.modulation.tables([each.modulation for each in chosen.controls]))
        refiner_tables = tables[: len(self.refiner)]
        block_tables = tables[len(self.refiner) :]
        noisy = chosen.of(embedded)
        pictures = [filled(self.embed_control(each.picture), transformer.filler) for each in chosen.controls]
        control = noisy.holding(noisy.layout.take(pictures))
        first = (self.blocks, block_tables) if self._design == BY_MAIN_BLOCKS else (self.refiner, refiner_tables)
        control, early = _through(*first, control, noisy, self._refiner_places)

        if self._design is None:
            noisy = chosen.of(refined)
        else:  # from version 2.0 on, it runs the transformer's refiner again, and steers that
            own_rows = [branches[row] for row in chosen.rows]
            steering = ControlledRows(own_rows, noisy.layout).residuals(early, noisy.layout, noisy.layout)
            shared_tables = transformer.modulation.tables([branch.modulation for branch in own_rows])
            for index, block in enumerate(transformer.refiner):
                noisy = steering.added_to(block(noisy, next(shared_tables)), index)

        caption = chosen.of(text)
        control, residuals = _through(self.blocks, block_tables, control + caption, noisy + caption, self._places)
        return chosen.residuals(residuals, control.layout, embedded.layout + text.layout)


class ZImageControlEncoder(ControlEncoder, ZImageEncoder):
    """The encoder, with the control picture."""


class ZImageControlDenoiser(ControlDenoiser, ZImageDenoiser):
    samples_control = False

    def __init__(self, loader: Loader) -> None:
        unneeded = [_SHARED]
        if loader.checkpoint.config(CONTROLNET).get("add_control_noise_refiner") == BY_MAIN_BLOCKS:
            unneeded.append(_UNTRAINED_REFINER)
        stock = stock_controlnet(loader, diffusers.ZImageControlNetModel, diffusers.ZImageTransformer2DModel, unneeded)
        super().__init__(loader)
        transformer: Any = self.networks[0]
        self.control_channels = stock.config.control_in_dim
        self.attach(loader, ControlNet(stock, loader, transformer))
        self.controlnet.modulation.embed_time = transformer.modulation.embed_time

    def control_inputs(self, state: State[Any], encoded: Encoded, latents: Tensor) -> ControlInputs:
        """From version 2.0 on there are channels for a mask and a masked picture too, which stay zero."""
        return ControlInputs(to_patches(F.pad(latents, (0, 0, 0, 0, 0, self.control_channels - self.channels))))


ZImageControl = Stages(ZImageControlEncoder, ZImageControlDenoiser, ImageDecoder)
