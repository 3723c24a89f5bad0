"""The line in which jobs wait."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count

from impasto.engine.task import Task, urgency


class Queue:
    """Tasks, the most urgent first. One replica has it, or elastic replicas share it."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.seconds = 0.0  # of all their work
        self._by_id: dict[str, Task] = {}
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self.tasks)

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_id)

    def add(self, task: Task) -> None:
        task.arrival = next(self._arrivals)
        insort(self.tasks, task, key=urgency)
        self._by_id[task.id] = task
        self.seconds += task.seconds_left

    def remove(self, job_id: str) -> None:
        if task := self._by_id.pop(job_id, None):
            del self.tasks[bisect_left(self.tasks, urgency(task), key=urgency)]
            self.seconds = self.seconds - task.seconds_left if self.tasks else 0.0
