"""One run of a batch: read every row, find those that are missing, and make them."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from impasto.batch.folder import Folder
from impasto.batch.journal import Entry, Result
from impasto.batch.maker import Maker, StoppedError
from impasto.batch.manifest import MANIFESTS, write_manifests
from impasto.batch.names import checked_id, default_id, stems
from impasto.batch.recipes import recipe_of
from impasto.batch.records import Record
from impasto.batch.report import Report
from impasto.batch.rows import Defaults, Row, build_row
from impasto.errors import ConfigError, ImpastoError, RequestError, printable


@dataclass(frozen=True)
class Tally:
    """How many rows ended in each way."""

    made: int
    kept: int  # from an earlier run
    failed: int
    pending: int

    def __str__(self) -> str:
        text = f"{self.made} made, {self.kept} already done, {self.failed} failed"
        return f"{text}, {self.pending} left" if self.pending else text


class Run:
    """Call `plan`, and then `make_missing`. `source` is the batch's file."""

    def __init__(self, source: Path, defaults: Defaults, maker: Maker, folder: Folder, report: Report) -> None:
        self._source = source
        self._defaults = defaults
        self._maker = maker
        self._folder = folder
        self._journal = folder.journal
        self._report = report
        self._made = 0
        self._kept = 0
        self._warnings: Counter[str] = Counter()  # of rows, by their warning

    def plan(self, records: Iterable[Record]) -> None:
        """Reads all rows before any is made, so that every mistake shows at once and every id is known."""
        for name in MANIFESTS:
            if (self._folder.path / name).resolve() == self._source.resolve():
                raise ConfigError(f"{str(self._source)!r} is where the manifest goes; rename it")
            self._folder.check_free(name)
        for number, record in enumerate(records, 1):
            self._add(number, record)
        changed = 0
        for row, recipe in self._journal.pending():
            with self._failing_alone(row):
                changed += self._compare(row, recipe)
        if changed:
            self._report.say(f"Rows to be made again, since they, the model or the flags have changed: {changed}")
        write_manifests(self._folder)  # so that after a kill, no earlier one calls a changed row done

    def make_missing(self) -> None:
        """Makes the pending rows. However that ends, the manifest says how far it came."""
        if missing := self._journal.count("pending"):
            try:
                with self._report.bar(self._kept, self._kept + missing):
                    asyncio.run(self._make_all(min(missing, self._maker.concurrency)))
            finally:
                write_manifests(self._folder)
        if repeats := self._warnings.total() - len(self._warnings):
            self._report.say(f"Further rows with one of these warnings, which the manifest names: {repeats}")
        if others := self._journal.count_others():
            self._report.say(f"Ids whose files from an earlier run are left alone, and not in the manifest: {others}")

    def tally(self) -> Tally:
        return Tally(self._made, self._kept, self._journal.count("failed"), self._journal.count("pending"))

    def _add(self, number: int, record: Record) -> None:
        given = record.fields.get("id", "")
        entry = Entry(record.line, str(given), str(record.fields.get("prompt", "")), "pending", "")
        holds_id = False
        try:
            entry = entry._replace(id=self._unused_id(default_id(number) if given == "" else given))
            holds_id = True
            if record.problem:
                raise RequestError(record.problem)
            row = build_row(record.line, entry.id, record.fields, self._defaults, self._source.parent)
            recipe = recipe_of(row, self._maker.check(row))
        except RequestError as error:
            message = printable(record.problem or str(error))
            self._journal.add(entry._replace(status="failed", message=message), holds_id)
            self._say(record.line, message)
        else:
            self._journal.add(entry, holds_id, row, recipe)

    def _unused_id(self, given: object) -> str:
        row_id = checked_id(given)
        if line := self._journal.line_with_id(row_id):
            raise RequestError(f"the id {row_id!r} is taken by line {line}; ids must differ in more than case")
        return row_id

    def _compare(self, row: Row, recipe: str) -> bool:
        """Settles a row whose files are there, and refuses one whose cannot be. True if it replaces earlier ones."""
        self._check_inputs(row)
        earlier = self._journal.result(row.id)
        if earlier is None or earlier.recipe != recipe:
            self._check_free(self._names(row, row.count or 1))  # layers are counted only once they are made
            if earlier:
                self._check_source(row, earlier)
            return earlier is not None
        names = self._names(row, len(earlier.files))
        if all(map(self._folder.holds, earlier.files)):
            self._journal.settle(row.line, "done", earlier.warning)
            self._kept += 1
        else:
            self._check_free(names)
        return False

    def _check_inputs(self, row: Row) -> None:
        """Refuses an input that a row of this run may replace, before or after it is read."""
        for path in (Path(each).resolve() for paths in row.inputs.values() for each in paths):
            if path.parent != self._folder.path.resolve() or path.suffix != self._maker.suffix:
                continue
            unnumbered = re.sub(r"_\d+$", "", path.stem)
            if line := self._journal.line_with_id(path.stem) or self._journal.line_with_id(unnumbered):
                raise RequestError(f"its input {path.name!r} is a result of line {line}; put the row in a later batch")

    def _check_free(self, names: list[str]) -> None:
        for name in names:
            self._folder.check_free(name)

    def _check_source(self, row: Row, earlier: Result) -> None:
        """Refuses to replace another file's results. Two files without ids number their rows alike."""
        if earlier.source == self._source.name or self._folder.overwrite:
            return
        if any(map(self._folder.holds, earlier.files)):
            raise RequestError(
                f"the id {row.id!r} has files here from {earlier.source!r}; choose another folder, or pass --overwrite"
            )

    def _names(self, row: Row, count: int) -> list[str]:
        """Of the row's files. A row whose id is one of them keeps it, wherever in the file that row stands."""
        own = stems(row.id, count)
        for stem in own:
            if (line := self._journal.line_with_id(stem)) not in (None, row.line):
                raise RequestError(f"its files are numbered, and {stem!r} is the id of line {line}")
        return [stem + self._maker.suffix for stem in own]

    async def _make_all(self, concurrency: int) -> None:
        rows = self._journal.pending()
        async with self._maker.running():
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(concurrency):
                        group.create_task(self._make_each(rows))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _make_each(self, rows: Iterator[tuple[Row, str]]) -> None:
        """Takes rows from the iterator that all tasks share. Storing awaits nothing, so Ctrl-C never splits it."""
        for row, recipe in rows:
            with self._failing_alone(row):
                made = await self._maker.make(row)
                self._folder.store(row.id, self._names(row, len(made.files)), made, recipe, self._source.name)
                self._journal.settle(row.line, "done", made.warning)
                self._made += 1
                if made.warning:
                    self._warn(row.line, made.warning)
                del made  # or it would stay while the next row is made
            self._report.advance()

    @contextmanager
    def _failing_alone(self, row: Row) -> Iterator[None]:
        try:
            yield
        except StoppedError:
            raise
        except ImpastoError as error:
            self._journal.settle(row.line, "failed", printable(str(error)))
            self._say(row.line, str(error))

    def _warn(self, line: int, warning: str) -> None:
        """Says each warning once, since a flag may bring the same to every row."""
        self._warnings[warning] += 1
        if self._warnings[warning] == 1:
            self._say(line, f"warning: {warning}")

    def _say(self, line: int, message: str) -> None:
        self._report.say(f"{self._source.name}, line {line}: {message}")
