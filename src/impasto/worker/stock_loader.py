"""Brings a stock pipeline's models to the device: with adapters, quantized, offloaded and compiled, as asked."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from impasto.accel.block_compiler import BlockCompiler
from impasto.accel.parking import Parked
from impasto.accel.quantization import quantize
from impasto.catalog.headers import Entry
from impasto.catalog.pipeline_files import is_denoiser
from impasto.config.stages import Stage
from impasto.errors import ConfigError
from impasto.models.loader import Loader, ModelLoad
from impasto.parallel.mesh import Mesh
from impasto.weights.files import RawTensor
from impasto.weights.layouts import Layout, by_endings, by_keys
from impasto.weights.placeholders import Piece, pieces_of
from impasto.weights.stored import whole
from impasto.worker.stock_components import load_model, model_classes
from impasto.worker.stock_files import Deferred, model_on_files, unknown_norms_error, weights_of

_READ_THEIR_FIRST_BLOCK = ("DiTTransformer2DModel", "Transformer2DModel")  # after the last, for its time embedding


def layers_of(module: nn.Module) -> list[nn.Module]:
    """The members of the module's outermost lists. A list in a list is never called, so its members count."""
    if not isinstance(module, nn.ModuleList):
        return [layer for child in module.children() for layer in layers_of(child)]
    return [layer for each in module for layer in (layers_of(each) if isinstance(each, nn.ModuleList) else [each])]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The blocks that a denoiser repeats: those that its class names, or else the layers that attend."""
    names = getattr(model, "_repeated_blocks", None) or ()
    if named := [module for module in model.modules() if type(module).__name__ in names]:
        return named
    parts = {
        layer: [type(part).__name__ for part in layer.modules()] for layer in layers_of(model) if layer is not None
    }
    return [layer for layer, kinds in parts.items() if any("Attention" in kind for kind in kinds[1:])]


class StockLoader(Loader):
    """The loader of a stock pipeline's models.

    A folder's models are read by their library, and a file's by Impasto. Either way one layer moves at a time.
    """

    def __init__(self, load: ModelLoad, compiler: BlockCompiler) -> None:
        super().__init__(load, Stage.DENOISE, Mesh(), compiler)
        self.compiler: BlockCompiler = compiler
        self._unmerged: dict[Tensor, Piece] = {}  # the weights that a library has read, and that have not moved yet
        self._has_blocks = False

    @torch.no_grad()
    def load_models(self) -> dict[str, Any]:
        """By component. The denoisers come first, since an adapter for another model nearly always shows there."""
        kinds = model_classes(self.checkpoint)
        order = sorted(kinds, key=lambda component: not is_denoiser(component))
        models = {component: self._load_model(component, kinds[component]) for component in order}
        self._load.startup_adapters.finish()
        if not self._has_blocks:
            if self.config.quantization:
                raise ConfigError(f"{self.checkpoint.pipeline} has no repeated blocks, so quantization cannot apply")
            self.compiler.enabled = False
        return models

    def _load_model(self, component: str, kind: Any) -> nn.Module:
        is_on_files = self._reads_itself(component)
        if is_on_files:
            model = model_on_files(self.checkpoint, component, kind, self.dtype)
        else:
            model = load_model(self.checkpoint, component, kind, self.dtype)
            self._name_weights(component, model)
        self._load.targets.note_stored(component, model)
        self._load.startup_adapters.place(component)
        if is_on_files:
            self._bring(component, model, partial(self._fill, may_pack=not self._quantizes(component)))
        else:
            self._load.targets.note_used(model)
            self.adapters.note_used(model)
            self._unmerged = {weight: vars(weight).pop("pieces")[0] for weight in model.parameters()}
            self._bring(component, model, self._move)
        return model.eval()

    def _quantizes(self, component: str) -> bool:
        return bool(self.config.quantization) and is_denoiser(component)

    def _reads_itself(self, component: str) -> bool:
        """Whether Impasto reads the weights: those of a file, and quantized ones that a flag must get at."""
        replacement = self.checkpoint.replaced.get(component)
        if replacement is not None and replacement.weights != replacement.folder:
            return True
        config = self.config
        changes_weights = config.lora_path or config.expects_loras or self._quantizes(component)
        is_needed = changes_weights or config.offloads or config.enable_sleep_mode
        return bool(is_needed and self.checkpoint.config(component).get("quantization_config"))

    def _name_weights(self, component: str, model: nn.Module) -> None:
        """Tells each weight which stored tensor it is, as a placeholder knows, so that adapters can find it."""
        names = {name: name for name, _ in model.named_parameters()}
        checkpoint = self.checkpoint

        @cache
        def layout() -> Layout:
            stored = weights_of(checkpoint, component)
            inner = {name: name.removeprefix("text_model.") for name in names}
            return by_endings(inner, stored) | by_keys(names, stored)

        def as_stored(name: str) -> Tensor:
            if name not in layout():
                raise unknown_norms_error(name)
            weight = layout()[name].weight
            return weight.read(whole(weight.shape))

        file = checkpoint.weight_files(component)[0]
        for name, weight in model.named_parameters():
            shape = tuple(weight.shape)
            stored = Deferred(RawTensor(file, name, Entry("", shape, 0)), shape, partial(as_stored, name))
            vars(weight)["pieces"] = (Piece(stored, name, shape, whole(shape), component),)

    def _bring(self, component: str, model: nn.Module, load: Callable[[nn.Module], None]) -> None:
        """Has `load` bring each layer to the device, and then the rest."""
        blocks = blocks_of(model) if is_denoiser(component) else []
        self._has_blocks |= bool(blocks)
        is_encoder = isinstance(model, transformers.PreTrainedModel) and component != "safety_checker"
        offload = self.offload if is_denoiser(component) or is_encoder else None
        uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
        layers = [layer for layer in dict.fromkeys(layers_of(model)) if layer is not None]
        parked: list[Parked] = []
        waiting = set(blocks)
        for layer in layers:
            is_tied = any(uses[weight] > 1 for weight in layer.parameters())
            is_read_from_outside = layer is layers[0] and type(model).__name__ in _READ_THEIR_FIRST_BLOCK
            load(layer)
            self._quantize(waiting.intersection(layer.modules()))
            waiting.difference_update(layer.modules())
            if offload is not None and not (is_tied or is_read_from_outside):
                offload.add(layer, parked)
        if any(map(pieces_of, model.parameters())):
            load(model)
        else:
            self._move_around(model, set(layers))
        self._quantize(waiting)
        for block in blocks if self.compiler.enabled else ():
            self.compiler.attach(block)

    def _quantize(self, blocks: Collection[nn.Module]) -> None:
        for block in blocks if self.config.quantization else ():
            quantize(block, str(self.config.quantization), self.device, self.dtype)

    def _move(self, module: nn.Module) -> None:
        module.to(self.device)
        self._merge(module.parameters())

    def _move_around(self, module: nn.Module, layers: Collection[nn.Module]) -> None:
        """Moves all but these layers, whose weights may be off the device by now."""
        if module in layers:
            return
        if not any(part in layers for part in module.modules()):
            self._move(module)
            return
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.to(self.device)
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(self.device))
        self._merge(module.parameters(recurse=False))
        for child in module.children():
            self._move_around(child, layers)

    def _merge(self, weights: Iterable[Tensor]) -> None:
        """Adds the start-up adapters to weights that have just moved."""
        may_be_parked = self.config.offloads or self.config.enable_sleep_mode
        for weight in weights:
            if (piece := self._unmerged.pop(weight, None)) is None:
                continue
            if may_be_parked and self.device.type == "cpu":  # the memory of a mapped file cannot be freed
                weight.data = weight.data.clone()
            self._load.startup_adapters.merge(piece, weight.data)
