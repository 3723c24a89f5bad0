"""Loads the operator's filters, and calls them so that a faulty one lets nothing through."""

import inspect
import logging
import pkgutil
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np

from impasto.errors import ConfigError, FilterError, RefusedError, one_line, printable
from impasto.filters import Clip, File, Filter, Item, Picture, Prompt
from impasto.request import Sound

logger = logging.getLogger(__name__)

Kind = TypeVar("Kind", Prompt, Picture, Clip, File)

_CHANGEABLE = {"texts", "pixels", "frames", "sound", "data"}
# The settings that are text for the model. A stock pipeline's are known only by their names.
PROMPT_NAME = re.compile(r"(?!use_|enable_|max_|num_)\w{0,80}(prompt|caption|instruction|message|lyrics)\w{0,80}")
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    "video/mp4": re.compile(rb".{4}ftyp", re.DOTALL),
}


@dataclass(frozen=True)
class Hook:
    """A filter, with the name that the operator gave."""

    name: str
    call: Filter


def load_hooks(names: Sequence[str]) -> tuple[Hook, ...]:
    hooks = tuple(map(_load_hook, names))
    for hook in hooks[:-1]:
        if getattr(hook.call, "must_be_last", False):
            raise ConfigError(f"--filter {hook.name} must be the last filter, since a later one could undo its work")
    return hooks


def _load_hook(name: str) -> Hook:
    """The function or instance at `package.module:name`. A class is made once, with no arguments."""
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise ConfigError(f"--filter takes package.module:name (got {name!r:.200})")
    try:
        found = pkgutil.resolve_name(name)
        call = found() if inspect.isclass(found) else found
    except (Exception, SystemExit) as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == re.split("[.:]", name)[0]
        advice = "; install it, or add its folder to PYTHONPATH" if is_missing else ""
        raise ConfigError(f"--filter {name}: {one_line(error)}{advice}") from error
    if not callable(call) or not _takes_one_argument(call):
        raise ConfigError(f"--filter {name} must be a function of one item, or a class or instance with __call__(item)")
    if inspect.iscoroutinefunction(call) or inspect.iscoroutinefunction(type(call).__call__):
        raise ConfigError(f"--filter {name} must not be async; it is called on a thread, where it may block")
    return Hook(name, call)


def through(hooks: Sequence[Hook], item: Kind) -> Kind:
    """The item as the last filter leaves it."""
    for hook in hooks:
        try:
            answer = hook.call(item)
            item = item if answer is None else _checked(answer, item)
        except RefusedError as refusal:
            reason = printable(one_line(refusal))  # it often quotes the prompt
            param = refusal.param if isinstance(refusal.param, str) else None
            raise RefusedError(reason or "refused by a filter", param=param) from None
        except BaseException as error:  # a filter's sys.exit() must not end the server
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise
            logger.exception("The filter %s failed on a %s", hook.name, type(item).__name__)
            raise FilterError("a filter failed, so nothing is delivered; the log has the details") from None
    return item


def read_only(array: np.ndarray) -> np.ndarray:
    """A view, so that a filter cannot change in place what another caller holds."""
    view = array.view()
    view.flags.writeable = False
    return view


def _takes_one_argument(call: Any) -> bool:
    try:
        inspect.signature(call).bind(None)
    except TypeError:
        return False
    except ValueError:  # compiled code may have no signature
        pass
    return True


def _checked(answer: Any, item: Kind) -> Kind:
    """A filter's answer, unless it is of another kind or has a change that cannot apply."""
    kind = type(item).__name__
    if type(answer) is not type(item):
        raise TypeError(f"a filter must return None or a {kind}, not a {type(answer).__name__}")
    for name in (field.name for field in fields(item) if field.name not in _CHANGEABLE):
        if getattr(answer, name) != getattr(item, name):
            raise ValueError(f"a filter cannot change a {kind}'s {name}")
    return replace(item, **_changes(answer, item))


def _changes(answer: Any, item: Item) -> dict[str, Any]:
    match item:
        case Prompt():
            return {"texts": _checked_texts(answer.texts, item.texts)}
        case Picture():
            return {"pixels": _checked_pixels(answer.pixels, item.pixels)}
        case Clip():
            return {"frames": _checked_pixels(answer.frames, item.frames), "sound": _checked_sound(answer.sound)}
        case File():
            if not isinstance(answer.data, bytes) or not _SIGNATURES[item.media_type].match(answer.data):
                raise ValueError(f"data must be the bytes of a file of type {item.media_type}")
            return {"data": answer.data}


def _checked_texts(texts: Any, before: Mapping[str, str]) -> Mapping[str, str]:
    if not isinstance(texts, Mapping) or not all(isinstance(each, str) for each in (*texts, *texts.values())):
        raise TypeError("texts must map the names of settings to text")
    if "prompt" not in before:
        if texts.keys() != before.keys():
            raise ValueError("the texts of a prompt that the model wrote must be revised_prompt alone")
    elif "prompt" not in texts or not all(map(PROMPT_NAME.fullmatch, texts)):
        raise ValueError("texts must hold a prompt, and no settings but prompts")
    return MappingProxyType(dict(texts))


def _checked_pixels(pixels: Any, before: np.ndarray) -> np.ndarray:
    """The shape stays, since the answer's size and the memory for encoding were settled beforehand."""
    if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8 or pixels.shape != before.shape:
        raise ValueError(f"the pixels must stay a uint8 array of shape {before.shape}")
    return read_only(np.ascontiguousarray(pixels))


def _checked_sound(sound: Any) -> Sound | None:
    if sound is None:
        return None
    samples = sound.samples if isinstance(sound, Sound) else None
    if not isinstance(samples, np.ndarray) or samples.dtype != np.float32 or samples.shape[:-1] not in ((1,), (2,)):
        raise ValueError("sound must be None, or a Sound with float32 samples of shape (1 or 2, samples)")
    return sound
