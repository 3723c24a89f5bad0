"""What a run's process knows, and where it puts what it finds."""

from pathlib import Path

from benchmarks.gpu_report.plan import PARTS
from benchmarks.gpu_report.results import Check, Record, Timing, log_path, record_path
from benchmarks.gpu_report.workloads import Workload, workload_of

# In the scratch folder.
SURVEY_FILE = "survey.json"
LORA_FILE = "loras/random.safetensors"


class Context:
    """One run of a part. Nothing else writes the part's record while its process lives."""

    def __init__(self, output: Path, scratch: Path, part: str, index: int) -> None:
        self.scratch = scratch
        self.log = log_path(output, part)
        self.part = PARTS[part]
        self.run = self.part.runs[index]
        self.is_first = index == 0
        self._path = record_path(output, part)
        self._record = Record.load(self._path)
        self.machine = self._record.machine
        self.subject = self._record.subject
        self.outcome = self._record.outcomes[index]

    @property
    def workload(self) -> Workload:
        return workload_of(self.part.family, self.machine.is_rehearsal)

    def new_timing(self, name: str, ready_seconds: float | None = None) -> Timing:
        """A row of the page, which is saved as it fills."""
        timing = Timing(name=name, steps=self.workload.steps, ready_seconds=ready_seconds)
        timing.cards = self.run.cards
        timing.skips_steps = self.run.skips_steps
        self.outcome.timings.append(timing)
        self.save()
        return timing

    def check(self, has_passed: bool, finding: str) -> None:
        """Notes a finding. A failed one fails the run, but only at its end, so that no timing is lost."""
        self.outcome.checks.append(Check(has_passed=has_passed, finding=finding))
        self.save()

    def save(self) -> None:
        self._record.save(self._path)
