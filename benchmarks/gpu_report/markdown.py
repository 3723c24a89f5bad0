"""Tables and numbers, as the page shows them."""

from collections.abc import Iterable, Sequence
from math import inf

import numpy as np

MISSING = "-"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def shown(value: float | None, form: str) -> str:
    return MISSING if value is None else form.format(value)


def seconds(value: float | None) -> str:
    return shown(value, "{:.3f} s")


def milliseconds(value: float | None) -> str:
    return MISSING if value is None else f"{1000 * value:.1f} ms"


def times(value: float | None) -> str:
    return shown(value, "{:.2f}x")


def giga(value: float) -> str:
    """In billions, to three digits."""
    return np.format_float_positional(value / 1e9, precision=3, fractional=False, trim="-")


def tera(value: float) -> str:
    return giga(value / 1000)


def decibels(value: float | None) -> str:
    return "identical" if value == inf else shown(value, "{:.1f} dB")
