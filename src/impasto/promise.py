"""A future for something that goes on whether or not anyone waits."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")


def promise() -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it
    return future


def resolved(value: T) -> Future[T]:
    """A future that has its result already."""
    future: Future[T] = promise()
    future.set_result(value)
    return future


def in_background(work: Callable[[], T]) -> Future[T]:
    """Runs it on a thread that does not hold up the process's exit, as a download on asyncio's threads would."""
    result: Future[T] = promise()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return result
