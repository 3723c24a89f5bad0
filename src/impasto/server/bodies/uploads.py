"""A request's pictures, recordings and video: files, base64, or URLs on hosts that the operator allows."""

import asyncio
import base64
import io
import ssl
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import httpx

from impasto.config.ceilings import MAX_PICTURES
from impasto.errors import RequestError, one_line
from impasto.media.containers import is_video
from impasto.media.deferred_pictures import PIXEL_BYTES, SHELF_BYTES, DeferredPicture, Outline, Shelf
from impasto.media.input_videos import read_video, video_opening_bytes
from impasto.media.picture_headers import opening_bytes
from impasto.media.pictures import MAX_INPUT_BYTES, read_header, read_mask, read_picture
from impasto.media.sounds import LONGEST_VOICE, read_voice, voice_reading_bytes
from impasto.request import Request, keyframe_settings, merge_settings
from impasto.server.bodies.local_files import is_file_url, read_local_file

# The names that OpenAI's and vLLM-Omni's clients use, in the order that the pictures are taken.
_PICTURE_FIELDS = ("image", "images", "url", "input_reference", "input_references", "image_reference")
REFERENCE_FIELDS = ("reference_image", "reference_images")
_LATER_FIELDS = (*REFERENCE_FIELDS, "last_image")
_MASK_FIELDS = ("mask", "mask_image")
_VOICE_FIELDS = ("audio", "audio_reference")
_CONTROL_FIELDS = ("control_image",)
_VIDEO_FIELDS = ("video_reference", "video")
UPLOAD_FIELDS = (
    *(*_PICTURE_FIELDS, *_LATER_FIELDS, *_MASK_FIELDS, *_VOICE_FIELDS, *_CONTROL_FIELDS),
    *(*_VIDEO_FIELDS, "mask_video"),
)
_PICTURE_OR_VIDEO = ("input_reference", "input_references")
_ONLY_ONE = {"mask": "mask", "control": "control_image", "mask_video": "mask_video"}  # with what a refusal calls it
_FETCH_SECONDS = 30
_MAX_REDIRECTS = 5
_PIECE = 2**16  # characters of base64

Item = TypeVar("Item")
Reserve = Callable[[int], None]  # counts so many more bytes against the request, or raises


class _File(NamedTuple):
    """A file, with what a refusal calls it and the field that it came in."""

    data: bytes
    name: str
    param: str


@dataclass(frozen=True)
class Uploads:
    """The bytes of a request's files."""

    pictures: list[bytes] = field(default_factory=list)
    mask: bytes | None = None
    voices: list[bytes] = field(default_factory=list)
    params: dict[tuple[str, int], str] = field(default_factory=dict, compare=False)  # each file's field, if known
    control: bytes | None = None
    video: bytes | None = None
    later_videos: list[bytes] = field(default_factory=list)  # the references after `video`
    mask_video: bytes | None = None

    @property
    def videos(self) -> list[bytes]:
        return [] if self.video is None else [self.video, *self.later_videos]

    @property
    def size(self) -> int:
        files = [*self.pictures, self.mask, *self.voices, self.control, *self.videos, self.mask_video]
        return sum(len(file) for file in files if file)

    def added_to(self, request: Request, shelf: Shelf | None = None) -> Request:
        """The request with these files in it. Recordings are decoded now, and the others when they are scaled."""
        shelf = shelf or Shelf()
        pictures = [_deferred_picture(file, shelf) for file in self._files("image")]
        masks = [
            DeferredPicture("L", read_header(*file).size, partial(read_mask, *file), shelf)
            for file in self._files("mask")
        ]
        voices = [read_voice(*file) for file in self._files("audio")]
        controls = [_deferred_picture(file, shelf) for file in self._files("control")]
        videos = [replace(read_video(*file), shelf=shelf) for file in self._files("video")]
        mask_videos = [replace(read_video(*file), shelf=shelf) for file in self._files("mask_video")]
        request = replace(request, video=_only(videos), later_videos=videos[1:], mask_video=_only(mask_videos))
        return replace(request, pictures=pictures, mask=_only(masks), voices=voices, control=_only(controls))

    def outlined_in(self, request: Request, scratch: list[int]) -> tuple[Request, int]:
        """The request with outlines for its files, and the most memory that it takes to decode them one by one."""
        pictures = [read_header(*file) for file in self._files("image")]
        masks = [read_header(*file) for file in self._files("mask")]
        controls = [read_header(*file) for file in self._files("control")]
        videos = [read_video(*file).outline(scratch) for file in self._files("video")]
        mask_videos = [read_video(*file).outline() for file in self._files("mask_video")]
        outlined = replace(
            request,
            pictures=[Outline("RGB", header.size, scratch) for header in pictures],
            mask=_only([Outline("L", header.size, scratch) for header in masks]),
            voices=[LONGEST_VOICE] * len(self.voices),
            control=_only([Outline("RGB", header.size, scratch) for header in controls]),
            video=_only(videos),
            later_videos=videos[1:],
            mask_video=_only(mask_videos),
        )
        headers = pictures + masks + controls
        costs = [header.reading_bytes for header in headers] + list(map(voice_reading_bytes, self.voices))
        costs += [video.header.reading_bytes for video in videos + mask_videos]
        shelved = min(SHELF_BYTES, sum(PIXEL_BYTES * header.size[0] * header.size[1] for header in headers))
        return outlined, max(costs, default=0) + shelved + len(self.voices) * LONGEST_VOICE.samples.nbytes

    def opening_bytes(self) -> int:
        """The most memory that `outlined_in` takes."""
        pictures = self._files("image") + self._files("mask") + self._files("control")
        costs = [opening_bytes(file.data) for file in pictures]
        videos = self._files("video") + self._files("mask_video")
        return max(costs + [video_opening_bytes(*file) for file in videos], default=0)

    def _files(self, kind: str) -> list[_File]:
        if kind in _ONLY_ONE:
            data = getattr(self, kind)
            named = [] if data is None else [(data, _ONLY_ONE[kind])]
        elif kind == "audio":
            named = [(data, f"audio reference {n}") for n, data in enumerate(self.voices, 1)]
        else:
            files = self.videos if kind == "video" else self.pictures
            named = [(data, f"{kind} {n}" if len(files) > 1 else kind) for n, data in enumerate(files, 1)]
        return [_File(data, name, self.params.get((kind, index), kind)) for index, (data, name) in enumerate(named)]


