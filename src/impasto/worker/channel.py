"""A worker's connection to the engine."""

import logging
import os
import pickle
import shutil
import socket
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import BinaryIO

from impasto.messages import HEADER, LANES, Command, Lane, Launch, frame

logger = logging.getLogger(__name__)


class Channel:
    """Sorts the engine's commands by lane.

    A thread reads ahead, so the process ends with the engine even while it is stuck in a collective.
    """

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._sending = threading.Lock()
        self._launch: SimpleQueue[Launch] = SimpleQueue()
        self._commands: dict[Lane, SimpleQueue[Command]] = {lane: SimpleQueue() for lane in LANES}
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def receive_launch(self) -> Launch:
        return self._launch.get()

    def receive(self, lane: Lane) -> Command:
        return self._commands[lane].get()

    def send(self, message: object) -> None:
        data = frame(message)
        with self._sending, suppress(ConnectionError):  # the reader is about to end the process
            self._socket.sendall(data)

    def wait_for_end(self) -> None:
        self._reader.join()

    def _read(self) -> None:
        rendezvous = ""
        try:
            with suppress(ConnectionError, EOFError), self._socket.makefile("rb") as stream:
                while True:
                    (length,) = HEADER.unpack(_read_exactly(stream, HEADER.size))
                    message = pickle.loads(_read_exactly(stream, length))
                    if isinstance(message, Launch):
                        rendezvous = message.rendezvous
                        self._launch.put(message)
                    else:
                        lane, command = message
                        self._commands[lane].put(command)
        except Exception:
            logger.exception("A worker could not read the engine's message")
        finally:
            shutil.rmtree(rendezvous, ignore_errors=True)
            os._exit(1)


def _read_exactly(stream: BinaryIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:  # the engine has gone
        raise EOFError
    return data
