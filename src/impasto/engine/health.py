"""What the states of the groups say of the engine as a whole."""

from collections.abc import Collection

from impasto.config.stages import Stage
from impasto.engine.group_state import GroupState


def why_not_ready(groups: Collection[GroupState]) -> str | None:
    """Why a request could not run right now, or None if each stage has a group that takes work."""
    for stage in Stage:
        holders = [group for group in groups if stage in group.spec.stages]
        if not any(group.state == "ready" and group.is_awake for group in holders):
            return why_hopeless(groups) or _what_keeps(holders)
    return None


def why_hopeless(groups: Collection[GroupState]) -> str | None:
    """Why no request should wait for workers, if that is so."""
    if not any(group.is_hopeless for group in groups):
        return None
    for stage in Stage:
        staying = [group for group in groups if stage in group.spec.stages and not group.is_leaving]
        if staying and all(group.is_hopeless for group in staying):
            return f"the workers could not be restarted: {staying[0].last_error}"
    return None


def _what_keeps(groups: list[GroupState]) -> str:
    states = {group.state for group in groups}
    if "ready" in states:
        return "the model is waking up"
    if "unresponsive" in states:
        return "the workers do not answer"
    return "the workers are restarting"
