"""Makes a flag from a setting's type, default and description."""

import argparse
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ByteSize, PositiveInt
from pydantic.fields import FieldInfo

from impasto.cli.flag_file import as_given

_SECONDS = ("timeout", "delay", "interval", "ttl", "seconds")  # the last words of the settings that are times


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting_options(name: str, info: FieldInfo) -> dict[str, Any]:
    """The keywords of `add_argument`. Values stay text, and an omitted flag stays None: the settings check them."""
    options: dict[str, Any] = {"dest": name, "help": _help(info)}
    if info.annotation in (bool, bool | None):
        return options | {"action": argparse.BooleanOptionalAction}
    if get_origin(info.annotation) is tuple:
        options |= {"action": "extend", "nargs": "+"}
    return options | {"type": as_given, "metavar": _metavar(name, info)}


def _metavar(name: str, info: FieldInfo) -> str:
    last_word = name.rpartition("_")[2]
    kinds = (info.annotation, *get_args(info.annotation))  # the second are those of `X | None`
    if literals := [kind for kind in kinds if get_origin(kind) is Literal]:
        return "|".join(get_args(literals[0]))
    if isinstance(info.default, BaseModel | dict):
        return "JSON"
    if ByteSize in kinds:
        return "SIZE"
    if last_word in _SECONDS:
        return "SECONDS"
    return "N" if info.annotation is int or PositiveInt in kinds else last_word.upper()


def _help(info: FieldInfo) -> str:
    """A setting's description, with its default if it has one worth showing."""
    default = info.default
    if not default or isinstance(default, BaseModel) or "by default" in str(info.description):
        return str(info.description)
    if isinstance(default, ByteSize):
        default = default.human_readable()
    elif isinstance(default, tuple):
        default = ",".join(default)
    elif default is True:
        default = "on"
    return f"{info.description} (default: {default})"
