"""Flags for what happens to a request before it runs, and to its results before they leave."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from impasto.delivery import Delivery


def add_delivery_flags(parser: argparse.ArgumentParser, embeds_settings: bool) -> None:
    """`embeds_settings` is the command's default."""
    section = parser.add_argument_group("filters, and settings in the file")
    section.add_argument(
        "--filter",
        action="append",
        dest="filters",
        metavar="MODULE:NAME",
        help="Python code that may refuse or change each prompt and each result; repeat for more, which run in order",
    )
    section.add_argument(
        "--embed-settings",
        action=argparse.BooleanOptionalAction,
        default=embeds_settings,
        help=f"write the model, prompt, seed and settings in each file (default: {'on' if embeds_settings else 'off'})",
    )


def read_delivery(args: argparse.Namespace, records_paths: bool) -> "Delivery":
    """Imports the filters. `records_paths` is false for a server, whose files must name none of its folders."""
    from impasto.delivery import Delivery

    return Delivery.load(args.filters or (), args.embed_settings, records_paths)
