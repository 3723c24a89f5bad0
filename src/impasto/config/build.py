"""From keyword arguments and a stage file to the engine's settings."""

import logging
from dataclasses import fields
from typing import Any

from pydantic import ValidationError

from impasto.config.engine import EngineConfig
from impasto.config.parallel import DiffusionParallelConfig, choose_layout
from impasto.config.stage_file import read_stage_file
from impasto.config.upstream import BY_COMPONENT, overlay, translate
from impasto.config.yaml_file import fault
from impasto.errors import ConfigError, describe_invalid

logger = logging.getLogger(__name__)

_PARALLEL_KEYS = [field.name for field in fields(DiffusionParallelConfig)]
_DEGREES = {"tensor_parallel_size", "ulysses_degree", "ring_degree", "cfg_parallel_size", "sequence_parallel_size"}
_DEGREES |= {"allgather_degree", "data_parallel_size"}


def gather_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Settings from keyword arguments, over those of the stage file that they may name. None means omitted."""
    known = [*EngineConfig.model_fields, *_PARALLEL_KEYS, "world_size", "stage_configs_path"]
    settings = translate(given, known)
    if (path := settings.pop("stage_configs_path", None)) is not None:
        stored = read_stage_file(path, known)
        if "model" in stored and str(settings.get("model", stored["model"])) != stored["model"]:
            logger.info("Using the model %r, not the stage file's %r", str(settings["model"]), stored["model"])
        settings = overlay(_without_paths_of(settings, stored), settings)
    return settings


def _without_paths_of(flags: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """A stage file's settings, less its paths for the components that a flag names, in whichever spelling."""
    named = {component for name in BY_COMPONENT for component in flags.get(name, {})}
    if "transformer_weights_path" in flags:
        named.add("transformer")
    kept = dict(stored)
    for name in stored.keys() & BY_COMPONENT:
        kept[name] = {component: path for component, path in stored[name].items() if component not in named}
    if "transformer" in named:
        kept.pop("transformer_weights_path", None)
    return kept


def build_config(**given: Any) -> EngineConfig:
    """The engine's checked settings, from keyword arguments and the stage file that they may name."""
    settings = gather_settings(given)
    written = {key: key for key in settings}  # a key from a file knows its line
    layout = {key: settings.pop(key) for key in [*_PARALLEL_KEYS, "world_size"] if key in settings}
    decodes = settings.get("decoder_devices") in (None, (), [])  # 0 is a device's id
    try:
        parallel = _build_layout(layout, decodes)
        return EngineConfig(**settings, parallel_config=parallel)
    except ValidationError as error:
        problems = (fault(written.get(str(*each["loc"][:1])), describe_invalid([each])) for each in error.errors()[:5])
        raise ConfigError("; ".join(map(str, problems))) from None


def _build_layout(settings: dict[str, Any], decodes: bool) -> DiffusionParallelConfig:
    """The layout that the settings give, or one that is chosen where they give only `world_size`."""
    if "world_size" not in settings:
        return DiffusionParallelConfig(**settings)
    given = settings.pop("world_size")
    if not str(given).isdecimal() or (world_size := int(given)) < 1:
        raise fault(given, f"world_size must be a positive whole number (got {given!r:.60})")
    degrees = {key: settings[key] for key in _DEGREES if key in settings}
    if world_size > 1 and DiffusionParallelConfig(**degrees).world_size == 1:
        chosen = choose_layout(world_size, decodes)
        settings = chosen | {key: value for key, value in settings.items() if key not in degrees}
        logger.info("Only world_size is given, so the layout is %s", DiffusionParallelConfig(**settings).describe())
    layout = DiffusionParallelConfig(**settings)
    if layout.world_size != world_size:
        raise fault(
            given,
            f"world_size is {world_size}, but {layout.describe()} uses {layout.world_size} devices;"
            " change world_size in the stage file, or leave it out",
        )
    return layout
