"""Reads a YAML file of settings, and remembers the line of each."""

import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from impasto.errors import ConfigError

_RESOLVED = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class Text(str):
    """A key or a value as it was written, with its file and line."""

    place: str


def fault(written: object, problem: str) -> ConfigError:
    """An error that names the file and the line, if `written` came from a file."""
    return ConfigError(f"{written.place}: {problem}" if isinstance(written, Text) else problem)


def placed(text: str, like: object) -> str:
    """`text`, marked with the file and the line of `like`, if that came from a file."""
    if not isinstance(like, Text):
        return text
    moved = Text(text)
    moved.place = like.place
    return moved


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, for each setting to read as its own type. To YAML, 010 is 8 and 1.10 is 1.1."""

    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own table)
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _RESOLVED]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_text(self, node: yaml.ScalarNode) -> Text:
        text = Text(self.construct_scalar(node))
        text.place = f"{self.name}, line {node.start_mark.line + 1}"
        return text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, value in node.value:
            name = str(key.value)
            problem = None
            if name in seen:  # PyYAML would keep the last without a word
                problem = f"{name!r} is given twice"
            elif node.flow_style and value.start_mark.index <= key.end_mark.index:
                problem = 'a comma ends a value inside { }, so put quotes round a value such as "0,1"'
            if problem:
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


for _kind in ("str", "int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_text)


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's mapping. Every scalar in it is a `Text` or None."""
    name = repr(os.fspath(path))
    try:
        loader = _Loader(Path(path).expanduser().read_bytes())
        loader.name = name
        document = loader.get_single_data()
    except OSError as error:
        raise fault(path, f"{name}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{name}{line}: {error.problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{name}: it is not UTF-8 text") from None
    except RecursionError:
        raise ConfigError(f"{name}: it is nested too deeply") from None
    if document is not None and not isinstance(document, dict):
        raise ConfigError(f"{name} must hold `key: value` lines")
    return {placed(str(key), key): value for key, value in (document or {}).items()}
