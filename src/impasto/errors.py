"""Errors whose message is one line that a user can act on."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

SECRETS = ("hf_token",)  # settings whose value no message quotes
_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")


class ImpastoError(Exception):
    """The base of every error that Impasto raises on purpose."""


class ConfigError(ImpastoError, ValueError):
    """A flag, a stage file or a layout cannot work."""


class CheckpointError(ImpastoError):
    """The model cannot be found, fetched or read."""


class RequestError(ImpastoError, ValueError):
    """The request is at fault, and sending it again will not help. `param` is the field, where one is to blame."""

    def __init__(self, *args: object, param: str | None = None) -> None:
        super().__init__(*args)
        self.param = param


class ContentFilteredError(RequestError):
    """The model's own safety checker, or the operator's filter, withheld the output."""


class RefusedError(ContentFilteredError):
    """A filter refuses a prompt or a result. The client reads the message."""


class OvertakenError(RequestError):
    """A sleep or a wake-up was followed by its opposite before the weights had moved."""


class GenerationError(ImpastoError, RuntimeError):
    """A valid request failed while it ran."""


class NotFiniteError(GenerationError):
    """The model gave NaN or infinity, as it would again."""


class FilterError(GenerationError):
    """A filter raised, or returned something unusable. Only the log has the details."""


class OutOfMemoryError(GenerationError):
    """A device ran out of memory."""


class WorkerLostError(GenerationError):
    """A worker ended or went silent, and did not say why."""


class WorkerFaultError(WorkerLostError):
    """A worker crashed or hung, as its work may have made it do. A kill from outside is no such fault."""


class RequestTimeoutError(ImpastoError, TimeoutError):
    """The request was not finished within `request_timeout`."""


class UnavailableError(ImpastoError, RuntimeError):
    """No replica can take work, or the engine is shutting down."""


class OverloadedError(ImpastoError, RuntimeError):
    """The queue is full. There may be room after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class StorageError(ImpastoError):
    """A video job or its file cannot be written or read."""


class ProfileError(ImpastoError, RuntimeError):
    """A worker could not start its profile, or write it."""


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())[:500]
    return text if isinstance(error, ImpastoError) else f"{type(error).__name__}: {text}"


def printable(text: str) -> str:
    """A stranger's text with its control characters escaped, for a log line or a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def as_failure(error: Exception) -> ImpastoError:
    """What a worker tells the engine, which cannot import torch's own errors."""
    if isinstance(error, ImpastoError):
        return error
    text = one_line(error)
    exhausted = isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text
    return OutOfMemoryError(text) if exhausted else GenerationError(text)


def nearest(name: str, known: Iterable[str]) -> str:
    """A clause to append to a message about an unknown name, if that is a slip of the hand for a known one."""
    meant = next((each for each in known if each != name and _is_typo(name, each)), None)
    return f" (did you mean {meant!r}?)" if meant else ""


def _is_typo(typed: str, known: str) -> bool:
    """Whether one letter is missing, added, wrong or swapped with the next. Case and separators do not count.

    Any more, or another number, makes another name: `max_loras` is not `max_frames`, nor `prompt_3` `prompt_2`.
    """
    first, second = (re.sub(r"[-_]", "", each[:200].lower()) for each in (typed, known))
    if len(second) < 4 or re.findall(r"\d", first) != re.findall(r"\d", second):
        return first == second
    while first and second and first[0] == second[0]:
        first, second = first[1:], second[1:]
    is_swap = first[:2] == second[1::-1] and first[2:] == second[2:]
    return is_swap or first[1:] in (second, second[1:]) or first == second[1:]


def supported(known: Iterable[str]) -> str:
    """A clause that ends a message about unknown settings."""
    names = sorted(known)
    return f"; the supported settings are {', '.join(names)}" if names else ""


def invalid_field(problems: Iterable[Mapping[str, Any]]) -> str | None:
    """The field that the first of Pydantic's problems is in, for `RequestError.param`."""
    place = next(iter(problems), {}).get("loc")
    return place[0] if place and isinstance(place[0], str) else None


def describe_invalid(problems: Iterable[Mapping[str, Any]], known: Iterable[str] = ()) -> str:
    """Pydantic's list of problems as one line. After an unknown setting, it lists the `known` ones."""
    known = list(known)

    def describe(problem: Mapping[str, Any]) -> str:
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] in _UNKNOWN:
            return f"{name!r:.80} is not a supported setting{nearest(name, known)}"
        if problem["type"] == "missing":
            return f"{name} is required"
        message = problem["msg"].removeprefix("Value error, ")
        if name in SECRETS:
            return f"{name}: {message}"
        return f"{name}: {message} (got {problem['input']!r:.60})" if name else message

    shown = list(problems)[:5]
    has_unknown = any(problem["type"] in _UNKNOWN for problem in shown)
    return "; ".join(map(describe, shown)) + (supported(known) if has_unknown else "")
