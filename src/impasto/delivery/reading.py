"""Reads the record out of a file, which anyone may have written."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import av
from PIL import Image
from PIL.PngImagePlugin import PngImageFile
from pydantic import ValidationError

from impasto.config.engine import EngineConfig
from impasto.config.upstream import BY_COMPONENT
from impasto.delivery.record import NOT_AMONG_SETTINGS, PLAIN_SETTINGS, VERSION, WEIGHT_SETTINGS, Record
from impasto.errors import ConfigError, describe_invalid, one_line, printable
from impasto.media.notes import MP4_TAG, note_in

_REVISION = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")  # so that it names no folder outside the cache


def read_record(path: Path) -> Record:
    """How a PNG, JPEG, WebP or MP4 was made. It raises `ConfigError` if the file does not say."""
    name = repr(str(path))
    if not path.is_file():
        raise ConfigError(f"--from needs a file, and {name} is none")
    try:
        with path.open("rb") as file:
            is_mp4 = file.read(8)[4:] == b"ftyp"
            file.seek(0)
            note, metadata = _from_clip(file) if is_mp4 else _from_picture(file)
    except PermissionError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}") from None
    except Exception:  # the decoders raise many kinds
        raise ConfigError(f"{name} is damaged, or is not a PNG, JPEG, WebP or MP4") from None
    if note is not None:
        return _parsed(note, name)
    if maker := _other_maker(metadata):
        raise ConfigError(f"{name} holds the settings of {maker}, which Impasto cannot follow")
    raise ConfigError(
        f"{name} holds no settings: it was made without --embed-settings, or an editor or a site has removed them"
    )


def _from_picture(file: IO[bytes]) -> tuple[str | None, Mapping[Any, Any]]:
    with Image.open(file, formats=["PNG", "JPEG", "WEBP"]) as picture:
        if isinstance(picture, PngImageFile) and note_in(picture) is None:
            picture.load()  # some tools move the text behind the pixels
        return note_in(picture), picture.info


def _from_clip(file: IO[bytes]) -> tuple[str | None, Mapping[Any, Any]]:
    with av.open(file, "r", format="mp4", metadata_errors="replace") as container:
        comment = container.metadata.get(MP4_TAG, "")
        return comment if '"impasto":' in comment else None, container.metadata


def _other_maker(metadata: Mapping[Any, Any]) -> str | None:
    exif = metadata.get("exif")
    text = exif.replace(b"\0", b"").decode("latin-1") if isinstance(exif, bytes) else ""  # it may be UTF-16
    if "workflow" in metadata or "class_type" in f"{text}{metadata.get('prompt')}{metadata.get(MP4_TAG)}":
        return "ComfyUI"
    if "parameters" in metadata or "Steps: " in text:
        return "the AUTOMATIC1111 web UI, or of a tool like it"
    return None


def _parsed(note: str, name: str) -> Record:
    try:
        content = json.loads(note)
        version = content.get("impasto") if isinstance(content, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("they have no version")
        if version <= VERSION:
            return _checked(Record.model_validate(content))
    except ValidationError as error:
        problem = describe_invalid(error.errors())
    except json.JSONDecodeError:
        problem = "they are not JSON"
    except (ValueError, RecursionError) as error:
        problem = one_line(error).removeprefix("ValueError: ")
    else:
        raise ConfigError(
            f"the settings in {name} are of version {version!s:.20}, and this release reads up to {VERSION};"
            " upgrade Impasto"
        )
    raise ConfigError(f"the settings in {name} are damaged: {printable(problem):.500}")


def _checked(record: Record) -> Record:
    """The record, unless it reaches for a setting that is the user's alone."""
    unknown = record.engine.keys() - PLAIN_SETTINGS
    unknown |= record.weights.keys() - WEIGHT_SETTINGS
    unknown |= (record.asked.keys() | record.settings.keys()) & set(NOT_AMONG_SETTINGS)
    if unknown:
        raise ValueError(f"a file cannot set {min(unknown)!r:.80}")
    engine = EngineConfig.model_validate(record.engine)  # its own spellings only; vLLM-Omni's can name weights
    if engine.revision is not None and not _REVISION.fullmatch(engine.revision):
        raise ValueError(f"{engine.revision!r:.80} is no revision")
    for setting, given in record.weights.items():
        if isinstance(given, dict) != (setting in BY_COMPONENT):
            raise ValueError(f"{setting} cannot be {given!r:.80}")
        if isinstance(given, dict) and not all(re.fullmatch(r"[\w-]+", part, re.ASCII) for part in given):
            raise ValueError(f"{setting} has a key that names no component")
    plain = engine.model_dump(mode="json", include=set(record.engine))
    return record.model_copy(update={"engine": plain})
