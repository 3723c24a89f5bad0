"""Runs a few short requests, which compile the blocks, open the communicators and calibrate the engine's costs."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from impasto.catalog.model import Model
from impasto.config.stages import Stage
from impasto.messages import Admit, Command, Course, Decode, Done, Drop, Encode, Job, Step
from impasto.models.family import Branch
from impasto.samples import sample_job
from impasto.worker.device import peak_bytes_of, synchronize
from impasto.worker.lanes import Lanes
from impasto.worker.runner import Runner

_LARGE = "warm-up/large"
_SMALL = "warm-up/small"
_BATCH = 4


@dataclass
class Measurements:
    bytes_per_token: int = 1  # that a step takes on an accelerator
    decode_bytes: int = 0  # that the larger picture's decoding takes there
    timings: list[tuple[type, Course, float]] = field(default_factory=list)
    samples: dict[str, bytes] = field(default_factory=dict)  # handoffs, on which the next stage's workers warm up
    row: Branch | None = None  # of the larger picture, on which the fast paths are tried


def warm_up(
    runner: Runner, model: Model, lanes: Lanes | None = None, samples: Mapping[str, bytes] | None = None
) -> Measurements:
    """Warms each stage on its own lane, since the libraries keep handles and caches by thread.

    A replica without an encoder starts from the pool's `samples`. A pool's decoder has no latents yet: the engine
    sends it a replica's, once there are some.
    """
    device = runner.family.device
    # The compiler tunes its kernels for the first size that it sees, so on a GPU that is a realistic one.
    across = 16 if device.type == "cpu" else 64
    large = _job(_LARGE, model, across)
    small = _job(_SMALL, model, across // 4)
    run = _WarmUp(runner, lanes or Lanes(frozenset(), device), samples or {})
    synchronize(device)  # the weights are there for every stream
    if Stage.DENOISE in runner.stages:
        run.whole_job(large, is_first=True)
        run.whole_job(small, is_first=False)
        run.batch(small)
        run.with_adapters([large, small])
    elif Stage.ENCODE in runner.stages:
        run.samples([large, small])
    return run.measured


class _WarmUp:
    def __init__(self, runner: Runner, lanes: Lanes, samples: Mapping[str, bytes]) -> None:
        self.measured = Measurements()
        self._runner = runner
        self._lanes = lanes
        self._samples = samples
        self._device = runner.family.device

    def samples(self, jobs: list[Job]) -> None:
        for job in jobs:
            timed = None if job is jobs[0] else job.estimate
            self.measured.samples |= self._execute(Encode([job]), timed).handoffs

    def whole_job(self, job: Job, is_first: bool) -> None:
        """The first job measures memory. Its encoding is not timed, which pays for the libraries' own start."""
        self._admit(job, [job.id], is_timed=not is_first)
        course = self._first_step([job.id])
        if is_first:
            self.measured.row = self._first_row(job.id)
        with peak_bytes_of(self._device) as step:
            done = self._execute(Step([job.id]), timed=course)
        while (course := done.courses[job.id]).stage is Stage.DENOISE:  # a second-order sampler takes more steps
            done = self._execute(Step([job.id]))
        self.measured.samples |= done.handoffs
        with peak_bytes_of(self._device) as decode:
            if Stage.DECODE in self._runner.stages:
                self._execute(Decode([job.id]), timed=course)
        if is_first:
            self.measured.bytes_per_token += step.bytes // course.tokens
            self.measured.decode_bytes = decode.bytes

    def batch(self, job: Job) -> None:
        """Only a batch tells a forward's fixed cost from that of its rows, and without that the engine forms none."""
        ids = [f"{job.id}/{index}" for index in range(_BATCH)]
        self._admit(job, ids, is_timed=False)
        each = self._first_step(ids)
        self._execute(Step(ids), timed=replace(each, rows=_BATCH * each.rows, tokens=_BATCH * each.tokens))
        self._execute(Drop(ids))

    def with_adapters(self, jobs: list[Job]) -> None:
        """Where requests may bring adapters, takes a step of each job through the graphs that apply them."""
        adapters = self._runner.denoising.denoiser.attention.regions.adapters
        if not adapters.layers:
            return
        for job in jobs:
            self._admit(job, [job.id], is_timed=False)
            with adapters.rehearsal():
                self._first_step([job.id])
            self._execute(Drop([job.id]))

    def _admit(self, job: Job, ids: list[str], is_timed: bool) -> None:
        """Gives the denoiser a copy of the job under each id."""
        timed = job.estimate if is_timed else None
        if Stage.ENCODE in self._runner.stages:
            self._execute(Encode([replace(job, id=job_id) for job_id in ids]), timed)
            self._execute(Admit(ids), timed)
        else:
            self._execute(Admit(ids, dict.fromkeys(ids, self._samples[job.id])), timed)

    def _first_step(self, ids: list[str]) -> Course:
        return self._execute(Step(ids)).courses[ids[0]]

    @torch.no_grad()
    def _first_row(self, job_id: str) -> Branch:
        denoising = self._runner.denoising
        state = denoising.jobs[job_id].state
        assert state is not None
        return denoising.denoiser.branches(state)[0]

    def _execute(self, command: Command, timed: Course | None = None) -> Done:
        started = time.perf_counter()
        done = self._lanes.run(command.stage, lambda: self._runner.execute(command))
        for error in done.failures.values():
            raise error
        synchronize(self._device)
        if timed:
            self.measured.timings.append((type(command), timed, time.perf_counter() - started))
        return done


def _job(job_id: str, model: Model, tokens_across: int) -> Job:
    side = model.token_side * tokens_across
    prompt = f"warm-up {side}, " + "with a prompt that is long enough to give every rank some of its tokens " * 2
    asked = dict(negative_prompt=" ", height=side, width=side, num_inference_steps=2) | model.family.warm_up
    return sample_job(job_id, model, model.family.settings(prompt=""), prompt, asked)
