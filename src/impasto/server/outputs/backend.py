"""What the output store needs of the place that holds its objects."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO, Protocol

from impasto.errors import UnavailableError


class OutputStoreError(UnavailableError):
    """The output store did not do as it was asked. The reason names no object, since a picture's name is a secret."""

    def __init__(self, reason: str, is_refusal: bool = False) -> None:
        super().__init__(f"the output store cannot be used: {reason}")
        self.reason = reason
        self.is_refusal = is_refusal  # it answers, and waiting will not change the answer


class Backend(Protocol):
    """Objects by key. Every method blocks, may be called from any thread, and may raise OutputStoreError."""

    def put(self, key: str, content: IO[bytes]) -> None:
        """Writes an object durably. No reader sees a part of it."""

    def size(self, key: str) -> int | None:
        """None if there is no such object."""

    def reading(self, key: str) -> AbstractContextManager[IO[bytes] | None]:
        """The object's stream, or None if there is no such object."""

    def delete(self, key: str) -> None:
        """Deletes the object, if there is one."""

    def keys(self, folder: str) -> Iterator[str]:
        """The keys in a folder, in their order."""


def read(backend: Backend, key: str) -> bytes | None:
    with backend.reading(key) as stream:
        return None if stream is None else stream.read()
