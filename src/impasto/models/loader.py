"""What a stage needs to build itself on one rank."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from transformers.initialization import no_init_weights

from impasto.accel.compiler import Compiler
from impasto.accel.linear import use_own_linears
from impasto.accel.offload import Offload
from impasto.accel.parking import Parked
from impasto.accel.quantization import quantize
from impasto.accel.regions import Regions
from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.errors import CheckpointError, one_line
from impasto.models.adapters import Adapters, AdapterTargets, StartupAdapters
from impasto.models.config_keys import build_model, build_scheduler, config_path, require, with_defaults
from impasto.models.modulation import Modulation
from impasto.models.packed_layers import is_packable, pack
from impasto.parallel.attention import Attention
from impasto.parallel.hsdp import load_sharded
from impasto.parallel.mesh import Mesh
from impasto.parallel.tensor import TensorSplit
from impasto.weights.format_log import FormatLog
from impasto.weights.formats import stored_weights
from impasto.weights.matching import Naming, spare_parts
from impasto.weights.placeholders import pieces_of
from impasto.weights.reader import attach, fill

Module = TypeVar("Module", bound=nn.Module)
_NONE: Mapping[str, str] = {}


@contextmanager
def _without_weights() -> Iterator[None]:
    with init_empty_weights(include_buffers=False), no_init_weights():
        yield


def _layers_of(module: nn.Module) -> list[nn.Module]:
    """The members of the module's outermost lists."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in _layers_of(child)]


def _unsplit_width(layer: nn.Linear) -> int:
    """A bound on the features of a layer that is not loaded yet, which is the same for all its shards."""
    shapes = {piece.key: piece.shape for piece in pieces_of(layer.weight)}.values()
    return max(1, sum(shape[0] for shape in shapes), *(shape[1] for shape in shapes))


class ModelLoad:
    """What the loaders of one rank's stages have in common."""

    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        device: torch.device,
        dtype: torch.dtype,
        keep_16_bits: bool = False,
        is_first_rank: bool = True,
        shared_folder: Path | None = None,
    ) -> None:
        """With `keep_16_bits`, matrices that are stored in 16 bits stay so in a float32 model.

        Through `shared_folder`, the ranks of one machine share their host copies of offloaded weights.
        """
        self.model = model
        self.config = config
        self.device = device
        self.dtype = dtype
        self.keep_16_bits = keep_16_bits
        self.shared_folder = shared_folder
        self.offload = Offload(device, config.enable_layerwise_offload, shared_folder) if config.offloads else None
        self.targets = AdapterTargets(model)
        self.startup_adapters = StartupAdapters(model, self.targets, device, warn=is_first_rank)
        self.formats = FormatLog(dtype, is_silent=not is_first_rank)


