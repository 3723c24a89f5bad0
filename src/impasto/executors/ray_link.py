"""The engine's end of one bridge to Ray: the process, the messages to and from it, and the watch on its heartbeats."""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import Pipe
from queue import SimpleQueue

from impasto.errors import ConfigError, ImpastoError, WorkerLostError
from impasto.executors.ray_head import JOIN_SECONDS, LOST, HeadWatch
from impasto.executors.ray_messages import FromGroup, GroupNews, Heartbeat, Join, Joined, Order, Report
from impasto.messages import Fatal
from impasto.promise import promise

logger = logging.getLogger(__name__)

_BRIDGE = (sys.executable, "-P", "-m", "impasto.executors.ray_bridge")
_EXIT_SECONDS = 2


class Link:
    """A bridge's process, and the connection to it. Its own threads do the waiting, so only `close` blocks."""

    def __init__(self, join: Join, watch: HeadWatch) -> None:
        self.watch = watch
        self.joined: Future[str] = promise()  # the resource that serves as a device
        self._address = join.address
        self._lock = threading.Lock()
        self._listeners: dict[int, Callable[[GroupNews], None]] = {}
        self._loss: ImpastoError | None = None
        self._ended = threading.Event()
        self._is_closing = False
        self._orders: SimpleQueue[bytes | None] = SimpleQueue()
        self.send(join)
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*_BRIDGE, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the engine
            )
        self._writer = _started(self._write)
        self._reader = _started(self._read)
        _started(self._count_seconds)

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def send(self, order: Join | Order) -> None:
        if not self.has_ended:
            self._orders.put(pickle.dumps(order, pickle.HIGHEST_PROTOCOL))

    def listen(self, key: int, listener: Callable[[GroupNews], None]) -> None:
        """Has another thread call `listener` with a group's news, of which the last is this link's loss."""
        with self._lock:
            if self._loss is not None:
                raise self._loss
            self._listeners[key] = listener

    def forget(self, key: int) -> None:
        with self._lock:
            self._listeners.pop(key, None)

    def close(self) -> None:
        """Ends the bridge, and waits until it has gone."""
        self._is_closing = True
        self._orders.put(None)
        self._reader.join(_EXIT_SECONDS)
        self._process.kill()
        self._reader.join()

    def _write(self) -> None:
        with suppress(OSError):
            while (order := self._orders.get()) is not None:
                self._connection.send_bytes(order)
                del order  # which may be large, and the next far off
            self._connection.send(None)  # the bridge's sign to end

    def _read(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._take(self._connection.recv())
        finally:
            self._process.kill()
            status = self._process.wait()
            self._end(WorkerLostError(f"{LOST}: the process that held it ended with status {status}"))
            self._orders.put(None)
            self._writer.join()
            self._connection.close()

    def _take(self, report: Report) -> None:
        match report:
            case FromGroup(key, news):
                with self._lock:
                    if listener := self._listeners.get(key):
                        listener(news)
            case Heartbeat() | Joined():
                self._hear(report)
            case Fatal(error):
                self._end(error)
            case logging.LogRecord():
                if (source := logging.getLogger(report.name)).isEnabledFor(report.levelno):
                    source.handle(report)

    def _hear(self, report: Heartbeat | Joined) -> None:
        with self._lock:
            if self._loss is None:
                self.watch.answered()
                if isinstance(report, Joined):
                    self.joined.set_result(report.resource)

    def _count_seconds(self) -> None:
        while not self._ended.wait(1):
            with self._lock:
                self.watch.second_passed()
            if not self.watch.is_overdue:
                continue
            if self.joined.done():
                self._end(WorkerLostError(self.watch.trouble() or LOST))
            else:
                self._end(ConfigError(f"no Ray cluster answered at {self._address!r:.80} within {JOIN_SECONDS} s"))
            self._process.kill()

    def _end(self, loss: ImpastoError) -> None:
        """Tells everyone who waits. Only the first cause counts."""
        with self._lock:
            if self._loss is not None:
                return
            self._loss = loss
            self.watch.lost()
            self._ended.set()
            if not self.joined.done():
                self.joined.set_exception(loss)
            elif not self._is_closing:
                logger.error("Every worker on Ray is lost, as %s. The server tries to join again", loss)
            for listener in self._listeners.values():
                listener(loss)
            self._listeners.clear()


def _started(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="impasto-ray", daemon=True)
    thread.start()
    return thread
