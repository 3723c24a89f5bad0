"""Reads a body that may be JSON, multipart or URL-encoded into the same fields. A file becomes its bytes."""

import io
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from fastapi import HTTPException
from fastapi import Request as HttpRequest
from pydantic import BaseModel, ValidationError
from starlette.datastructures import UploadFile

from impasto.catalog.lora_choices import form_path
from impasto.config.ceilings import MAX_PROMPT_CHARACTERS
from impasto.errors import RequestError, describe_invalid
from impasto.media.pictures import MAX_INPUT_BYTES
from impasto.request import merge_settings
from impasto.server.bodies.json_body import check_item_count, parse_json, parsed_bytes, parsing_bytes
from impasto.server.bodies.uploads import UPLOAD_FIELDS
from impasto.server.bodies.url_encoded import parse_url_encoded
from impasto.server.guards.admission import AdmissionControl, Reservation
from impasto.server.options import HttpOptions

Body = TypeVar("Body", bound=BaseModel)
Parts = list[tuple[str, Any]]  # each with its key; a file or a text

_NOT_JSON = "the body must be a JSON object, sent as application/json"
_SMALL_BODY = 2**14  # bytes; parsed on the event loop, since a thread would cost more
_JSON_FIELDS = ("extra_params", "extra_args")
_KEY = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\]){0,3})")  # as the OpenAI SDK writes objects and lists: a[b][]
_MAX_KEY_LENGTH = 1024
# As `negative_prompt_2` is, and as `num_outputs_per_prompt` and `use_en_prompt` are not.
_PROMPT_NAME = re.compile(r"(?!use_|enable_|num_)(\w+_)?prompt(_\d)?")
_MAY_BE_LONG = (*UPLOAD_FIELDS, "user")  # `user` is never read
_MULTIPART_COPIES = 6  # a part's bytes, and its text as that widens to four bytes a character


def validated(kind: type[Body], fields: dict[str, Any], sent_as: Mapping[str, str] | None = None) -> Body:
    """The fields as a pydantic model. `sent_as` has the client's own name for any field that was renamed."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems: list[dict[str, Any]] = [{**each, "input": abridged(each["input"])} for each in error.errors()[:5]]
    place = problems[0]["loc"]
    name = str(place[0]) if place else None
    raise RequestError(describe_invalid(problems), param=name and (sent_as or {}).get(name, name))


def abridged(value: Any) -> Any:
    """Enough of a value to quote. The whole may be a picture in base64."""
    if isinstance(value, dict):
        return {key: abridged(item) for key, item in islice(value.items(), 20)}
    if isinstance(value, list):
        return [abridged(item) for item in value[:20]]
    return value[:100] if isinstance(value, str | bytes) else value


def check_body_size(size: int, options: HttpOptions) -> None:
    if size > options.max_body_size:
        raise HTTPException(413, f"the body is larger than {options.max_body_size:d} bytes (--max-body-size)")


def check_control_size(size: int) -> None:
    """Refuses a large body for a route that controls the server. Such a request is never queued, so never counted."""
    if size > _SMALL_BODY:
        raise HTTPException(413, f"the body is larger than {_SMALL_BODY} bytes, which is the most for this route")


async def read_json(http: HttpRequest, options: HttpOptions) -> dict[str, Any]:
    """The fields of a JSON body."""
    if not _is_json(http):
        raise RequestError(_NOT_JSON)
    body = await _whole_body(http, options)
    return await _counted(http, len(body), partial(_json_fields, body, options))


async def read_fields(http: HttpRequest, options: HttpOptions) -> dict[str, Any]:
    """The fields of a JSON body or a form."""
    if _is_json(http):
        return await read_json(http, options)
    if _content_type(http) == "application/x-www-form-urlencoded":
        body = await _whole_body(http, options)
        return await _counted(http, len(body), lambda: _form_fields(parse_url_encoded(body), options))
    parts, text_length = await _multipart(http)
    return await _counted(http, text_length, partial(_form_fields, parts, options))


async def _whole_body(http: HttpRequest, options: HttpOptions) -> bytes:
    body = io.BytesIO()
    async for chunk in http.stream():
        body.write(chunk)
        check_body_size(body.tell(), options)
        if _reservation(http) is None:
            check_control_size(body.tell())
    return body.getvalue()


async def _multipart(http: HttpRequest) -> tuple[Parts, int]:
    """A multipart form's parts, and the length of its texts. A part may be a picture in base64."""
    admission = _admission(http)
    reservation = _reservation(http)
    assert reservation is not None
    needed = _MULTIPART_COPIES * reservation.size
    admission.workspace.budget.check(needed, "parsing the body")
    # A request keeps its form for as long as it lives, so the form is read through one that does not.
    reader = HttpRequest(http.scope, http.receive)
    async with admission.workspace.room(needed), reader.form(max_part_size=2 * MAX_INPUT_BYTES) as form:
        parts: Parts = [
            (key, await part.read(MAX_INPUT_BYTES + 1) if isinstance(part, UploadFile) else part)
            for key, part in form.multi_items()
            if isinstance(part, str) or part.filename or part.size  # a browser sends neither, where no file was chosen
        ]
        admission.grow(reservation, sum(parsed_bytes([key, part]) for key, part in parts), "the parsed body takes")
    return parts, sum(len(part) for _, part in parts if isinstance(part, str))


