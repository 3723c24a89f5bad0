"""Carries out the engine's commands with a stock diffusers pipeline, for a model that has no family here.

The pipeline's call runs in a thread, and waits after each step for the next command. That gives it progress and
cancellation. Every pipeline reports its steps to its progress bar, so that is where it waits.
"""

import logging
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, Self

import diffusers
import torch

from impasto.catalog.model import Model
from impasto.catalog.pipeline import PipelineSettings
from impasto.config.stages import Stage
from impasto.errors import CheckpointError, GenerationError, RequestError, one_line
from impasto.messages import Admit, Command, Course, Decode, Done, Drop, Encode, Job, StartProfile, Step, StopProfile
from impasto.models.sampling import generator_of
from impasto.request import Output
from impasto.worker.device import peak_memory_mb
from impasto.worker.pipeline_outputs import OutputReader, raise_when_blocked
from impasto.worker.pipeline_sizes import SizeGuard, report_planned_sizes
from impasto.worker.profiler import Profiler
from impasto.worker.stock_components import load_models

logger = logging.getLogger(__name__)

_BINNING = "use_resolution_binning"


class _DroppedError(BaseException):
    """Ends a call that is no longer wanted. It is not an Exception, so that no pipeline catches it."""


class _Call:
    """One run of the pipeline, and its progress bar."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.began_steps = False
        self.permits: SimpleQueue[bool] = SimpleQueue()  # whether to go on
        self.stops: SimpleQueue[Future[Output] | None] = SimpleQueue()  # None for a pause
        self.end: Future[Output] | None = None
        self._steps = job.estimate.steps  # until the progress bar tells
        self._steps_done = 0

    @property
    def course(self) -> Course:
        """Where the call stands. Whatever follows its first progress bar counts as decoding."""
        if self.end is not None or self._steps_done >= self._steps:
            return replace(self.job.estimate, stage=Stage.DECODE, steps_done=self._steps, steps=self._steps)
        return replace(self.job.estimate, stage=Stage.DENOISE, steps_done=self._steps_done, steps=self._steps)

    def resume(self, go_on: bool = True) -> None:
        """Lets the call run to its next pause, or to its end."""
        if self.end is None:
            self.permits.put(go_on)
            self.end = self.stops.get()

    def progress_bar(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> Any:
        if not self.began_steps:
            self._steps = total or (len(iterable) if isinstance(iterable, Sized) else 0) or self._steps
        self.began_steps = True
        self._pause()
        return self if iterable is None else self._counted(iterable)

    def update(self, steps: int = 1) -> None:
        self._steps_done += steps
        self._pause()

    def _pause(self) -> None:
        self.stops.put(None)
        if not self.permits.get():
            raise _DroppedError

    def _counted(self, iterable: Iterable[Any]) -> Iterator[Any]:
        for item in iterable:
            yield item
            self.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None


class PipelineRunner:
    loras = None  # it takes no adapters

    def __init__(
        self, model: Model, device: torch.device, dtype: torch.dtype, use_tiles: bool, max_pixels: int | None = None
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._call_arguments = model.checkpoint.call
        diffusers.utils.logging.disable_progress_bar()
        try:
            models = load_models(model.checkpoint, dtype)
            self._pipeline = diffusers.DiffusionPipeline.from_pretrained(
                model.checkpoint.folder, dtype=dtype, use_safetensors=True, local_files_only=True, **models
            ).to(device)
            if use_tiles:
                self._pipeline.vae.enable_tiling()
        except CheckpointError:
            raise
        except Exception as error:  # any of diffusers' hundreds of pipelines, in any way
            raise CheckpointError(f"cannot load {model.checkpoint.folder}: {one_line(error)}") from None
        self._max_pixels = max_pixels
        self._reader = OutputReader(self._pipeline)
        raise_when_blocked(self._pipeline)
        report_planned_sizes(self._pipeline, self._check_planned_size)
        self._thread = ThreadPoolExecutor(1)
        self._call: _Call | None = None
        self._profiler = Profiler(device, 0, self._course_of)

    def weight_bytes(self) -> int:
        modules = [part for part in self._pipeline.components.values() if isinstance(part, torch.nn.Module)]
        return sum(weight.nbytes for module in modules for weight in module.parameters())

    def execute(self, command: Command) -> Done:
        if isinstance(command, StartProfile | StopProfile):
            return self._profiler.execute(command)
        with self._profiler.marking(command):
            return self._execute(command)

    def _course_of(self, job_id: str) -> Course:
        assert self._call is not None
        return self._call.course

    def _execute(self, command: Command) -> Done:
        call = self._call
        match command:
            case Encode([job]):
                call = self._call = _Call(job)
                self._pipeline.progress_bar = call.progress_bar  # of our instance
                self._thread.submit(self._run, job).add_done_callback(call.stops.put)
                call.end = call.stops.get()
            case Step() if call:
                call.resume()
            case Decode() | Drop() if call:
                while call.end is None:
                    call.resume(go_on=isinstance(command, Decode))
        done = Done(peak_memory_mb=peak_memory_mb(self.device))
        if call is None:
            return done
        if call.end and (call.end.exception() or isinstance(command, Decode | Drop)):
            self._call = None
            self._report(call, call.end, done)
        elif isinstance(command, Admit | Step):
            done.courses[call.job.id] = call.course
        return done

    def _report(self, call: _Call, end: Future[Output], done: Done) -> None:
        match error := end.exception():
            case None:
                done.outputs[call.job.id] = end.result()
            case torch.AcceleratorError():
                raise error
            case RequestError() | GenerationError():
                done.failures[call.job.id] = error
            case ValueError() | TypeError() | IndexError() if not call.began_steps:  # inputs are checked first
                done.failures[call.job.id] = RequestError(f"the pipeline refused the settings: {one_line(error)}")
            case Exception():
                logger.error("Job %s failed", call.job.id, exc_info=error)
                done.failures[call.job.id] = GenerationError(one_line(error))

    def _run(self, job: Job) -> Output:
        settings = job.settings
        noise = job.noise
        assert isinstance(settings, PipelineSettings)
        if noise.skip:
            raise RequestError("this pipeline needs a seed, or one generator for each output", param="generator")
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)  # which is the thread's own
        arguments = settings.arguments | {"output_type": "np" if job.decode else "latent"}
        if "generator" in self._call_arguments:
            arguments["generator"] = generator_of(noise, self.device)
        if noise.latents is not None:
            arguments["latents"] = torch.tensor(noise.latents).to(self.device, self.dtype)
        if pictures := [each.image for each in settings.inputs.references]:
            arguments["image"] = pictures if len(pictures) > 1 else pictures[0]
        if settings.inputs.mask is not None:
            arguments["mask_image"] = settings.inputs.mask
        if settings.inputs.control is not None:
            arguments["control_image"] = settings.inputs.control.image
        output = self._reader.read(self._pipeline(**arguments), job)
        if job.decode:
            height, width = output.data.shape[-3:-1]
            self._guard(job).check_made(width, height)
        return output

    def _check_planned_size(self, width: int, height: int) -> None:
        assert self._call is not None
        self._guard(self._call.job).check_planned(width, height)

    def _guard(self, job: Job) -> SizeGuard:
        assert isinstance(job.settings, PipelineSettings)
        binning = self._call_arguments.get(_BINNING, {}).get("default")
        return SizeGuard(job.settings, self._max_pixels, bool(job.settings.arguments.get(_BINNING, binning)))
