"""vLLM's `--lora-modules`: adapters that requests may ask for by a name, wherever their files are."""

import json
import os
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from impasto.config.paths import absolute


class LoraModule(BaseModel):
    """Given as NAME=PATH, or as a JSON object."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str = Field(min_length=1)
    path: str = Field(min_length=1)
    pinned: bool = False
    base_model_name: str | None = None  # vLLM's label, which selects nothing

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        if given.lstrip().startswith("{"):
            return json.loads(given)
        name, has_path, path = given.partition("=")
        if not has_path:
            raise ValueError("must be NAME=PATH, or a JSON object with name and path")
        return {"name": name, "path": path}

    @field_validator("path", mode="before")
    @classmethod
    def _absolute(cls, path: Any) -> Any:
        is_path = isinstance(path, str | os.PathLike) and path
        return absolute(path) if is_path else path


def with_distinct_names(modules: tuple[LoraModule, ...]) -> tuple[LoraModule, ...]:
    names = [module.name for module in modules]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"names {repeated[0]!r:.60} twice")
    return modules
