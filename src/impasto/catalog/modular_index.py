"""The index of a modular pipeline, whose entries also say where each component lies."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

INDEX = "model_index.json"
MODULAR_INDEX = "modular_model_index.json"
INDEXES = (INDEX, MODULAR_INDEX)
BLOCKS = "_blocks_class_name"  # the key by which a modular index names its blocks

Index = dict[str, Any]


class Address(NamedTuple):
    """Where a modular index says that a component lies."""

    model: str  # a hub id or a folder; empty for the checkpoint itself
    subfolder: str
    revision: str | None


def index_name(folder: Path, read: Callable[[Path], Index]) -> str:
    """Which of the two indexes describes the checkpoint.

    It is the plain one, unless the modular one names another network: the plain one is then for its maker's own code.
    """
    if not (folder / MODULAR_INDEX).is_file():
        return INDEX
    if not (folder / INDEX).is_file():
        return MODULAR_INDEX
    plain, modular = (in_plain_form(read(folder / name)).get("transformer") for name in INDEXES)
    return MODULAR_INDEX if modular and modular != plain else INDEX


def in_plain_form(index: Index) -> Index:
    """The index with a library and a class for each component, as `model_index.json` has them."""
    return {name: _library_and_class(entry) if _is_modular(entry) else entry for name, entry in index.items()}


def addresses(index: Index) -> dict[str, Address]:
    """By component, for those whose entry gives one."""
    specs = {name: entry[2] for name, entry in index.items() if _is_modular(entry)}
    return {name: _address(spec) for name, spec in specs.items() if _model_of(spec) or spec.get("subfolder")}


def _is_modular(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) == 3 and isinstance(entry[2], dict)


def _model_of(spec: dict[str, Any]) -> str:
    return str(spec.get("pretrained_model_name_or_path") or spec.get("repo") or "")


def _address(spec: dict[str, Any]) -> Address:
    return Address(_model_of(spec), str(spec.get("subfolder") or ""), spec.get("revision"))


def _library_and_class(entry: list[Any]) -> list[Any]:
    """A component that was not loaded when the index was saved has its class only in its `type_hint`."""
    library, name, spec = entry
    if name is None and _model_of(spec) and isinstance(spec.get("type_hint"), list):
        return spec["type_hint"]
    return [library, name]
