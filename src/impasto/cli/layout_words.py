"""A layout as one word of `impasto bench sweep`, such as `num-replicas=6,encoder-devices=6,7`."""

import argparse
import re
from collections.abc import Mapping
from typing import Any

from impasto.cli.engine_flags import add_engine_flags, engine_settings
from impasto.errors import ConfigError, nearest

PLAIN = "base"  # the layout that changes nothing


def write_layout(settings: Mapping[str, Any]) -> str:
    names = {name.replace("_", "-"): value for name, value in settings.items()}
    return ",".join(name if value is True else f"{name}={value}" for name, value in names.items()) or PLAIN


def read_layout(layout: str) -> dict[str, Any]:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    add_engine_flags(parser)
    flags = {flag.lstrip("-"): flag for flag in parser._option_string_actions}
    items = [] if layout == PLAIN else re.split(r",(?!\s*\d)", layout)  # a number goes on with a list of devices
    words = []
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        if (name := name.replace("_", "-").lstrip("-")) not in flags:
            raise ConfigError(f"--layout: {name!r:.60} is not an engine flag{nearest(name, flags)}")
        words.append(flags[name] + equals + value)
    try:
        settings = engine_settings(parser.parse_args(words))
    except argparse.ArgumentError as error:
        raise ConfigError(f"--layout {layout}: {error}") from None
    return {name: value for name, value in settings.items() if value is not None}
