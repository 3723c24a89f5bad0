"""list the supported models and their defaults"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any hub id or folder of one of these families works too, with its pipeline's defaults."


def run(args: argparse.Namespace) -> None:
    from impasto.catalog.families import FAMILIES

    rows = [("MODEL", "FAMILY", "SIZE", "STEPS", "GUIDANCE")]
    for family in FAMILIES.values():
        for name, card in family.cards.items():
            settings = family.settings(prompt="", **card)
            scale = "true_cfg_scale" if hasattr(settings, "true_cfg_scale") else "guidance_scale"
            guidance = f"{scale} {getattr(settings, scale):g}" if settings.guided else "off"
            size = f"{settings.width}x{settings.height}"
            rows.append((name, family.name, size, str(settings.num_inference_steps), guidance))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
