"""What the engine and its workers say to each other.

Every rank of a group gets the same commands in the same order, and answers each one. Messages are pickled, and travel
only over a socket pair that the worker inherits.
"""

import pickle
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Final, Literal

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.lora import Lora
from impasto.catalog.model import Model
from impasto.catalog.settings import Phase, Settings
from impasto.config.engine import EngineConfig
from impasto.config.profiler import ProfilerConfig
from impasto.config.stages import Stage
from impasto.errors import ImpastoError
from impasto.request import Noise, Output, Request

HEADER = struct.Struct("!Q")  # the length of the pickle that follows

# A lane is a worker's thread, with its own stream on the device. It runs one command at a time. A stage that overlaps
# the others has a lane named after it, and every other command runs on the main one.
Lane = Stage | Literal["loras"]
MAIN_LANE = Stage.DENOISE
LORA_LANE: Final = "loras"  # the exception: its commands run side by side, and are answered in any order
LANES: tuple[Lane, ...] = (*Stage, LORA_LANE)


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


@dataclass(frozen=True)
class Snapshot:
    """What a job's steps have changed so far, from which any replica can go on."""

    steps_done: int
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Course:
    """Where a job stands. The denoiser reports it in every answer that concerns the job."""

    stage: Stage  # that it needs next
    steps_done: int
    steps: int  # in all, which a second-order sampler makes more than were asked for
    rows: int  # of its next step: its guidance branches
    tokens: int  # of its next step, over all rows, with the text's
    preview: int | None = None  # which of its previews must be decoded before that step
    phases: tuple[Phase, ...] = ()  # all its steps, unless each is about as large as the next one

    @property
    def steps_left(self) -> int:
        return self.steps - self.steps_done

    @property
    def share_left(self) -> float:
        """The share of its steps' work that is still to do."""
        if not self.phases:
            return self.steps_left / self.steps
        left = sum(phase.steps * phase.tokens for phase in self.last(self.steps_left))
        return left / sum(phase.steps * phase.tokens for phase in self.phases)

    def last(self, steps: int) -> list[Phase]:
        """So many steps from the end of its `phases`."""
        runs = []
        for phase in reversed(self.phases):
            runs.append(phase._replace(steps=min(steps, phase.steps)))
            steps -= runs[-1].steps
        return runs[::-1]

    @property
    def at_full_size(self) -> "Course":
        """The same with the size of its last step, which is what a decoder gets."""
        return replace(self, rows=self.phases[-1].rows, tokens=self.phases[-1].tokens) if self.phases else self


@dataclass(frozen=True)
class Job:
    """One picture or clip to make."""

    id: str
    settings: Settings
    noise: Noise
    tokens: int  # of a step, as the front estimates them
    decode: bool = True
    previews: int = 0  # to spread over its steps
    rows: int = 1  # of a step, as the front estimates them
    priority: int = 0  # lower goes first
    slo_seconds: float | None = None
    resume: Snapshot | None = None
    warnings: tuple[str, ...] = ()  # for the caller: what was asked for, and can have no effect
    set_aside: tuple[str, ...] = ()  # for the caller: the names of settings that were not applied
    adjusted: Mapping[str, Any] = field(default_factory=dict)  # values that stand in for the request's, under --omni
    phases: tuple[Phase, ...] = ()  # as the front estimates them

    @property
    def steps_saved(self) -> int:
        """The steps that its snapshot holds, after which a new attempt goes on."""
        return self.resume.steps_done if self.resume else 0

    @property
    def estimate(self) -> Course:
        """The course that serves until the denoiser has reported the real one."""
        return Course(Stage.ENCODE, 0, self.settings.expected_steps, self.rows, self.tokens, phases=self.phases)


@dataclass(frozen=True)
class Launch:
    """A worker's first message."""

    config: EngineConfig
    model: Model
    group: int  # its place in `config.groups`
    rank: int
    rendezvous: str  # a private folder that the ranks of the group share
    samples: dict[str, bytes] = field(default_factory=dict, repr=False)  # to warm up on, if a pool encodes

    @property
    def worker_name(self) -> str:
        return self.config.groups[self.group].worker_name(self.rank)

    @property
    def is_first(self) -> bool:
        """Whether this is the engine's first worker, which alone logs what all would say alike."""
        return self.group == 0 and self.rank == 0


@dataclass(frozen=True)
class Room:
    """The memory that one warm rank finds free."""

    host: str  # the machine's name
    host_bytes: float  # under any cgroup's limit. All workers on the machine share it
    own_bytes: float  # of its accelerator; on a CPU, what its rlimits leave


@dataclass(frozen=True)
class Ready:
    """A worker's answer to its launch, once it is warm."""

    device: str
    dtype: str
    compiled: bool
    token_budget: int
    weight_bytes: int
    timings: Sequence[tuple[type, Course, float]] = ()  # of the warm-up: a command's class, its size and its seconds
    rendezvous: str = ""
    overlapping: frozenset[Stage] = frozenset()  # the stages that have a lane of their own
    samples: dict[str, bytes] = field(default_factory=dict, repr=False)  # its warm-up's handoffs, for the next stage
    device_name: str = ""  # as its driver gives it, such as NVIDIA H100 80GB HBM3
    stages: frozenset[Stage] = frozenset(Stage)  # that it holds
    rooms: tuple[Room, ...] = ()  # one for each rank
    step_bytes_per_token: int = 0  # as its warm-up measured them on an accelerator; 0 if it did not
    threads: int = 1  # with which it computes on a CPU
    prefix_budget: float = float("inf")  # the tokens whose keys and values the jobs of one batch may keep

    @property
    def item_bytes(self) -> int:
        """The size of one value in its dtype."""
        return 2 if self.dtype.endswith("16") else 4


