"""Makes rows with an engine of this process's own."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from impasto.batch.maker import PNG_QUALITY, Made, StoppedError
from impasto.batch.recipes import checksum_of, weights_checksum
from impasto.batch.rows import Row
from impasto.catalog.lora import Lora
from impasto.catalog.lora_choices import lora_choices
from impasto.catalog.model import Model, open_model
from impasto.config.engine import EngineConfig
from impasto.delivery import Context, Delivery, Origin
from impasto.delivery.record import PLAIN_SETTINGS
from impasto.engine.engine import Engine, Prepared
from impasto.engine.intake import Intake
from impasto.errors import ImpastoError, UnavailableError
from impasto.media.input_videos import read_video
from impasto.media.pictures import read_mask, read_picture
from impasto.media.sounds import read_voice
from impasto.request import Output, Request

Input = TypeVar("Input")

# For each replica. Twice what a step holds at the usual sizes, so that the next rows are ready when some finish.
_OPEN_PICTURES = 64
_OPEN_CLIPS = 4
_THREADS_FOR_INPUTS = 4  # a photograph takes hundreds of megabytes until it is scaled


class LocalMaker:
    """Checks rows against the model's configs, and starts the workers only when there is something to make.

    An adapter's path starts from `base`, where there is such a file.
    """

    def __init__(self, config: EngineConfig, delivery: Delivery, base: Path, concurrency: int | None = None) -> None:
        model = open_model(config)
        each = _OPEN_CLIPS if model.makes_video else min(max(_OPEN_CLIPS, 2 * config.max_num_seqs), _OPEN_PICTURES)
        self.suffix = ".mp4" if model.makes_video else ".png"
        self.concurrency = concurrency or each * config.most_replicas
        self._config = config
        self._delivery = delivery
        self._base = base
        self._context = Context(config.model)
        self._intake = Intake(model, config)
        self._intake.library.any_path = True
        self._identity = _identity(model, config, delivery)
        self._reading = asyncio.Semaphore(_THREADS_FOR_INPUTS)

    def check(self, row: Row) -> Any:
        settings = self._settings(row)
        if not row.inputs and not self._delivery.has_filters:  # either may decide whether the rest is valid
            self._intake.jobs("check", Request(row.prompt, settings, row.count, row.seed))
        loras = self._intake.library.requested(settings["lora"]) if "lora" in settings else ()
        return [self._identity, list(map(_adapter_identity, loras))]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # The batch names a row's warnings by its line, where the engine would by an id that nobody knows.
        logging.getLogger(Engine.__module__).addFilter(_is_not_about_a_request)
        with closing(Engine(self._config, any_lora_path=True)) as self._engine:
            yield

    async def make(self, row: Row) -> Made:
        async with self._reading:
            prepared, origin = await asyncio.to_thread(self._prepare, row)
        try:
            result = await asyncio.wrap_future(self._engine.submit(prepared, patient=True))
        except ImpastoError as error:
            started = self._engine.started
            if failure := started.exception() if started.done() else None:
                raise StoppedError(str(failure)) from None
            if isinstance(error, UnavailableError):
                raise StoppedError(str(error)) from None
            raise
        job = prepared.jobs[0]
        warnings = [*job.warnings, *(f"{name} is set aside" for name in job.set_aside)]
        return Made(await asyncio.to_thread(self._encode, result.outputs, origin), "; ".join(warnings))

    def _prepare(self, row: Row) -> tuple[Prepared, Origin]:
        request = _with_inputs(Request(row.prompt, self._settings(row), row.count, row.seed), row.inputs)
        request = self._delivery.screen(request, self._context)
        prepared = self._engine.prepare(request)
        return prepared, self._delivery.origin(self._engine, request, prepared, self._context)

    def _encode(self, outputs: list[Output], origin: Origin) -> list[tuple[bytes, int]]:
        files = []
        for output in outputs:
            assert output.seed is not None
            if output.fps:
                files.append((self._delivery.clip(output, origin), output.seed))
            else:
                for pixels in output.stills:
                    files.append((self._delivery.still(pixels, origin, output.seed, "png", PNG_QUALITY), output.seed))
        return files

    def _settings(self, row: Row) -> dict[str, Any]:
        if "lora" not in row.settings:
            return row.settings
        choices = lora_choices(row.settings["lora"])
        adapters = [{"path": self._beside_the_file(each.asked), "scale": each.strength} for each in choices]
        return row.settings | {"lora": adapters}

    def _beside_the_file(self, name: str) -> str:
        for path in (self._base / name, self._base / f"{name}.safetensors"):
            if os.path.exists(path):  # noqa: PTH110  # Path's raises for a long name
                return str(path.absolute())
        return name


def _is_not_about_a_request(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Request %s")


def _with_inputs(request: Request, inputs: dict[str, list[str]]) -> Request:
    def read(kind: str, reader: Callable[[str, str], Input]) -> list[Input]:
        return [reader(path, path) for path in inputs.get(kind, ())]

    videos = read("video", read_video)
    return replace(
        request,
        pictures=read("image", read_picture),
        mask=_first(read("mask", read_mask)),
        voices=read("audio", read_voice),
        control=_first(read("control_image", read_picture)),
        video=_first(videos),
        later_videos=videos[1:],
        mask_video=_first(read("mask_video", read_video)),
    )


def _first(inputs: Sequence[Input]) -> Input | None:
    return inputs[0] if inputs else None


def _identity(model: Model, config: EngineConfig, delivery: Delivery) -> str:
    """A checksum of the weights, and of the flags that change a file. Paths, devices and layouts are not in it."""
    checkpoint = model.checkpoint
    weighted = [] if config.diffusion_load_format == "dummy" else checkpoint.weighted_components()
    configured = [*checkpoint.weighted_components(), *({"scheduler"} & set(checkpoint.components()))]
    flags = {*PLAIN_SETTINGS, "default_sampling_params"} - {"revision"}
    return checksum_of(
        dict(
            weights={name: sorted(map(weights_checksum, checkpoint.weight_files(name))) for name in weighted},
            configs={name: checkpoint.config(name) for name in configured},
            adapters=list(map(_adapter_identity, (*model.loras, *model.own_loras))),
            card=model.card,
            flags=config.model_dump(mode="json", include=flags, exclude_defaults=True),
            sets_aside=config.sets_aside,
            filters=[hook.name for hook in delivery.hooks],
            embeds_settings=delivery.embeds_settings,
        )
    )


def _adapter_identity(lora: Lora) -> list[Any]:
    return [lora.scale, *(_adapter_checksum(file.path, file.modified) for file in lora.files)]


@lru_cache(maxsize=64)
def _adapter_checksum(path: Path, modified: int) -> str:
    return weights_checksum(path)
