"""Parses a URL-encoded form. The standard library's way takes twenty times a field's size, if it is all escapes."""

import io
from urllib.parse import unquote_to_bytes

from impasto.errors import RequestError

MAX_FIELDS = 1000  # as Starlette allows a multipart form
_PIECE = 2**16


def parse_url_encoded(body: bytes) -> list[tuple[str, str]]:
    fields = body.split(b"&", MAX_FIELDS)
    if len(fields) > MAX_FIELDS:
        raise RequestError(f"Too many fields. Maximum number of fields is {MAX_FIELDS}.")
    pairs = (field.partition(b"=") for field in fields if field)
    return [(_unquoted(name), _unquoted(value)) for name, _, value in pairs]


def _unquoted(text: bytes) -> str:
    plain = io.BytesIO()
    start = 0
    while start < len(text):
        end = start + _PIECE
        if (escape := text.find(b"%", end - 2, end)) >= 0:  # it would be cut in two
            end = escape
        plain.write(unquote_to_bytes(text[start:end].replace(b"+", b" ")))
        start = end
    return plain.getvalue().decode(errors="replace")
