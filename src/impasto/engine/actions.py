"""What the dispatcher asks of its driver. `group` is a place in `config.groups`."""

from dataclasses import dataclass

from impasto.errors import ImpastoError
from impasto.messages import Command, Lane


@dataclass(frozen=True)
class Start:
    """Starts a group's workers. Answered by `started` or `lost`."""

    group: int


@dataclass(frozen=True)
class Send:
    """Sends a command to all of a group's ranks. Answered by `answered` or `lost`."""

    group: int
    lane: Lane
    command: Command


@dataclass(frozen=True)
class Stop:
    """Ends a group's workers. Answered by `stopped`, once the devices are free."""

    group: int
    error: ImpastoError | None


Action = Start | Send | Stop
