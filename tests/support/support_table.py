"""Writes the docs' table of families from the registry: `python -m tests.support.support_table`."""

import re
from pathlib import Path

from impasto.catalog.settings_kinds import CanvasSettings, ClipSettings
from impasto.families import FAMILIES

PAGE = Path(__file__).parents[2] / "docs/models.md"
_COLUMNS = ("Family", "Known ids", "Reference images", "Starts from", "Mask", "Its own settings")


def _starts_from(family):
    if not issubclass(family.settings, CanvasSettings):
        return "noise only"
    if family.settings.starts_from_pictures:
        return "an image"
    return "noise only" if family.needs_pictures else "a video"


def _row(family):
    shared = ClipSettings.model_fields | CanvasSettings.model_fields
    own = [name for name in family.settings.model_fields if name not in shared]
    ids, settings = ", ".join(f"`{name}`" for name in family.cards), ", ".join(f"`{name}`" for name in own)
    return (
        family.name,
        ids,
        family.inputs,
        _starts_from(family),
        "yes" if family.settings.takes_mask else "no",
        settings,
    )


def with_current_table(page):
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *map(_row, FAMILIES)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?<=<!-- families -->\n).*(?=<!-- /families -->)", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
