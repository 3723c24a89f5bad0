"""Divides a request's time among its phases, so that the parts add up to the whole."""

from impasto.messages import Admit, Command, Decode, Encode, Preview, Save, Step

_PHASES = {
    Encode: "text_encode",
    Admit: "text_encode",
    Step: "denoise",
    Save: "denoise",
    Decode: "vae_decode",
    Preview: "preview",
}
_PRECEDENCE = ("denoise", "vae_decode", "preview", "text_encode")  # for jobs of one request at different stages
WAITING_PHASES = ("queue", "paused")


class Stopwatch:
    """Books each moment to one phase. With no command pending, that is "queue" before the start, and "paused" after."""

    def __init__(self, now: float) -> None:
        self.durations = {"queue": 0.0}
        self.changes = [("queue", now)]  # each phase that it went into, and when
        self._since = now
        self._pending = dict.fromkeys(_PRECEDENCE, 0)  # commands, by phase
        self._idle_phase = "queue"

    def leave_queue(self, now: float) -> None:
        self.advance(now)
        self._idle_phase = "paused"
        self._note_change(now)

    def begin(self, command: Command, now: float) -> None:
        self.advance(now)
        self._pending[_PHASES[type(command)]] += 1
        self._note_change(now)

    def end(self, command: Command, now: float) -> None:
        self.advance(now)
        self._pending[_PHASES[type(command)]] -= 1
        self._note_change(now)

    def advance(self, now: float) -> None:
        """Books the time since the last change."""
        if now > self._since:
            phase = self._current_phase()
            self.durations[phase] = self.durations.get(phase, 0.0) + now - self._since
        self._since = now

    def _note_change(self, now: float) -> None:
        phase = self._current_phase()
        if self.changes[-1][1] == now and len(self.changes) > 1:  # no time was spent in the last one
            self.changes.pop()
        if phase != self.changes[-1][0]:
            self.changes.append((phase, now))

    def _current_phase(self) -> str:
        for phase, commands in self._pending.items():
            if commands > 0:
                return phase
        return self._idle_phase
