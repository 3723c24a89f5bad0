"""One call of a stock pipeline, which advances a step at a time.

The call runs in a thread, and waits after each step for the next command. That gives it progress and cancellation. A
pipeline reports its steps to its progress bar, so that is where it waits. A few modular ones have a bar of their own,
and wait before each forward of their denoiser.
"""

from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, Self

from impasto.config.stages import Stage
from impasto.errors import RequestError
from impasto.messages import Course, Job
from impasto.request import Output


class _DroppedError(BaseException):
    """Ends a call that is no longer wanted. It is not an Exception, so that no pipeline catches it."""


class PipelineCall:
    """One run of the pipeline, and its progress bar."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.began_steps = False
        self.permits: SimpleQueue[bool] = SimpleQueue()  # whether to go on
        self.stops: SimpleQueue[Future[Output] | None] = SimpleQueue()  # None for a pause
        self.end: Future[Output] | None = None
        self._steps = job.estimate.steps  # until the progress bar tells
        self._steps_done = 0
        self._has_bar = False

    @property
    def course(self) -> Course:
        """Where the call stands. Whatever follows its first progress bar counts as decoding."""
        if self.end is not None or self._steps_done >= self._steps:
            return replace(self.job.estimate, stage=Stage.DECODE, steps_done=self._steps, steps=self._steps)
        return replace(self.job.estimate, stage=Stage.DENOISE, steps_done=self._steps_done, steps=self._steps)

    def resume(self, go_on: bool = True) -> None:
        """Lets the call run to its next pause, or to its end."""
        if self.end is None:
            self.permits.put(go_on)
            self.end = self.stops.get()

    def progress_bar(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> Any:
        steps = len(iterable) if total is None and isinstance(iterable, Sized) else total
        if not self._has_bar:
            settings = self.job.settings
            if steps == 0 and (settings.inputs.references or "strength" in settings.model_fields_set):
                raise RequestError("strength leaves no step to run; raise it, or num_inference_steps", param="strength")
            self._steps = self._steps_done + steps if steps else self._steps
        self.began_steps = self._has_bar = True
        self._pause()
        return self if iterable is None else self._counted(iterable)

    def update(self, steps: int = 1) -> None:
        self._steps_done += steps
        self._pause()

    def before_forward(self) -> None:
        """Counts the last forward as a step, where no progress bar does. How many will follow is not known."""
        if self._has_bar:
            return
        self._steps_done += 1 if self.began_steps else 0
        self._steps = max(self._steps, self._steps_done + 1)
        self.began_steps = True
        self._pause()

    def set_description(self, *_: Any, **__: Any) -> None:
        """Nothing shows a bar's text."""

    def close(self) -> None:
        """It holds nothing."""

    def _pause(self) -> None:
        self.stops.put(None)
        if not self.permits.get():
            raise _DroppedError

    def _counted(self, iterable: Iterable[Any]) -> Iterator[Any]:
        for item in iterable:
            yield item
            self.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None
