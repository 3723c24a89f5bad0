"""Simulated time: a clock that jumps from one event to the next."""

import heapq
from itertools import count


class Timeline:
    def __init__(self):
        self.now = 0.0
        self.log = []  # what happened, for a replay to print and to compare
        self._events = []
        self._order = count()

    def at(self, time, event, *arguments):
        heapq.heappush(self._events, (max(time, self.now), next(self._order), event, arguments))

    def after(self, seconds, event, *arguments):
        self.at(self.now + seconds, event, *arguments)

    def note(self, *words):
        self.log.append((self.now, *words))

    def run_until(self, end):
        while self._events and self._events[0][0] <= end:
            self.now, _, event, arguments = heapq.heappop(self._events)
            event(*arguments)
        self.now = end
