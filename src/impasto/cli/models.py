"""list the supported models and their defaults"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any hub id or folder of one of these families works too, and so does any other diffusers pipeline."


def run(args: argparse.Namespace) -> None:
    from impasto.catalog.families import FAMILIES

    rows = [("MODEL", "FAMILY", "SIZE", "STEPS", "GUIDANCE")]
    for family in FAMILIES.values():
        for name, card in family.cards.items():
            settings = family.settings(prompt="", **card)
            scale = "guidance_scale" if hasattr(settings, "guidance_scale") else "true_cfg_scale"
            guidance = f"{scale} {value:g}" if (value := getattr(settings, scale)) > 1 else "off"
            size = (
                "by image"
                if family.needs_pictures and not settings.voice_counts[0]
                else f"{settings.width}x{settings.height}"
            )
            rows.append((name, family.name, size, str(settings.num_inference_steps), guidance))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