def _only(items: list[Item]) -> Item | None:
    return items[0] if items else None


def _deferred_picture(file: _File, shelf: Shelf) -> DeferredPicture:
    header = read_header(*file)
    if not header.may_be_transparent:
        return DeferredPicture("RGB", header.size, partial(read_picture, *file), shelf)
    return DeferredPicture("RGBA", header.size, lambda: read_picture(*file).convert("RGBA"), shelf)


async def take_uploads(
    fields: dict[str, Any],
    allowed_hosts: Collection[str],
    most: int = MAX_PICTURES,
    reserve: Reserve = lambda more: None,
    folder: Path | None = None,
    most_videos: int = 1,
    places_keyframes: bool = False,
) -> Uploads:
    """Removes the files from a request's fields. `reserve` hears of each byte that the body did not hold as it is."""
    if fields.get("last_image") and not places_keyframes and not any(map(fields.get, _PICTURE_FIELDS)):
        raise RequestError("last_image needs a first image too, as input_reference", param="last_image")
    sources = {
        "image": _pop_sources(fields, (*_PICTURE_FIELDS, *_LATER_FIELDS)),
        "mask": _pop_sources(fields, _MASK_FIELDS),
        "audio": _pop_sources(fields, _VOICE_FIELDS),
        "control": _pop_sources(fields, _CONTROL_FIELDS),
        "video": _pop_sources(fields, _VIDEO_FIELDS),
        "mask_video": _pop_sources(fields, ("mask_video",)),
    }
    # Some fields hold pictures or videos, which only their bytes tell apart.
    undecided = sum(name in _PICTURE_OR_VIDEO for name, _ in sources["image"]) if most_videos > 1 else 0
    _check_counts(sources, most + min(undecided, most_videos), most_videos)
    files: dict[str, list[tuple[str, bytes]]] = {kind: [] for kind in sources}
    for kind, own in sources.items():
        for name, source in own:
            data = await _bytes_of(name, source, allowed_hosts, reserve, folder)
            files["video" if name in _PICTURE_OR_VIDEO and is_video(data) else kind].append((name, data))
    _check_counts(files, most, most_videos)
    if places_keyframes:
        _place_keyframes(files["image"], fields)
    params = {(kind, index): name for kind, own in files.items() for index, (name, _) in enumerate(own)}
    contents = {kind: [data for _, data in own] for kind, own in files.items()}
    return Uploads(
        pictures=contents["image"],
        mask=_only(contents["mask"]),
        voices=contents["audio"],
        params=params,
        control=_only(contents["control"]),
        video=_only(contents["video"]),
        later_videos=contents["video"][1:],
        mask_video=_only(contents["mask_video"]),
    )


def _place_keyframes(pictures: list[tuple[str, bytes]], fields: dict[str, Any]) -> None:
    """Sets the `frame_indices` that a `last_image` implies. Keyframes are the last pictures, so references go first."""
    names = [name for name, _ in pictures]
    if "last_image" in names:
        implied = keyframe_settings(sum(name in _PICTURE_FIELDS for name in names))
        fields |= merge_settings({"frame_indices": fields.get("frame_indices")}, implied)
    pictures.sort(key=lambda picture: picture[0] not in REFERENCE_FIELDS)


