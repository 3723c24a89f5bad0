"""A number of bytes that requests share. Used on the server's event loop only."""

import asyncio
import itertools
from dataclasses import dataclass, field
from math import ceil

from impasto.errors import OverloadedError, RequestError


def in_mib(size: int) -> str:
    return f"{ceil(size / 2**20):,} MiB"


@dataclass(eq=False)
class Claim:
    """A share of a budget."""

    size: int
    arrival: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class Budget:
    """Grants claims in the order of their arrival.

    A later claim may pass the oldest that waits, but only into room which that one will not need. So a small request
    does not queue behind large ones, and a large one is never starved.
    """

    def __init__(self, capacity: int, flag: str) -> None:
        self.capacity = capacity
        self.used = 0
        self._flag = flag
        self._arrivals = itertools.count()
        self._held: set[Claim] = set()
        self._waiting: list[Claim] = []

    def check(self, size: int, what: str, param: str | None = None) -> None:
        """Refuses what could never fit."""
        if size > self.capacity:
            limit = f"over the limit of {in_mib(self.capacity)} ({self._flag})"
            raise RequestError(f"{what} can take {in_mib(size)} of the server's memory, {limit}", param=param)

    def take(self, size: int) -> Claim:
        """A claim that is granted now. Raises if there is no room."""
        claim = self._ask(size)
        if not claim.granted.is_set():
            self.release(claim)
            raise OverloadedError(
                f"the queue is full: this request needs {in_mib(size)}, and others hold {in_mib(self.used)}"
                f" of {in_mib(self.capacity)} ({self._flag})"
            )
        return claim

    async def wait_for(self, size: int) -> Claim:
        """A claim, once there is room for it."""
        claim = self._ask(size)
        try:
            await claim.granted.wait()
        except asyncio.CancelledError:
            self.release(claim)
            raise
        return claim

    def shrink(self, claim: Claim, size: int) -> None:
        """Gives back what a granted claim holds beyond `size`."""
        if claim in self._held and size < claim.size:
            self.used -= claim.size - size
            claim.size = size
            self._grant()

    def release(self, claim: Claim) -> None:
        if claim in self._held:
            self._held.remove(claim)
            self.used -= claim.size
        elif claim in self._waiting:
            self._waiting.remove(claim)
        self._grant()

    def _ask(self, size: int) -> Claim:
        # Work that was accepted under a larger limit, as a stored job may be, runs alone.
        claim = Claim(min(size, self.capacity), next(self._arrivals))
        self._waiting.append(claim)
        self._grant()
        return claim

    def _grant(self) -> None:
        while self._waiting and self.used + self._waiting[0].size <= self.capacity:
            self._hold(self._waiting.pop(0))
        if not self._waiting:
            return
        oldest, *later = self._waiting
        passed = sum(claim.size for claim in self._held if claim.arrival > oldest.arrival)
        spare = min(self.capacity - self.used, self.capacity - oldest.size - passed)
        for claim in later:
            if claim.size <= spare:
                spare -= claim.size
                self._waiting.remove(claim)
                self._hold(claim)

    def _hold(self, claim: Claim) -> None:
        self._held.add(claim)
        self.used += claim.size
        claim.granted.set()
