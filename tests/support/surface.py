"""Lists the public surface as words, by group. It reads only what the release and today's source both have.

To write tests/released_surface.json again, from the repository's root:

    list=$PWD/tests/released_surface.json python=$PWD/.venv/bin/python release=$(mktemp -d)
    git archive a89ab46 | tar -x -C "$release"
    cp tests/support/surface.py "$release/tests/support"
    cd "$release" && PYTHONPATH=src "$python" -m tests.support.surface "$list"
"""

import argparse
import inspect
import json
import sys
from pathlib import Path
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families

import impasto
from impasto.cli.main import parse
from tests.support.server import Server


def python_names():
    """The members of each exported name, and the parameters of all that can be called."""
    groups = {"impasto": list(impasto.__all__)}
    for name in impasto.__all__:
        value = getattr(impasto, name)
        if inspect.isfunction(value) or (inspect.isclass(value) and inspect.isfunction(value.__init__)):
            groups[f"{name}()"] = _parameters(value)
        if inspect.isfunction(value):
            continue
        inherited = dir(dict) + dir(Exception)
        members = [member for member in dir(value) if not member.startswith("_") and member not in inherited]
        groups[name] = sorted({*members, *getattr(value, "__annotations__", ())})
        for member in members:
            if inspect.isfunction(method := getattr(value, member)):
                groups[f"{name}.{member}()"] = _parameters(method)
    return groups


def _parameters(function):
    """Each with its place, if it can be given by that, and with its default."""
    words = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            words.append(parameter.kind.name)
            continue
        prefix = "" if parameter.kind == parameter.KEYWORD_ONLY else f"{place}:"
        default = parameter.default
        is_plain = isinstance(default, int | float | str | None)
        words.append(f"{prefix}{parameter.name}={default}" if is_plain else f"{prefix}{parameter.name}")
    return words


def flags():
    """Each command's flags. One that takes a value ends in `=`, and stands once more with each of its choices."""
    parser_class = argparse.ArgumentParser
    with patch.object(parser_class, "add_subparsers", autospec=True, side_effect=parser_class.add_subparsers) as spy:
        parse(["models"])
    (commands,) = spy.call_args.args[0]._subparsers._group_actions
    groups = {}
    for name, command in commands.choices.items():
        words = groups[f"impasto {name}"] = []
        for flag, action in command._option_string_actions.items():
            words += [flag] if action.nargs == 0 else [f"{flag}={choice}" for choice in ("", *(action.choices or ()))]
    return groups


def served(server):
    """The fields in a Qwen-Image server's schema, those of the answers that it leaves untyped, and its metrics."""
    groups = {}
    for path, operations in server.http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            groups[f"{route} takes"] = sorted(set(_properties(operation.get("requestBody"))))
            groups[f"{route} gives"] = sorted(set(_properties(operation["responses"].get("200"))))
    for path in ("/health", "/health/live", "/health/ready", "/playground/model", "/v1/models"):
        groups[f"GET {path} gives"] = sorted(set(_keys(server.http.get(path).json())))
    metrics = text_string_to_metric_families(server.http.get("/metrics").text)
    groups["metrics"] = [family.name for family in metrics if not family.name.endswith("_created")]
    return groups


def _properties(schema):
    """The names of the fields, at any depth."""
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            yield from _properties(part)


def _keys(answer):
    """The keys, at any depth."""
    if isinstance(answer, dict):
        yield from answer
        answer = list(answer.values())
    if isinstance(answer, list):
        for part in answer:
            yield from _keys(part)


if __name__ == "__main__":
    with Server("demo", "--enforce-eager") as demo:
        parts = {"python": python_names(), "flags": flags(), "served": served(demo)}
    text = {part: {name: " ".join(words) for name, words in groups.items() if words} for part, groups in parts.items()}
    Path(sys.argv[1]).write_text(json.dumps(text, indent=1) + "\n")
