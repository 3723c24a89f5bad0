"""A progress bar over the steps of several requests."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn


class StepBar:
    """Shown on a terminal and in a notebook. `update` may be called from any thread."""

    def __init__(self, show: bool) -> None:
        console = Console(stderr=True)
        self._progress = Progress(
            "Denoising",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._show = show and (console.is_terminal or console.is_jupyter)
        self._task = self._progress.add_task("", total=None)
        self._steps: dict[int, tuple[int, int]] = {}

    def update(self, request: int, done: int, total: int) -> None:
        self._steps[request] = done, total
        completed, overall = map(sum, zip(*self._steps.values(), strict=True))
        self._progress.update(self._task, completed=completed, total=overall)

    def __enter__(self) -> Self:
        if self._show:
            self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._show:
            self._progress.stop()
