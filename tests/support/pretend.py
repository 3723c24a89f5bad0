"""The real dispatcher, with pretended workers and a clock that the test moves."""

from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.engine.actions import Send, Start, Stop
from impasto.engine.dispatcher import Dispatcher
from impasto.engine.ledger import Entry, Ticket
from impasto.errors import WorkerFaultError, WorkerLostError
from impasto.families.z_image.settings import ZImageSettings
from impasto.messages import (
    Admit,
    Assist,
    Course,
    Decode,
    Done,
    Drop,
    Encode,
    Job,
    Preview,
    Ready,
    Save,
    Sleep,
    Snapshot,
    StartProfile,
    Step,
    StopProfile,
    Synchronize,
)
from impasto.request import Noise, Output

KILLED = WorkerLostError("killed")
CRASHED = WorkerFaultError("crashed")
OVERLAPPING = frozenset([Stage.ENCODE, Stage.DECODE])


class Workers:
    """Their picture of a job is its id and the steps that they ran on it. A handoff is the data itself, in a tuple.

    `truth` gives a job's real course, where that differs from the front's estimate.
    """

    def __init__(self, stages=frozenset(Stage), truth=lambda job: {}):
        self.phase = "starting"
        self.stages = stages
        self.commands = {}  # by lane, the oldest first
        self.encoded = {}
        self.jobs = {}
        self.steps = {}
        self.denoised = {}
        self.queued_team = None  # on a GPU, the team whose collectives it has answered for and not yet run
        self.profile = None  # the folder, while they record
        self._truth = truth

    @property
    def command(self):
        return next(iter(self.commands.values()), None)

    @property
    def held(self):
        return {*self.encoded, *self.steps, *self.denoised}

    def execute(self, lane):
        done = Done(lane=lane)
        match command := self.commands.pop(lane):
            case Encode(jobs):
                assert Stage.ENCODE in self.stages
                assert self.held.isdisjoint(command.ids)
                (self.encoded if Stage.DENOISE in self.stages else done.handoffs).update({job.id: job for job in jobs})
            case Admit(ids, handoffs):
                assert self.steps.keys().isdisjoint(ids)
                for name in ids:
                    job = self.jobs[name] = handoffs.get(name) or self.encoded.pop(name)
                    self.steps[name] = job.resume.steps_done if job.resume else 0
                    done.courses[name] = self._course(name)
            case Step(ids):
                for name in ids:
                    self._step(name, done)
            case Decode() | Preview():
                assert Stage.DECODE in self.stages
                for name in command.ids:
                    output = Output(command.handoffs.get(name) or self.denoised.pop(name), 0)
                    (done.outputs if isinstance(command, Decode) else done.previews)[name] = output
            case Save(ids, leave):
                take = self.steps.pop if leave else self.steps.get
                done.snapshots.update({name: Snapshot(take(name), b"") for name in ids})
            case Drop(ids):
                for name in ids:
                    self.forget(name)
            case StartProfile(_, folder):
                assert self.profile is None
                self.profile = folder
            case StopProfile():
                assert self.profile is not None
                done = replace(done, trace=self.profile)
                self.profile = None
        if isinstance(command, Step | Assist):  # a GPU runs at most one step ahead
            self.queued_team = command.team
        elif isinstance(command, Synchronize | Sleep):
            self.queued_team = None
        return done

    def forget(self, name):
        for table in (self.encoded, self.steps, self.denoised):
            table.pop(name, None)

    def _step(self, name, done):
        assert name not in self.denoised
        self.steps[name] += 1
        course = done.courses[name] = self._course(name)
        if course.stage is Stage.DECODE or course.preview is not None:
            (self.denoised if Stage.DECODE in self.stages else done.handoffs)[name] = name, self.steps[name]
        if course.stage is Stage.DECODE:
            del self.steps[name]

    def _course(self, name):
        job, done = self.jobs[name], self.steps[name]
        sizes = dict(steps=job.settings.num_inference_steps, rows=job.rows, tokens=job.tokens) | self._truth(job)
        stage = Stage.DECODE if done == sizes["steps"] else Stage.DENOISE
        has_preview = stage is Stage.DENOISE and done == 1 and job.previews and not job.resume
        return Course(stage, done, **sizes, preview=0 if has_preview else None)


