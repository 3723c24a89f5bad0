"""The one denoising loop: carries out the engine's commands on this rank. It decides nothing by itself."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from impasto.accel.graphs import Graphs
from impasto.accel.parking import Parked, held_bytes
from impasto.config.step_cache import StepCacheConfig
from impasto.errors import NotFiniteError, RequestError, as_failure, one_line
from impasto.messages import Admit, Assist, Command, Decode, Done, Drop, Job, Preview, Save, Sleep, Step, Team, Wake
from impasto.models.family import Branch, Family, Preparation, State
from impasto.parallel.branches import run_rows
from impasto.parallel.mesh import Mesh
from impasto.request import Output
from impasto.weights.packed import Packed
from impasto.worker.device import peak_memory_mb, return_freed_memory
from impasto.worker.predictor import predict
from impasto.worker.snapshot import restore, take_snapshot
from impasto.worker.team import Crew, Teams

logger = logging.getLogger(__name__)


class Runner:
    def __init__(self, family: Family[Any], mesh: Mesh, step_cache: StepCacheConfig | None = None) -> None:
        self.family = family
        self.forward: Callable[..., list[Tensor]] = family  # or something faster that stands in for it
        self.mesh = mesh
        self.jobs: dict[str, tuple[Job, State[Any]]] = {}
        self.preparing: dict[str, tuple[Job, Preparation[Any]]] = {}
        self._step_cache = step_cache
        self.teams: Teams | None = None  # for an elastic replica
        self._crew: Crew | None = None  # during a command that it leads
        self._parked: Parked | None = None
        self._previous_step: torch.Event | None = None
        self._widens_on_host = family.device.type == "cpu" and any(
            isinstance(each, Packed) for each in family.modules()
        )

    @torch.no_grad()
    def execute(self, command: Command) -> Done:
        done = Done()
        match command:
            case Admit(jobs):
                for job in jobs:
                    self.preparing[job.id] = job, self.family.preparation(job.settings, job.noise)
                    self._prepare(job.id, done)
            case Step(ids, team):
                done.unready.extend(job_id for job_id in ids if job_id in self.preparing)
                for job_id in done.unready:
                    self._prepare(job_id, done)
                with self._leading(team):
                    if ready := command.without(done.unready).ids:
                        self._step(ready, done)
                done.skipped.extend(each for each in ready if each in self.jobs and self.jobs[each][1].was_skipped)
                self._stay_one_step_ahead()
            case Decode(ids, team):
                with self._leading(team):
                    for turn, job_id in enumerate(ids):
                        with self._blaming(job_id, done):
                            self._finish(job_id, turn, done)
            case Assist(team):
                self._assist(self._join(team))
                self._stay_one_step_ahead()
            case Save(ids, leave):
                for job_id in ids:
                    if job_id in self.jobs and self.mesh.world.index == 0:
                        done.snapshots[job_id] = take_snapshot(self.jobs[job_id][1])
                self._drop(ids if leave else [])
            case Preview(ids):
                for turn, job_id in enumerate(ids):
                    with self._blaming(job_id, done):
                        self._preview(job_id, turn, done)
            case Drop(ids):
                self._drop(ids)
            case Sleep():
                self._sleep()
            case Wake() if self._parked:
                self._parked.fetch()
                self._parked = None
        if self._widens_on_host:  # each widened matrix leaves a hole in the heap, and the holes add up to gigabytes
            return_freed_memory()
        return replace(done, peak_memory_mb=peak_memory_mb(self.family.device))

    def weight_bytes(self) -> int:
        """What this rank holds between steps."""
        return held_bytes(self.family.parameters())

    def _drop(self, ids: list[str]) -> None:
        for job_id in ids:
            self.jobs.pop(job_id, None)
            self.preparing.pop(job_id, None)

    def _prepare(self, job_id: str, done: Done) -> None:
        job, preparation = self.preparing.pop(job_id)
        with self._blaming(job_id, done):
            try:
                next(preparation)
                self.preparing[job_id] = job, preparation
            except StopIteration as end:
                if job.resume:
                    restore(end.value, job.resume, self.family.device)
                self.jobs[job_id] = replace(job, resume=None), end.value

    def _step(self, ids: list[str], done: Done) -> None:
        states = [self.jobs[job_id][1] for job_id in ids]
        if len(ids) == 1:
            with self._blaming(ids[0], done):
                self.family.advance(states[0], *self._predict(states))
            return
        try:
            predictions = self._predict(states)
        except Exception as error:
            self._unless_alone(error)
            logger.warning("A step of %d pictures failed, so it runs in halves: %s", len(ids), one_line(error))
            predictions = []  # the retry waits until the exception has let go of the failed step's tensors
        if not predictions:
            self._step(ids[: len(ids) // 2], done)
            self._step(ids[len(ids) // 2 :], done)
        for job_id, state, prediction in zip(ids, states, predictions, strict=False):
            with self._blaming(job_id, done):
                self.family.advance(state, prediction)

    def _predict(self, states: list[State[Any]]) -> list[list[Tensor]]:
        return predict(self.family, states, self._run_rows, self._step_cache, self.mesh.world)

    def _run_rows(self, rows: list[Branch]) -> list[Tensor]:
        if self._crew:
            self._crew.tell(rows)
            if self.family.adapters.loads_on_all(rows[0].lora, self._crew.mesh.world):
                return self._run_on(self._crew.mesh, rows)
        return self._run_on(self.mesh, rows)

    def _run_on(self, mesh: Mesh, rows: list[Branch]) -> list[Tensor]:
        return run_rows(self.forward, rows, [len(row.tokens) for row in rows], mesh)

    def _decode(self, state: State[Any]) -> Tensor:
        if self._crew is None:
            return self.family.decode(state)
        self._crew.tell(replace(state, scheduler=None, previous=None, cache=None))
        with self.family.vae.shared_by(self._crew.mesh.world):
            return self.family.decode(state)

    def _join(self, team: Team) -> Crew:
        assert self.teams is not None
        return self.teams.join(team)

    @contextmanager
    def _leading(self, team: Team | None) -> Iterator[None]:
        self._crew = None if team is None else self._join(team)
        yield
        if self._crew:
            self._crew.tell(None)
        self._crew = None

    def _assist(self, crew: Crew) -> None:
        while (order := crew.hear()) is not None:
            if isinstance(order, State):
                with self.family.vae.shared_by(crew.mesh.world):
                    self.family.decode(order)
            elif self.family.adapters.loads_on_all(order[0].lora, crew.mesh.world):
                self._run_on(crew.mesh, order)

    def _sleep(self) -> None:
        if self.family.offload:
            self.family.offload.clear()
        if isinstance(self.forward, Graphs):
            self.forward.clear()
        self.family.cached.clear()
        self.family.adapters.clear()
        self._parked = Parked(self.family.parameters(), self.family.device)
        if self.family.device.type != "cpu":
            torch.accelerator.empty_cache()

    def _finish(self, job_id: str, turn: int, done: Done) -> None:
        job, state = self.jobs.pop(job_id)
        result = self._in_turn(self._decode if job.decode else self.family.final_latents, state, turn)
        if result is None:
            return
        if not (state.latents.isfinite().all() and result.isfinite().all()):  # a VAE may clamp the damage away
            hint = "; float16 often overflows, so try bfloat16" if self.family.dtype == torch.float16 else ""
            done.failures[job_id] = NotFiniteError(f"the model's output is not finite{hint}")
            return
        data = _to_bytes(result) if job.decode else result.float().cpu().numpy()
        sound = self.family.decode_sound(state) if job.decode else None
        done.outputs[job_id] = Output(data, job.noise.seed, job.settings.frame_rate, sound, state.revised_prompt)

    def _preview(self, job_id: str, turn: int, done: Done) -> None:
        job, state = self.jobs[job_id]
        if (pixels := self._in_turn(self.family.decode, state.foreseen(), turn)) is not None:
            done.previews[job_id] = Output(_to_bytes(pixels.nan_to_num()), job.noise.seed, job.settings.frame_rate)

    def _in_turn(self, decode: Callable[[State[Any]], Tensor], state: State[Any], turn: int) -> Tensor | None:
        """The result, on one rank. The VAE's ranks decode together; where there is no such group, ranks take turns."""
        vae, world = self.mesh.vae, self.mesh.world
        if vae is None or (vae.size == 1 and turn % world.size != world.index):
            return None
        result = decode(state)
        return result if vae.index == 0 else None

    def _stay_one_step_ahead(self) -> None:
        """An accelerator still has this step queued while the engine chooses the next, but never more than this."""
        if self.family.device.type != "cpu":
            if self._previous_step is not None:
                self._previous_step.synchronize()
            self._previous_step = torch.accelerator.current_stream().record_event()

    @contextmanager
    def _blaming(self, job_id: str, done: Done) -> Iterator[None]:
        """A failure inside is this job's alone."""
        try:
            yield
        except RequestError as error:
            done.failures[job_id] = error
        except Exception as error:
            self._unless_alone(error)
            logger.exception("Job %s failed", job_id)
            done.failures[job_id] = as_failure(error)
        if job_id in done.failures:
            self.jobs.pop(job_id, None)

    def _unless_alone(self, error: Exception) -> None:
        """Ends the worker if it cannot go on: its group may be inside a collective, or its device in a bad state."""
        if self.mesh.world.size > 1 or self._crew or isinstance(error, torch.AcceleratorError):
            raise error


def _to_bytes(pixels: Tensor) -> np.ndarray:
    """Channels last, from 0 to 255."""
    return ((pixels * 0.5 + 0.5).clamp(0, 1).float() * 255).round().byte().movedim(0, -1).contiguous().cpu().numpy()
