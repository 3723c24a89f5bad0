"""One life of the front process: the real dispatcher, driven as the engine's driver drives it."""

from math import inf

from impasto.engine.actions import Send, Start, Stop
from impasto.engine.dispatcher import Dispatcher
from impasto.engine.ledger import Entry, Ticket
from impasto.families.z_image.settings import ZImageSettings
from impasto.messages import Job, Step
from impasto.request import Noise
from tests.simulation.deployment import PARAMETERS
from tests.simulation.life import Life

_SETTINGS = {steps: ZImageSettings(prompt="", num_inference_steps=steps) for steps in (1, 2, 3)}


class Front:
    def __init__(self, world):
        deployment = world.deployment
        self.dispatcher = Dispatcher(deployment.config, lambda: world.timeline.now, PARAMETERS[deployment.device])
        self.is_alive = True
        self.has_started = False
        self.paused_until = -inf
        self._world = world
        self._timeline = world.timeline
        self._judge = world.judge
        self._timer = inf

    @property
    def takes_requests(self):
        dispatcher = self.dispatcher
        return self.is_alive and self.has_started and not dispatcher.sleep.is_on and not dispatcher.hopeless

    def submit(self, name, order, on_progress=None):
        """Queues a request, as `order` describes it, and returns its ticket."""
        options = dict(slo_seconds=order.slo_seconds, previews=order.previews)
        settings = _SETTINGS[order.steps]
        jobs = [Job(f"{name}/{index}", settings, Noise(0), order.tokens, **options) for index in range(order.count)]
        ticket = Ticket(name)
        hears_progress = self._judge.accepted(ticket, jobs, self)

        def report(*counts):
            hears_progress(*counts)
            if on_progress:
                on_progress(*counts)

        self.tell(self.dispatcher.accept, Entry(ticket, jobs, report))
        return ticket

    def cancel(self, ticket):
        if ticket.cancel():
            self.tell(self.dispatcher.withdraw, ticket.id)

    def started(self, life):
        self._hear(life, self.dispatcher.started, self._world.deployment.ready(life.index))

    def answered(self, life, done):
        self._hear(life, self._take_answer, life, done)

    def lost(self, life, error):
        self._hear(life, self.dispatcher.lost, error)

    def end(self, gracefully):
        """The workers end with it. After a crash nobody is answered: the clients see their connections close."""
        self.is_alive = False
        if gracefully:
            self.dispatcher.close()
        for life in list(self._world.lives.values()):
            life.end()
        self._world.lives.clear()

    def tell(self, event=lambda: None, *arguments):
        """Reports an event to the dispatcher, and does what that asks. A suspended process does so on resuming."""
        if not self.is_alive:
            return
        if self._timeline.now <= self.paused_until:
            self._timeline.at(self.paused_until + 1e-6, self.tell, event, *arguments)
            return
        event(*arguments)
        actions = self.dispatcher.poll()
        for action in actions:
            self._carry_out(action, actions)
        if not self.has_started:
            self.has_started = all(group.state == "ready" for group in self.dispatcher.groups.values())
        if (deadline := self.dispatcher.deadline) < self._timer:
            self._timer = deadline
            self._timeline.at(deadline, self._ring, deadline)

    def _ring(self, deadline):
        if deadline == self._timer:
            self._timer = inf
            self.tell()

    def _hear(self, life, event, *arguments):
        """The driver no longer listens to a group that it has stopped."""

        def unless_stopped():
            if self._world.lives.get(life.index) is life:
                event(life.index, *arguments)

        self.tell(unless_stopped)

    def _take_answer(self, index, life, done):
        self._judge.answered(life, done)
        if isinstance(command := life.owed.pop(done.lane), Step):
            life.last_step = command.ids
        self.dispatcher.answered(index, [done])

    def _carry_out(self, action, actions):
        lives = self._world.lives
        match action:
            case Start(index):
                assert index not in lives, "a group starts on devices that are taken"
                self._timeline.note(index, "starts")
                self._judge.takes_devices(self)
                lives[index] = Life(self._world, self, index)
            case Send(index, lane, command):
                self._timeline.note(index, type(command).__name__, *command.ids)
                lives[index].send(lane, command)
            case Stop(index, error):
                self._timeline.note(index, "is stopped:", str(error))
                fall_together = [lives.get(each.group) for each in actions if isinstance(each, Stop)]
                self._judge.stopped(lives[index], error, fall_together)
                lives.pop(index).end()
                seconds = self._world.dice.choice([0.01, 0.01, 2])
                self._timeline.after(seconds, self.tell, self.dispatcher.stopped, index)
