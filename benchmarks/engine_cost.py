"""The engine's own CPU time per step, against the length of its queue: `python -m benchmarks.engine_cost`.

The real dispatcher and driver serve workers that answer at once. Each finished request is replaced, so the queue keeps
its length, and the figure includes arrivals, routing and settling. It leaves out pickling and sockets, which do not
depend on the queue. The exit status is 1 if 1,000 waiting requests cost more than twice as much as 100.
"""

import asyncio
import itertools
import statistics
import sys
import time

from benchmarks.simulator import answer_to
from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.engine.dispatcher import Dispatcher
from impasto.engine.driver import Driver
from impasto.engine.ledger import Entry, Ticket
from impasto.families.z_image.settings import ZImageSettings
from impasto.messages import Job, Ready, Step
from impasto.request import Noise

REPLICAS, BATCH, STEPS, ROUNDS = 2, 8, 10_000, 5
TOKENS = 16  # so few that every batch is full; larger jobs would make it grow with the queue, and its cost with it


class InstantGroup:
    description = "nowhere"

    def __init__(self, replica, on_step):
        self.pids = []
        self._replica, self._on_step = replica, on_step
        self._lanes = asyncio.Queue()

    async def start(self, samples):
        overlapping = frozenset([Stage.ENCODE, Stage.DECODE])
        return Ready("cpu", "float32", False, token_budget=10**9, weight_bytes=0, overlapping=overlapping)

    def send(self, lane, command):
        self._lanes.put_nowait(lane)

    async def receive(self):
        await asyncio.sleep(0)  # as a socket would, so that the other replica gets its turn
        lane = await self._lanes.get()
        pending = self._replica.pending[lane]
        if pending.kind is Step:
            self._on_step()
        return [answer_to(pending)]

    async def close(self):
        self._lanes = None


def seconds_per_step(waiting):
    config = build_config(num_replicas=REPLICAS, max_num_seqs=BATCH, request_timeout=3600)
    dispatcher = Dispatcher(config, time.monotonic, parameters=10**9)
    kinds = itertools.cycle([ZImageSettings(prompt="", num_inference_steps=steps) for steps in (4, 9, 20, 30)])
    names, steps, marks = map(str, itertools.count()), itertools.count(), []

    def submit():
        name = next(names)
        entry = Entry(Ticket(name), [Job(name, next(kinds), Noise(0), tokens=TOKENS)], lambda *_: None)
        entry.ticket.add_done_callback(lambda ticket: ticket.exception() or submit())
        driver.post(dispatcher.accept, entry)

    def on_step():
        if next(steps) in (100, 100 + STEPS):
            marks.append(time.process_time())
            if len(marks) == 2:
                driver.close()

    driver = Driver(dispatcher, lambda index: InstantGroup(dispatcher.replicas[index], on_step))
    for _ in range(waiting + REPLICAS * BATCH):
        submit()
    driver.run(lambda: None)
    driver.started.result()  # raises the cause if the workers failed to start
    return (marks[1] - marks[0]) / STEPS


def main():
    lengths = (100, 1000, 10_000)
    rounds = [[seconds_per_step(waiting) for waiting in lengths] for _ in range(ROUNDS)]
    costs = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for waiting, cost in zip(lengths, costs, strict=True):
        print(f"{waiting:>6} waiting: {cost * 1e6:.0f} us of CPU per step, {cost / costs[0]:.2f}x")
    sys.exit(costs[1] > 2 * costs[0])


if __name__ == "__main__":
    main()
