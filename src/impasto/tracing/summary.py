"""What became of a request, as a log line and as fields. Neither holds a prompt: that is the user's."""

import re
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

Outcome = Literal["finished", "failed", "cancelled", "refused", "answered"]

# Where an error's message begins to quote what was sent. The quote may be cut short, so its end cannot be found.
_QUOTED_INPUT = re.compile(r"""(\(got|, as| at| holds|characters:) b?['"\[{(].*""", re.DOTALL)
_QUOTE = re.compile(r"""['"].*""", re.DOTALL)
_FIELD_NAME = re.compile(r"[\w.\[\]-]+", re.ASCII)


class Stretch(NamedTuple):
    """A time that a request spent in one phase, on the clock of `time.monotonic`."""

    phase: str
    start: float
    end: float


@dataclass(frozen=True)
class Work:
    """What the engine was asked to make."""

    width: int
    height: int
    frames: int | None
    steps: int
    outputs: int
    seeds: list[int]  # none for a caller who brought a generator
    adapter: str | None  # the first
    adapter_scale: float | None
    adapters: list[str] | None = None
    adapter_scales: list[float] | None = None

    def describe(self) -> str:
        frames = f", {self.frames} frames" if self.frames else ""
        return f"{self.outputs} of {self.width}x{self.height}{frames}, {self.steps} steps"

    def describe_draw(self) -> str:
        seeds = " ".join(map(str, self.seeds)) or "none"
        pairs = zip(self.adapters or (), self.adapter_scales or (), strict=True)
        adapter = " and ".join(f"{name!r:.200} at {scale:g}" for name, scale in pairs) or "none"
        return f"seed {seeds}, adapter {adapter}"


@dataclass
class Http:
    """A request's place in HTTP."""

    method: str
    path: str
    route: str | None = None  # the path's template
    status: int | None = None


@dataclass(frozen=True)
class Summary:
    """A request that has ended. Its stretches follow each other without a gap, so their times add up to the whole."""

    id: str
    outcome: Outcome
    stretches: list[Stretch]
    http: Http | None
    work: Work | None
    replica: int | None
    reason: str | None
    param: str | None
    customer: str | None = None

    @property
    def seconds(self) -> float:
        return self.stretches[-1].end - self.stretches[0].start

    @property
    def phases(self) -> dict[str, float]:
        """The seconds in each phase."""
        seconds: dict[str, float] = {}
        for phase, start, end in self.stretches:
            seconds[phase] = seconds.get(phase, 0.0) + end - start
        return seconds

    def fields(self) -> dict[str, Any]:
        """All that is known, by name."""
        fields: dict[str, Any] = {"outcome": self.outcome, "seconds": self.seconds, "phases": self.phases}
        fields |= asdict(self.http) if self.http else {}
        fields |= asdict(self.work) if self.work else {}
        fields |= {"replica": self.replica, "reason": self.reason, "param": self.param}
        return {name: value for name, value in fields.items() if value is not None}

    def line(self) -> str:
        subject = f"Request {self.id}"
        if self.customer:
            subject += f" of {self.customer!r}"
        if self.work:
            subject += f" ({self.work.describe()})"
        elif self.http:
            subject += f" to {self.http.path!r:.100}"
        if self.http and self.outcome in ("refused", "answered"):
            param = f" for {self.param!r}" if self.param else ""
            return f"{subject} was {self.outcome} with {self.http.status}{param}" + self._because(": ")
        verb = {"finished": "took", "failed": "failed after", "cancelled": "was cancelled after"}[self.outcome]
        replica = "" if self.replica is None else f" on replica {self.replica}"
        draw = f"; {self.work.describe_draw()}" if self.work else ""
        times = describe_times(self.phases)
        return f"{subject} {verb} {self.seconds:.2f} s{replica}: {times}{draw}" + self._because("; ")

    def _because(self, separator: str) -> str:
        return separator + self.reason if self.reason else ""


def describe_times(phases: dict[str, float]) -> str:
    """Each phase and its seconds. The running total is rounded, so the printed parts add up to the whole."""
    parts = []
    total = 0.0
    for phase, seconds in phases.items():
        parts.append(f"{phase} {round(total + seconds, 2) - round(total, 2):.2f}")
        total += seconds
    return ", ".join(parts)


def is_a_name(param: str) -> bool:
    """Whether an unknown field looks like one. An unescaped & in a form makes a field of the rest of the prompt."""
    return bool(_FIELD_NAME.fullmatch(param))


def without_name(message: str) -> str:
    """An error's message, cut where it quotes such a field."""
    return _QUOTE.sub("a field has text in place of a name", message)


def without_input(message: str) -> str:
    """An error's message, cut where it quotes text from the request, which may be a prompt."""
    return _QUOTED_INPUT.sub(lambda cut: "(got ...)" if cut[1] == "(got" else f"{cut[1]} ...", message)
