"""Reads a body that may be JSON, multipart or URL-encoded into the same fields. A file becomes its bytes."""

import json
import re
from contextlib import suppress
from typing import Any

from fastapi import Request as HttpRequest

from impasto.errors import RequestError
from impasto.media.pictures import MAX_INPUT_BYTES
from impasto.request import merge_settings
from impasto.server.uploads import UPLOAD_FIELDS

_JSON_FIELDS = ("extra_params", "extra_args", "sigmas")
_KEY = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\]){0,3})")  # as the OpenAI SDK writes objects and lists: a[b][]


async def read_fields(http: HttpRequest) -> dict[str, Any]:
    if "json" in http.headers.get("content-type", "").lower().partition(";")[0]:
        with suppress(ValueError, RecursionError):
            if isinstance(body := json.loads(await http.body()), dict):
                return body
        raise RequestError("the body must be a JSON object, or a form")
    fields: dict[str, Any] = {}
    async with http.form(max_part_size=2 * MAX_INPUT_BYTES) as form:  # a part may be a picture in base64
        for key, part in form.multi_items():
            if not (match := _KEY.fullmatch(key)):
                raise RequestError(f"{key!r:.80} is not a supported setting")
            name, path = match[1], re.findall(r"\[(.*?)\]", match[2])
            value = _parsed(name, path, part) if isinstance(part, str) else await part.read(MAX_INPUT_BYTES + 1)
            if name in UPLOAD_FIELDS:
                pictures = [{"file_id": value}] if "file_id" in path else value if isinstance(value, list) else [value]
                fields.setdefault(name, []).extend(pictures)
            elif isinstance(value, bytes):
                raise RequestError(
                    f"{key!r:.80} is a file, and only pictures and recordings may be: send those as image or audio"
                )
            else:
                _put(fields, [name, *path], value)
    return fields


def _parsed(name: str, path: list[str], text: str) -> Any:
    """A form has only text, so a list or an object comes as JSON."""
    own_name = path[-1] if path else name
    if "prompt" in own_name or own_name == "user" or not (own_name in _JSON_FIELDS or text.startswith(("[", "{"))):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise RequestError(f"{own_name:.80} must be JSON") from None


def _put(fields: dict[str, Any], path: list[str], value: Any) -> None:
    name, *inner = path
    if not inner:
        fields |= merge_settings({name: fields.get(name)}, {name: value})
    elif inner == [""] and isinstance(items := fields.setdefault(name, []), list):
        items.append(value)
    elif inner[0] and isinstance(members := fields.setdefault(name, {}), dict):
        _put(members, inner, value)
    else:
        raise RequestError(f"{name!r:.80} is given twice, in different forms")
