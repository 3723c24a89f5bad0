"""list the supported models and their defaults"""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from impasto.catalog.families import FamilySpec

USAGE = "[-h]"
EXAMPLES = {"Each model with its size, steps and guidance": "impasto models"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A family is the models of one architecture. Any other model of a listed family works too."


def run(args: argparse.Namespace) -> None:
    from impasto.catalog.families import DEMO
    from impasto.catalog.pipeline import LACKS
    from impasto.catalog.registry import installed
    from impasto.catalog.tested_pipelines import TESTED

    installed().warn_of_faults()
    rows = []
    for family in installed().families.values():
        cards = family.cards or {"-": {}}
        rows += [_row(name, family, card) for name, card in cards.items()]
    rows.sort(key=lambda row: row[0] != DEMO)  # first, since it runs with no download
    _print_table([("MODEL", "FAMILY", "SIZE", "STEPS", "GUIDANCE"), *rows])
    print(f"\nAny other diffusers pipeline, plain or modular, runs without {LACKS}. These are tested:\n")
    _print_table([("MODEL", "MAKER", "PIPELINE"), *TESTED])


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _row(name: str, family: "FamilySpec", card: dict[str, Any]) -> tuple[str, str, str, str, str]:
    settings = family.settings(prompt="", **card)
    scale_name = "guidance_scale" if hasattr(settings, "guidance_scale") else "true_cfg_scale"
    scale = getattr(settings, scale_name, 1)
    guidance = f"{scale_name} {scale:g}" if scale > 1 else "off"
    follows_picture = family.needs_pictures and not settings.voice_counts[0]
    size = "by image" if follows_picture else f"{settings.width}x{settings.height}"
    return name, family.name, size, str(settings.num_inference_steps), guidance
