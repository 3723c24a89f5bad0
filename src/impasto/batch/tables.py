"""Reads CSV and its kin, whichever delimiter the header shows."""

import csv
import logging
import re
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from typing import Any

from impasto.batch.cells import cell_value, field_name
from impasto.batch.records import Record
from impasto.batch.rows import REPEATABLE
from impasto.errors import ConfigError, RequestError

logger = logging.getLogger(__name__)

Lines = Iterator[tuple[int, str]]  # each with its number

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, where a spreadsheet leaves other countries' delimiters unquoted
_CELL_LINES = 50  # within which a cell with a broken quote may end
_DECLARATION = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n?', re.IGNORECASE)


def begins_a_table(line: str) -> bool:
    """Whether a line is a header with a prompt column, or Excel's `sep=`."""
    return bool(_DECLARATION.fullmatch(line) or _delimiter_of(line))


def read_table(lines: Lines, ignored: Collection[str]) -> Iterator[Record]:
    """The rows under the header. Blank ones are none."""
    names, delimiter = _read_header(lines)
    for name in names:
        if name and name not in (*REPEATABLE, *ignored) and names.count(name) > 1:
            raise ConfigError(f"the header has two columns for {name!r:.80}")
    for taken, cells in _split(lines, delimiter):
        line = taken[0][0]
        last = taken[-1][0]
        if isinstance(cells, csv.Error):
            extent = f"; the row seems to run to line {last}" if last > line else ""
            yield Record(line, problem=_quoting_problem(cells) + extent)
        elif any(cells):
            if last > line and all(text.count(delimiter) >= len(names) - 1 for _, text in taken):
                logger.warning("Lines %d to %d are one row, by their quotes, though each looks like a row", line, last)
            yield _record(line, names, cells, ignored)


def _read_header(lines: Lines) -> tuple[list[str], str]:
    """The columns' names, and the delimiter."""
    declared = None
    for number, line in lines:
        if declaration := _DECLARATION.fullmatch(line):
            declared = declaration[1]
        elif line.strip(f'{_DELIMITERS}" \n'):
            delimiter = declared or _delimiter_of(line)
            if delimiter is None or "prompt" not in (names := _names(line, delimiter)):
                raise ConfigError(
                    f"line {number} must be the header, with a column named prompt (got {line.strip()!r:.100});"
                    " remove any title above it, or use --format text for a file of bare prompts"
                )
            return names, delimiter
    raise ConfigError("it has no header and no rows")


def _delimiter_of(header: str) -> str | None:
    return next((each for each in _NO_DELIMITER + _DELIMITERS if "prompt" in _names(header, each)), None)


def _names(header: str, delimiter: str) -> list[str]:
    try:
        return [field_name(cell) for cell in next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def _split(lines: Lines, delimiter: str) -> Iterator[tuple[list[tuple[int, str]], list[str] | csv.Error]]:
    """Each row's lines and its cells. After a broken quote, the lines that it swallowed are read again."""
    taken: list[tuple[int, str]] = []
    given_back: deque[tuple[int, str]] = deque()

    def texts() -> Iterator[str]:
        while line := given_back.popleft() if given_back else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True), None)
        except csv.Error as error:
            list(islice(texts(), _CELL_LINES))
            count = _lines_of_broken_row([text for _, text in taken[:_CELL_LINES]], delimiter)
            given_back.extendleft(reversed(taken[count:]))
            yield taken[:count], error
            continue
        if cells is None:
            return
        yield taken, [cell.strip() for cell in cells]


def _lines_of_broken_row(texts: list[str], delimiter: str) -> int:
    """One, unless its quotes pair up at the end of a cell on a later line. The rest of that cell is no new row."""
    quotes = 0
    for count, text in enumerate(texts, 1):
        quotes += text.count('"')
        if quotes % 2 == 0:
            return count if text.rpartition('"')[2][:1] in (delimiter, "\n", "") else 1
    return 1


def _quoting_problem(error: csv.Error) -> str:
    if "field limit" in str(error):
        return f"a quote is never closed, or a cell has over {csv.field_size_limit()} characters"
    return 'a quote is never closed, or text follows the closing one; inside a quoted cell, write " as ""'


def _record(line: int, names: list[str], cells: list[str], ignored: Collection[str]) -> Record:
    if [field_name(cell) for cell in cells] == names:
        return Record(line, problem="it repeats the header")
    fields: dict[str, Any] = {}
    problems = []
    for column, (name, text) in enumerate(zip_longest(names, cells, fillvalue=""), 1):
        if not text or name in ignored:
            continue
        if not name:
            problems.append(f"column {column} has no heading (got {text!r:.60}); quote a cell that holds the delimiter")
            continue
        try:
            value = cell_value(name, text)
        except RequestError as error:
            problems.append(str(error))
            continue
        if name in REPEATABLE:
            fields.setdefault(name, []).extend(value if isinstance(value, list) else [value])
        else:
            fields[name] = value
    return Record(line, fields, problems[0] if problems else None)
