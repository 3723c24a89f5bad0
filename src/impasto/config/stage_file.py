"""Reads vLLM-Omni's stage files, in each of their three layouts."""

import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from impasto.errors import ConfigError

# Keys that place a stage in a pipeline of several, and so say nothing about a lone one.
_PIPELINE_KEYS = ("stage_id", "final_output", "final_output_type", "model_stage", "process")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML keeps the last without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name!r} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_stage_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings of the file's one diffusion stage, under the engine's names."""
    try:
        return _stage_settings(yaml.load(Path(path).read_bytes(), _Loader))
    except OSError as error:
        problem = error.strerror
    except yaml.MarkedYAMLError as error:
        problem = f"line {error.problem_mark.line + 1}: {error.problem}" if error.problem_mark else error.problem
    except yaml.YAMLError:
        problem = "it is not UTF-8 text"
    except ConfigError as error:
        problem = str(error)
    raise ConfigError(f"stage file {os.fspath(path)!r}: {problem}")


def _stage_settings(document: Any) -> dict[str, Any]:
    shared = _mapping(document, "the file")
    stages = shared.pop("stages" if "stages" in shared else "stage_args", None)
    if not isinstance(stages, list) or len(stages) != 1:
        raise ConfigError("`stages` must list exactly one stage")
    stage = _mapping(stages[0], "the stage")
    if (kind := stage.pop("stage_type", "diffusion")) != "diffusion":
        raise ConfigError(f"stage_type must be 'diffusion' (got {kind!r})")
    for section in ("engine_extras", "runtime", "engine_args"):
        inner = _mapping(stage.pop(section, None), f"`{section}`")
        stage = _overlay(stage, inner)
    return {key: value for key, value in _overlay(shared, stage).items() if key not in _PIPELINE_KEYS}


def _overlay(outer: dict[str, Any], inner: dict[str, Any]) -> dict[str, Any]:
    """The inner value wins, key by key even within a mapping such as `parallel_config`."""
    both = [key for key in outer.keys() & inner if isinstance(outer[key], dict) and isinstance(inner[key], dict)]
    return outer | inner | {key: outer[key] | inner[key] for key in both}


def _mapping(value: Any, name: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise ConfigError(f"{name} must hold `key: value` lines")
    return {str(key): item for key, item in (value or {}).items()}
