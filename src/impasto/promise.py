"""A future for something that goes on whether or not anyone waits."""

from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def promise() -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it
    return future
