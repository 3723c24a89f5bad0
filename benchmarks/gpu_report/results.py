"""What is saved: one file for each part, written again whenever anything is measured."""

from pathlib import Path
from statistics import median
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from benchmarks.gpu_report.roofline import Rates, StepWork

State = Literal["not started", "unfinished", "passed", "failed", "timed out", "did not fit"]


class Saved(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")  # the PSNR of equal pictures

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_text())

    def save(self, path: Path) -> None:
        """Replaces the file in one move, since the process may be killed at any moment."""
        draft = path.with_suffix(".draft")
        draft.write_text(self.model_dump_json(indent=1))
        draft.replace(path)


class Machine(Saved):
    is_rehearsal: bool
    card: str
    cards: int
    memory_gib: float
    driver: str
    torch: str
    diffusers: str
    commit: str
    attention_packages: dict[str, bool]  # whether each can be imported
    rates: Rates

    @property
    def dtype(self) -> str:
        return "float32" if self.is_rehearsal else "bfloat16"


class Subject(Saved):
    """A checkpoint without weights, and its counts."""

    folder: Path
    work: StepWork
    weight_bytes: int


class Survey(Saved):
    machine: Machine
    subjects: dict[str, Subject]  # by family


class Timing(Saved):
    """One contender's seconds for each request."""

    name: str
    steps: int
    cards: int = 1
    skips_steps: bool = False
    ready_seconds: float | None = None  # to load and compile
    at_new_lengths: list[float] = []
    by_steps: dict[int, list[float]] = {}  # at the usual length, which the contender has seen
    peak_gib: float | None = None
    psnr: float | None = None  # against the part's first picture
    fallbacks: dict[str, int] | None = None  # by reason; None where they were not read

    @property
    def at_seen_length(self) -> float | None:
        seconds = self.by_steps.get(self.steps)
        return median(seconds) if seconds else None

    @property
    def seconds(self) -> float | None:
        """The median at new lengths, where those were timed."""
        return median(self.at_new_lengths) if self.at_new_lengths else self.at_seen_length

    @property
    def step_seconds(self) -> float | None:
        """What one more step adds to a request. The host cannot time a step itself, since the card runs behind it."""
        counts = sorted(self.by_steps)
        if self.skips_steps:
            counts = [count for count in counts if count != self.steps]
        if len(counts) < 2:
            return None
        added = median(self.by_steps[counts[-1]]) - median(self.by_steps[counts[0]])
        return added / (counts[-1] - counts[0]) if added > 0 else None

    @property
    def steps_run(self) -> int | None:
        """How many steps the step cache did not skip, as far as the times tell."""
        if self.step_seconds is None or self.at_seen_length is None:
            return None
        fewest = min(self.by_steps)
        added = self.at_seen_length - median(self.by_steps[fewest])
        return min(max(fewest + round(added / self.step_seconds), fewest), self.steps)


class Check(Saved):
    has_passed: bool
    finding: str


class Outcome(Saved):
    """What came of one run."""

    name: str
    state: State = "not started"
    reason: str = ""
    seconds: float = 0
    timings: list[Timing] = []
    checks: list[Check] = []
    log_tail: str = ""


class Record(Saved):
    """What came of one part."""

    part: str
    date: str
    machine: Machine
    subject: Subject | None
    outcomes: list[Outcome]

    @property
    def has_passed(self) -> bool:
        return all(outcome.state == "passed" for outcome in self.outcomes)

    @property
    def timings(self) -> dict[str, Timing]:
        return {timing.name: timing for outcome in self.outcomes for timing in outcome.timings}


def record_path(folder: Path, part: str) -> Path:
    return folder / f"{part}.json"


def log_path(folder: Path, part: str) -> Path:
    return folder / f"{part}.log"
