"""Finds a model's ControlNet, and makes it one more component of the checkpoint."""

import logging
from dataclasses import replace
from typing import Any

from impasto.catalog.checkpoint import CONTROLNET, INDEX, Checkpoint, Replacement
from impasto.catalog.control import ControlNetSpec
from impasto.catalog.families import FamilySpec
from impasto.catalog.file_kinds import recognise
from impasto.catalog.headers import read_header, refuse_unreadable_format
from impasto.catalog.registry import installed
from impasto.catalog.replacements import describe, locate
from impasto.catalog.sources import PICKLE_SUFFIXES, Source
from impasto.config.engine import EngineConfig
from impasto.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

NONE = "none"  # as the setting: do without the ControlNet of the model's own folder


def family_of(checkpoint: Checkpoint, config: EngineConfig) -> FamilySpec | None:
    """The family that runs the checkpoint. A ControlNet pipeline has one only if that can run its ControlNet."""
    if family := installed().family_of(checkpoint.pipeline):
        return family
    for family in _controllable():
        assert family.controlnet is not None
        if family.controlnet.pipeline == checkpoint.pipeline:
            return family if config.controlnet or _own_controlnet(checkpoint, family) else None
    return None


def with_controlnet(checkpoint: Checkpoint, family: FamilySpec, config: EngineConfig) -> tuple[Checkpoint, FamilySpec]:
    """The checkpoint with the ControlNet that the settings or its index name, and the family as it runs with one."""
    spec = family.controlnet
    given = config.controlnet
    if given is not None and given.lower() == NONE:
        return checkpoint, family
    if spec is None:
        if given is None:
            return checkpoint, family
        names = ", ".join(each.name for each in _controllable())
        raise ConfigError(f"controlnet cannot apply to {family.name}; the families that take one are {names}")
    if given is None:
        found = _own_controlnet(checkpoint, family)
    else:
        found = _examined(locate(CONTROLNET, given, called="ControlNet"), checkpoint, family)
    if found is None:
        return checkpoint, family
    checkpoint = replace(
        checkpoint, replaced={**checkpoint.replaced, CONTROLNET: found}, left_out=checkpoint.left_out - {CONTROLNET}
    )
    return checkpoint, replace(family, implementation=spec.implementation, settings=spec.settings)


def _controllable() -> list[FamilySpec]:
    return [family for family in installed().families.values() if family.controlnet]


def _own_controlnet(checkpoint: Checkpoint, family: FamilySpec) -> Replacement | None:
    """The ControlNet that the index names, if the family can run it. The rest of the folder serves without it."""
    entry = checkpoint.read(INDEX).get(CONTROLNET)
    if not isinstance(entry, list) or not all(entry):
        return None
    source = Source(checkpoint.folder, CONTROLNET, checkpoint.repo, checkpoint.listing)
    try:
        if checkpoint.weight_names(checkpoint.denoiser) and not checkpoint.weight_names(CONTROLNET):
            raise CheckpointError(f"{source} holds no weights")
        return _examined(source, checkpoint, family)
    except CheckpointError as error:
        logger.warning("Impasto's own %s cannot use the ControlNet that %s names: %s", family.name, INDEX, error)
        return None


def _examined(source: Source, checkpoint: Checkpoint, family: FamilySpec) -> Replacement:
    """The source as a component, unless it is no ControlNet for this checkpoint."""
    spec = family.controlnet
    assert spec is not None
    try:
        if not source.is_file and "config.json" in source.file_names():
            found = Replacement(folder=source, weights=source)
            config = checkpoint.read(str(source.path / "config.json"))
            _check_class(config, spec)
        else:
            config = _config_of_weights(source, checkpoint, spec)
            found = Replacement(weights=source, config=config)
        if fault := spec.fault(config, checkpoint):
            raise _UnfitError(fault)
    except _UnfitError as error:
        raise CheckpointError(f"{source} cannot be the ControlNet of this {family.name} model: {error}") from None
    return found


class _UnfitError(Exception):
    """Why a source is no ControlNet for a checkpoint."""


def _check_class(config: dict[str, Any], spec: ControlNetSpec) -> None:
    named = str(config.get("_class_name")).removeprefix("FSDP")
    if named == spec.class_name:
        return
    owners = [each.name for each in _controllable() if each.controlnet and each.controlnet.class_name == named]
    if owners:
        raise _UnfitError(f"it is a ControlNet for {owners[0]}")
    raise _UnfitError(f"it holds a {named!r:.80}, where a {spec.class_name} is needed")


def _config_of_weights(source: Source, checkpoint: Checkpoint, spec: ControlNetSpec) -> dict[str, Any]:
    """The config of weights that come without one. They are fetched for that."""
    files = source.weights("diffusers")
    if not files:
        raise _UnfitError("it holds neither a config.json nor safetensors weights")
    if any(file.path.suffix in PICKLE_SUFFIXES for file in files):
        raise _UnfitError("it is a pickle with no config.json; give a .safetensors file, or a diffusers folder")
    source.fetch(files)
    stored = {key: (file.path, entry) for file in files for key, entry in read_header(file.path).tensors.items()}
    shapes = {key: entry.shape for key, (_, entry) in stored.items()}
    refuse_unreadable_format(source, None, shapes)
    if not spec.matches(shapes):
        owners = [each.name for each in _controllable() if each.controlnet and each.controlnet.matches(shapes)]
        kind = f"a ControlNet for {owners[0]}" if owners else describe(recognise(shapes))
        raise _UnfitError(f"it is {kind}, where the tensors of diffusers' {spec.class_name} are needed")

    def is_zero(key: str) -> bool:
        path, entry = stored[key]
        with path.open("rb") as file:
            file.seek(entry.offset)
            return not file.read(entry.nbytes).strip(b"\0")

    transformer = checkpoint.config("transformer")
    try:
        own = spec.config_of(shapes, transformer, is_zero)
    except ValueError as error:
        raise _UnfitError(str(error)) from None
    shared = {key: transformer[key] for key in spec.shared_keys if key in transformer}
    return {"_class_name": spec.class_name} | shared | own
