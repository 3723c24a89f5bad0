"""Makes a record into a row: one request, with the flags' defaults filled in and its seed fixed."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from impasto.batch.cells import field_name
from impasto.catalog.resolve import SPELLED_OUT, present
from impasto.config.ceilings import MAX_OUTPUTS
from impasto.errors import RequestError
from impasto.request import merge_settings, parse_size

REPEATABLE = ("image", "audio", "video")
INPUTS = (*REPEATABLE, "mask", "mask_video", "control_image")

_INTEGER = TypeAdapter(int)


@dataclass(frozen=True)
class Row:
    """One request, as plain data that JSON holds."""

    line: int
    id: str
    prompt: str
    seed: int
    count: int | None  # None leaves it to the model's defaults
    settings: dict[str, Any]
    inputs: dict[str, list[str]]  # paths, by their kind


@dataclass(frozen=True)
class Defaults:
    """What the flags say for every row that does not say otherwise."""

    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, list[str]] = field(default_factory=dict)
    seed: int | None = None
    count: int | None = None


def build_row(line: int, row_id: str, fields: dict[str, Any], defaults: Defaults, base: Path) -> Row:
    """The row that these fields ask for. Its own paths start from `base`."""
    own = _flattened(fields)
    own.pop("id", None)
    prompt = own.pop("prompt", "")
    if not isinstance(prompt, str):
        raise RequestError(f"prompt must be text (got {prompt!r:.60})")
    if not prompt.strip():
        raise RequestError("it has no prompt")
    seed = _integer("seed", own.pop("seed", defaults.seed))
    count = _integer("n", own.pop("n", defaults.count))
    if count is not None and not 1 <= count <= MAX_OUTPUTS:
        raise RequestError(f"n must be from 1 to {MAX_OUTPUTS} (got {count})")
    inputs = {kind: paths for kind in INPUTS if (paths := _paths(kind, own.pop(kind, []), base))}
    if isinstance(own.get("lora"), str) and (scaled := re.fullmatch(r"(.+):(-?\d*[.,]?\d+)", own["lora"])):
        own["lora"] = {"path": scaled[1], "scale": float(scaled[2].replace(",", "."))}  # as in --lora
    return Row(
        line=line,
        id=row_id,
        prompt=prompt,
        seed=_seed_for(row_id) if seed is None else seed,
        count=count,
        settings=_over_defaults(own, defaults.settings),
        inputs=defaults.inputs | inputs,
    )


def _seed_for(row_id: str) -> int:
    """A seed that is the same in every run, and in every order of the rows."""
    return int.from_bytes(hashlib.sha256(row_id.encode()).digest()[:4]) >> 1


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields with those of `extra_params` among them."""
    own = dict(fields)
    extra = own.pop("extra_params", {})
    if not isinstance(extra, dict):
        raise RequestError(f"extra_params must be a JSON object (got {extra!r:.60})")
    return merge_settings(own, *({field_name(name): value} for name, value in extra.items()))


def _over_defaults(own: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A row's settings, and the defaults that would neither beat nor contradict them."""
    size = own.pop("size", None)
    own = merge_settings(own, parse_size(None if size is None else str(size)))
    overruled = {other for name in own for other in SPELLED_OUT.get(name, ())}
    if size is not None:  # even `auto`
        overruled |= {"width", "height"}
    return {name: value for name, value in present(defaults).items() if name not in overruled} | own


def _integer(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, float) and abs(value) >= 2**53:
        raise RequestError(f"{name} is {value}: it has been rounded, and its digits are lost; write them all")
    try:
        return _INTEGER.validate_python(str(value))
    except ValidationError:
        raise RequestError(f"{name} must be a whole number (got {value!r:.60})") from None


def _paths(kind: str, given: Any, base: Path) -> list[str]:
    paths = given if isinstance(given, list) else [given]
    if not all(isinstance(path, str) for path in paths):
        raise RequestError(f"{kind} must be a file's path, or a list of them (got {given!r:.60})")
    if len(paths) > 1 and kind not in REPEATABLE:
        raise RequestError(f"a row may have one {kind} (got {len(paths)})")
    return [str(base / os.path.expanduser(path)) for path in paths if path]  # noqa: PTH111  # Path's raises for ~nobody