def _check_counts(files: dict[str, list[tuple[str, Any]]], most: int, most_videos: int) -> None:
    for kind, own in files.items():
        if kind == "video" and len(own) > most_videos:
            allowed = "one video" if most_videos == 1 else f"{most_videos} videos"
            raise RequestError(f"a request may have {allowed} (got {len(own)})", param=own[-1][0])
        if kind in ("control", "mask_video") and len(own) > 1:
            raise RequestError(f"a request may have one {_ONLY_ONE[kind]} (got {len(own)})", param=own[-1][0])
        if len(own) > (1 if kind == "mask" else most):
            raise RequestError(
                f"a request may have at most {most} input images or recordings, and one mask (--max-input-images)",
                param=own[-1][0],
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


async def _bytes_of(
    name: str, source: Any, allowed_hosts: Collection[str], reserve: Reserve, folder: Path | None
) -> bytes:
    while isinstance(source, dict):
        if source.get("file_id"):
            raise _refusal(name, "has a file_id, and this server stores no files; send the file itself")
        source = source.get("image_url") or source.get("audio_url") or source.get("video_url") or source.get("url")
    if isinstance(source, str):
        if source[:8].lower().startswith(("http://", "https://")):
            return await _fetch(name, source, allowed_hosts, reserve)
        if is_file_url(source):
            return await read_local_file(name, source, folder, partial(_check_size, name), reserve)
        reserve(min(len(source) * 3 // 4, MAX_INPUT_BYTES))
        source = await _from_base64(name, source)
    if not isinstance(source, bytes):
        raise _refusal(
            name, "must be a file, a data URL, base64, or an object with an image_url, audio_url or video_url"
        )
    _check_size(name, len(source))
    return source


async def _from_base64(name: str, text: str) -> bytes:
    """The bytes of a data URL or of plain base64. It works in pieces, to copy nothing and to let other requests in."""
    data = io.BytesIO()
    try:
        for digits in _whole_groups(text):
            data.write(base64.b64decode(digits, altchars=b"-_", validate=True))
            _check_size(name, data.tell())
            await asyncio.sleep(0)
    except RequestError:
        raise
    except ValueError:
        raise _refusal(name, "is neither a data URL, base64 nor an http URL") from None
    return data.getvalue()


def _whole_groups(text: str) -> Iterator[str]:
    """The digits in pieces that decode alone: without white space, and in groups of four."""
    first = 0
    if text[:5].lower() == "data:":
        first = text.find(",") + 1 or len(text)
    left_over = ""
    for start in range(first, len(text), _PIECE):
        digits = left_over + "".join(text[start : start + _PIECE].split())
        whole = len(digits) // 4 * 4
        left_over = digits[whole:]
        yield digits[:whole]
    yield left_over + "=" * (-len(left_over) % 4)


def _check_size(name: str, size: int) -> None:
    if size > MAX_INPUT_BYTES:
        raise _refusal(name, f"is larger than {MAX_INPUT_BYTES // 2**20} MB")


def _refusal(name: str, problem: str) -> RequestError:
    return RequestError(f"{name} {problem}", param=name)


@cache
def _trusted_authorities() -> ssl.SSLContext:
    """Shared by all fetches, since each would take a megabyte for its own."""
    return httpx.create_ssl_context()


async def _fetch(name: str, address: str, allowed_hosts: Collection[str], reserve: Reserve) -> bytes:
    """The file at a URL. It follows redirects by hand, so that each host is checked before it is contacted."""
    try:
        url = httpx.URL(address)
        client = httpx.AsyncClient(timeout=None, verify=_trusted_authorities())
        async with asyncio.timeout(_FETCH_SECONDS), client:
            for _ in range(_MAX_REDIRECTS + 1):
                if url.host not in allowed_hosts:
                    raise _refusal(
                        name,
                        f"is a URL on {url.host!r:.80}, which this server may not fetch from"
                        " (--allowed-media-domains); send the file itself",
                    )
                async with client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response:
                    if response.next_request is None:
                        return await _body(name, response, reserve)
                    url = response.next_request.url
        problem = "too many redirects"
    except TimeoutError:
        problem = f"no answer within {_FETCH_SECONDS} s"
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
        problem = one_line(error)
    raise _refusal(name, f"could not be fetched: {problem}")


async def _body(name: str, response: httpx.Response, reserve: Reserve) -> bytes:
    if response.status_code != 200:
        raise _refusal(name, f"could not be fetched: status {response.status_code}")
    data = io.BytesIO()
    async for chunk in response.aiter_raw():
        _check_size(name, data.tell() + len(chunk))
        reserve(len(chunk))
        data.write(chunk)
    return data.getvalue()
