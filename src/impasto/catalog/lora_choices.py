"""Parses a request's `lora` field: one adapter or a list, each as an object or as a plain name."""

import json
import re
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from impasto.errors import RequestError, describe_invalid

MAX_LORAS = 8  # in one request

_COLUMNS = "[]"  # the key under which a form's `lora[][name]`, `lora[][scale]` and `lora[]` are gathered
_JSON_START = re.compile(r"""\s*(\{|\[\s*["'{\]])""")  # a name may begin with a tag, such as [sd]
_AS_JSON = "send the list as JSON text"

Text = Annotated[str, Field(min_length=1, max_length=1024)]


class LoraChoice(BaseModel):
    """An adapter in the server's --lora-dir or --lora-modules."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    name: Text | None = Field(default=None, validation_alias=AliasChoices("name", "lora_name", "adapter"))
    path: Text | None = Field(
        default=None,
        validation_alias=AliasChoices("path", "local_path", "lora_path", "lora_local_path"),
        description="A file or folder in --lora-dir; by default the name",
    )
    scale: float | None = Field(default=None, ge=-100, le=100, validation_alias=AliasChoices("scale", "lora_scale"))
    int_id: int | None = Field(default=None, validation_alias=AliasChoices("int_id", "lora_int_id"))

    @property
    def asked(self) -> str:
        """What says where the adapter is."""
        return self.path or self.name or ""

    @property
    def strength(self) -> float:
        return 1.0 if self.scale is None else self.scale


def lora_choices(given: Any) -> list[LoraChoice]:
    """The adapters that the field names, in order."""
    items = _items(given)
    if len(items) > MAX_LORAS:
        raise _refusal(f"lora may list at most {MAX_LORAS} adapters (got {len(items)})")
    return [lora_choice(item, "lora" if len(items) == 1 else f"lora[{index}]") for index, item in enumerate(items)]


def lora_choice(item: Any, place: str = "lora") -> LoraChoice:
    """One adapter, from an object, its JSON text or a name. An error says its `place`."""
    item = _parsed(item)
    if isinstance(item, str):
        item = {"name": item}
    if not isinstance(item, dict):
        raise _refusal(
            f'{place} must be a name, or an object such as {{"name": "ink", "scale": 0.8}} (got {item!r:.60})'
        )
    try:
        choice = LoraChoice.model_validate(item)
    except ValidationError as error:
        raise _refusal(f"{place}: {describe_invalid(error.errors(), LoraChoice.model_fields)}") from None
    if not choice.asked:
        raise _refusal(f"{place} needs a name or a path")
    return choice


def lora_schema() -> dict[str, Any]:
    """The field's JSON schema."""
    one = {"type": ["object", "string"], "properties": LoraChoice.model_json_schema()["properties"]}
    several = {"type": ["object", "string", "array", "null"], "items": one, "maxItems": MAX_LORAS}
    return one | several | {"description": "An adapter of GET /v1/loras, as a name or an object; or a list of them"}


def form_path(path: list[str]) -> list[str]:
    """Where a form's `lora[...]` is kept. The OpenAI SDK flattens a list of objects to `lora[][name]` and the like."""
    match path:
        case [""]:
            return [_COLUMNS, _COLUMNS, ""]
        case ["", key]:
            return [_COLUMNS, key, ""]
    return path


def is_flattened(given: Any) -> bool:
    """Whether the field is a list that came as a form's columns, which no longer say where one object ends."""
    return isinstance(given, dict) and given.keys() == {_COLUMNS}


def _parsed(given: Any) -> Any:
    if not (isinstance(given, str) and _JSON_START.match(given)):
        return given
    try:
        return json.loads(given)
    except (ValueError, RecursionError):
        raise _refusal(f"lora is not valid JSON (got {given!r:.60})") from None


def _items(given: Any) -> list[Any]:
    given = _parsed(given)
    if isinstance(given, list | tuple):
        return list(given)
    if is_flattened(given):
        return _rows(given[_COLUMNS])
    if isinstance(given, dict) and given and all(str(key).isdecimal() for key in given):  # a form's lora[0][name]
        return [given[key] for key in sorted(given, key=lambda key: (len(str(key)), str(key)))]
    return [given]


def _rows(columns: Any) -> list[Any]:
    """A flattened list's plain names, and then its objects."""
    if not isinstance(columns, dict) or not all(isinstance(column, list) for column in columns.values()):
        raise _refusal(f"lora is not a list of adapters; {_AS_JSON}")
    members = {key: column for key, column in columns.items() if key != _COLUMNS}
    if len({len(column) for column in members.values()}) > 1:
        raise _refusal(
            f"lora: the form does not say which adapter each value is for; give all the same keys, or {_AS_JSON}"
        )
    objects = [dict(zip(members, row, strict=True)) for row in zip(*members.values(), strict=True)]
    return [*columns.get(_COLUMNS, ()), *objects]


def _refusal(message: str) -> RequestError:
    return RequestError(message, param="lora")
