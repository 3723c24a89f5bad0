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
from impasto.messages import Admit, Command, Decode, Done, Drop, Job, Preview, Sleep, Step, Wake
from impasto.models.family import Branch, Family, Preparation, State
from impasto.parallel.branches import run_rows
from impasto.parallel.mesh import Mesh
from impasto.request import Output
from impasto.worker.device import peak_memory_mb
from impasto.worker.predictor import predict

logger = logging.getLogger(__name__)


class Runner:
    def __init__(self, family: Family[Any], mesh: Mesh, step_cache: StepCacheConfig | None = None) -> None:
        self.family = family
        self.forward: Callable[..., list[Tensor]] = family  # or something faster that stands in for it
        self.mesh = mesh
        self.jobs: dict[str, tuple[Job, State[Any]]] = {}
        self.preparing: dict[str, tuple[Job, Preparation[Any]]] = {}
        self._step_cache = step_cache
        self._rows_run = 0
        self._parked: Parked | None = None
        self._previous_step: torch.Event | None = None

    @torch.no_grad()
    def execute(self, command: Command) -> Done:
        done, self._rows_run = Done(), 0
        match command:
            case Admit(jobs):
                for job in jobs:
                    self.preparing[job.id] = job, self.family.preparation(job.settings, job.noise)
                    self._prepare(job.id, done)
            case Step(ids):
                done.unready.extend(job_id for job_id in ids if job_id in self.preparing)
                for job_id in done.unready:
                    self._prepare(job_id, done)
                if ready := command.without(done.unready).ids:
                    self._step(ready, done)
                self._stay_one_step_ahead()
            case Decode(ids):
                for turn, job_id in enumerate(ids):
                    with self._blaming(job_id, done):
                        self._finish(job_id, turn, done)
            case Preview(ids):
                for turn, job_id in enumerate(ids):
                    with self._blaming(job_id, done):
                        self._preview(job_id, turn, done)
            case Drop(ids):
                for job_id in ids:
                    self.jobs.pop(job_id, None)
                    self.preparing.pop(job_id, None)
            case Sleep():
                self._sleep()
            case Wake() if self._parked:
                self._parked.fetch()
                self._parked = None
        return replace(done, rows_run=self._rows_run, peak_memory_mb=peak_memory_mb(self.family.device))

    def weight_bytes(self) -> int:
        """What this rank holds between steps."""
        return held_bytes(self.family.parameters())

    def _prepare(self, job_id: str, done: Done) -> None:
        job, preparation = self.preparing.pop(job_id)
        with self._blaming(job_id, done):
            try:
                next(preparation)
                self.preparing[job_id] = job, preparation
            except StopIteration as end:
                self.jobs[job_id] = job, end.value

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
        self._rows_run += len(rows)
        return run_rows(self.forward, rows, [len(row.tokens) for row in rows], self.mesh)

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
        result = self._in_turn(self.family.decode if job.decode else self.family.final_latents, state, turn)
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
        if self.mesh.world.size > 1 or isinstance(error, torch.AcceleratorError):
            raise error


def _to_bytes(pixels: Tensor) -> np.ndarray:
    """Channels last, from 0 to 255."""
    return ((pixels * 0.5 + 0.5).clamp(0, 1).float() * 255).round().byte().movedim(0, -1).contiguous().cpu().numpy()