@dataclass(frozen=True)
class Team:
    """Elastic replicas that carry out one command together."""

    members: tuple[str, ...]  # each one's rendezvous
    leader: int  # its position among them


@dataclass(frozen=True)
class Encode:
    """Turns each job's prompts and input pictures into the data that the denoiser starts from."""

    stage: ClassVar = Stage.ENCODE
    jobs: list[Job]

    @property
    def ids(self) -> list[str]:
        return [job.id for job in self.jobs]


@dataclass(frozen=True)
class Admit:
    """Gives encoded jobs to the denoiser, which draws their noise and sets their schedules."""

    stage: ClassVar = Stage.DENOISE
    ids: list[str]
    handoffs: dict[str, bytes] = field(default_factory=dict, repr=False)  # of the jobs that a pool encoded


@dataclass(frozen=True)
class Step:
    """Takes one denoising step of each job, as one batch."""

    stage: ClassVar = Stage.DENOISE
    ids: list[str]
    team: Team | None = None


@dataclass(frozen=True)
class Decode:
    """Turns the final latents of each job into its output."""

    stage: ClassVar = Stage.DECODE
    ids: list[str]
    team: Team | None = None
    handoffs: dict[str, bytes] = field(default_factory=dict, repr=False)  # for a pool's worker


@dataclass(frozen=True)
class Preview:
    """Decodes what these jobs would give if they went straight on from their last step."""

    stage: ClassVar = Stage.DECODE
    ids: list[str]
    handoffs: dict[str, bytes] = field(default_factory=dict, repr=False)  # for a pool's worker


@dataclass(frozen=True)
class Assist:
    """Helps the team's leader with its Step or Decode."""

    stage: ClassVar = Stage.DENOISE
    team: Team
    ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Save:
    """Takes snapshots of these jobs; and with `leave`, forgets the jobs."""

    stage: ClassVar = Stage.DENOISE
    ids: list[str]
    leave: bool = False


@dataclass(frozen=True)
class Drop:
    """Forgets these jobs, at whatever stage. With none, it only shows that the workers are alive."""

    stage: ClassVar = Stage.DENOISE
    ids: list[str]


@dataclass(frozen=True)
class Sleep:
    """Moves the weights to the host's memory. No job is held."""

    stage: ClassVar = Stage.DENOISE
    ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Wake:
    """Brings the weights back to the device."""

    stage: ClassVar = Stage.DENOISE
    ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Synchronize:
    """Waits until the device has done all that is queued on it. An accelerator answers a step before that."""

    stage: ClassVar = Stage.DENOISE
    ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StartProfile:
    """Starts recording. Like StopProfile, it is sent only while every lane is idle."""

    stage: ClassVar = Stage.DENOISE
    config: ProfilerConfig
    folder: str  # for this group's files
    ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StopProfile:
    """Stops recording, and writes each rank's trace."""

    stage: ClassVar = Stage.DENOISE
    ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ReadLora:
    """Reads an adapter in the background, and keeps it on the device until it is freed."""

    stage: ClassVar = Stage.DENOISE
    number: int  # which its answer repeats
    lora: Lora
    ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class FreeLora:
    """Undoes the ReadLora of this number, finished or not. It is the one command that has no answer."""

    stage: ClassVar = Stage.DENOISE
    number: int
    ids: list[str] = field(default_factory=list)


JobCommand = Encode | Admit | Step | Decode | Preview | Assist | Save | Drop
Command = JobCommand | Sleep | Wake | Synchronize | StartProfile | StopProfile | ReadLora | FreeLora


@dataclass(frozen=True)
class Done:
    """One rank's answer to a command. The worker forgets every job that has an output or a failure."""

    outputs: dict[str, Output] = field(default_factory=dict)
    failures: dict[str, ImpastoError] = field(default_factory=dict)
    courses: dict[str, Course] = field(default_factory=dict)
    handoffs: dict[str, bytes] = field(default_factory=dict, repr=False)  # for a next stage on another device
    previews: dict[str, Output] = field(default_factory=dict)
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # of a Step: the step cache spared these their forward
    peak_memory_mb: float = 0.0
    lane: Lane = MAIN_LANE
    # By reason, since the worker's start. So those of the warm-up, whose answers nobody counts, are not lost.
    fallbacks: dict[str, int] = field(default_factory=dict)
    trace: str | None = None  # of a StopProfile: the file's path
    profile_error: str | None = None  # which continues a sentence that begins with the worker's name
    read: int | None = None  # of a ReadLora: its number
    read_error: str | None = None  # which continues a sentence that begins with the adapter's name


@dataclass(frozen=True)
class StockRun:
    """For the process in which `impasto check` runs the stock pipeline."""

    checkpoint: Checkpoint
    device: str
    dtype: str
    offload: bool
    settings: Settings
    request: Request
    seeds: tuple[int, ...]


@dataclass(frozen=True)
class Fatal:
    """A worker's last message."""

    error: ImpastoError
