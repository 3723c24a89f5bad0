"""What every reader gives: the fields of one row of the file, or why they cannot be read."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Record:
    """One row as it is written, with its fields under their settings' names."""

    line: int  # on which it begins, counted from 1
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # then `fields` holds what could be read
