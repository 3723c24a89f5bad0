"""Tells the person at the terminal how a batch goes."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from impasto.errors import printable


class Report:
    """Lines on standard error; and on a terminal, a bar over the rows beneath them."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
        self._progress = Progress(
            "Rows",
            *columns,
            console=self._console,
            redirect_stdout=False,
            speed_estimate_period=3600,  # a clip may take minutes
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("", start=False)

    def say(self, text: str) -> None:
        self._console.out(printable(text), highlight=False)

    @contextmanager
    def bar(self, done: int, total: int) -> Iterator[None]:
        self._progress.reset(self._task, completed=done, total=total)
        with self._progress:
            yield

    def advance(self) -> None:
        self._progress.advance(self._task)
