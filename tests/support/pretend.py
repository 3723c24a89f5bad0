"""The real dispatcher, with pretended workers and a clock that the test moves."""

from collections import Counter

import pytest

from impasto.catalog.image_settings import ZImageSettings
from impasto.config.build import build_config
from impasto.engine.dispatcher import Dispatcher, Send, Start, Stop
from impasto.engine.ledger import Entry, Ticket
from impasto.errors import (
    WorkerLostError,
)
from impasto.messages import Admit, Assist, Decode, Done, Drop, Job, Ready, Save, Snapshot, Step
from impasto.request import Noise, Output

KILLED = WorkerLostError("killed")


class Workers:
    """Their picture of a job is its id and the steps that they ran on it."""

    def __init__(self):
        self.phase, self.command, self.steps = "starting", None, {}

    def execute(self):
        command, self.command = self.command, None
        match command:
            case Admit(jobs):
                assert self.steps.keys().isdisjoint(command.ids)
                self.steps |= {job.id: job.resume.steps_done if job.resume else 0 for job in jobs}
            case Step(ids):
                self.steps |= {name: self.steps[name] + 1 for name in ids}
            case Decode(ids):
                return Done({name: Output((name, self.steps.pop(name)), 0) for name in ids})
            case Save(ids, leave):
                take = self.steps.pop if leave else self.steps.get
                return Done(snapshots={name: Snapshot(take(name), b"") for name in ids})
            case Drop(ids):
                self.steps = {name: steps for name, steps in self.steps.items() if name not in ids}
        return Done()


class Bench:
    def __init__(self, parameters=1000, **flags):
        self.now, flags = 0.0, dict(scheduling_policy="fifo") | flags
        self.dispatcher = Dispatcher(build_config(**flags), lambda: self.now, parameters)
        self.groups, self.entries, self.starts, self.batches = {}, {}, [], []
        self.sent = []
        self.answers, self.losses = Counter(), 0
        self.poisons = {}  # by request: the error that its step brings the workers down with
        self.poll()

    def poll(self):
        for action in self.dispatcher.poll():
            match action:
                case Start(index):
                    assert index not in self.groups  # its devices are free
                    assert index < self.dispatcher._config.most_replicas
                    self.groups[index] = Workers()
                    self.starts.append(self.now)
                case Send(index, command):
                    assert (self.groups[index].phase, self.groups[index].command) == ("ready", None)
                    self.groups[index].command = command
                    self.sent.append((index, command))
                case Stop(index, error):
                    assert error or self.groups[index].command is None
                    self.groups[index].phase = "stopping"
                    self.losses += error is not None

    def submit(self, steps=2, count=1, tokens=10, poison=None, **urgency):
        name, kind = str(len(self.entries)), ZImageSettings(prompt="", num_inference_steps=steps)
        entry = self.entries[name] = Entry(
            Ticket(name), [Job(f"{name}/{n}", kind, Noise(0), tokens, **urgency) for n in range(count)]
        )
        entry.ticket.add_done_callback(lambda _: self.answers.update([name]))
        if poison:
            self.poisons[name] = poison
        self.dispatcher.accept(entry)
        self.poll()
        return entry.ticket

    def cancel(self, ticket):
        if ticket.cancel():
            self.dispatcher.withdraw(ticket.id)
        self.poll()

    def lose(self, index, error=KILLED):
        self.dispatcher.lost(index, error)
        self.poll()

    def resize(self, count):
        self.dispatcher.scaler.resize(count)
        self.poll()

    def turn(self, index=0, second_rank=None):
        """The workers do what they owe, if anything."""
        group = self.groups.get(index)
        if group is None or (group.phase == "ready" and group.command is None):
            return False
        if group.phase == "ready" and isinstance(group.command, Assist):
            leader = self.groups.get(int(group.command.team.places[group.command.team.leader]))
            if leader and leader.phase == "ready" and getattr(leader.command, "team", None) is group.command.team:
                return False  # it waits for the leader's orders
        if group.phase == "starting":
            group.phase = "ready"
            self.dispatcher.started(
                index, Ready("cpu", "float32", False, token_budget=100, weight_bytes=0, place=str(index))
            )
        elif group.phase == "stopping":
            del self.groups[index]
            self.dispatcher.stopped(index)
        else:
            ids = group.command.ids if isinstance(group.command, Step) else []
            self.batches += [ids] if ids else []
            if errors := [self.poisons[owner] for name in ids if (owner := name.split("/")[0]) in self.poisons]:
                self.dispatcher.lost(index, errors[0])
            else:
                self.dispatcher.answered(index, [group.execute(), second_rank or Done()])
        self.poll()
        return True

    def until(self, kind, index=0):
        while (
            index not in self.groups
            or self.groups[index].phase != "ready"
            or type(self.groups[index].command) is not kind
        ):
            if not self.turn(index):
                self.wait(1)

    def wait(self, seconds):
        end = self.now + seconds
        while (deadline := self.dispatcher.deadline) <= end:
            self.now = max(self.now, deadline)
            self.poll()
        self.now = end

    def finish(self):
        for _ in range(10_000):
            if not sum(self.turn(index) for index in list(self.groups)):
                if all(replica.state == "ready" for replica in self.dispatcher.replicas.values()):
                    return
                self.wait(1)
        pytest.fail("the work never ends")

    def is_right(self, ticket):
        expected = [(job.id, job.settings.num_inference_steps) for job in self.entries[ticket.id].jobs]
        return [output.data for output in ticket.result(0).outputs] == expected

    @property
    def states(self):
        return [replica.state for _, replica in sorted(self.dispatcher.replicas.items())]
