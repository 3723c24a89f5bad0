"""Reads a batch's file, one row at a time: a table, JSON lines or bare prompts."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from impasto.batch.cells import field_name
from impasto.batch.records import Record
from impasto.batch.tables import Lines, begins_a_table, read_table
from impasto.errors import ConfigError, RequestError

_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_UNDECODED = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of a byte that the encoding lacks
_BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"
_TITLE_LINES = 10  # under which a header is still looked for
_JSON_DOCUMENT = re.compile(r'\s*([\[{]\s*$|\[\s*[{"])')
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods; .xls


def read_records(
    path: Path, form: str | None = None, encoding: str = "utf-8", ignored: Iterable[str] = ()
) -> Iterator[Record]:
    """The file's rows. It raises ConfigError for a fault of the whole file; a row's own is in its record."""
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            if file.buffer.peek(4).startswith(_WORKBOOKS):  # type: ignore[attr-defined]
                raise ConfigError("it is a workbook or a zip file, whatever its name says; save it as CSV UTF-8")
            lines = ((number, line.removeprefix(_BOM)) for number, line in enumerate(file, 1))
            form = form or _BY_SUFFIX.get(path.suffix.lower())
            for record in _read(lines, form, encoding, {field_name(name) for name in ignored}):
                yield _refusing_undecoded(record, encoding)
    except OSError as error:
        raise ConfigError(f"cannot read {str(path)!r}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{str(path)!r} {_not_in(encoding)}") from None
    except ConfigError as error:
        raise ConfigError(f"{str(path)!r}: {error}") from None


def _read(lines: Lines, form: str | None, encoding: str, ignored: Collection[str]) -> Iterator[Record]:
    lines = dropwhile(lambda line: not line[1].strip(), lines)
    if (first := next(lines, None)) is None:
        return iter(())
    number, text = first
    if text.count("\0") > len(text) // 4 or text.startswith(("\udcff\udcfe", "\udcfe\udcff")):
        raise ConfigError(f'it is not {encoding} text; for Excel\'s "Unicode text", pass --encoding utf-16')
    head = [first, *islice(lines, _TITLE_LINES)]
    lines = chain(head, lines)
    form = form or _form_of([line for _, line in head])
    if form == "csv":
        return read_table(lines, ignored)
    if form == "text":
        return (Record(number, {"prompt": line.strip()}) for number, line in lines if line.strip())
    if text.lstrip().startswith("[") or text.strip() == "{":
        raise ConfigError(f"line {number} begins a JSON document, and each line must be one object; try jq -c '.[]'")
    return (_json_record(number, line, ignored) for number, line in lines if line.strip())


def _form_of(head: list[str]) -> str:
    """From its first lines, for a file whose suffix does not say: Excel saves tables as .txt, and a pipe has none."""
    if "prompt" in _json_record(1, head[0], ()).fields or _JSON_DOCUMENT.match(head[0]):
        return "jsonl"
    return "csv" if any(map(begins_a_table, head)) else "text"


def _json_record(number: int, line: str, ignored: Collection[str]) -> Record:
    try:
        value = json.loads(line, object_pairs_hook=_without_repeats)
        if not isinstance(value, dict):
            raise RequestError(f'it must be an object, such as {{"prompt": "a cat"}} (got {line.strip()!r:.60})')
        fields = _without_repeats([(field_name(key), each) for key, each in value.items()])
    except json.JSONDecodeError as error:
        return Record(number, problem=f"it is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return Record(number, problem=str(error))
    return Record(number, {name: each for name, each in fields.items() if each is not None and name not in ignored})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise RequestError(f"{name!r:.80} is given twice")
        members[name] = value
    return members


def _refusing_undecoded(record: Record, encoding: str) -> Record:
    text = json.dumps(record.fields, ensure_ascii=False)
    if _UNDECODED.search(text):
        return replace(record, problem=f"it {_not_in(encoding)}")
    if re.search(r"(?<!\\)(\\\\)*\\u0000", text):
        return replace(record, problem="it holds a NUL character")
    return record


def _not_in(encoding: str) -> str:
    return f"is not {encoding} text; save the file as UTF-8, or name its encoding, as in --encoding cp1252"
