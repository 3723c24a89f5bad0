"""Records one rank's profile, in which each command is marked with its stage and its steps."""

import gzip
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from impasto import torch_private
from impasto.errors import ProfileError, one_line
from impasto.messages import Command, Course, Done, StartProfile, Step, StopProfile
from impasto.worker.device import synchronize

_UNMARKED = nullcontext()
_TABLE_ROWS = 100


class _TorchRecording:
    """A trace for Perfetto, and a table of the costliest operators."""

    mark = record_function

    def __init__(self, command: StartProfile, device: torch.device, rank: int) -> None:
        self._config = config = command.config
        self._folder = Path(command.folder)
        self._device = device
        self._rank = rank
        self._folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self._folder).close()  # to fail now, and not once the work is done
        kinds = {"CPU", device.type.upper()}
        self._profile = profile(
            activities=[getattr(ProfilerActivity, kind) for kind in kinds],
            with_stack=config.torch_profiler_with_stack,
            with_flops=config.torch_profiler_with_flops,
            record_shapes=config.torch_profiler_record_shapes,
            profile_memory=config.torch_profiler_with_memory,
            # torch records memory only when it follows one thread. The engine then runs every stage on this one.
            experimental_config=None if config.torch_profiler_with_memory else torch_private.profile_all_threads(),
        )
        self._profile.start()

    def stop(self) -> str:
        """Writes the files, and returns the trace's path."""
        self._profile.stop()
        trace = self._folder / f"trace_rank{self._rank}.json"
        self._profile.export_chrome_trace(str(trace))
        if not trace.is_file():  # torch only logs its failure
            raise ProfileError(f"torch did not write {trace}")
        if self._config.torch_profiler_use_gzip:
            trace = _compress(trace)
        if self._config.torch_profiler_dump_cuda_time_total:
            order = "self_cpu_time_total" if self._device.type == "cpu" else "self_device_time_total"
            table = self._profile.key_averages().table(sort_by=order, row_limit=_TABLE_ROWS)
            (self._folder / f"profiler_out_{self._rank}.txt").write_text(table)
        return str(trace)


class _NsightRecording:
    """A capture range for Nsight Systems, which writes its own report."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise ProfileError("the profiler cuda needs a GPU")
        torch.cuda.profiler.start()

    def mark(self, name: str) -> AbstractContextManager[object]:
        return torch.cuda.nvtx.range("{}", name)

    def stop(self) -> None:
        torch.cuda.profiler.stop()


class Profiler:
    """One rank's profiler. The engine starts and stops it only while every lane is idle, so it needs no lock."""

    def __init__(self, device: torch.device, rank: int, course_of: Callable[[str], Course]) -> None:
        self._device = device
        self._rank = rank
        self._course_of = course_of  # of a job that is being denoised
        self._recording: _TorchRecording | _NsightRecording | None = None

    def execute(self, command: StartProfile | StopProfile) -> Done:
        """Starts or stops recording. A failure is only reported, and the worker serves on."""
        synchronize(self._device)  # so that a queued step lies wholly inside the profile, or wholly outside
        try:
            if isinstance(command, StopProfile):
                return Done(trace=self._stop())
            self._start(command)
        except (OSError, RuntimeError, MemoryError) as error:
            verb = "write" if isinstance(command, StopProfile) else "start"
            return Done(profile_error=f"could not {verb} its profile: {one_line(error)}")
        return Done()

    def marking(self, command: Command) -> AbstractContextManager[None]:
        """Marks the work inside as this command's, if a profile is running."""
        return _UNMARKED if self._recording is None else self._marked(command, self._recording)

    @contextmanager
    def _marked(self, command: Command, recording: _TorchRecording | _NsightRecording) -> Iterator[None]:
        with recording.mark(f"stage: {command.stage}"), recording.mark(self._name_of(command)):
            yield

    def _name_of(self, command: Command) -> str:
        """Such as `decode`, or `step 3/9, 1/4` for a batch of two jobs."""
        if not isinstance(command, Step):
            return type(command).__name__.lower()
        courses = map(self._course_of, command.ids)
        return "step " + ", ".join(f"{course.steps_done + 1}/{course.steps}" for course in courses)

    def _start(self, command: StartProfile) -> None:
        if command.config.profiler == "cuda":
            self._recording = _NsightRecording(self._device)
        else:
            self._recording = _TorchRecording(command, self._device, self._rank)

    def _stop(self) -> str | None:
        recording = self._recording
        self._recording = None
        return recording.stop() if recording else None  # there is none if its start failed


def _compress(file: Path) -> Path:
    """Replaces a file by its gzip. torch's own way takes the slowest level, while the worker serves nothing."""
    compressed = file.with_name(f"{file.name}.gz")
    with file.open("rb") as source, gzip.open(compressed, "wb", compresslevel=1) as target:
        shutil.copyfileobj(source, target)
    file.unlink()
    return compressed
