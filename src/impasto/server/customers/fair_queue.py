"""Weighted fair queueing among customers, in front of one model's engine. It does no I/O, and has no clock.

It has two parts. Each customer may have only a few requests that wait inside the engine, so that a flood neither
swells the batches nor takes the outputs' memory. And each request that goes in gets its virtual finish time as its
priority, so that the engine shares out its steps by work, and not by the count of requests.
"""

from bisect import insort
from collections import Counter
from dataclasses import dataclass
from typing import Generic, TypeVar


@dataclass(eq=False)
class Place:
    """One request, from its arrival until it has its answer."""

    customer: str | None
    priority: int = 0  # the client's, which orders that customer's requests alone
    has_started: bool = False
    virtual_start: int | None = None  # once its work is known
    work: int = 0
    share_done: float = 0.0


P = TypeVar("P", bound=Place)


class FairQueue(Generic[P]):
    def __init__(self) -> None:
        self.released: set[P] = set()
        self._waiting: dict[str | None, list[P]] = {}
        self._unstarted: Counter[str | None] = Counter()  # of the released
        self._virtual_finish: dict[str | None, int] = {}  # of each customer's latest request

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    @property
    def is_empty(self) -> bool:
        return not self._waiting and not self.released

    def add(self, place: P) -> None:
        insort(self._waiting.setdefault(place.customer, []), place, key=lambda each: each.priority)

    def release(self, most_unstarted: float) -> list[P]:
        """The requests that may go on now, if each customer may have so many in the engine that have not started."""
        released = []
        for customer, line in list(self._waiting.items()):
            while line and self._unstarted[customer] < most_unstarted:
                released.append(line.pop(0))
                self._unstarted[customer] += 1
            if not line:
                del self._waiting[customer]
        self.released.update(released)
        return released

    def charge(self, place: P, work: int) -> int:
        """Counts a released request's work against its customer, and returns its virtual finish time.

        A customer who has been away starts level with the oldest open work, so that idleness earns no credit.
        """
        open_starts = [each.virtual_start for each in self.released if each.virtual_start is not None]
        if not open_starts and not self._waiting:
            self._virtual_finish.clear()  # nobody has been kept waiting, so nothing is owed
        own = self._virtual_finish.get(place.customer, 0)
        now = min(open_starts, default=max(self._virtual_finish.values(), default=0))
        place.virtual_start = max(now, own)
        place.work = work
        self._virtual_finish[place.customer] = place.virtual_start + work
        return place.virtual_start + work

    def note_started(self, place: P) -> None:
        if place in self.released and not place.has_started:
            place.has_started = True
            self._unstarted[place.customer] -= 1

    def remove(self, place: P) -> None:
        """Takes a request out. Its customer gets back the work that was not done, as for one that was cancelled."""
        if place in self.released:
            self.note_started(place)
            self.released.remove(place)
            if place.virtual_start is not None:
                self._virtual_finish[place.customer] -= round(place.work * (1 - place.share_done))
            return
        self._waiting[place.customer].remove(place)
        if not self._waiting[place.customer]:
            del self._waiting[place.customer]
