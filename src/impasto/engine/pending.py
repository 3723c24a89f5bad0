"""The engine's record of a command, from its sending to its answer."""

from dataclasses import dataclass, field
from math import inf

from impasto.engine.task import Task
from impasto.messages import Command, Course, Lane


@dataclass(eq=False)
class Pending:
    """A command that the workers have not answered."""

    command: Command
    lane: Lane
    tasks: list[Task]
    loads: list[Course]  # the tasks' courses as it was sent
    degree: int  # the size of its team
    sent: float
    expected: float  # seconds
    deadline: float = inf  # the watchdog's
    cut_off: float = inf  # once nobody wants its jobs: when a restart frees the devices sooner than waiting does
    has_overlapped: bool = False  # another lane was at work meanwhile
    busy_seconds: float = 0.0  # what it has added to the group's busy time, once it is answered
    leader: "Pending | None" = None  # of an Assist: the command that it helps with
    fallbacks: dict[str, int] = field(default_factory=dict)  # by reason, those that its answers are the first to tell

    @property
    def kind(self) -> type:
        return type(self.command)
