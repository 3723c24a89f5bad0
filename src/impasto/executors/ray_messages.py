"""What the engine's process and its bridge to Ray tell each other. A `key` names one life of one group."""

from dataclasses import dataclass
from logging import LogRecord
from typing import Any

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.errors import ImpastoError
from impasto.messages import Command, Done, Fatal, Lane, Ready


@dataclass(frozen=True)
class Join:
    """The bridge's first order. It answers with `Joined`, or with `Fatal`."""

    config: EngineConfig
    model: Model
    address: str
    runtime_env: dict[str, Any] | None  # of a script that has joined the cluster itself
    script: str  # Ray lets its workers import from the folder of its driver's script


@dataclass(frozen=True)
class Open:
    key: int
    index: int
    resource: str
    samples: dict[str, bytes]


@dataclass(frozen=True)
class Forward:
    key: int
    lane: Lane
    command: Command


@dataclass(frozen=True)
class Close:
    key: int


@dataclass(frozen=True)
class Joined:
    resource: str  # that serves as a device there


@dataclass(frozen=True)
class Heartbeat:
    """The head and this machine's node have just answered."""


@dataclass(frozen=True)
class Placed:
    description: str
    pids: list[int]


@dataclass(frozen=True)
class Closed:
    """The group's devices are given back."""


GroupNews = Placed | Ready | list[Done] | ImpastoError | Closed


@dataclass(frozen=True)
class FromGroup:
    key: int
    news: GroupNews


Order = Open | Forward | Close
Report = Joined | Fatal | Heartbeat | FromGroup | LogRecord
