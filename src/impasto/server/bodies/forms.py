"""Reads a body that may be JSON, multipart or URL-encoded into the same fields. A file becomes its bytes."""

import asyncio
import json
import re
from typing import Any, TypeVar

from fastapi import HTTPException
from fastapi import Request as HttpRequest
from pydantic import BaseModel, ValidationError

from impasto.config.ceilings import MAX_PROMPT_CHARACTERS
from impasto.errors import RequestError, describe_invalid
from impasto.media.pictures import MAX_INPUT_BYTES
from impasto.request import merge_settings
from impasto.server.bodies.json_body import check_item_count, parse_json
from impasto.server.bodies.uploads import UPLOAD_FIELDS
from impasto.server.options import HttpOptions

Body = TypeVar("Body", bound=BaseModel)

_NOT_JSON = "the body must be a JSON object, sent as application/json"
_SMALL_BODY = 2**14  # bytes; parsed on the event loop, since a thread would cost more
_JSON_FIELDS = ("extra_params", "extra_args", "sigmas")
_KEY = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\]){0,3})")  # as the OpenAI SDK writes objects and lists: a[b][]


def validated(kind: type[Body], fields: dict[str, Any]) -> Body:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise RequestError(describe_invalid(error.errors())) from None


def check_body_size(size: int, options: HttpOptions) -> None:
    if size > options.max_body_size:
        raise HTTPException(413, f"the body is larger than {options.max_body_size:d} bytes (--max-body-size)")


async def read_json(http: HttpRequest, options: HttpOptions) -> dict[str, Any]:
    """The fields of a JSON body."""
    if not _is_json(http):
        raise RequestError(_NOT_JSON)
    chunks = []
    size = 0
    async for chunk in http.stream():
        size += len(chunk)
        check_body_size(size, options)
        chunks.append(chunk)

    def parse() -> dict[str, Any]:
        try:
            body = parse_json(b"".join(chunks).decode().removeprefix("\N{BYTE ORDER MARK}"), options.max_json_depth)
        except RequestError:
            raise
        except json.JSONDecodeError as error:
            place = error.doc[max(0, error.pos - 30) : error.pos + 1]
            raise RequestError(f"the body is not valid JSON: {error.msg.removesuffix(' at')} at {place!r}") from None
        except ValueError:
            body = None
        if not isinstance(body, dict):
            raise RequestError(f"{_NOT_JSON}, in UTF-8")
        _refuse_long_text("body", body)
        return body

    return parse() if size < _SMALL_BODY else await asyncio.to_thread(parse)


def _is_json(http: HttpRequest) -> bool:
    return "json" in http.headers.get("content-type", "").lower().partition(";")[0]


def _refuse_long_text(name: str, value: Any) -> None:
    """Refuses a long string anywhere but in a file. Even to quote megabytes in an error would stall the event loop."""
    if name in (*UPLOAD_FIELDS, "messages", "user"):  # `user` is never read
        return
    if isinstance(value, str) and len(value) > MAX_PROMPT_CHARACTERS:
        raise RequestError(f"{name:.80}: must have at most {MAX_PROMPT_CHARACTERS} characters (got {len(value)})")
    if isinstance(value, dict):
        for key, item in value.items():
            _refuse_long_text(key, item)
    elif isinstance(value, list):
        for item in value:
            _refuse_long_text(name, item)


async def read_fields(http: HttpRequest, options: HttpOptions) -> dict[str, Any]:
    """The fields of a JSON body or a form."""
    if _is_json(http):
        return await read_json(http, options)
    fields: dict[str, Any] = {}
    async with http.form(max_part_size=2 * MAX_INPUT_BYTES) as form:  # a part may be a picture in base64
        texts = [part for _, part in form.multi_items() if isinstance(part, str)]
        await asyncio.to_thread(check_item_count, texts)  # any of them may be JSON
        for key, part in form.multi_items():
            if key.lstrip().startswith("{"):  # curl -d calls its JSON a form
                raise RequestError("the body is JSON sent as a form; add the header 'Content-Type: application/json'")
            if part == "" and "prompt" not in key:  # as a browser sends a field that was left blank
                continue
            if not (match := _KEY.fullmatch(key)):
                raise RequestError(f"{key!r:.80} is not a supported setting")
            name = match[1]
            path = re.findall(r"\[(.*?)\]", match[2])
            if isinstance(part, str):
                _refuse_long_text(name, part)
                value = await _parsed(path[-1] if path else name, part, options)
            else:
                value = await part.read(MAX_INPUT_BYTES + 1)
            if name in UPLOAD_FIELDS:
                if "file_id" in path:
                    value = {"file_id": value}
                fields.setdefault(name, []).extend(value if isinstance(value, list) else [value])
            elif isinstance(value, bytes):
                raise RequestError(
                    f"{key!r:.80} is a file, and only pictures and recordings may be: send those as image or audio"
                )
            else:
                _put(fields, [name, *path], value)
    return fields


async def _parsed(own_name: str, text: str, options: HttpOptions) -> Any:
    """A form field's value. A form has only text, so a list or an object comes as JSON."""
    is_free_text = "prompt" in own_name or own_name == "user"
    looks_like_json = own_name in _JSON_FIELDS or text.startswith(("[", "{"))
    if is_free_text or not looks_like_json:
        return text
    try:
        return await asyncio.to_thread(parse_json, text, options.max_json_depth)
    except RequestError:
        raise
    except ValueError:
        raise RequestError(f"{own_name:.80} must be JSON") from None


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
        raise RequestError(f"{name!r:.80} is given twice, in different forms")
