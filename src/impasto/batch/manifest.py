"""Writes how each row stands: as CSV for spreadsheets, and as JSON lines for programs."""

import csv
import json
import re
from collections.abc import Iterator
from typing import Any

from impasto.batch.folder import Folder
from impasto.batch.journal import Journal
from impasto.batch.recipes import file_checksum

TABLE = "manifest.csv"
JSON_LINES = "manifest.jsonl"
MANIFESTS = (TABLE, JSON_LINES)

_COLUMNS = ("line", "id", "status", "file", "seed", "prompt", "message")
# Where a formula could begin. A spreadsheet that expects another delimiter begins cells after it, and heeds no quotes.
_FORMULA = re.compile(r'(^|[;\t\n])(?=[\s"]*[-=+@])')
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write_manifests(folder: Folder) -> None:
    with folder.draft.open("w", encoding="utf-8-sig", newline="") as file:  # without the mark, Excel misreads UTF-8
        table = csv.DictWriter(file, _COLUMNS)
        table.writeheader()
        table.writerows({name: as_cell(value) for name, value in item.items()} for item in _items(folder.journal))
    _publish(folder, TABLE)
    with folder.draft.open("w", encoding="ascii") as file:
        file.writelines(json.dumps(item) + "\n" for item in _items(folder.journal))
    _publish(folder, JSON_LINES)


def as_cell(value: Any) -> Any:
    """The value so that a spreadsheet never runs it as a formula, nor a terminal as a command."""
    if not isinstance(value, str):
        return value
    return _FORMULA.sub(r"\1'", _CONTROL.sub(lambda found: ascii(found[0])[1:-1], value))


def _items(journal: Journal) -> Iterator[dict[str, Any]]:
    """One for each file, and one for each row that has none."""
    for entry in journal.entries():
        item = dict.fromkeys(_COLUMNS) | entry._asdict()
        if entry.status == "done" and (result := journal.result(entry.id)):
            yield from (item | {"file": file.name, "seed": file.seed} for file in result.files)
        else:
            yield item


def _publish(folder: Folder, name: str) -> None:
    folder.check_free(name)
    folder.journal.note_written(name, file_checksum(folder.draft))
    folder.journal.commit()
    folder.publish(name)
