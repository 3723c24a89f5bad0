"""Reads a command line as vLLM does: `_` for `-`, dotted JSON keys, lists of values and `--config`."""

import argparse
import json
import os
import re
from contextlib import suppress
from itertools import takewhile
from typing import Any

from impasto.cli.flag_file import apply_flag_file, hint_for
from impasto.config.refused import SIZES_THAT_ZERO_TURNS_OFF, turns_off
from impasto.errors import ConfigError


def normalise(words: list[str]) -> list[str]:
    """The words as argparse knows them.

    `--max_num_seqs` is `--max-num-seqs`, and `--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`.
    """
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(words)
    for word in rest:
        if not (match := re.fullmatch(r"(--[\w-]+)((?:\.[\w-]+)*)(=.*)?", word, re.DOTALL)):
            plain += [word, *rest] if word == "--" else [word]
            continue
        flag = match[1].replace("_", "-")
        keys = match[2].split(".")[1:]
        value = match[3]  # with its equals sign
        if not value and flag[2:].replace("-", "_") in SIZES_THAT_ZERO_TURNS_OFF:
            value = f"={next(rest, '')}"
        if keys:
            _put(objects.setdefault(flag, {}), keys, value[1:] if value else next(rest, None), word)
        elif not turns_off(flag, value and value[1:]):
            plain.append(flag + (value or ""))
    if both := objects.keys() & {word.partition("=")[0] for word in plain}:
        raise ConfigError(f"{min(both)} is given both whole and by dotted keys")
    end = plain.index("--") if "--" in plain else len(plain)
    return [*plain[:end], *(f"{flag}={json.dumps(value)}" for flag, value in objects.items()), *plain[end:]]


def _put(target: Any, keys: list[str], value: Any, word: str) -> None:
    """Sets a value inside nested objects, by its dotted keys."""
    for key in keys[:-1]:
        if not isinstance(target := target.setdefault(key, {}), dict):
            raise ConfigError(f"{word} goes inside a key that already has a value")
    if value is None or value.startswith("--"):
        raise ConfigError(f"{word} needs a value")
    with suppress(ValueError):
        value = json.loads(value)
    target[keys[-1]] = value


def refuse_unknown(command: argparse.ArgumentParser, leftovers: list[str]) -> None:
    for flag in (word.partition("=")[0] for word in leftovers if word.startswith("-")):
        raise ConfigError(f"{flag} is not a supported flag{hint_for(command, flag, command._option_string_actions)}")


def refuse_abbreviations(command: argparse.ArgumentParser, words: list[str]) -> None:
    """argparse completes a flag with one dash even where it is told not to, so `-p 8000` would be `-pp 8000`."""
    known = command._option_string_actions
    for word in takewhile(lambda word: word != "--", words):
        flag = word.partition("=")[0]
        if re.fullmatch(r"-[A-Za-z]+", flag) and flag not in known and any(each.startswith(flag) for each in known):
            refuse_unknown(command, [flag])


def complete_serve(command: argparse.ArgumentParser, args: argparse.Namespace, words: list[str]) -> argparse.Namespace:
    """Finds a model that stands after a list of values, and fills what the flags left open from `--config`."""
    if args.model is None and args.model_flag is None and (index := _model_after_list(command, words)):
        args = command.parse_args([words[index], *words[:index], *words[index + 1 :]])
    if args.config is not None:
        actions = command._option_string_actions
        given = {actions[flag].dest for word in words if (flag := word.partition("=")[0]) in actions}
        apply_flag_file(command, args, given | ({"model_flag"} if args.model else set()))
    return args


def _model_after_list(command: argparse.ArgumentParser, words: list[str]) -> int | None:
    """The index of a model that ends a flag's list, as in `--served-model-name x MODEL`."""
    ends = {}
    for index, word in enumerate(words):
        if (action := command._option_string_actions.get(word)) and action.nargs in ("+", "*"):
            values = list(takewhile(lambda value: not value.startswith("-"), words[index + 1 :]))
            if len(values) > 1:
                ends[index + len(values)] = word
    models = [index for index in ends if names_a_model(words[index])]
    if ends and len(models) != 1:  # the word is not shown, as it may be a key
        raise ConfigError(
            f"the last word after {ends[max(ends)]} may be one more value or the model;"
            " put the model first, or repeat the flag for each value"
        )
    return models[0] if models else None


def names_a_model(word: str) -> bool:
    """Whether a word is a hub id, a checkpoint's folder or a file of weights, and so no prompt or value."""
    from impasto.catalog.families import DEMO
    from impasto.catalog.modular_index import INDEXES
    from impasto.catalog.sources import WEIGHT_SUFFIXES

    is_hub_id = re.fullmatch(r"[\w.-]+/[\w.-]+(:\w+)?", word, re.ASCII)
    if word.endswith(WEIGHT_SUFFIXES) or "models--" in word:
        return True
    configs = (os.path.expanduser(f"{word}/{name}") for name in (*INDEXES, "config.json"))  # noqa: PTH111
    return bool(word == DEMO or is_hub_id or any(map(os.path.isfile, configs)))  # unlike Path's, these take any text
