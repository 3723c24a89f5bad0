"""Gathers the ranks' answers, which come in any order across lanes."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from impasto.messages import MAIN_LANE, Done, Lane, Ready


def merged_ready(readies: list[Ready]) -> Ready:
    """All ranks' reports as one: the heaviest rank's, with the least budget, every room, and the first's samples.

    The rank with the most weights need not have the least room: cards differ, and other programs may use one.
    """
    heaviest = max(readies, key=lambda ready: ready.weight_bytes)
    return replace(
        heaviest,
        token_budget=min(ready.token_budget for ready in readies),
        prefix_budget=min(ready.prefix_budget for ready in readies),
        rooms=tuple(room for ready in readies for room in ready.rooms),
        step_bytes_per_token=max(ready.step_bytes_per_token for ready in readies),
        samples=readies[0].samples,
    )


def merged_done(answers: list[Done]) -> Done:
    """All ranks' answers as one. An output may be any rank's, and no rank's success hides another's failure."""
    if len(answers) == 1:
        return answers[0]
    return replace(
        answers[0],
        outputs={job_id: output for answer in answers for job_id, output in answer.outputs.items()},
        previews={job_id: preview for answer in answers for job_id, preview in answer.previews.items()},
        failures={job_id: error for answer in answers for job_id, error in answer.failures.items()},
        peak_memory_mb=max(answer.peak_memory_mb for answer in answers),
    )


class Answers:
    """The answers of a group's ranks to the commands that some rank has yet to answer."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        # A lane has one command pending, but for the adapters', whose reads are told apart by their numbers.
        self._by_command: dict[tuple[Lane, int | None], dict[int, Done | Ready]] = defaultdict(dict)

    def add(self, rank: int, answer: Done | Ready) -> list[Any] | None:
        """All ranks' answers to a command, in their order, if this one is the last."""
        command = (answer.lane, answer.read) if isinstance(answer, Done) else (MAIN_LANE, None)
        self._by_command[command][rank] = answer
        if len(self._by_command[command]) < self._ranks:
            return None
        return [each for _, each in sorted(self._by_command.pop(command).items())]
