"""Carries out the engine's commands with a stock diffusers pipeline, for a model that has no family here."""

import logging
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import diffusers
import torch
import transformers

from impasto.accel.block_compiler import BlockCompiler
from impasto.accel.parking import Parked, held_bytes
from impasto.catalog.model import Model
from impasto.catalog.pipeline import PipelineSettings
from impasto.config.engine import EngineConfig
from impasto.errors import CheckpointError, GenerationError, ImpastoError, RequestError, one_line
from impasto.messages import (
    Admit,
    Command,
    Course,
    Decode,
    Done,
    Drop,
    Encode,
    Job,
    Sleep,
    StartProfile,
    Step,
    StopProfile,
    Synchronize,
    Wake,
)
from impasto.models.loader import ModelLoad
from impasto.models.sampling import generator_of
from impasto.request import Output
from impasto.worker.device import peak_memory_mb, synchronize
from impasto.worker.lora_reader import LoraReader
from impasto.worker.pipeline_call import PipelineCall
from impasto.worker.pipeline_outputs import OutputReader, raise_when_blocked
from impasto.worker.pipeline_sizes import SizeGuard
from impasto.worker.pipeline_warm_up import needs_trial, warm_up
from impasto.worker.profiler import Profiler
from impasto.worker.stock_loader import StockLoader
from impasto.worker.stock_pipelines import Modular, Siblings

logger = logging.getLogger(__name__)

_BINNING = "use_resolution_binning"


