"""The engine's real dispatcher, with a clock that jumps and workers that only take the time that a cost model says.

A device's stages take turns here: side by side they would share its arithmetic, which the model knows nothing of.
"""

import heapq
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from math import inf
from typing import Any

from benchmarks.traffic import Arrival, Size
from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.engine.actions import Send, Start
from impasto.engine.costs import Costs
from impasto.engine.dispatcher import Dispatcher
from impasto.engine.ledger import Entry, Ticket
from impasto.engine.pending import Pending
from impasto.families.z_image.settings import ZImageSettings
from impasto.messages import MAIN_LANE, Admit, Assist, Course, Decode, Done, Encode, Job, Ready, Save, Snapshot, Step
from impasto.request import Noise

_SERVER_DEVICES = 8  # more are several servers, behind a balancer that picks the one with the fewest open requests
_JITTER = 0.03


@dataclass(frozen=True)
class Machine:
    costs: Costs  # the truth, which the dispatcher has to learn
    rows: int  # of a request
    token_budget: int

    def job(self, name: str, size: Size, slo_seconds: float | None = None) -> Job:
        settings = ZImageSettings(prompt="", num_inference_steps=size[1])
        return Job(name, settings, Noise(0), self.rows * (size[0] // 16) ** 2, rows=self.rows, slo_seconds=slo_seconds)

    def alone(self, size: Size) -> float:
        return self.costs.expected(Encode, [job := self.job("", size)]) + self.costs.left(job, size[1])


# FLUX.1-dev. The rates give xDiT's published 4.30 s for 28 steps at 1024 px, and 1.63 s on four cards.
_H100_RATES = {Encode: [0.04, 0], Step: [0.010, 0.0123, 24e-6, 1.63e-9, 0.003, 6e-6], Decode: [0.01, 25e-6, 0.005]}
H100 = Machine(Costs.of_rates(_H100_RATES), rows=1, token_budget=32768)


@dataclass(frozen=True)
class Policy:
    name: str
    degree: int = 1  # devices in a replica
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_fifo(self) -> bool:
        return self.settings.get("scheduling_policy") == "fifo"


class _Simulation:
    def __init__(self, machine: Machine, policy: Policy, devices: int) -> None:
        self.now, self._machine, self._degree = 0.0, machine, policy.degree
        self._events: list[tuple[float, int, Dispatcher, list[tuple[int, Done]]]] = []
        self._order, self._rng = count(), random.Random(0)
        each = min(devices, _SERVER_DEVICES)
        config = build_config(num_replicas=each // policy.degree, watchdog_timeout=0, **policy.settings)
        self.servers = [Dispatcher(config, lambda: self.now, parameters=10**9) for _ in range(devices // each)]
        samples = [machine.job("", (side, 2)).estimate for side in (256, 1024)]
        timings = [(kind, job, self._seconds(kind, [job], 1)) for kind in (Encode, Step, Decode) for job in samples]
        for server in self.servers:
            for action in server.poll():
                assert isinstance(action, Start)
                server.started(action.group, Ready("cpu", "", False, machine.token_budget * policy.degree, 0, timings))

    def run_until(self, end: float) -> None:
        while self._events and self._events[0][0] <= end:
            self.now, _, server, answers = heapq.heappop(self._events)
            for replica, done in answers:
                server.answered(replica, [done])
            self.poll(server)

    def poll(self, server: Dispatcher) -> None:
        """A team's helpers come straight after their leader, and answer with it."""
        answers: list[tuple[int, Done]] = []
        for action in server.poll():
            assert isinstance(action, Send)
            pending = server.replicas[action.group].pending[MAIN_LANE]
            if pending.kind is not Assist:
                seconds, answers = self._seconds(pending.kind, pending.loads, pending.degree), []
                heapq.heappush(self._events, (self.now + seconds, next(self._order), server, answers))
            answers.append((action.group, answer_to(pending)))

    def _seconds(self, kind: type, loads: Sequence[Course], team: int) -> float:
        return self._machine.costs.expected(kind, loads, team * self._degree) * self._rng.lognormvariate(0, _JITTER)


def answer_to(pending: Pending) -> Done:
    """What workers would say if every job went as the front estimates."""
    done = Done(lane=pending.lane)
    for task, course in zip(pending.tasks, pending.loads, strict=True):
        if pending.kind is Admit:
            done.courses[task.id] = course
        elif pending.kind is Step:
            stage = Stage.DECODE if course.steps_left == 1 else Stage.DENOISE
            done.courses[task.id] = replace(course, stage=stage, steps_done=course.steps_done + 1)
        elif pending.kind is Save:
            done.snapshots[task.id] = Snapshot(course.steps_done, b"")
        elif pending.kind is Decode:
            done.outputs[task.id] = None
    return done


def simulate(machine: Machine, policy: Policy, devices: int, trace: Sequence[Arrival]) -> list[float]:
    """Each request's latency."""
    simulation, ends = _Simulation(machine, policy, devices), {}
    for index, arrival in enumerate(trace):
        simulation.run_until(arrival.time)
        simulation.now = arrival.time
        job = machine.job(str(index), arrival.size, None if policy.is_fifo else arrival.slo_seconds)
        entry = Entry(Ticket(job.id), [job])
        entry.ticket.add_done_callback(lambda _, index=index: ends.__setitem__(index, simulation.now))
        server = min(simulation.servers, key=lambda each: len(each.ledger.entries))
        server.accept(entry)
        simulation.poll(server)
    simulation.run_until(inf)
    return [ends[index] - arrival.time for index, arrival in enumerate(trace)]
