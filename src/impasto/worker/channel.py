"""A worker's line to the engine."""

import os
import pickle
import shutil
import socket
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from impasto.messages import HEADER, Launch, frame


class Channel:
    """A thread reads ahead, so the process ends with the engine even while it is stuck in a collective."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def receive(self) -> Any:
        return self._inbox.get()

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # the reader is about to end the process
            self._socket.sendall(frame(message))

    def wait_for_end(self) -> None:
        self._reader.join()

    def _read(self) -> None:
        rendezvous = ""
        try:
            with suppress(ConnectionError), self._socket.makefile("rb") as stream:
                while header := stream.read(HEADER.size):
                    message = pickle.loads(stream.read(*HEADER.unpack(header)))
                    if isinstance(message, Launch):
                        rendezvous = message.rendezvous
                    self._inbox.put(message)
        finally:
            shutil.rmtree(rendezvous, ignore_errors=True)
            os._exit(1)
