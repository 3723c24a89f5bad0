"""Decides when each group of workers starts and stops recording a profile. It does no I/O."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TypedDict

from impasto.config.profiler import ProfilerConfig
from impasto.engine.group_state import GroupState
from impasto.engine.pending import Pending
from impasto.engine.replica import Replica
from impasto.errors import ProfileError, UnavailableError
from impasto.messages import Done, StartProfile, Step, StopProfile
from impasto.promise import promise, resolved

logger = logging.getLogger(__name__)


class Traces(TypedDict):
    """What a profile has left."""

    traces: list[str]  # one file for each rank, on that rank's machine
    lost: list[str]  # the groups whose workers failed while they recorded


@dataclass(eq=False)
class _Profile:
    name: str
    started: Future[None] = field(default_factory=promise)
    stopped: Future[Traces] = field(default_factory=promise)
    steps: int = 0  # since its start, of all replicas
    recordings: Counter[int] = field(default_factory=Counter)  # by group; a restart begins another
    traces: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class Profiles:
    """Brings every group to record the profile that is wanted, if any, including the groups that start meanwhile."""

    def __init__(self, config: ProfilerConfig) -> None:
        self._config = config
        self._wanted: _Profile | None = None
        self._open: list[_Profile] = []  # the wanted one, after any whose traces are still being written
        self._recording: dict[int, _Profile] = {}  # by group, from its StartProfile until its StopProfile is answered

    def start(self, name: str) -> Future[None]:
        """A future that is done when every ready group records. If a profile runs already, that one goes on."""
        if self._wanted is None:
            self._wanted = _Profile(name)
            self._open.append(self._wanted)
        return self._wanted.started

    def stop(self) -> Future[Traces]:
        """A future that is done when the latest profile's traces are written."""
        self._wanted = None
        return self._open[-1].stopped if self._open else resolved(Traces(traces=[], lost=[]))

    def is_recording(self, group: GroupState) -> bool:
        return group.index in self._recording

    def commands(self, groups: Collection[GroupState], now: float) -> Iterator[tuple[GroupState, Pending]]:
        """What to send, each already noted as pending.

        A group is held until all its lanes are idle, since torch's profiler must not end under a thread at work.
        """
        if not self._open:
            return
        self._settle(groups)
        for group in groups:
            group.is_held = self._is_changing(group)
            if group.is_held and not group.pending:
                yield group, group.send(self._change(group), [], now)

    def answered(self, group: GroupState, pending: Pending, answers: list[Done]) -> None:
        if pending.kind is Step and self._wanted:
            self._wanted.steps += 1
        if pending.kind not in (StartProfile, StopProfile):
            return
        profile = self._recording[group.index]
        for rank, answer in enumerate(answers):
            if answer.trace:
                profile.traces.append(answer.trace)
            if answer.profile_error:
                profile.errors.append(f"{group.spec.worker_name(rank)} {answer.profile_error}")
        if pending.kind is StopProfile:
            del self._recording[group.index]

    def lost(self, group: GroupState) -> None:
        if profile := self._recording.pop(group.index, None):
            profile.lost.append(group.spec.name)

    def close(self) -> None:
        for profile in self._open:
            for future in (profile.started, profile.stopped):
                if not future.done():
                    future.set_exception(UnavailableError("the engine was closed before the profile was written"))
        self._open = []

    def _wanted_of(self, group: GroupState) -> _Profile | None:
        if self._wanted is None or (isinstance(group, Replica) and group.is_leaving and not group.has_jobs):
            return None
        recorded_steps = self._wanted.steps - self._config.delay_iterations
        is_delayed = recorded_steps < 0
        is_full = self._config.max_iterations > 0 and recorded_steps >= self._config.max_iterations
        return None if is_delayed or is_full else self._wanted

    def _is_changing(self, group: GroupState) -> bool:
        """Whether the group has yet to start or to stop recording."""
        if group.phase != "ready":
            return False
        if any(pending.kind in (StartProfile, StopProfile) for pending in group.pending.values()):
            return True
        return self._recording.get(group.index) is not self._wanted_of(group)

    def _change(self, group: GroupState) -> StartProfile | StopProfile:
        if self.is_recording(group):
            return StopProfile()
        assert self._wanted is not None
        profile = self._recording[group.index] = self._wanted
        profile.recordings[group.index] += 1
        label = f"replica{group.index}" if group.spec.is_replica else f"pool_device{group.spec.devices[0]}"
        if (number := profile.recordings[group.index]) > 1:
            label += f"-{number}"
        return StartProfile(self._config, str(PurePath(self._config.torch_profiler_dir, profile.name, label)))

    def _settle(self, groups: Collection[GroupState]) -> None:
        """Answers those who wait for a start or a stop that is complete."""
        for profile in list(self._open):
            if not profile.started.done():
                self._settle_start(profile, groups)
            if profile is not self._wanted and profile not in self._recording.values():
                self._open.remove(profile)
                self._settle_stop(profile)

    def _settle_start(self, profile: _Profile, groups: Collection[GroupState]) -> None:
        if profile is self._wanted and any(map(self._is_changing, groups)):
            return
        if not profile.errors:
            profile.started.set_result(None)
            return
        profile.started.set_exception(ProfileError(f"the profile did not start: {profile.errors[0]}"))
        if profile is self._wanted:
            self._wanted = None

    def _settle_stop(self, profile: _Profile) -> None:
        for trace in profile.traces:
            logger.info("Wrote the trace %s", trace)
        for name in profile.lost:
            logger.warning("The profile lacks what %s recorded before it failed", name)
        if profile.errors:
            profile.stopped.set_exception(ProfileError(f"the profile is incomplete: {profile.errors[0]}"))
        else:
            profile.stopped.set_result(Traces(traces=sorted(profile.traces), lost=profile.lost))