class Bench:
    def __init__(self, parameters=1000, overlapping=OVERLAPPING, truth=lambda job: {}, device="cpu", **flags):
        self.device = device
        self.now, self.config = 0.0, build_config(**dict(scheduling_policy="fifo") | flags)
        self.dispatcher = Dispatcher(self.config, lambda: self.now, parameters)
        self.overlapping, self.truth = overlapping, truth
        self.groups, self.entries, self.starts, self.batches = {}, {}, [], []
        self.sent, self.progress = [], defaultdict(list)
        self.answers, self.losses = Counter(), 0
        self.poisons = {}  # by request: the kind of command that brings the workers down, and with what error
        self.deaf = set()  # the groups whose probes wait for a `turn`; any other is answered at once
        self.probes = Counter()
        self.poll()

    def poll(self):
        probed = []
        for action in self.dispatcher.poll():
            match action:
                case Start(index):
                    assert index not in self.groups  # its devices are free
                    self.groups[index] = Workers(self.config.groups[index].stages, self.truth)
                    self.starts.append(self.now)
                case Send(index, lane, command):
                    group = self.groups[index]
                    assert group.phase == "ready" and lane not in group.commands
                    for other in group.commands.values():  # no job and no stage is on two lanes at once
                        assert other.stage is not command.stage
                        assert {type(other), type(command)}.isdisjoint([StartProfile, StopProfile])
                        assert set(other.ids).isdisjoint(command.ids)
                    group.commands[lane] = command
                    if self.dispatcher.groups[index].probe:
                        probed.append(index)
                    else:
                        self.sent.append((index, command))
                case Stop(index, error):
                    assert error or (self.groups[index].command is None and self.groups[index].profile is None)
                    self.groups[index].phase = "stopping"
                    self.losses += error is not None
        assert not self.hanging()
        self.probes.update(probed)
        for index in probed:
            if index not in self.deaf:
                self.turn(index)

    def hanging(self):
        """The GPUs that have collectives queued with a worker that has ended."""
        serving = {index: group for index, group in self.groups.items() if group.phase == "ready"}
        teams = {index: group.queued_team for index, group in serving.items() if self.device != "cpu"}
        return [index for index, team in teams.items() if team and not set(map(int, team.members)) <= serving.keys()]

    def submit(self, steps=2, count=1, tokens=10, poison=None, during=Step, family=ZImageSettings, **options):
        name, kind = str(len(self.entries)), family(prompt="", num_inference_steps=steps)
        jobs = [Job(f"{name}/{n}", kind, Noise(0), tokens, **options) for n in range(count)]
        entry = self.entries[name] = Entry(Ticket(name), jobs, lambda *report: self.progress[name].append(report))
        entry.ticket.add_done_callback(lambda _: self.answers.update([name]))
        if poison:
            self.poisons[name] = during, poison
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

    def start_profile(self, name="p"):
        started = self.dispatcher.profiles.start(name)
        self.poll()
        return started

    def stop_profile(self):
        stopped = self.dispatcher.profiles.stop()
        self.poll()
        return stopped

    def set_asleep(self, asleep):
        moved = self.dispatcher.sleep.turn(asleep)
        self.poll()
        return moved

    def resize(self, count):
        self.dispatcher.scaler.resize(count)
        self.poll()

    def turn(self, index=0, second_rank=None, lane=None):
        """The workers do what they have owed for longest, or what they owe on this lane, if anything."""
        group = self.groups.get(index)
        if group is None:
            return False
        if group.phase == "starting":
            group.phase = "ready"
            overlapping = self.overlapping & group.stages if len(group.stages) > 1 else frozenset()
            ready = Ready(self.device, "float32", False, 100, 0, rendezvous=str(index), overlapping=overlapping)
            self.dispatcher.started(index, ready)
        elif group.phase == "stopping":
            del self.groups[index]
            self.dispatcher.stopped(index)
        elif not self._answer(index, lane or next(iter(group.commands), None), second_rank):
            return False
        self.poll()
        return True

    def _answer(self, index, lane, second_rank):
        command = self.groups[index].commands.get(lane)
        if command is None or self._waits_for_its_leader(command):
            return False
        if isinstance(command, Step):
            self.batches.append(command.ids)
        poisons = [self.poisons[owner] for name in command.ids if (owner := name.split("/")[0]) in self.poisons]
        if errors := [error for during, error in poisons if isinstance(command, during)]:
            self.dispatcher.lost(index, errors[0])
        else:
            answers = [self.groups[index].execute(lane), replace(second_rank or Done(), lane=lane)]
            self.dispatcher.answered(index, answers)
        return True

    def _waits_for_its_leader(self, command):
        if not isinstance(command, Assist):
            return False
        leader = self.groups.get(int(command.team.members[command.team.leader]))
        if leader is None or leader.phase != "ready":
            return False
        return any(getattr(each, "team", None) is command.team for each in leader.commands.values())

    def until(self, kind, index=0):
        """Lets one group work, and any pool, until this kind of command is the next that the group will answer."""
        for _ in range(10_000):
            group = self.groups.get(index)
            if group and group.phase == "ready" and type(group.command) is kind:
                return
            others = list(self.groups) if index in self.dispatcher.pools.workers else self.dispatcher.pools.workers
            if not self.turn(index) and not any(self.turn(other) for other in others):
                self.wait(1)
        pytest.fail(f"no {kind.__name__} comes")

    def wait(self, seconds):
        end = self.now + seconds
        while (deadline := self.dispatcher.deadline) <= end:
            self.now = max(self.now, deadline)
            self.poll()
        self.now = end

    def finish(self):
        for _ in range(10_000):
            if not sum(self.turn(index) for index in list(self.groups)):
                if all(replica.state == "ready" for replica in self.dispatcher.groups.values()):
                    return
                self.wait(1)
        pytest.fail("the work never ends")

    def is_right(self, ticket):
        jobs = self.entries[ticket.id].jobs
        expected = [(job.id, self.truth(job).get("steps", job.settings.num_inference_steps)) for job in jobs]
        return [output.data for output in ticket.result(0).outputs] == expected

    @property
    def is_at_rest(self):
        """Whether a long time brings nothing but probes."""
        before = len(self.sent), len(self.starts), self.losses, self.states
        self.wait(400)
        return before == (len(self.sent), len(self.starts), self.losses, self.states)

    @property
    def states(self):
        return [replica.state for _, replica in sorted(self.dispatcher.replicas.items())]