class Loader:
    """Loads one stage, which takes a library's model with placeholders for weights, rearranges it, and hands it in."""

    def __init__(self, load: ModelLoad, stage: Stage, mesh: Mesh, compiler: Compiler | None = None) -> None:
        self.checkpoint = load.model.checkpoint
        self.token_side = load.model.token_side
        self.controlnet = load.model.family.controlnet
        self.config = load.config
        self.device = load.device
        self.dtype = load.dtype
        self.offload = load.offload
        self.stage = stage
        self.mesh = mesh
        self.split = TensorSplit(mesh.tensor)
        self.compiler = compiler if compiler and stage is not Stage.ENCODE else Compiler(enabled=False)
        self.attention = Attention(Regions(self.compiler))
        self.adapters = Adapters(load.targets, stage, load.device, mesh.world, self.compiler)
        self._load = load
        self._parked: dict[nn.Module, list[Parked]] = {}  # by network, its offloaded layers

    @property
    def takes_pictures(self) -> bool:
        """Whether a request to this checkpoint may have input pictures."""
        return max(self._load.model.family.settings.picture_counts(self.checkpoint)) > 0

    def diffusers_model(
        self, component: str, kind: Any, dtype: torch.dtype | None = None, unneeded: Sequence[str] = ()
    ) -> Any:
        """The component as a diffusers model of class `kind`, with placeholders for weights."""
        return self.model(component, lambda: build_model(self.checkpoint, component, kind), dtype, unneeded)

    def require(self, component: str, kind: Any = None, /, **supported: Any) -> None:
        """Refuses other values of these config keys. A key that is left out has its default in `kind`, if given."""
        config = self.checkpoint.config(component)
        require(config_path(self.checkpoint, component), with_defaults(config, kind) if kind else config, **supported)

    def model(
        self,
        component: str,
        build: Callable[[], nn.Module],
        dtype: torch.dtype | None = None,
        unneeded: Sequence[str] = (),
    ) -> Any:
        """The model that `build` makes, with placeholders for the component's weights.

        `unneeded` are patterns for the keys of stored tensors that it does without.
        """
        with _without_weights():
            model = build()
        in_float32 = getattr(model, "_keep_in_fp32_modules", None)
        return self._attach(component, model, dtype or self.dtype, in_float32, unneeded=unneeded)

    def text_encoder(
        self,
        build: Callable[[Any], nn.Module],
        component: str = "text_encoder",
        renamed: Mapping[str, str] = _NONE,
        movable: Sequence[str] = ("",),
        dtype: torch.dtype | None = None,
        unneeded: Sequence[str] = (),
    ) -> Any:
        """A loaded model of transformers'. `build` makes, from the config, just the part of it that is used."""
        if self.checkpoint.has_index:
            config = self.from_folder(transformers.AutoConfig, component)
        else:
            config = transformers.AutoConfig.for_model(**self.checkpoint.config(component))
        with _without_weights():
            model = build(config)
        overflowing = model._keep_in_fp32_modules if self.dtype == torch.float16 else None
        spare = [*spare_parts(model, config), *unneeded]
        self._attach(component, model, dtype or self.dtype, overflowing, renamed, movable, spare)
        return self.load_text_side(model)

    def tokenizer(self, component: str) -> Any:
        """A tokenizer or a processor, of the class that the index names, as in stock."""
        name = self.checkpoint.class_name(component)
        fallback = transformers.AutoProcessor if "Processor" in name else transformers.AutoTokenizer
        return self.from_folder(getattr(transformers, name, fallback), component)

    def pipeline_constants(self, pipeline: Any, **parts: Any) -> Any:
        """A stock pipeline without its models, for the prompt templates that it holds."""
        return pipeline(**dict.fromkeys(inspect.signature(pipeline).parameters) | parts)

    def scheduler(self) -> Any:
        return build_scheduler(self.checkpoint)

    def load_whole(self, module: Module) -> Module:
        """Loads what every rank holds all of, and what is never offloaded."""
        self._fill(module)
        return module.eval()

    def load_text_side(self, module: nn.Module) -> Any:
        """Loads what runs once per prompt, on every rank alike."""
        return self._load_layers(TensorSplit(self.mesh.text).gathered(module), self.load_whole, [])

    def load_transformer(self, network: Module, runs_with: nn.Module | None = None) -> Module:
        """Loads what runs in every step. Its blocks are in lists among its children.

        With offloading, it comes to the device together with the network that it `runs_with`.
        """
        modulation = getattr(network, "modulation", None)
        if isinstance(modulation, Modulation):  # which runs apart from the steps, and so is loaded apart
            del network.modulation
            self._load_modulation(modulation)
        for layer in nn.ModuleList(_layers_of(network)).modules():
            if isinstance(layer, nn.Linear):
                self.attention.regions.make_room_for(_unsplit_width(layer))
        if self.mesh.hsdp is None:
            parked = self._parked.setdefault(network if runs_with is None else runs_with, [])
            self._load_layers(network, self._load_block, parked)
        else:
            load_sharded(network, self._load_block, self.mesh.hsdp)
        if self.config.expects_loras:
            self.attention.regions.adapters.attach(network)
        if isinstance(modulation, Modulation):
            network.modulation = modulation
        return network.eval()

    def _load_modulation(self, modulation: Modulation) -> None:
        """Its layers wait in the host's memory if requests share its tables, and so seldom need them."""
        TensorSplit(self.mesh.tensor if self.mesh.hsdp is None else self.mesh.text).gathered(modulation)
        is_seldom_needed = modulation.by_time_alone and self.config.offload_modulation and self.device.type == "cuda"
        if self.offload is not None or is_seldom_needed:
            modulation.offload = Offload(self.device, by_layer=True, shared_folder=self._load.shared_folder)
        parked: list[Parked] = []
        for layer in modulation.layers:
            self._load_block(layer)
            if modulation.offload is not None:
                modulation.offload.add(layer, parked)
        self.load_whole(modulation)

    def _load_layers(self, module: Module, load: Callable[[nn.Module], object], parked: list[Parked]) -> Module:
        """Loads one layer at a time, so that the device never holds more than it will keep and one layer."""
        for layer in _layers_of(module):
            load(layer)
            if self.offload is not None:
                self.offload.add(layer, parked)
        return self.load_whole(module)

    def _load_block(self, block: nn.Module) -> None:
        self._fill(block, may_pack=not self.config.quantization)
        if self.config.quantization:
            quantize(block, self.config.quantization, self.device, self.dtype)
        use_own_linears(block, pack=not (self.offload or self.mesh.hsdp or self.config.enable_sleep_mode))

    def _fill(self, module: nn.Module, may_pack: bool = True) -> None:
        self._load.targets.note_used(module)
        self.adapters.note_used(module)
        for layer in list(module.modules()):
            weights = list(layer.parameters(recurse=False))
            is_packed = may_pack and self._pack(layer)
            self._load.formats.note(weights, is_packed)
        fill(module, self.device, self._load.startup_adapters.merge, self.config.weight_load_threads)

    def _pack(self, layer: nn.Module) -> bool:
        """Loads the layer's weight in the small form that its file holds, if it can be used so."""
        if not is_packable(layer, self._load.keep_16_bits):
            return False
        weight = layer.get_parameter("weight")
        adapters = self._load.startup_adapters.beside(pieces_of(weight), weight.dtype)
        if adapters is not None and isinstance(layer, nn.Embedding):
            return False  # they are merged instead
        pack(layer, self.device, self._load.keep_16_bits, adapters)
        return True

    def _attach(
        self,
        component: str,
        model: nn.Module,
        dtype: torch.dtype,
        in_float32: Any,
        renamed: Mapping[str, str] = _NONE,
        movable: Sequence[str] = ("",),
        unneeded: Sequence[str] = (),
    ) -> nn.Module:
        def dtype_of(name: str) -> torch.dtype:
            return torch.float32 if set(in_float32 or ()) & set(name.split(".")) else dtype

        def other_names(name: str) -> list[str]:
            return self.checkpoint.stored_names(component, name) or ([renamed[name]] if name in renamed else [])

        stored = None
        if self.config.diffusion_load_format != "dummy":
            quantization = self.checkpoint.config(component).get("quantization_config")
            files = self.checkpoint.weight_files(component)
            stored = stored_weights(files, quantization, partial(self.checkpoint.owns, component))
        attach(model, stored, dtype_of, Naming(other_names, movable, unneeded), component)
        self._load.targets.note_stored(component, model)
        self._load.startup_adapters.place(component)
        return model

    def from_folder(self, kind: Any, component: str) -> Any:
        """What `kind.from_pretrained` reads from the component's folder, with no remote code."""
        folder = self.checkpoint.path(component)
        if not folder.is_dir():  # transformers would take it for a hub id
            raise CheckpointError(f"the checkpoint has no {component}: {folder} is missing")
        try:
            part = kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises a bare Exception
            raise CheckpointError(f"cannot read {folder}: {one_line(error)}") from None
        # With no vocabulary, transformers makes a tokenizer that reads every prompt alike.
        names = getattr(getattr(part, "tokenizer", part), "vocab_files_names", {}).values()
        if names and not any((folder / name).is_file() for name in ("tokenizer.json", *names)):
            raise CheckpointError(f"{folder / 'tokenizer.json'} is missing; download the checkpoint again")
        return part


class NamesOnlyLoader(Loader):
    """A loader for a stage that another worker holds. It learns which tensors that runs, and reads none."""

    def __init__(self, load: ModelLoad, stage: Stage) -> None:
        super().__init__(load, stage, Mesh())
        self.device = torch.device("meta")
        self.offload = None

    def _load_block(self, block: nn.Module) -> None:
        self._fill(block)

    def _fill(self, module: nn.Module, may_pack: bool = True) -> None:
        self._load.targets.note_used(module)
