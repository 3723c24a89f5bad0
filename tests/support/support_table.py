"""Writes the docs' table of families from the registry: `python -m tests.support.support_table`."""

import re
from pathlib import Path

from impasto.catalog.settings import ClipSettings
from impasto.families import FAMILIES

PAGE = Path(__file__).parents[2] / "docs/models.md"
_COLUMNS = ("Family", "Known ids", "Input images", "Mask", "Its own settings")


def _row(family):
    own = [name for name in family.settings.model_fields if name not in ClipSettings.model_fields]
    ids, settings = ", ".join(f"`{name}`" for name in family.cards), ", ".join(f"`{name}`" for name in own)
    return family.name, ids, family.inputs, "yes" if family.settings.takes_mask else "no", settings


def with_current_table(page):
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *map(_row, FAMILIES)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?<=<!-- families -->\n).*(?=<!-- /families -->)", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
