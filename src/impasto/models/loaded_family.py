"""Builds the stages of a family that one rank holds, and checks them."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from impasto.accel.compiler import Compiler
from impasto.accel.offload import Offload
from impasto.catalog.model import Model
from impasto.catalog.settings_kinds import CanvasSettings
from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.errors import CheckpointError, RequestError, one_line
from impasto.models.config_keys import config_path
from impasto.models.family import Decoder, Denoiser, Encoder, Stages
from impasto.models.loader import Loader, ModelLoad, NamesOnlyLoader
from impasto.models.modulation import Modulation
from impasto.models.schedulers import rehearse
from impasto.parallel.mesh import Mesh


class Family(nn.Module):
    """The stages that one rank holds. The others are None.

    With `offload`, the encoder's and the denoiser's layers take turns on the device, so those two must not run at once.
    """

    def __init__(self, stages: Mapping[Stage, Any], load: ModelLoad, compiler: Compiler) -> None:
        super().__init__()
        self.compiler = compiler
        self.encoder: Encoder[Any] | None = stages.get(Stage.ENCODE)
        self.denoiser: Denoiser[Any] | None = stages.get(Stage.DENOISE)
        self.decoder: Decoder[Any] | None = stages.get(Stage.DECODE)
        self.device = load.device
        self.dtype = load.dtype
        self.offload: Offload | None = load.offload

    def release(self) -> None:
        """Frees what the device holds besides the weights themselves. No stage may be running."""
        if self.offload is not None:
            self.offload.clear()
        if self.encoder is not None:
            self.encoder.cached.clear()
            self.encoder.adapters.clear()
        if self.denoiser is not None:
            self.denoiser.adapters.clear()
        for module in self.modules():
            if isinstance(module, Modulation):
                module.cached.clear()


def stages_of(model: Model) -> Stages:
    """The model's family, imported."""
    stages = resolve_name(model.family.implementation)
    if not isinstance(stages, Stages):
        raise TypeError(f"{model.family.implementation} must be a Stages(encoder, denoiser, decoder)")
    return stages


@torch.no_grad()
def load_family(
    model: Model,
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    meshes: Mapping[Stage, Mesh],
    compiler: Compiler,
    keep_16_bits: bool = False,
    shared_folder: Path | None = None,
) -> Family:
    """The stages that `meshes` names, each loaded for its own mesh."""
    stages = stages_of(model)
    if model.own_loras:
        config = config.model_copy(update=dict(enable_lora=True))
    # The denoiser comes first: a checkpoint or an adapter for another model nearly always shows there.
    encoder = partial(_build_encoder, stages, model)
    builders: dict[Stage, Callable[[Loader], Any]]
    builders = {Stage.DENOISE: stages.denoiser, Stage.ENCODE: encoder, Stage.DECODE: stages.decoder}
    is_first_rank = all(mesh.world.index == 0 for mesh in meshes.values())
    load = ModelLoad(model, config, device, dtype, keep_16_bits, is_first_rank, shared_folder)
    loaded: dict[Stage, Any] = {}
    for stage, build in builders.items():
        if stage in meshes:
            loaded[stage] = build(Loader(load, stage, meshes[stage], compiler))
            _check_stage(loaded[stage], stage, model)
        elif config.lora_path or config.expects_loras:  # an adapter is judged against the whole model
            build(NamesOnlyLoader(load, stage))
    load.startup_adapters.finish()
    family = Family(loaded, load, compiler)
    if family.denoiser is not None:
        _check_scheduler(family.denoiser, model)
    if device.type != "meta":
        _read_own_loras(family, model)
    return family


def _read_own_loras(family: Family, model: Model) -> None:
    """Reads them now, so that a wrong one stops the start, and the warm-up finds their memory taken."""
    try:
        for stage in (family.denoiser, family.encoder):
            if stage is not None:
                stage.adapters.admit(model.own_loras)
    except RequestError as error:
        raise CheckpointError(str(error)) from None


def _build_encoder(stages: Stages, model: Model, loader: Loader) -> Encoder[Any]:
    """The family's encoder. One that has no VAE gets the other half of the decoder's, if requests may have a canvas."""
    encoder = stages.encoder(loader)
    autoencoder = getattr(stages.decoder, "autoencoder", None)
    if autoencoder and issubclass(model.family.settings, CanvasSettings) and not hasattr(encoder, "vae"):
        encoder.vae = autoencoder(loader)
    return encoder


def _check_stage(built: object, stage: Stage, model: Model) -> None:
    """Names a slip in a new family, which would otherwise show far from its cause."""
    kind = {Stage.ENCODE: Encoder, Stage.DENOISE: Denoiser, Stage.DECODE: Decoder}[stage]
    if not isinstance(built, kind):
        raise TypeError(
            f"{model.family.implementation} has {type(built).__name__} as its {kind.__name__};"
            " the order is Stages(encoder, denoiser, decoder)"
        )
    if kind is Denoiser and not hasattr(built, "networks"):
        raise TypeError(f"{type(built).__name__}.__init__ must set self.networks, a ModuleList with its transformer")


def _check_scheduler(denoiser: Denoiser[Any], model: Model) -> None:
    """Refuses a scheduler that cannot follow the family's schedule, with which the stock pipeline fails too."""
    settings = model.family.settings.model_construct(prompt="", num_inference_steps=4)
    schedule = denoiser.schedule(settings, image_tokens=256)
    try:
        rehearse(denoiser.scheduler, schedule)
    except Exception as error:  # each scheduler fails in its own way
        raise CheckpointError(
            f"{model.family.name} cannot run with the {type(denoiser.scheduler).__name__} of"
            f" {config_path(model.checkpoint, 'scheduler')} ({one_line(error)}); use the scheduler that it came with"
        ) from None
