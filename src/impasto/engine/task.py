"""The engine's one record of a job, which every queue, progress report, deadline and watchdog reads."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf

from impasto.catalog.lora import Lora, LoraFiles
from impasto.config.stages import Stage
from impasto.messages import Course, Job


@dataclass(eq=False)
class Task:
    """One attempt at a job. An answer to a command of an earlier attempt changes nothing in a later one."""

    job: Job
    course: Course  # as last reported
    handoff: bytes | None = field(default=None, repr=False)  # what its next stage needs, on its way between devices

    seconds: float = 0.0  # of the whole job, alone
    due: float = 0.0  # the earliest runs first
    deadline: float = inf  # the user's, while it can still be met
    due_if_late: float = inf
    arrival: int = 0  # in its queue, to break ties

    is_suspect: bool = False  # its request was there when something failed, so it runs alone
    failed_on: int | None = None  # the group where its request last failed
    failures_before: int = 0  # of its request, when its last command was sent
    avoids: int | None = None  # the elastic replica that may not take it

    replica: int | None = None  # that queues it or holds it; None in the elastic replicas' shared queue
    is_running: bool = False  # it has left the queue
    is_admitted: bool = False  # the denoiser holds its state
    is_pending: bool = False  # it is in a command that has not been answered
    unsaved_seconds: float = 0.0  # of steps since its last snapshot

    @classmethod
    def of(cls, job: Job) -> "Task":
        return cls(job, job.estimate)

    @cached_property  # it is read hundreds of times in a step
    def id(self) -> str:
        return self.job.id

    @cached_property
    def loras(self) -> dict[LoraFiles, Lora]:
        """The adapters that its workers must hold."""
        return {lora.files: lora for lora in self.job.settings.loras}

    @cached_property
    def prefix_tokens(self) -> int:
        return self.job.settings.extent.prefix_tokens

    @property
    def seconds_left(self) -> float:
        return self.seconds * self.course.share_left

    @property
    def is_denoised(self) -> bool:
        return self.course.stage is Stage.DECODE

    @property
    def can_encode(self) -> bool:
        return self.course.stage is Stage.ENCODE and not self.is_pending

    @property
    def can_admit(self) -> bool:
        return self.course.stage is Stage.DENOISE and not self.is_admitted

    @property
    def can_step(self) -> bool:
        is_held_up = self.is_pending or self.course.preview is not None
        return self.is_admitted and not self.is_denoised and not is_held_up

    @property
    def can_preview(self) -> bool:
        return self.course.preview is not None and not self.is_pending

    @property
    def can_decode(self) -> bool:
        return self.is_denoised and not self.is_pending

    def next_attempt(self) -> "Task":
        """The job as it goes back to a queue: at its last snapshot, or done with its steps if its latents are here."""
        if self.is_denoised and self.handoff is not None:
            return Task(self.job, self.course, self.handoff)
        return Task(self.job, replace(self.course, stage=Stage.ENCODE, steps_done=self.job.steps_saved, preview=None))


def urgency(task: Task) -> tuple[float, int]:
    """The key by which the most urgent task sorts first."""
    return task.due, task.arrival
