"""Flags for the engine's settings, made from the settings' own descriptions."""

import argparse
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from impasto.cli.flag_file import as_given
from impasto.config.engine import EngineConfig
from impasto.config.parallel import DiffusionParallelConfig
from impasto.config.upstream import BY_COMPONENT, IDLE_SWITCHES, OTHER_NAMES

_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "ulysses_degree": ["--usp"],
    "ring_degree": ["--ring"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "enable_expert_parallel": ["-ep"],
    "api_server_count": ["-asc"],
    "quantization": ["-q"],
}
_SECTIONS: dict[str, dict[str, FieldInfo]] = {
    "engine": {name: info for name, info in EngineConfig.model_fields.items() if info.description},
    "parallelism within a replica": DiffusionParallelConfig.__pydantic_fields__,  # type: ignore[attr-defined]
}
_OTHER_FLAGS = [name for name in OTHER_NAMES if name not in (*EngineConfig.model_fields, "deploy_config", "mode")]


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Adds a flag for each of the engine's settings.

    Values stay text, and omitted flags stay None: the settings check them, and a stage file fills the gaps.
    """
    parser.add_argument("--stage-configs-path", "--deploy-config", metavar="FILE", help="a stage file; flags beat it")
    for name in IDLE_SWITCHES:
        action = "store_true" if name.startswith("no_") else argparse.BooleanOptionalAction
        parser.add_argument(_flag(name), action=action, help=argparse.SUPPRESS)
    for name in _OTHER_FLAGS:
        parser.add_argument(_flag(name), *_SHORT_FLAGS.get(name, []), type=as_given, help=argparse.SUPPRESS)
    for title, settings in _SECTIONS.items():
        section = parser.add_argument_group(title)
        for name, info in settings.items():
            options: dict[str, Any] = {"dest": name, "help": info.description or argparse.SUPPRESS}
            is_switch = info.annotation in (bool, bool | None)
            if is_switch:
                options["action"] = argparse.BooleanOptionalAction
            elif get_origin(info.annotation) is Literal:
                options["metavar"] = "|".join(get_args(info.annotation))
            elif name in BY_COMPONENT or isinstance(info.default, BaseModel):
                options["metavar"] = "JSON"
            else:
                options["metavar"] = name.rpartition("_")[2].upper()
            if not is_switch:
                options["type"] = as_given
            if name == "hf_token":  # alone, it asks for the stored one
                options |= {"nargs": "?", "const": True}
            if get_origin(info.annotation) is tuple:
                options |= {"action": "extend", "nargs": "+"}
            if info.description and info.default and name != "profiler_config":
                options["help"] += f" (default: {info.default})"
            section.add_argument(_flag(name), *_SHORT_FLAGS.get(name, []), **options)


def engine_settings(args: argparse.Namespace) -> dict[str, Any]:
    names = ["stage_configs_path", *_OTHER_FLAGS, *(name for settings in _SECTIONS.values() for name in settings)]
    return {name: getattr(args, name) for name in names}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
