"""One life of a group of workers, with its device and its connection to the front."""

from dataclasses import replace
from math import inf

from impasto.errors import GenerationError, OutOfMemoryError, WorkerFaultError, WorkerLostError
from impasto.messages import Admit, Assist, Decode, Drop, Encode, Preview, Sleep, Step, Wake
from tests.simulation.deployment import true_course
from tests.support.pretend import Workers

# How a life can end, with the error that the executor then reports.
ENDINGS = {
    "kill": lambda: WorkerLostError("killed"),
    "crash": lambda: WorkerFaultError("crashed"),
    "fatal error": lambda: GenerationError("raised"),
    "no memory": lambda: OutOfMemoryError("out of memory"),
}
POISONS = (*ENDINGS, "hang", "job error")
_LATENCY = 0.001
_LONGEST_DELAY = 2.5  # of a message on a slow connection
_MOVE_SECONDS = 1.5  # of the weights, to the host or back
_JOB_WORK = (Encode, Admit, Step, Decode, Preview)


def request_of(job_id):
    return job_id.split("/")[0]


class Life:
    """Messages keep their order, as on a socket. An accelerator answers a step once the one before it is done."""

    def __init__(self, world, front, index):
        self.index = index
        self.stages = world.deployment.config.groups[index].stages
        self.workers = Workers(self.stages, true_course)
        self.is_alive = True
        self.is_up = False
        self.is_parked = False  # its weights are on the host
        self.is_disturbed = False  # something has happened to it that could excuse a restart
        self.broken_at = inf  # since when it cannot answer
        self.ended_at = inf
        self.calm_since = inf  # since when nothing has kept it from serving
        self.owed = {}  # by lane, as the front sees it
        self.last_step = []  # the jobs of the step whose answer the front has last read
        self._world = world
        self._timeline = world.timeline
        self._dice = world.dice
        self._front = front
        self._is_hung = False
        self._is_device_hung = False
        self._stalled_until = 0.0
        self._slow_until = 0.0
        self._messages_to_lose = 0
        self._last_arrival = {"command": 0.0, "answer": 0.0}
        self._device_free_at = 0.0
        self._queued_with = []  # the lives in the collectives of the step that the device runs
        self._fails_next_job = False
        self._timeline.after(world.deployment.start_seconds * self._dice.uniform(0.8, 1.2), self._come_up)

    def send(self, lane, command):
        assert self.is_up and lane not in self.owed, "a command came while its lane was taken"
        self.owed[lane] = command
        self._transmit("command", self._arrive, lane, command)

    def end(self, how=None):
        """The workers die. The front hears of it a little later, unless it has ended them itself."""
        if not self.is_alive:
            return
        self.is_alive = False
        self.ended_at = self._timeline.now
        self._break()
        for other in self._world.lives.values():
            if self in other._queued_with and other._device_free_at > self._timeline.now:
                other._hang_device()
        if how:
            self._timeline.note(self.index, "ends:", how)
            self._timeline.after(self._dice.choice([_LATENCY, _LATENCY, 1.5]), self._front.lost, self, ENDINGS[how]())

    def hang(self):
        self._is_hung = True
        self._break()

    def stall(self, seconds):
        """As under SIGSTOP, which the executor reports if it lasts."""
        self._disturb(self._timeline.now + seconds)
        self._stalled_until = max(self._stalled_until, self._timeline.now + seconds)
        if seconds > (reported_after := self._world.deployment.config.probe_timeout + 1):
            self._break()
            self._timeline.after(reported_after, self._front.lost, self, WorkerLostError("stopped"))

    def slow_down(self, seconds):
        self._slow_until = max(self._slow_until, self._timeline.now + seconds)
        self._disturb(self._slow_until + _LONGEST_DELAY)

    def lose_a_message(self):
        self._messages_to_lose += 1

    def fail_a_job(self):
        self._fails_next_job = True

    def _disturb(self, until):
        self.is_disturbed = True
        if self.is_up and self.broken_at == inf:
            self.calm_since = max(self.calm_since, until)

    def _break(self):
        self.is_disturbed = True
        self.broken_at = min(self.broken_at, self._timeline.now)
        self.calm_since = inf

    def _hang_device(self):
        self._is_device_hung = True
        self._break()

    def _come_up(self):
        if not self.is_alive or self._is_hung:
            return
        if self._stalled_until > self._timeline.now:
            self._timeline.at(self._stalled_until, self._come_up)
        elif self._world.disk.is_full:  # a start writes its rendezvous and its compiled kernels
            self.end("fatal error")
        else:
            self.is_up = True
            if self.broken_at == inf:
                self.calm_since = max(self._timeline.now, self._slow_until + _LONGEST_DELAY)
            self._transmit("answer", self._front.started, self)

    def _transmit(self, direction, event, *arguments):
        if self._messages_to_lose:
            self._messages_to_lose -= 1
            self._break()
            return
        now = self._timeline.now
        delay = self._dice.uniform(0, _LONGEST_DELAY) if now < self._slow_until else _LATENCY
        self._last_arrival[direction] = max(self._last_arrival[direction], now + delay)
        self._timeline.at(self._last_arrival[direction], event, *arguments)

    def _arrive(self, lane, command):
        if not self.is_alive:
            return
        assert not (self.is_parked and isinstance(command, (*_JOB_WORK, Assist))), "work came for parked weights"
        for other in self.workers.commands.values():
            assert other.stage is not command.stage and set(other.ids).isdisjoint(command.ids), "two lanes collide"
        self.workers.commands[lane] = command
        if (team := getattr(command, "team", None)) is None:
            self._begin([(self, lane, command)])
            return
        gathered = self._world.teams.setdefault(id(team), [])
        gathered.append((self, lane, command))
        self.is_disturbed |= any(life.is_disturbed for life in self._world.lives.values())
        if len(gathered) == len(team.members):
            self._begin(self._world.teams.pop(id(team)))

    def _begin(self, parts):
        """Starts a command, which has one part for each member of its team."""
        members = [life for life, _, _ in parts]
        (work,) = [command for _, _, command in parts if not isinstance(command, Assist)]
        now = self._timeline.now
        seconds = self._seconds(work) / len(members) ** 0.5
        waits_for_device = not isinstance(work, Encode | Admit | Drop)
        start = max(now, *(life._device_free_at for life in members)) if waits_for_device else now
        is_queued = isinstance(work, Step) and self._world.deployment.device != "cpu"
        self._timeline.at(start if is_queued else start + seconds, self._finish, parts, work, is_queued, seconds)

    def _seconds(self, command):
        if isinstance(command, Sleep | Wake):
            return _MOVE_SECONDS
        tokens = [self._world.tokens[request_of(job_id)] for job_id in command.ids]
        return self._world.deployment.seconds(command, tokens) * self._dice.uniform(0.7, 1.4)

    def _finish(self, parts, work, is_queued, seconds):
        members = [life for life, _, _ in parts]
        is_disturbed = any(life.is_disturbed for life in members)
        for life in members:
            life.is_disturbed = is_disturbed
        if not all(life._can_finish(work) for life in members):
            return
        if (resumed := max(life._stalled_until for life in members)) > self._timeline.now:
            self._timeline.at(resumed, self._finish, parts, work, is_queued, seconds)
            return
        (leader,) = [life for life, _, command in parts if command is work]
        poison = self._world.poison_in(work)
        if poison and poison != "job error" and not is_queued:
            leader._succumb(poison)
            return
        answers = [(life, life._execute(lane, command)) for life, lane, command in parts]
        if is_queued:
            for life in members:
                life._device_free_at = self._timeline.now + seconds
                life._queued_with = members
            if poison and poison != "job error":
                self._timeline.after(seconds / 2, leader._succumb, poison)
        waits_for_latents = is_queued and any(done.handoffs for _, done in answers)
        for life, done in answers:
            self._timeline.after(seconds if waits_for_latents else 0, life._answer, done, waits_for_latents)

    def _can_finish(self, work):
        waits_in_vain = self._is_device_hung and not isinstance(work, Drop | Admit)
        return self.is_alive and not self._is_hung and not waits_in_vain

    def _succumb(self, poison):
        if poison == "hang":
            self._hang_device() if self._world.deployment.device != "cpu" else self.hang()
        else:
            self.end(poison)

    def _execute(self, lane, command):
        done = self.workers.execute(lane)
        if isinstance(command, Sleep | Wake):
            self.is_parked = isinstance(command, Sleep)
            self.calm_since = max(self.calm_since, self._timeline.now)
        if not isinstance(command, _JOB_WORK):
            return done
        failing = [name for name in command.ids if self._world.poison_in(command, name) == "job error"]
        if self._fails_next_job:
            self._fails_next_job = False
            failing.append(command.ids[-1])
        for name in failing:
            self.workers.forget(name)
            for results in (done.outputs, done.handoffs, done.courses, done.previews):
                results.pop(name, None)
        return replace(done, failures=dict.fromkeys(failing, GenerationError("raised")))

    def _answer(self, done, needs_device):
        if self.is_alive and not self._is_hung and not (needs_device and self._is_device_hung):
            self._transmit("answer", self._front.answered, self, done)
