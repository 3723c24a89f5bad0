"""Decides, from the heartbeats of one connection to Ray, whether the head is there. It needs no Ray and no clock."""

import logging
import os

logger = logging.getLogger(__name__)

SILENT_SECONDS = 5  # without a heartbeat, after which the server is not ready
JOIN_SECONDS = 90
LOST = "the connection to the Ray head is lost"


def patience() -> int:
    """The seconds for which a silent head may still come back: as long as Ray's own nodes wait for a dead one."""
    setting = os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", "")  # noqa: SIM112 (Ray's spelling)
    return int(setting) if setting.isdecimal() else 60


class HeadWatch:
    """How long the head has been silent.

    It counts the seconds that it is told of, so that a pause of this process is not taken for the head's silence.
    """

    def __init__(self, patience: int, is_rejoining: bool = False) -> None:
        self._patience = patience
        self._is_lost = is_rejoining
        self._has_answered = False
        self._silence = 0

    def trouble(self) -> str | None:
        """Why the cluster cannot be relied on now, or None. Any thread may ask."""
        if self._is_lost:
            return LOST
        silence = self._silence
        if self._has_answered and silence >= SILENT_SECONDS:
            return f"the Ray head, or this machine's Ray node, has not answered for {silence} s"
        return None

    @property
    def is_overdue(self) -> bool:
        """Whether the connection should be given up, with the workers that belong to it."""
        return self._silence > (self._patience if self._has_answered else JOIN_SECONDS)

    def second_passed(self) -> None:
        self._silence += 1
        if self._has_answered and self._silence == SILENT_SECONDS:
            logger.warning("Not ready: %s. The workers are kept for up to %d s", self.trouble(), self._patience)

    def answered(self) -> None:
        if self.trouble():
            logger.info("The Ray head answers again")
        self._silence = 0
        self._has_answered = True
        self._is_lost = False

    def lost(self) -> None:
        self._is_lost = True
