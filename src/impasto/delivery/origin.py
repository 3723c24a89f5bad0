"""Notes how a request's outputs are made."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from PIL import Image

from impasto.catalog.controlnet import NONE
from impasto.catalog.families import DEMO
from impasto.catalog.lora import Lora
from impasto.catalog.lora_choices import lora_choices
from impasto.catalog.pipeline import PipelineSettings
from impasto.catalog.resolve import present
from impasto.catalog.settings import Settings
from impasto.delivery.record import (
    NOT_AMONG_SETTINGS,
    PLAIN_SETTINGS,
    VERSION,
    WEIGHT_SETTINGS,
    Adapter,
    InputFlag,
    Record,
)
from impasto.engine.engine import Engine, Prepared
from impasto.filters import Context
from impasto.messages import Job
from impasto.request import InputVideo, Request, Sound

_ROWS_AT_ONCE = 64  # so that a checksum needs no second copy of a picture


@dataclass(frozen=True)
class Origin:
    """Whose request it is, and how its outputs are made. `Origin(context)` is one that embeds nothing."""

    context: Context
    record: Record | None = None  # with no seed, since each output has its own
    engine: Engine | None = None  # which knows its dtype only once it has started

    def note(self, seed: int | None) -> str | None:
        """What the file of the output with this seed holds."""
        if self.record is None:
            return None
        ready = self.engine and self.engine.ready
        engine = self.record.engine | ({"dtype": ready.dtype} if ready else {})
        return self.record.model_copy(update={"seed": seed, "engine": engine}).as_note()


def origin_of(engine: Engine, request: Request, prepared: Prepared, context: Context, has_paths: bool) -> Origin:
    job = prepared.jobs[0]
    place = _absolute if has_paths else _without_folders
    asked = present(request.settings) | dict(job.adjusted)
    record = Record(
        impasto=VERSION,
        release=_release(),
        model=place(engine.config.model if has_paths else context.model),
        has_paths=has_paths,
        prompt=job.settings.prompt,
        seed=None,
        generator_device=(request.generator_device or _accelerator(engine)) if job.noise.on_device else "cpu",
        settings=resolved_values(job.settings),
        asked={name: value for name, value in asked.items() if name not in (*job.set_aside, *NOT_AMONG_SETTINGS)},
        engine=_plain_settings(engine),
        weights=_weights(engine, place),
        merged_adapters=[_adapter(lora.name, lora.scale, lora, has_paths) for lora in engine.model.loras],
        adapters=list(_requested_adapters(request, job, has_paths)),
        inputs=input_checksums(request),
    )
    return Origin(context, record, engine)


def resolved_values(settings: Settings) -> dict[str, Any]:
    """The settings as JSON holds them. A stock pipeline's are only those that its call is given."""
    values = settings.model_dump(exclude={"prompt"}, exclude_unset=isinstance(settings, PipelineSettings))
    return json.loads(json.dumps(values, default=str))


def input_checksums(request: Request) -> dict[InputFlag, list[str]]:
    """By the flag of `impasto generate` that gives them."""
    inputs: dict[InputFlag, list[Any]] = {
        "image": list(request.pictures),
        "mask": [request.mask],
        "control-image": [request.control],
        "audio": list(request.voices),
        "video": [request.video, *request.later_videos],
        "mask-video": [request.mask_video],
    }
    return {flag: list(map(_checksum, each)) for flag, each in inputs.items() if each and each[0]}


def fingerprint(lora: Lora) -> str:
    return ",".join("{}:{:08x}".format(*file.fingerprint) for file in lora.files)


def _without_folders(name: str) -> str:
    """The last part of a local path. A hub id or a served name stays whole."""
    is_path = name.startswith(("/", "~", ".")) or is_local(name)
    return Path(name).name if is_path else _without_query(name)


def _absolute(name: str) -> str:
    """A local path as it reads from any folder."""
    return os.path.normpath(Path(name).expanduser().absolute()) if is_local(name) else _without_query(name)


def _without_query(name: str) -> str:
    """A hub URL's query may hold a token."""
    return name.partition("?")[0] if name.startswith("https://") else name


def is_local(name: str) -> bool:
    return name not in (DEMO, NONE) and os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111  # any text


@cache
def _release() -> str:
    return version("impasto")


def _accelerator(engine: Engine) -> str:
    return str(engine.config.default_sampling_params.get("generator_device", "cuda"))


def _plain_settings(engine: Engine) -> dict[str, Any]:
    settings = engine.config.model_dump(mode="json", include=set(PLAIN_SETTINGS), exclude_defaults=True)
    if engine.config.cache_backend != "none":
        settings["cache_config"] = engine.config.cache_config.model_dump()
    checkpoint = engine.model.checkpoint
    if checkpoint.repo == engine.config.model:  # the commit, since a branch moves
        settings["revision"] = checkpoint.folder.name
    return settings


def _weights(engine: Engine, place: Callable[[str], str]) -> dict[str, str | dict[str, str]]:
    weights = engine.config.model_dump(include=set(WEIGHT_SETTINGS), exclude_defaults=True)
    return {
        name: place(given) if isinstance(given, str) else {part: place(path) for part, path in given.items()}
        for name, given in weights.items()
    }


def _requested_adapters(request: Request, job: Job, has_paths: bool) -> Iterator[Adapter]:
    """With the scales that were asked for, since a job's leave out what is already merged."""
    if request.settings.get("lora") is None or "lora" in job.set_aside:
        return
    found = {lora.name: lora for lora in job.settings.loras}
    for choice in lora_choices(request.settings["lora"]):
        yield _adapter(choice.asked, choice.strength, found.get(choice.asked), has_paths)


def _adapter(name: str, scale: float, lora: Lora | None, has_paths: bool) -> Adapter:
    path = _absolute(name)
    if lora and not any(file.path.is_relative_to(path) for file in lora.files):  # a name in --lora-dir, or a module
        path = os.path.commonpath([file.path for file in lora.files])
    return Adapter(
        name=_without_folders(name),
        scale=float(scale),
        path=path if has_paths else None,
        fingerprint=fingerprint(lora) if lora else None,
    )


def _checksum(given: Image.Image | Sound | InputVideo) -> str:
    """Of a picture's pixels and a voice's samples, so that other metadata makes no other input; of a video's file."""
    digest = hashlib.sha256()
    if isinstance(given, Image.Image):
        digest.update(str(given.size).encode())
        for top in range(0, given.height, _ROWS_AT_ONCE):  # as RGBA, since a server may read an opaque one so
            rows = given.crop((0, top, given.width, min(top + _ROWS_AT_ONCE, given.height)))
            digest.update(rows.convert("RGBA").tobytes())
    elif isinstance(given, Sound):
        digest.update(given.samples.tobytes())
    else:  # an animated WebP keeps no file
        digest.update(getattr(given, "file", b"") or given.frames(given.frame_count, (32, 32)).tobytes())
    return f"sha256:{digest.hexdigest()}"
