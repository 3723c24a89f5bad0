"""How long a command should take on one replica: measured where its shape has run, and otherwise from arithmetic."""

from dataclasses import dataclass

from impasto.messages import Admit, Command, Drop

_CPU_FLOPS, _ACCELERATOR_FLOPS = 5e10, 5e13  # modest, since too short a guess is the harmful one
_ATTENTION_TOKENS = 8192  # at about this length, attention costs as much as the linear layers
_TEXT_TOKENS = 1024
_SAMPLES = 3  # an accelerator answers one step ahead, so a shape's first times say little
_FORGETTING = 0.9


@dataclass
class _Seen:
    count: int = 0
    seconds: float = 0.0


class Costs:
    """`tokens` holds the token count of each job in the command."""

    def __init__(self, parameters: int, device: str) -> None:
        self._seconds_per_token = 2 * parameters / (_CPU_FLOPS if device == "cpu" else _ACCELERATOR_FLOPS)
        self._seen: dict[tuple[type, int, int], _Seen] = {}

    def is_familiar(self, command: Command, tokens: list[int]) -> bool:
        return self._of(command, tokens).count >= _SAMPLES

    def expected(self, command: Command, tokens: list[int]) -> float:
        if isinstance(command, Drop):
            return 0.0
        if isinstance(command, Admit):  # its past times say nothing, since they may be those of cached prompts
            return self._seconds_per_token * sum(count + _TEXT_TOKENS for count in tokens)
        if self.is_familiar(command, tokens):
            return self._of(command, tokens).seconds
        return self._seconds_per_token * sum(count * (1 + count / _ATTENTION_TOKENS) for count in tokens)

    def record(self, command: Command, tokens: list[int], seconds: float) -> None:
        """A slow time counts at once, and is forgotten gradually."""
        seen = self._of(command, tokens)
        seen.count += 1
        seen.seconds = max(seconds, _FORGETTING * seen.seconds)

    def _of(self, command: Command, tokens: list[int]) -> _Seen:
        """Shapes within a factor of two count as one."""
        shape = type(command), sum(tokens).bit_length(), max(tokens, default=0).bit_length()
        return self._seen.setdefault(shape, _Seen())