async def _counted(http: HttpRequest, size: int, parse: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The fields that `parse` makes of `size` bytes. What they hold is counted, which may be far more."""

    def parse_and_weigh() -> tuple[dict[str, Any], int]:
        fields = parse()
        return fields, parsed_bytes(fields)

    admission = _admission(http)
    if size < _SMALL_BODY:
        fields, held = parse_and_weigh()
    else:
        admission.workspace.budget.check(parsing_bytes(size), "parsing the body")
        fields, held = await admission.compute(parsing_bytes(size), parse_and_weigh)
    if reservation := _reservation(http):
        admission.grow(reservation, held, "the parsed body takes")
    return fields


def _admission(http: HttpRequest) -> AdmissionControl:
    return http.app.state.models.admission


def _reservation(http: HttpRequest) -> Reservation | None:
    return getattr(http.state, "reservation", None)


def _json_fields(body: bytes, options: HttpOptions) -> dict[str, Any]:
    try:
        fields = parse_json(body.decode("utf-8-sig"), options.max_json_depth)
    except RequestError:
        raise
    except json.JSONDecodeError as error:
        place = error.doc[max(0, error.pos - 30) : error.pos + 1]
        raise RequestError(f"the body is not valid JSON: {error.msg.removesuffix(' at')} at {place!r}") from None
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise RequestError(f"{_NOT_JSON}, in UTF-8")
    for name, value in fields.items():
        members = value.items() if name == "extra_body" and isinstance(value, dict) else [(name, value)]
        for own_name, member in members:
            if own_name not in (*_MAY_BE_LONG, "messages"):
                _refuse_long_text(own_name, member)
    return fields


def _content_type(http: HttpRequest) -> str:
    return http.headers.get("content-type", "").lower().partition(";")[0].strip()


def _is_json(http: HttpRequest) -> bool:
    return "json" in _content_type(http)


def _refuse_long_text(name: str, value: Any) -> None:
    """Refuses a long string at any depth. Even to quote megabytes in an error would stall the event loop."""
    if isinstance(value, str) and len(value) > MAX_PROMPT_CHARACTERS:
        problem = f"must have at most {MAX_PROMPT_CHARACTERS} characters (got {len(value)})"
        raise RequestError(f"{name:.80}: {problem}", param=name)
    if isinstance(value, dict):
        for key, item in value.items():
            _refuse_long_text(key, item)
    elif isinstance(value, list):
        for item in value:
            _refuse_long_text(name, item)


def _form_fields(parts: Parts, options: HttpOptions) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    check_item_count(part for _, part in parts if isinstance(part, str))  # any of them may be JSON
    for key, part in parts:
        if key[:_MAX_KEY_LENGTH].lstrip().startswith("{"):  # curl -d calls its JSON a form
            raise RequestError("the body is JSON sent as a form; add the header 'Content-Type: application/json'")
        if _is_blank(key, part):
            continue
        if len(key) > _MAX_KEY_LENGTH or not (match := _KEY.fullmatch(key)):
            raise RequestError(f"{key[:80]!r:.80} is not a supported setting", param=key[:80])
        name = match[1]
        path = re.findall(r"\[(.*?)\]", match[2])
        value = part
        if isinstance(part, str):
            if name not in _MAY_BE_LONG:
                _refuse_long_text(name, part)
            value = _parsed(name, path[-1] if path else name, part, options)
        if name in UPLOAD_FIELDS:
            if "file_id" in path:
                value = {"file_id": value}
            fields.setdefault(name, []).extend(value if isinstance(value, list) else [value])
        elif isinstance(value, bytes):
            raise RequestError(
                f"{key!r:.80} is a file, and only pictures and recordings may be: send those as image or audio",
                param=name,
            )
        elif name != "user":
            _put(fields, [name, *(form_path(path) if name == "lora" else path)], value)
    return fields


def _is_blank(key: str, part: Any) -> bool:
    """Whether a field was left blank, and so counts as omitted. A blank prompt is a value."""
    if not isinstance(part, str) or (part and not part.isspace()):
        return False
    own_name = key[-_MAX_KEY_LENGTH:].removesuffix("]").rpartition("[")[2]
    return not _PROMPT_NAME.fullmatch(own_name)


def _parsed(name: str, own_name: str, text: str, options: HttpOptions) -> Any:
    """A form field's value. A form has only text, so a list or an object comes as JSON."""
    is_free_text = _PROMPT_NAME.fullmatch(own_name) or own_name == "user"
    looks_like_json = own_name in _JSON_FIELDS or text.startswith(("[", "{"))
    if is_free_text or not looks_like_json:
        return text
    try:
        return parse_json(text, options.max_json_depth)
    except RequestError as error:
        raise RequestError(str(error), param=name) from None
    except ValueError:
        raise RequestError(f"{own_name:.80} must be JSON", param=name) from None


def _put(fields: dict[str, Any], path: list[str], value: Any) -> None:
    """Sets the field at a path, such as `a[b][]`, where an empty name appends to a list."""
    name, *inner = path
    if not inner:
        fields |= merge_settings({name: fields.get(name)}, {name: value})
    elif inner == [""] and isinstance(items := fields.setdefault(name, []), list):
        items.append(value)
    elif inner[0] and isinstance(members := fields.setdefault(name, {}), dict):
        _put(members, inner, value)
    else:
        raise RequestError(f"{name!r:.80} is given twice, in different forms", param=name)
