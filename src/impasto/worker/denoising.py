"""The second stage on one rank: the one denoising loop. It knows each job's course, and reports it."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from impasto.config.stages import Stage
from impasto.config.step_cache import StepCacheConfig
from impasto.errors import one_line
from impasto.messages import Course, Done, Job
from impasto.models.family import Branch, Denoised, Denoiser, Encoded, Preparation, State, all_loras
from impasto.parallel.branches import run_rows
from impasto.parallel.mesh import Mesh
from impasto.worker.failures import failing_alone, is_fatal
from impasto.worker.mailbox import Mailbox
from impasto.worker.predictor import predict
from impasto.worker.snapshot import restore, take_snapshot
from impasto.worker.team import Membership

logger = logging.getLogger(__name__)


@dataclass
class RunningJob:
    job: Job
    course: Course
    preparation: Preparation[Any] | None  # while it is under way, as for a model that writes before it draws
    state: State[Any] | None = None  # from then on


def preview_steps(count: int, steps: int) -> list[int]:
    """The steps after which a preview is due: evenly spread, and never the last."""
    return sorted({steps * (index + 1) // (count + 1) for index in range(count)} - {0})


class DenoiserRunner:
    def __init__(
        self,
        denoiser: Denoiser[Any],
        mesh: Mesh,
        inbox: Mailbox[Encoded],
        outbox: Mailbox[Denoised],
        step_cache: StepCacheConfig | None,
    ) -> None:
        self.denoiser = denoiser
        self.forward: Callable[..., list[Tensor]] = denoiser  # or something faster that stands in for it
        self.jobs: dict[str, RunningJob] = {}
        self._mesh = mesh
        self._inbox = inbox
        self._outbox = outbox
        self._step_cache = step_cache
        self._team: Membership | None = None  # during a step that it leads
        self._previous_step: torch.Event | None = None

    def admit(self, ids: list[str], handoffs: Mapping[str, bytes], done: Done) -> None:
        for job_id in ids:
            with failing_alone(job_id, done, self._has_peers):
                job, encoded = self._inbox.take(job_id, handoffs)
                preparation = self.denoiser.preparation(job.settings, encoded, job.noise)
                self.jobs[job_id] = RunningJob(job, _while_preparing(job), preparation)
                self._prepare(job_id)
        self._report(ids, done)

    def step(self, ids: list[str], team: Membership | None, done: Done) -> None:
        """Takes one step of each job. One that is still being prepared gets a turn at that instead."""
        prepared = [job_id for job_id in ids if self.jobs[job_id].state is not None]
        for job_id in ids:
            if job_id not in prepared:
                with failing_alone(job_id, done, self._has_peers):
                    self._prepare(job_id)
        self._team = team
        if prepared:
            self._step(prepared, done)
        self._team = None
        self._report(ids, done)
        self.stay_one_step_ahead()

    def save(self, ids: list[str], done: Done) -> None:
        for job_id in ids:
            state = self.jobs[job_id].state
            if state is not None and self._mesh.world.index == 0:
                done.snapshots[job_id] = take_snapshot(state)

    def assist(self, rows: list[Branch], team: Membership) -> None:
        """Runs this member's share of the leader's forward."""
        if self.denoiser.adapters.loads_on_all(all_loras(rows), team.mesh.world):
            self._run_on(team.mesh, rows)

    def predict(self, states: list[State[Any]]) -> list[list[Tensor]]:
        """For each state, its branches' predictions."""
        return predict(self.denoiser, states, self._run_rows, self._step_cache, self._mesh.world)

    def stay_one_step_ahead(self) -> None:
        """Lets an accelerator have this step queued while the engine chooses the next, but never more than this."""
        if self.denoiser.device.type != "cpu":
            if self._previous_step is not None:
                self._previous_step.synchronize()
            self._previous_step = torch.accelerator.current_stream().record_event()

    @property
    def _has_peers(self) -> bool:
        return self._mesh.world.size > 1 or self._team is not None

    def _state(self, job_id: str) -> State[Any]:
        state = self.jobs[job_id].state
        assert state is not None
        return state

    def _prepare(self, job_id: str) -> None:
        """Runs the job's preparation until it pauses or ends."""
        running = self.jobs[job_id]
        assert running.preparation is not None
        try:
            next(running.preparation)
        except StopIteration as end:
            state = end.value
            if running.job.resume:
                restore(state, running.job.resume, self.denoiser.device)
            course = Course(Stage.DENOISE, state.step, len(state.timesteps), *self.denoiser.next_step(state))
            course = replace(course, phases=state.settings.phases(self.denoiser.token_side))
            self.jobs[job_id] = RunningJob(replace(running.job, resume=None), course, None, state)

    def _step(self, ids: list[str], done: Done) -> None:
        states = [self._state(job_id) for job_id in ids]
        if len(ids) == 1:
            with failing_alone(ids[0], done, self._has_peers):
                self._advance(ids[0], self.predict(states)[0], done)
            return
        predictions = self._try_to_predict(states)
        if predictions is None:
            self._step(ids[: len(ids) // 2], done)
            self._step(ids[len(ids) // 2 :], done)
            return
        for job_id, own in zip(ids, predictions, strict=True):
            with failing_alone(job_id, done, self._has_peers):
                self._advance(job_id, own, done)

    def _try_to_predict(self, states: list[State[Any]]) -> list[list[Tensor]] | None:
        """None if the batch failed. By then the exception has let go of its tensors, so a retry has their memory."""
        try:
            return self.predict(states)
        except Exception as error:
            if is_fatal(error, self._has_peers):
                raise
            logger.warning("A step of %d pictures failed, so it runs in halves: %s", len(states), one_line(error))
            return None

    def _advance(self, job_id: str, predictions: list[Tensor], done: Done) -> None:
        """Takes the sampler's step, and hands the decoder the result or a preview if one is due."""
        running = self.jobs[job_id]
        state = self._state(job_id)
        self.denoiser.advance(state, predictions)
        if state.was_skipped:
            done.skipped.append(job_id)
        steps = running.course.steps
        if state.step == steps:
            running.course = replace(running.course, stage=Stage.DECODE, steps_done=steps, preview=None)
            self._outbox.put(job_id, running.job, self.denoiser.denoised(state), done)
            return
        phases = running.course.phases
        running.course = Course(Stage.DENOISE, state.step, steps, *self.denoiser.next_step(state), phases=phases)
        if state.step in (due := preview_steps(running.job.previews, steps)):
            running.course = replace(running.course, preview=due.index(state.step))
            self._outbox.put(job_id, running.job, self.denoiser.denoised(state.foreseen()), done)

    def _report(self, ids: list[str], done: Done) -> None:
        """Adds each job's course to the answer, and forgets those that have failed or need no more steps."""
        for job_id in ids:
            if job_id in done.failures:
                self.jobs.pop(job_id, None)
                continue
            course = done.courses[job_id] = self.jobs[job_id].course
            if course.stage is Stage.DECODE:
                del self.jobs[job_id]

    def _run_rows(self, rows: list[Branch]) -> list[Tensor]:
        if self._team:
            self._team.send(rows)
            if self.denoiser.adapters.loads_on_all(all_loras(rows), self._team.mesh.world):
                return self._run_on(self._team.mesh, rows)
        return self._run_on(self._mesh, rows)

    def _run_on(self, mesh: Mesh, rows: list[Branch]) -> list[Tensor]:
        return run_rows(self.forward, rows, [len(row.tokens) for row in rows], mesh)


def _while_preparing(job: Job) -> Course:
    """The front's estimate, at the place where the job will go on."""
    steps = max(job.estimate.steps, job.steps_saved + 1)
    return replace(job.estimate, stage=Stage.DENOISE, steps_done=job.steps_saved, steps=steps)
