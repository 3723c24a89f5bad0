"""The process that is Ray's driver, and runs an engine's groups for it.

Ray ends its driver with `_exit`: a minute after the head dies, and at the first large message after this machine's node
does. While either is frozen, its calls block. Neither may happen to the process that owes the clients their answers.
"""

import asyncio
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection

from impasto.errors import ImpastoError, as_failure
from impasto.executors.ray import RayGroup
from impasto.executors.ray_connection import join_cluster, reach_cluster
from impasto.executors.ray_messages import (
    Close,
    Closed,
    Forward,
    FromGroup,
    GroupNews,
    Heartbeat,
    Join,
    Joined,
    Open,
    Order,
    Placed,
    Report,
)
from impasto.messages import Fatal

logger = logging.getLogger("impasto.executors.ray_bridge")  # as a program, its own name is __main__

_HEARTBEAT_SECONDS = 1
_LOG_SECONDS = 0.5  # for the workers' last lines, which come by way of the head


class Reports:
    """The way to the engine's process, for any thread. To a `QueueHandler` it is a queue."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def put_nowait(self, report: Report) -> None:
        with self._lock, suppress(OSError):  # the engine has gone, and this process is about to
            self._connection.send(report)


class Groups:
    """Carries out the engine's orders, on the event loop."""

    def __init__(self, join: Join, reports: Reports) -> None:
        self._join = join
        self._reports = reports
        self._open: dict[int, tuple[RayGroup, asyncio.Task[None]]] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def obey(self, order: Order) -> None:
        try:
            match order:
                case Open():
                    self._start(order)
                case Forward(key, lane, command):
                    group, _ = self._open[key]
                    group.send(lane, command)
                case Close(key):
                    closing = asyncio.create_task(self._close(key))
                    self._closing.add(closing)
                    closing.add_done_callback(self._closing.discard)
        except Exception as error:
            self._fail(order.key, error)

    def _start(self, order: Open) -> None:
        def on_placed(description: str, pids: list[int]) -> None:
            self._tell(order.key, Placed(description, pids))

        group = RayGroup(self._join.config, self._join.model, order.index, order.resource, on_placed)
        self._open[order.key] = group, asyncio.create_task(self._serve(group, order))

    async def _serve(self, group: RayGroup, order: Open) -> None:
        try:
            self._tell(order.key, await group.start(order.samples))
            while True:
                self._tell(order.key, await group.receive())
        except Exception as error:
            self._fail(order.key, error)

    async def _close(self, key: int) -> None:
        group, serving = self._open.pop(key)
        serving.cancel()
        await asyncio.wait([serving])
        try:
            await group.close()
        except Exception:
            logger.exception("A group's place on Ray could not be given back")
        self._tell(key, Closed())

    def _fail(self, key: int, error: Exception) -> None:
        if not isinstance(error, ImpastoError):
            logger.error("A group of workers failed unexpectedly", exc_info=error)
        self._tell(key, as_failure(error))

    def _tell(self, key: int, news: GroupNews) -> None:
        self._reports.put_nowait(FromGroup(key, news))


def _take_orders(connection: Connection, loop: asyncio.AbstractEventLoop, groups: Groups) -> None:
    """Ends this process when the engine says so or has gone, whatever the other threads are stuck in."""
    try:
        with suppress(EOFError, OSError):
            while (order := connection.recv()) is not None:
                loop.call_soon_threadsafe(groups.obey, order)
                del order  # which may be large, and the next far off
        time.sleep(_LOG_SECONDS)
    except Exception:
        logger.exception("The bridge to Ray could not read an order")
    finally:
        os._exit(0)  # `ray.shutdown` would wait for the head. Ray removes the actors of a driver that has gone


def _send_heartbeats(reports: Reports) -> None:
    while True:
        if reach_cluster():
            reports.put_nowait(Heartbeat())
        time.sleep(_HEARTBEAT_SECONDS)


def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    reports = Reports(connection)
    ours = logging.getLogger("impasto")  # the engine's process decides what is shown, and how
    ours.addHandler(QueueHandler(reports))  # type: ignore[arg-type]
    ours.setLevel(logging.DEBUG)
    ours.propagate = False

    join: Join = connection.recv()
    sys.argv = [join.script]
    loop = asyncio.new_event_loop()
    threading.Thread(target=_take_orders, args=[connection, loop, Groups(join, reports)], daemon=True).start()
    try:
        resource = join_cluster(join.address, join.runtime_env)
    except ImpastoError as error:
        reports.put_nowait(Fatal(error))
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a supervisor may signal every process, and the drain needs this one
    reports.put_nowait(Joined(resource))
    threading.Thread(target=_send_heartbeats, args=[reports], daemon=True).start()
    loop.run_forever()


if __name__ == "__main__":
    main(int(sys.argv[1]))
