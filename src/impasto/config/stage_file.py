"""Reads vLLM-Omni's stage files, in each of their three layouts."""

import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from impasto.config.upstream import as_mapping, overlay, translate
from impasto.config.yaml_file import fault, placed, read_yaml

logger = logging.getLogger(__name__)

# Keys that place a stage in a pipeline of several, and so say nothing about a lone one.
_PIPELINE_KEYS = (
    *("stage_id", "final_output", "final_output_type", "model_stage", "process", "engine_output_type"),
    *("pipeline", "connectors", "edges", "enabled", "defaults"),
)
_SECTIONS = ("engine_extras", "runtime", "engine_args")  # each beats those before it
_STRUCTURE = ("stages", "stage_args", "stage_type", "base_config", "platforms", *_SECTIONS)


def read_stage_file(
    path: str | os.PathLike[str], known: Collection[str], included_by: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """The settings of the file's one diffusion stage, under the engine's names."""
    document = read_yaml(path)
    here = Path(path).expanduser().resolve()
    if here in included_by:
        raise fault(path, "base_config leads back to this file")
    inherited = {}
    if base := document.pop("base_config", None):
        inherited = read_stage_file(placed(str(here.parent / str(base)), base), known, (*included_by, here))
    _check_platforms(_take(document, "platforms"))
    key = next((key for key in document if key in ("stages", "stage_args")), None)
    stages = document.pop(key) if key else None
    if base and not key:
        stages = [{}]  # the base describes the stage
    shared = _settings(document, known)
    if not isinstance(stages, list) or len(stages) != 1:
        where = "" if key else f"{os.fspath(path)!r}: "
        raise fault(key, f"{where}`stages` must list exactly one stage")
    stage = as_mapping(placed("the stage", key), stages[0])
    if (kind := stage.pop("stage_type", None)) not in (None, "diffusion"):
        raise fault(kind, f"stage_type must be 'diffusion' (got {kind!r:.60})")
    return overlay(overlay(inherited, shared), _settings(stage, known))


def _settings(mapping: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The settings in a mapping and in its sections, as one flat mapping."""
    sections = [_take(mapping, name) for name in _SECTIONS]
    settings: dict[str, Any] = {}
    for section in (mapping, *sections):
        relevant = {key: value for key, value in section.items() if key not in _PIPELINE_KEYS}
        own = translate(relevant, [*known, *_STRUCTURE])
        if misplaced := [key for key in own if key in (*_STRUCTURE, "stage_configs_path")]:
            raise fault(misplaced[0], f"{misplaced[0]} cannot stand here")
        settings = overlay(settings, own)
    return settings


def _take(mapping: dict[str, Any], name: str) -> dict[str, Any]:
    """Removes a section from the mapping, and returns it."""
    key = next((key for key in mapping if key == name), name)  # the file's own, which knows its line
    return as_mapping(key, mapping.pop(key, None))


def _check_platforms(platforms: dict[str, Any]) -> None:
    for name in platforms:
        if name in ("cuda", "cpu"):
            raise fault(name, f"platforms.{name} is not supported; move its settings into the stage")
        logger.warning("The stage file's settings for the platform %r are not applied", name)
