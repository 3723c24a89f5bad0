"""The adapters that one group of workers holds or is reading, as the engine has told it to."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from math import inf

from impasto.catalog.lora import Lora, LoraFiles
from impasto.engine.task import Task
from impasto.messages import FreeLora, ReadLora


@dataclass(frozen=True)
class Reading:
    """A ReadLora that some rank has yet to answer."""

    command: ReadLora
    deadline: float


class LoraCache:
    """The engine's record of one group's adapters.

    An adapter counts as held once every rank has answered for it, so the ranks never differ in what they may use.
    """

    def __init__(self) -> None:
        self.held: dict[LoraFiles, int] = {}  # the number of each one's read; the least recently used first
        self.reading: dict[LoraFiles, Reading] = {}
        self.failed: set[LoraFiles] = set()  # read again only for someone who waits, or they would be read for ever
        self._numbers = count()

    @property
    def deadline(self) -> float:
        return min([reading.deadline for reading in self.reading.values()], default=inf)

    def has_all_of(self, task: Task) -> bool:
        """Whether the task can run here, as far as its adapters go."""
        return not task.loras or task.is_denoised or all(files in self.held for files in task.loras)

    def read(self, lora: Lora, deadline: float) -> ReadLora:
        command = ReadLora(next(self._numbers), lora)
        self.reading[lora.files] = Reading(command, deadline)
        self.failed.discard(lora.files)
        return command

    def lora_of(self, number: int) -> Lora | None:
        """What the read of this number is for; None if that has been given up."""
        return next((each.command.lora for each in self.reading.values() if each.command.number == number), None)

    def note_read(self, files: LoraFiles) -> None:
        self.held[files] = self.reading.pop(files).command.number

    def note_used(self, used: Collection[LoraFiles]) -> None:
        for files in used:
            if (number := self.held.pop(files, None)) is not None:
                self.held[files] = number

    def free(self, files: LoraFiles) -> FreeLora:
        """Gives up an adapter that is held, or is being read."""
        return FreeLora(self.held.pop(files) if files in self.held else self.reading.pop(files).command.number)

    def clear(self) -> None:
        """Notes that the workers have ended."""
        self.held.clear()
        self.reading.clear()
        self.failed.clear()
