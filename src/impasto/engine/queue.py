"""Jobs as a scheduler sees them, and the line in which they wait."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from math import inf

from impasto.messages import Job


@dataclass(eq=False)
class Task:
    job: Job
    seconds: float  # of the whole job, alone
    due: float = 0.0  # the earliest runs first
    deadline: float = inf  # the user's, while it can still be met
    due_if_late: float = inf
    alone: bool = False  # it is a suspect
    shuns: int | None = None  # the replica where it last failed
    steps_done: int = 0
    arrival: int = 0
    owes_preview: bool = False
    unsaved_seconds: float = 0.0  # of steps since its last snapshot

    @property
    def steps_left(self) -> int:
        return self.job.settings.num_inference_steps - self.steps_done

    @property
    def seconds_left(self) -> float:
        return self.seconds * self.steps_left / self.job.settings.num_inference_steps


def urgency(task: Task) -> tuple[float, int]:
    return task.due, task.arrival


class Queue:
    """The most urgent first. One replica has it, or elastic replicas share it."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.seconds = 0.0
        self._by_id: dict[str, Task] = {}
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self.tasks)

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_id)

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._by_id

    def add(self, task: Task) -> None:
        task.arrival = next(self._arrivals)
        insort(self.tasks, task, key=urgency)
        self._by_id[task.job.id] = task
        self.seconds += task.seconds_left

    def remove(self, job_id: str) -> None:
        if task := self._by_id.pop(job_id, None):
            del self.tasks[bisect_left(self.tasks, urgency(task), key=urgency)]
            self.seconds = self.seconds - task.seconds_left if self.tasks else 0.0
