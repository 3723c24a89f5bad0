"""What the engine and its workers say to each other.

Every rank of a replica gets the same commands in the same order, and answers each one. Messages are pickled, and
travel only over a socket pair that the worker inherits.
"""

import pickle
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from impasto.catalog.model import Model
from impasto.catalog.settings import Settings
from impasto.config.engine import EngineConfig
from impasto.errors import ImpastoError
from impasto.request import Noise, Output, Request

HEADER = struct.Struct("!Q")  # the length of the pickle that follows


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


@dataclass(frozen=True)
class Snapshot:
    steps_done: int
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Job:
    """One picture or clip to make."""

    id: str
    settings: Settings
    noise: Noise
    tokens: int  # in one step, over all branches
    decode: bool = True
    previews: tuple[int, ...] = ()  # the steps after which one is due
    rows: int = 1  # its branches
    priority: int = 0  # lower goes first
    slo_seconds: float | None = None
    resume: Snapshot | None = None
    warnings: tuple[str, ...] = ()  # for the caller: what was asked for, and can have no effect


@dataclass(frozen=True)
class Launch:
    """A worker's first message."""

    config: EngineConfig
    model: Model
    replica: int
    rank: int
    rendezvous: str  # a private folder that the ranks of the replica share


@dataclass(frozen=True)
class Ready:
    device: str
    dtype: str
    compiled: bool
    token_budget: int
    weight_bytes: int
    timings: Sequence[tuple[type, Job, float]] = ()  # of the warm-up: a command's class, its job and its seconds
    place: str = ""  # its rendezvous


@dataclass(frozen=True)
class Team:
    """Elastic replicas that carry out one command together."""

    places: tuple[str, ...]
    leader: int  # its position among them


@dataclass(frozen=True)
class Admit:
    jobs: list[Job]

    @property
    def ids(self) -> list[str]:
        return [job.id for job in self.jobs]


@dataclass(frozen=True)
class Step:
    ids: list[str]
    team: Team | None = None

    def without(self, ids: list[str]) -> "Step":
        return Step([job_id for job_id in self.ids if job_id not in ids])


@dataclass(frozen=True)
class Decode:
    ids: list[str]
    team: Team | None = None


@dataclass(frozen=True)
class Assist:
    """Helps the team's leader with its Step or Decode."""

    team: Team
    ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Save:
    """Takes snapshots of these jobs; and with `leave`, forgets the jobs."""

    ids: list[str]
    leave: bool = False


@dataclass(frozen=True)
class Preview:
    """Decodes what these jobs would give if they went straight on from their last step, and keeps them."""

    ids: list[str]


@dataclass(frozen=True)
class Drop:
    ids: list[str]


@dataclass(frozen=True)
class Sleep:
    """Moves the weights to the host's memory. No job is held."""

    ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Wake:
    ids: list[str] = field(default_factory=list)


Command = Admit | Step | Decode | Assist | Save | Preview | Drop | Sleep | Wake


@dataclass(frozen=True)
class Done:
    """One rank's answer to a command. The worker forgets every job that has an output or a failure."""

    outputs: dict[str, Output] = field(default_factory=dict)
    failures: dict[str, ImpastoError] = field(default_factory=dict)
    previews: dict[str, Output] = field(default_factory=dict)
    peak_memory_mb: float = 0.0
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # of a Step: the step cache spared these their forward
    unready: list[str] = field(default_factory=list)  # of a Step: these went on preparing instead, and are kept


@dataclass(frozen=True)
class StockRun:
    """For the process in which `impasto check` runs the stock pipeline."""

    folder: Path
    device: str
    dtype: str
    offload: bool
    settings: Settings
    request: Request
    seeds: tuple[int, ...]
    variant: str | None = None  # of the weights, such as fp16
    left_out: frozenset[str] = frozenset()  # components that are never read, and so may be missing


@dataclass(frozen=True)
class Fatal:
    """A worker's last message."""

    error: ImpastoError
