"""Flags for the server's limits, picture URLs, CORS and TLS, made from the settings' own descriptions."""

import argparse
from typing import Any

from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from impasto.cli.flag_file import as_given
from impasto.config.yaml_file import fault
from impasto.errors import describe_invalid
from impasto.server.options import HttpOptions


def add_http_flags(parser: argparse.ArgumentParser) -> None:
    section = parser.add_argument_group("limits, picture URLs, CORS and TLS")
    for name, info in HttpOptions.model_fields.items():
        kind: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper(), "type": as_given}
        if info.annotation is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        elif isinstance(info.default, tuple):
            kind |= {"action": "extend", "nargs": "+"}
        section.add_argument("--" + name.replace("_", "-"), help=_help(info), **kind)


def _help(info: FieldInfo) -> str:
    """A setting's description, with its default if it has one."""
    default = info.default
    if isinstance(default, ByteSize):
        default = default.human_readable()
    elif isinstance(default, tuple):
        default = ",".join(default)
    return f"{info.description} (default: {default})" if default else str(info.description)


def http_options(args: argparse.Namespace) -> HttpOptions:
    given = {name: value for name in HttpOptions.model_fields if (value := getattr(args, name)) is not None}
    try:
        return HttpOptions(**given)
    except ValidationError as error:
        first = error.errors()[0]
        raise fault(first["input"], describe_invalid([first])) from None