class PipelineRunner:
    """The whole model on one device, and at most one call of it."""

    def __init__(
        self, model: Model, config: EngineConfig, device: torch.device, dtype: torch.dtype, is_first: bool = True
    ) -> None:
        """Only the replica that `is_first` logs what is odd about a file."""
        self.device = device
        self.dtype = dtype
        self.compiler = BlockCompiler(enabled=not config.enforce_eager)
        self._model = model
        self._config = config
        self._call: PipelineCall | None = None
        diffusers.utils.logging.disable_progress_bar()
        transformers.utils.logging.disable_progress_bar()
        self._loader = StockLoader(ModelLoad(model, config, device, dtype, is_first_rank=is_first), self.compiler)
        try:
            self._models = self._loader.load_models()
            kind = Modular if model.checkpoint.is_modular else Siblings
            self._pipelines = kind(model.checkpoint, self._models, dtype, self)
            pipeline = self._pipelines.pipeline
            for name, part in pipeline.components.items():
                if isinstance(part, torch.nn.Module) and name not in self._models:
                    part.to(device)
            if config.vae_use_tiling:
                pipeline.vae.enable_tiling()
        except ImpastoError:
            raise
        except Exception as error:  # any of diffusers' hundreds of pipelines, in any way
            raise CheckpointError(f"cannot load {model.checkpoint.folder}: {one_line(error)}") from None
        self.loras = LoraReader([self._loader.adapters], device, warns=is_first)
        self._max_pixels: int | None = config.max_generated_image_size
        self._reader = OutputReader(pipeline)
        raise_when_blocked(pipeline)
        self._thread = ThreadPoolExecutor(1)
        self._profiler = Profiler(device, 0, self._course_of)
        self._parked: Parked | None = None
        self._fallbacks: Counter[str] = Counter()

    def warm_up(self) -> None:
        """Compiles the blocks, and refuses a flag with which the pipeline cannot take a step."""
        if not (self.compiler.enabled or needs_trial(self._config)):
            return
        self._max_pixels = None  # the limit is for requests
        warm_up(self._execute, self._model, self._config, self.device, self.compiler.enabled)
        self._max_pixels = self._config.max_generated_image_size
        self.compiler.end_warm_up()

    def weight_bytes(self) -> int:
        return held_bytes(self._weights())

    def _weights(self) -> list[torch.Tensor]:
        return [weight for model in self._models.values() for weight in model.parameters()]

    def progress_bar(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> Any:
        assert self._call is not None
        return self._call.progress_bar(iterable, total)

    def before_forward(self) -> None:
        assert self._call is not None
        self._call.before_forward()

    def check_planned_size(self, width: int, height: int) -> None:
        assert self._call is not None
        self._guard(self._call.job).check_planned(width, height)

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
                call = self._call = PipelineCall(job)
                self._thread.submit(self._run, job).add_done_callback(call.stops.put)
                call.end = call.stops.get()
            case Step() if call:
                call.resume()
            case Decode() | Drop() if call:
                while call.end is None:
                    call.resume(go_on=isinstance(command, Decode))
            case Sleep():
                self._sleep()
            case Wake() if self._parked:
                self._parked.fetch()
                synchronize(self.device)
                self._parked = None
            case Synchronize():
                synchronize(self.device)
        self._fallbacks.update(self.compiler.fallbacks.take())
        done = Done(peak_memory_mb=peak_memory_mb(self.device), fallbacks=dict(self._fallbacks))
        if call is None:
            return done
        if call.end and (call.end.exception() or isinstance(command, Decode | Drop)):
            self._call = None
            self._report(call, call.end, done)
        elif isinstance(command, Admit | Step):
            done.courses[call.job.id] = call.course
        return done

    def _sleep(self) -> None:
        synchronize(self.device)
        self.loras.clear()
        self._loader.adapters.clear()
        if self._loader.offload is not None:
            self._loader.offload.clear()
        self._parked = Parked(self._weights(), self.device)
        if self.device.type != "cpu":
            torch.accelerator.empty_cache()

    def _report(self, call: PipelineCall, end: Future[Output], done: Done) -> None:
        match error := end.exception():
            case None:
                done.outputs[call.job.id] = end.result()
            case torch.AcceleratorError():
                raise error
            case RequestError() | GenerationError():
                done.failures[call.job.id] = error
            # A pipeline checks its inputs first.
            case ValueError() | TypeError() | IndexError() | ZeroDivisionError() if not call.began_steps:
                done.failures[call.job.id] = RequestError(f"the pipeline refused the settings: {one_line(error)}")
            case RuntimeError() if self._guard(call.job).is_tiny:
                problem = f"the size seems too small for this pipeline, which failed with {one_line(error)}"
                done.failures[call.job.id] = RequestError(problem, param="size")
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
        decoded = "pil" if settings.crops_to_mask else "np"  # only into a PIL picture do pipelines paste the crop back
        arguments = settings.arguments | {"output_type": decoded if job.decode else "latent"}
        call = self._arguments_of(settings)
        if "generator" in call:
            arguments["generator"] = generator_of(noise, self.device)
        if noise.latents is not None:
            arguments["latents"] = torch.tensor(noise.latents).to(self.device, self.dtype)
        pictures = [each.image for each in settings.inputs.references]
        if len(pictures) == 2 and "last_image" in call:
            arguments["last_image"] = pictures.pop()
        if pictures:
            arguments["image"] = pictures if len(pictures) > 1 else pictures[0]
        if settings.inputs.mask is not None:
            arguments["mask_image"] = settings.inputs.mask
        if settings.inputs.control is not None:
            arguments["control_image"] = settings.inputs.control.image
        with self._loader.adapters.applied(settings.loras):
            result = self._pipelines.run(settings.pipeline, arguments)
        output = self._reader.read(result, job)
        if job.decode:
            height, width = output.data.shape[-3:-1]
            self._guard(job).check_made(width, height)
        return output

    def _arguments_of(self, settings: PipelineSettings) -> dict[str, Any]:
        checkpoint = self._model.checkpoint
        return checkpoint.calls.get(settings.pipeline, checkpoint.call)

    def _guard(self, job: Job) -> SizeGuard:
        assert isinstance(job.settings, PipelineSettings)
        binning = self._arguments_of(job.settings).get(_BINNING, {}).get("default")
        return SizeGuard(job.settings, self._max_pixels, bool(job.settings.arguments.get(_BINNING, binning)))
