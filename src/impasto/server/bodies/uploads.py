"""The pictures and recordings that a request brings: files, base64, or URLs on hosts that the operator allows."""

import asyncio
import base64
import binascii
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import httpx

from impasto.config.ceilings import MAX_PICTURES
from impasto.errors import RequestError, one_line
from impasto.media.pictures import MAX_INPUT_BYTES, read_mask, read_picture
from impasto.media.sounds import read_voice
from impasto.request import Request

# The names that OpenAI's and vLLM-Omni's clients use, in the order that the pictures are taken.
_PICTURE_FIELDS = ("image", "images", "url", "input_reference", "input_references", "image_reference")
_LATER_FIELDS = ("reference_image", "last_image")
_MASK_FIELDS = ("mask", "mask_image")
_VOICE_FIELDS = ("audio", "audio_reference")
UPLOAD_FIELDS = (*_PICTURE_FIELDS, *_LATER_FIELDS, *_MASK_FIELDS, *_VOICE_FIELDS)
_FETCH_SECONDS = 30
_MAX_REDIRECTS = 5
_PIECE = 2**20  # characters of base64; a multiple of 4


@dataclass(frozen=True)
class Uploads:
    """The bytes of a request's files."""

    pictures: list[bytes] = field(default_factory=list)
    mask: bytes | None = None
    voices: list[bytes] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(map(len, [*self.pictures, self.mask or b"", *self.voices]))

    def added_to(self, request: Request) -> Request:
        """The request with these files decoded into it, which is slow."""
        several = len(self.pictures) > 1
        pictures = [read_picture(data, f"image {n}" if several else "image") for n, data in enumerate(self.pictures, 1)]
        voices = [read_voice(data, f"audio reference {n}") for n, data in enumerate(self.voices, 1)]
        mask = None if self.mask is None else read_mask(self.mask)
        return replace(request, pictures=pictures, mask=mask, voices=voices)


async def take_uploads(fields: dict[str, Any], allowed_hosts: Collection[str], most: int = MAX_PICTURES) -> Uploads:
    """Removes the files from a request's fields."""
    if fields.get("last_image") and not any(map(fields.get, _PICTURE_FIELDS)):
        raise RequestError("last_image needs a first image too, as input_reference")
    pictures = _pop_sources(fields, (*_PICTURE_FIELDS, *_LATER_FIELDS))
    masks = _pop_sources(fields, _MASK_FIELDS)
    voices = _pop_sources(fields, _VOICE_FIELDS)
    if max(len(pictures), len(voices)) > most or len(masks) > 1:
        raise RequestError(
            f"a request may have at most {most} input images or recordings, and one mask (--max-input-images)"
        )
    return Uploads(
        pictures=[await _bytes_of(name, source, allowed_hosts) for name, source in pictures],
        mask=await _bytes_of(*masks[0], allowed_hosts) if masks else None,
        voices=[await _bytes_of(name, source, allowed_hosts) for name, source in voices],
    )


def _pop_sources(fields: dict[str, Any], names: tuple[str, ...]) -> list[tuple[str, Any]]:
    """Removes these fields, and returns each file or address in them with its field's name."""
    sources = []
    for name in names:
        value = fields.pop(name, None)
        if isinstance(value, list):
            sources += [(name, item) for item in value]
        elif value is not None:
            sources.append((name, value))
    return sources


async def _bytes_of(name: str, source: Any, allowed_hosts: Collection[str]) -> bytes:
    while isinstance(source, dict):
        if source.get("file_id"):
            raise RequestError(f"{name} has a file_id, and this server stores no files; send the file itself")
        source = source.get("image_url") or source.get("audio_url") or source.get("url")
    if isinstance(source, str):
        if source[:8].lower().startswith(("http://", "https://")):
            return await _fetch(name, source, allowed_hosts)
        source = await asyncio.to_thread(_from_base64, name, source)
    if not isinstance(source, bytes):
        raise RequestError(f"{name} must be a file, a data URL, base64, or an object with an image_url or audio_url")
    return _within_limit(name, source)


def _from_base64(name: str, text: str) -> bytes:
    """The bytes of a data URL or of plain base64.

    It works in pieces, because each call keeps the interpreter's lock, and with it the event loop, until it returns.
    """
    pieces = _pieces(text.partition(",")[2] if text[:5].lower() == "data:" else text)
    digits = "".join("".join(piece.split()) for piece in pieces)
    try:
        padded = (piece + "=" * (-len(piece) % 4) for piece in _pieces(digits))
        return b"".join(base64.b64decode(piece, altchars=b"-_", validate=True) for piece in padded)
    except (binascii.Error, ValueError):
        raise RequestError(f"{name} is neither a data URL, base64 nor an http URL") from None


def _pieces(text: str) -> Iterator[str]:
    return (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


def _within_limit(name: str, data: bytes | bytearray) -> bytes:
    if len(data) > MAX_INPUT_BYTES:
        raise RequestError(f"{name} is larger than {MAX_INPUT_BYTES // 2**20} MB")
    return bytes(data)


async def _fetch(name: str, address: str, allowed_hosts: Collection[str]) -> bytes:
    """The file at a URL. It follows redirects by hand, so that each host is checked before it is contacted."""
    try:
        url = httpx.URL(address)
        async with asyncio.timeout(_FETCH_SECONDS), httpx.AsyncClient(timeout=None) as client:
            for _ in range(_MAX_REDIRECTS + 1):
                if url.host not in allowed_hosts:
                    raise RequestError(
                        f"{name} is a URL on {url.host!r:.80}, which this server may not fetch from"
                        " (--allowed-media-domains); send the file itself"
                    )
                async with client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response:
                    if response.next_request is None:
                        return await _body(name, response)
                    url = response.next_request.url
        problem = "too many redirects"
    except TimeoutError:
        problem = f"no answer within {_FETCH_SECONDS} s"
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
        problem = one_line(error)
    raise RequestError(f"{name} could not be fetched: {problem}")


async def _body(name: str, response: httpx.Response) -> bytes:
    if response.status_code != 200:
        raise RequestError(f"{name} could not be fetched: status {response.status_code}")
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > MAX_INPUT_BYTES:
            break
    return _within_limit(name, data)
