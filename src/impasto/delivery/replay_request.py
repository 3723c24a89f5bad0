"""The request with which a file is made again."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from impasto.catalog.lora import Lora
from impasto.catalog.lora_choices import LoraChoice, lora_choices
from impasto.catalog.resolve import _SPELLED_OUT, resolve_settings
from impasto.delivery.origin import fingerprint, input_checksums, resolved_values
from impasto.delivery.record import Adapter, Record
from impasto.delivery.replay_engine import is_here
from impasto.engine.engine import Engine
from impasto.errors import ConfigError, RequestError
from impasto.request import Request

logger = logging.getLogger(__name__)


def check_inputs(record: Record, flags: Request) -> None:
    """Asks for the inputs that the flags lack, and warns of those that are other ones."""
    given = input_checksums(flags)
    if missing := [f"{len(sums)} --{flag}" for flag, sums in record.inputs.items() if flag not in given]:
        raise ConfigError(f"the file was made from inputs that it does not hold; give {' and '.join(missing)}")
    for flag, checksums in given.items():
        if checksums != record.inputs.get(flag):
            logger.warning("--%s is not what the file was made from, so the result will differ", flag)


def recorded_request(record: Record, flags: Request, engine: Engine) -> Request:
    """The request of the `flags`, with all that they leave open as the record has it."""
    aliases = engine.model.family.settings.aliases
    beaten = {aliases.get(name, name) for name in flags.settings}
    beaten |= {rival for name in beaten for rival in _SPELLED_OUT.get(name, ())}
    recorded = _pinned(record, flags, engine, beaten)
    settings = {name: value for name, value in recorded.items() if aliases.get(name, name) not in beaten}
    settings |= flags.settings
    if record.adapters:
        settings["lora"] = _adapters(record, flags.settings.get("lora"), engine)
    return replace(
        flags,
        settings=settings,
        count=1 if flags.count is None else flags.count,
        seed=record.seed if flags.seed is None else flags.seed,
        generator_device=flags.generator_device or record.generator_device,
    )


def warn_of_other_adapters(record: Record, loras: Iterable[Lora]) -> None:
    found = set(map(fingerprint, loras))
    for adapter in (*record.merged_adapters, *record.adapters):
        if adapter.fingerprint and adapter.fingerprint not in found:
            logger.warning("No adapter has the weights that %.200r had, so the result will differ", adapter.name)


def _pinned(record: Record, flags: Request, engine: Engine, beaten: set[str]) -> dict[str, Any]:
    """The settings that were asked for, and those whose default is another one now.

    To spell out all would not do: a model refuses some that cannot apply, and others then overrule a rule of its own.
    """

    def resolved(settings: dict[str, Any]) -> dict[str, Any]:
        request = replace(flags, prompt=record.prompt, settings=settings)
        most = engine.config.max_generated_image_size
        return resolved_values(resolve_settings(engine.model, engine.intake.defaults, request, max_pixels=most))

    asked = dict(record.asked)
    try:
        now = resolved(asked)
    except RequestError:  # a flag may replace the setting at fault, and then the others are held as well
        asked = {name: value for name, value in asked.items() if name not in beaten}
        asked |= {name: value for name, value in flags.settings.items() if name != "lora"}
        now = resolved(asked)
    for name, value in record.settings.items():
        if name not in beaten and value is not None and now.get(name) != value:
            with suppress(RequestError):
                now = resolved(asked | {name: value})
                asked[name] = value
    for name, value in record.settings.items():
        if name not in beaten and now.get(name) != value:
            logger.warning("%.80r was %.60r, and is %.60r here, so the result may differ", name, value, now.get(name))
    return asked


def _adapters(record: Record, flag: Any, engine: Engine) -> list[dict[str, Any]]:
    """Those of --lora, at the recorded scale where it gives none; or else the record's."""
    if flag is None:
        return [{"path": _place_of(adapter, engine), "scale": adapter.scale} for adapter in record.adapters]
    scales = {Path(adapter.name).name: adapter.scale for adapter in record.adapters}
    return [
        {"path": choice.asked, "scale": scales.get(Path(choice.asked).name) if choice.scale is None else choice.scale}
        for choice in lora_choices(flag)
    ]


def _place_of(adapter: Adapter, engine: Engine) -> str:
    """Its recorded path, or else its name in the user's --lora-dir or --lora-modules."""
    if adapter.path and is_here(adapter.path):
        return adapter.path
    if engine.config.lora_dir or engine.config.lora_modules:
        with suppress(RequestError):
            engine.intake.library.find(LoraChoice.model_construct(name=adapter.name))
            return adapter.name
    raise ConfigError(
        f"the file was made with the adapter {adapter.name!r:.200} at scale {adapter.scale:g};"
        " give it as --lora PATH:SCALE, or its folder as --lora-dir"
    )
