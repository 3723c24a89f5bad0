"""What the times of a group's answers say of its work. An accelerator answers a step while it still runs it."""

from impasto.engine.costs import Costs
from impasto.engine.pending import Pending
from impasto.messages import MAIN_LANE, Admit, Done, Drop, Encode, Step


class Timings:
    """Teaches the cost model, and knows which step a device may not have finished. It serves one life of a group."""

    def __init__(self, costs: Costs, answers_early: bool = False) -> None:
        self.answers_early = answers_early
        self.last_step: Pending | None = None  # unless something has waited for the device since
        self._costs = costs

    def answered(self, pending: Pending, answers: list[Done], now: float, is_profiled: bool) -> None:
        seconds = now - pending.sent
        if _is_ordinary(pending, answers):
            self._costs.count_run(pending.kind, pending.loads, self._at_worst(pending, seconds))
            if not (answers[0].skipped or pending.has_overlapped or is_profiled):
                self._learn(pending, seconds)
        work = pending.leader or pending
        if work.kind is Step:
            has_sent_latents = any(answer.handoffs for answer in answers)  # for which it waited for the device
            self.last_step = None if has_sent_latents else work
        elif self._waits_for_steps(pending):
            self.last_step = None

    def _at_worst(self, answered: Pending, seconds: float) -> float:
        """An idle accelerator answers a step at once, which says nothing of how long it will run it."""
        return max(seconds, answered.expected) if self.answers_early and answered.kind is Step else seconds

    def _waits_for_steps(self, pending: Pending) -> bool:
        """Whether its answer comes only once the device has finished the steps before it."""
        if pending.lane is MAIN_LANE:
            return pending.kind not in (Drop, Admit, Encode)  # a prompt may come from the cache
        # Another lane's stream waits only for the latents that it is given.
        return self.last_step is not None and any(task in self.last_step.tasks for task in pending.tasks)

    def _learn(self, pending: Pending, seconds: float) -> None:
        """Corrects the cost model. On an accelerator a command's time holds the step before it, and not its own."""
        last_step = self.last_step
        if self.answers_early and pending.kind is Step:
            if last_step is None or last_step.command != pending.command:
                return
        elif self.answers_early and last_step and self._waits_for_steps(pending):
            seconds -= last_step.expected
        elif self.answers_early and last_step and pending.lane is MAIN_LANE:  # it may have waited, or not
            return
        self._costs.record(pending.kind, pending.loads, pending.degree, seconds)


def _is_ordinary(pending: Pending, answers: list[Done]) -> bool:
    """Whether a command's time says something of the next: nothing failed, and each job of a Step took a step."""
    if any(answer.failures for answer in answers):
        return False
    if pending.kind is not Step:
        return True
    courses = answers[0].courses
    return all(courses[task.id].steps_done > task.course.steps_done for task in pending.tasks)
