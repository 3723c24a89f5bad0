"""The invariants. The judge keeps its own books, from the world's side, and takes no verdict from the dispatcher."""

from collections import Counter
from math import inf, isclose

from impasto.config.stages import Stage
from impasto.engine.blame import KILLS_THAT_PIN
from impasto.errors import GenerationError, OvertakenError, RequestTimeoutError, UnavailableError, WorkerLostError
from impasto.messages import Drop, Sleep, Wake
from impasto.server.stored_jobs.attempts import MOST_CRASHES_ALONE
from tests.simulation.deployment import REQUEST_TIMEOUT, true_course
from tests.simulation.life import request_of

HEALTH_SECONDS = 10
_MOST_LOSSES = 4 * KILLS_THAT_PIN  # that a request may cause; a history's own faults can break its run of kills
_MOST_CRASHES = 4 * MOST_CRASHES_ALONE


class Judge:
    def __init__(self, world):
        self.outcomes = Counter()
        self.open = {}  # tickets and other calls that wait for an answer, each with its front
        self.crashes_caused = Counter()  # of the front, by stored job
        self.crashes_met = Counter()
        self._world = world
        self._timeline = world.timeline
        self._faults = Counter()  # by request: the failures that it was at work in, and may have caused
        self._faults_alone = Counter()
        self._kills_alone = Counter()
        self._losses = Counter()
        self._failed_starts = 0
        self._given_up = set()
        self._sleeping_front = None  # which has answered a sleep, and has had no wake-up since

    def accepted(self, ticket, jobs, front):
        """Watches a request, and returns what must hear of its progress."""
        reports = []
        since = self._timeline.now
        self.open[ticket] = front
        ticket.add_done_callback(lambda _: self._world.guarded(self._settled, ticket, jobs, since, front))

        def on_progress(done, total):
            self._world.guarded(self._check_progress, ticket, reports, done)

        return on_progress

    def awaits(self, call, front):
        self.open[call] = front
        call.add_done_callback(self.open.pop)

    def sleep_asked(self, call, asleep, front):
        if not asleep:
            self._sleeping_front = None
        self.awaits(call, front)
        call.add_done_callback(lambda _: self._world.guarded(self._sleep_answered, call, asleep, front))

    def front_crashed(self, front, jobs_at_work, culprit):
        for call in [call for call, owner in self.open.items() if owner is front]:
            del self.open[call]
        self.crashes_met.update(jobs_at_work)
        if culprit:
            self.crashes_caused[culprit] += 1
            assert self.crashes_caused[culprit] <= _MOST_CRASHES, f"{culprit} brings the server down for ever"

    def takes_devices(self, front):
        is_wanted = front is not self._sleeping_front or front.dispatcher.ledger.entries
        assert is_wanted, "workers start on devices that were said to be free"

    def answered(self, life, done):
        for job_id in done.failures:
            self._faults[request_of(job_id)] += 1
            self._faults_alone[request_of(job_id)] += 1

    def stopped(self, life, error, fall_together):
        at_work = {name for each in life.owed.values() if not isinstance(each, Drop) for name in each.ids}
        if error is None:
            assert not life.owed, "a replica leaves with work"
            return
        self.outcomes["restarts"] += 1
        if "given up" in str(error):
            self.outcomes["long steps cut short"] += 1
            suspects = [name for each in fall_together if each for name in _jobs_on(each)]
            assert fall_together[0] is None or self._given_up & set(map(request_of, suspects)), "wanted work is cut"
            return
        assert any(each is None or each.is_disturbed for each in fall_together), f"sound workers are ended: {error}"
        self._failed_starts += not life.is_up or life.broken_at < inf
        if self._world.deployment.device != "cpu" and not at_work:
            at_work = set(life.last_step)
        for request in {request_of(name) for name in _jobs_on(life)}:
            is_alone = len(at_work) == 1
            if type(error) is WorkerLostError:
                self._kills_alone[request] += is_alone
            else:
                self._faults[request] += 1
                self._faults_alone[request] += is_alone
        for request in {request_of(name) for name in at_work} & self._world.poisons.keys():
            self._losses[request] += 1
            assert self._losses[request] <= _MOST_LOSSES, f"request {request} ends workers for ever"

    def check_health(self, front, keeper):
        """Each verdict must have been true at some moment of the last ten seconds."""
        since = self._timeline.now - HEALTH_SECONDS
        if not front.is_alive or not front.has_started or front.paused_until > since:
            return
        self.outcomes["health checks"] += 1
        lives = self._world.lives.values()
        groups = front.dispatcher.groups
        if trouble := front.dispatcher.trouble:
            sound = [life for life in lives if life.calm_since < since and not life.is_parked]
            staying = [life for life in sound if not groups[life.index].is_leaving and not self._is_moving(life)]
            assert front.dispatcher.sleep.is_on or not _cover(staying), f"not ready, though all is well: {trouble}"
        else:
            serving = [life for life in lives if life.is_up and not life.is_parked and life.ended_at > since]
            unrefuted = [life for life in serving if life.broken_at > since or _may_be_at_work(life, groups)]
            assert _cover(unrefuted), "ready, though a stage has had no working group for ten seconds"
        disk = self._world.disk
        if keeper.trouble:
            assert disk.full_until > since, "the store is said to fail, though it works"
        else:
            assert not (disk.is_full and disk.full_since < since), "a full disk does not show"

    def check_end(self, front):
        """Nothing is left over once all is quiet."""
        dispatcher = front.dispatcher
        assert not any(vars(dispatcher.ledger).values())
        assert len(dispatcher.replicas) == dispatcher.scaler.wanted
        for index, replica in dispatcher.replicas.items():
            assert not (self._world.lives[index].workers.held or replica.tasks or replica.scheduler.prefetched)
        for job_id, record in self._world.disk.records.items():
            self._check_stored_end(job_id, record)

    def _check_stored_end(self, job_id, record):
        is_killer = self._world.stored_orders[job_id].ends_front_in is not None
        code = record["error"]["code"] if record["status"] == "failed" else None
        outcome = {None: "completed", "generation_failed": "pinned"}.get(code, "failed otherwise")
        self.outcomes[f"stored jobs {outcome}"] += 1
        if code == "generation_failed" and not is_killer:
            assert self.crashes_met[job_id] > MOST_CRASHES_ALONE, f"the innocent {job_id} is given up"

    def _check_progress(self, ticket, reports, done):
        assert not reports or done > reports[-1], f"the progress of request {ticket.id} goes back"
        reports.append(done)

    def _settled(self, ticket, jobs, since, front):
        name = ticket.id
        assert self.open.pop(ticket, None), f"request {name} is settled twice"
        error = None if ticket.cancelled() else ticket.exception()
        outcome = "cancelled" if ticket.cancelled() else type(error).__name__ if error else "right"
        self.outcomes[outcome] += 1
        self._timeline.note("request", name, outcome, str(error or ""))
        self._given_up.add(name)
        waited = self._timeline.now - since
        match error:
            case None if not ticket.cancelled():
                result = ticket.result()
                assert [each.data for each in result.outputs] == [(job.id, true_course(job)["steps"]) for job in jobs]
                is_whole = isclose(sum(result.stage_durations.values()), waited, abs_tol=1e-6)
                assert is_whole or front.paused_until >= since, f"the times of request {name} do not add up"
            case RequestTimeoutError():
                assert waited >= REQUEST_TIMEOUT - 1e-6
            case UnavailableError():  # the failure that decided it is booked next
                self._timeline.after(0, self._check_unavailable, front, error)
            case GenerationError():
                self._timeline.after(0, self._check_evidence, name, error)

    def _check_unavailable(self, front, error):
        assert not front.is_alive or self._failed_starts >= 3, f"a call is turned away without need: {error}"

    def _check_evidence(self, name, error):
        is_pinned = self._faults[name] >= 2 and self._faults_alone[name] >= 1
        is_pinned |= self._kills_alone[name] >= KILLS_THAT_PIN
        assert is_pinned, f"request {name} is given up without evidence: {error}"

    def _sleep_answered(self, call, asleep, front):
        lives = [life for life in self._world.lives.values() if life.is_alive]
        error = call.exception()
        if isinstance(error, OvertakenError):
            self.outcomes["sleep calls overtaken"] += 1
        elif error:
            self._timeline.after(0, self._check_unavailable, front, error)
        elif asleep:
            self.outcomes["sleeps"] += 1
            self._sleeping_front = front
            assert all(life.is_parked and not self._is_moving(life) for life in lives), "asleep, with weights in place"
        else:
            self.outcomes["wake-ups"] += 1
            staying = [life for life in lives if front.dispatcher.groups[life.index].phase != "stopping"]
            assert not any(life.is_parked or self._is_moving(life) for life in staying), "awake, with weights parked"
            assert _cover([life for life in self._world.lives.values() if life.is_up]), "awake, with a stage missing"

    def _is_moving(self, life):
        return any(isinstance(command, Sleep | Wake) for command in life.owed.values())


def _jobs_on(life):
    """The jobs that its device may be working on."""
    return {name for command in life.owed.values() for name in command.ids} | set(life.last_step)


def _cover(lives):
    return {stage for life in lives for stage in life.stages} == set(Stage)


def _may_be_at_work(life, groups):
    """A live worker that hangs in its work looks like a slow one. That is the watchdog's to find, in its own time."""
    has_work = bool(life.owed) and groups[life.index].probe is None
    return has_work or groups[life.index].queued_step is not None
