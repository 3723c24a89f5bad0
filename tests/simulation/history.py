"""One history: a deployment, its clients and its faults, drawn from a seed; then a calm in which all must end."""

import random
from dataclasses import dataclass

from impasto.messages import Admit, Decode, Encode, Step
from impasto.server.stored_jobs.attempts import Phase
from tests.simulation.deployment import HUGE_TOKENS, SMALL_TOKENS, Deployment
from tests.simulation.front import Front
from tests.simulation.judge import HEALTH_SECONDS, Judge
from tests.simulation.life import ENDINGS, POISONS, request_of
from tests.simulation.stored_jobs import Disk, Jobs
from tests.simulation.timeline import Timeline

_LONGEST_CALM = 20_000  # seconds; far more than the watchdog gives a huge job that hangs twice
_HEALTH_INTERVAL = 1.7


@dataclass(frozen=True)
class Order:
    """What a client asks for."""

    steps: int
    count: int
    tokens: int
    slo_seconds: float | None = None
    previews: int = 0
    poison: tuple[type, str] | None = None  # the kind of command in which it strikes, and how
    ends_front_in: Phase | None = None


class History:
    """Each history has its own mix of faults, since a few kinds at a time reach further than all at once."""

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.timeline = Timeline()
        self.deployment = Deployment(self.dice)
        self.disk = Disk(self.timeline)
        self.judge = Judge(self)
        self.lives = {}
        self.teams = {}  # the members that a team's command has reached so far
        self.tokens = {}  # by request
        self.poisons = {}
        self.stored_orders = {}
        self._tickets = []
        self._breaches = []
        self._awake_again_at = 0.0

    def run(self):
        """Raises AssertionError at the first breach of an invariant."""
        dice = self.dice
        self._start_front()
        self._ask_for_health()
        clients = [self._request] * 4 + dice.sample(self._other_calls(), dice.randint(0, 4))
        faults = dice.sample(self._faults(), dice.randint(1, 4))
        begin = self.deployment.start_seconds * 1.2
        end = begin + dice.choice([3, 10, 30])
        for events, most in ((clients, 14), (faults, 8)):
            for _ in range(dice.randint(1, most)):
                self.timeline.at(dice.uniform(begin, end), self._happen, dice.choice(events))
        self._run_until(end)
        self._calm_down(end + _LONGEST_CALM)
        self.judge.check_end(self.front)

    def guarded(self, check, *arguments):
        """Runs a check inside a callback, where a future or the ledger would swallow its error."""
        try:
            check(*arguments)
        except Exception as breach:
            self._breaches.append(breach)

    def submit(self, order, on_progress=None):
        name = str(len(self.tokens))
        self.tokens[name] = order.tokens
        if order.poison:
            self.poisons[name] = order.poison
        self.timeline.note("request", name, str(order))
        return self.front.submit(name, order, on_progress)

    def poison_in(self, command, job_id=None):
        """How a job of the command, or this one, makes it fail."""
        for name in [job_id] if job_id else command.ids:
            during, how = self.poisons.get(request_of(name), (None, None))
            if type(command) is during:
                return how
        return None

    def restart_front(self, gracefully, culprit=None):
        if not self.front.is_alive:
            return
        self.timeline.note("the front", "stops" if gracefully else "crashes", culprit)
        self.judge.outcomes["restarts of the front"] += 1
        if gracefully:
            self.jobs.keeper.stop()
        self.front.end(gracefully)
        if gracefully:
            self._answer_what_the_front_never_saw()
        else:
            self.judge.front_crashed(self.front, self.jobs.at_work, culprit)
        self.timeline.after(1, self._start_front)

    def _answer_what_the_front_never_saw(self):
        """A suspended front has not read its latest requests, whose connections close."""
        if self.front.paused_until >= self.timeline.now - 1e-3:
            self.judge.front_crashed(self.front, (), None)

    def _start_front(self):
        self.front = Front(self)
        self.jobs = Jobs(self, self.front)
        self.front.tell()

    def _run_until(self, end):
        self.timeline.run_until(end)
        if self._breaches:
            raise self._breaches[0]

    def _calm_down(self, deadline):
        """Runs until every call is answered, every stored job has ended, and every group is sound and idle."""
        while not self._is_quiet():
            assert self.timeline.now < deadline, f"something waits for ever: {list(self.judge.open)}"
            sleep = self.front.dispatcher.sleep
            if sleep.is_on and not sleep.is_changing and self.timeline.now > self._awake_again_at:
                self._turn_sleep(False)
            self._run_until(self.timeline.now + 1)

    def _is_quiet(self):
        dispatcher = self.front.dispatcher
        if self.judge.open or not self.front.takes_requests or self.front.paused_until > self.timeline.now - 1:
            return False
        if any(record["expires_at"] is None for record in self.disk.records.values()):
            return False
        if len(dispatcher.replicas) != dispatcher.scaler.wanted:
            return False
        are_idle = all(group.state == "ready" and group.is_quiet for group in dispatcher.groups.values())
        return are_idle and all(life.calm_since <= self.timeline.now for life in self.lives.values())

    def _ask_for_health(self):
        self.judge.check_health(self.front, self.jobs.keeper)
        self.timeline.after(_HEALTH_INTERVAL, self._ask_for_health)

    def _happen(self, event):
        if self.front.is_alive:
            self.timeline.note(event.__name__.strip("_").replace("_", " "))
            event()

    # What clients and operators do.

    def _other_calls(self):
        requests = [self._poisoned_request, self._huge_request, self._stored_job, self._job_that_ends_the_front]
        return [*requests, self._cancel, self._resize, self._sleep_or_wake, self._sleep_or_wake, self._profile]

    def _order(self, **fixed):
        dice = self.dice
        drawn = dict(steps=dice.randint(1, 3), count=dice.choice([1, 1, 2, 3]), tokens=dice.choice(SMALL_TOKENS))
        drawn |= dict(slo_seconds=dice.choice([None, 5]), previews=dice.randint(0, 1))
        return Order(**drawn | fixed)

    def _request(self, **fixed):
        if self.front.takes_requests:
            self._tickets.append((self.front, self.submit(self._order(**fixed))))

    def _poisoned_request(self):
        self._request(poison=(self.dice.choice([Encode, Admit, Step, Step, Decode]), self.dice.choice(POISONS)))

    def _huge_request(self):
        """Its client leaves before long."""
        self._request(tokens=HUGE_TOKENS[self.deployment.device], count=1)
        if self._tickets:
            front, ticket = self._tickets[-1]
            self.timeline.after(self.dice.uniform(0, 10), lambda: front.is_alive and front.cancel(ticket))

    def _stored_job(self, ends_front_in=None):
        job_id = f"video{len(self.stored_orders)}"
        self.stored_orders[job_id] = self._order(count=1, ends_front_in=ends_front_in)
        if self.front.takes_requests:
            self.jobs.add(job_id)

    def _job_that_ends_the_front(self):
        self._stored_job(self.dice.choice([Phase.DECODING, Phase.RUNNING, Phase.ENCODING]))

    def _cancel(self):
        if waiting := [ticket for front, ticket in self._tickets if front is self.front and not ticket.done()]:
            self.front.cancel(self.dice.choice(waiting))

    def _resize(self):
        self.front.tell(self.front.dispatcher.scaler.resize, self.dice.randint(1, 4))

    def _sleep_or_wake(self):
        """Often with a fault while the weights move, or soon after."""
        self._turn_sleep(self.dice.random() < 0.6)
        self._awake_again_at = self.timeline.now + 5
        if self.dice.random() < 0.4:
            self.timeline.after(self.dice.uniform(0, 4), self._happen, self.dice.choice(self._faults()))

    def _turn_sleep(self, asleep):
        front = self.front
        if front.has_started:
            front.tell(lambda: self.judge.sleep_asked(front.dispatcher.sleep.turn(asleep), asleep, front))

    def _profile(self):
        front = self.front
        profiles = front.dispatcher.profiles
        starts = self.dice.random() < 0.5
        front.tell(lambda: self.judge.awaits(profiles.start("p") if starts else profiles.stop(), front))

    # What goes wrong.

    def _faults(self):
        of_workers = [self._ending, self._kill, self._hang, self._stall, self._job_error]
        of_messages = [self._slow_messages, self._lost_message]
        return [*of_workers, *of_messages, self._full_disk, self._front_stall, self._front_restart]

    def _strike(self, fault):
        if self.lives:
            life = self.dice.choice(list(self.lives.values()))
            self.timeline.note(life.index, "is struck")
            fault(life)

    def _ending(self):
        self._strike(lambda life: life.end(self.dice.choice(list(ENDINGS))))

    def _kill(self):
        """Of whichever group is at work, again and again."""
        for delay in range(self.dice.randint(1, 4)):
            self.timeline.after(delay * self.deployment.start_seconds * 1.2, self._kill_the_busy)

    def _kill_the_busy(self):
        for life in list(self.lives.values()):
            if any(command.ids for command in life.owed.values()):
                life.end("kill")

    def _hang(self):
        self._strike(lambda life: life.hang())

    def _stall(self):
        self._strike(lambda life: life.stall(self.dice.choice([0.5, 3, 5.5, 30])))

    def _job_error(self):
        self._strike(lambda life: life.fail_a_job())

    def _slow_messages(self):
        self._strike(lambda life: life.slow_down(self.dice.uniform(1, HEALTH_SECONDS)))

    def _lost_message(self):
        self._strike(lambda life: life.lose_a_message())

    def _full_disk(self):
        self.disk.fill(self.dice.choice([1, 5, 20]))

    def _front_stall(self):
        self.front.paused_until = max(self.front.paused_until, self.timeline.now + self.dice.choice([0.5, 4, 30]))
        for life in self.lives.values():
            life.is_disturbed = True

    def _front_restart(self):
        self.restart_front(gracefully=self.dice.random() < 0.5)
