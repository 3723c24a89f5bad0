"""`--config FILE`: long flags and their values, in YAML."""

import argparse
from collections.abc import Collection
from typing import Any

from pydantic import TypeAdapter, ValidationError

from impasto.config.refused import advice_for, turns_off
from impasto.config.upstream import BY_COMPONENT, paths_by_component
from impasto.config.yaml_file import fault, placed, read_yaml
from impasto.errors import ConfigError, nearest


def apply_flag_file(command: argparse.ArgumentParser, args: argparse.Namespace, given: Collection[str]) -> None:
    """Sets in `args` what the file has, but for the destinations that the command line has `given`."""
    actions = {flag[2:]: action for flag, action in command._option_string_actions.items() if flag.startswith("--")}
    if not (stored := read_yaml(args.config)):  # as a failed export leaves it, and the server would start with no key
        raise ConfigError(f"the --config file {args.config!r} has no settings")
    seen = set()
    for key, value in _undotted(stored).items():
        name = key.removeprefix("--").replace("_", "-")
        if name in ("config", "help"):
            raise fault(key, f"{name} cannot stand in a --config file")
        if name in ("stages", "stage-args"):
            raise fault(key, "this is a stage file; give it with --deploy-config")
        if (action := actions.get(name)) is None:
            if value is not None and turns_off(name, value):
                continue
            raise fault(key, f"{key!r:.80} is not a supported flag{hint_for(command, name, actions)}")
        if action.dest in seen:
            raise fault(key, f"{key!r} is given twice, in two spellings")
        seen.add(action.dest)
        if action.dest not in given:
            setattr(args, action.dest, _read(action, key, value))
        elif action.dest in BY_COMPONENT:  # a flag beats the file only for the component that it names
            setattr(args, action.dest, value | paths_by_component(action.dest, getattr(args, action.dest)))


def hint_for(command: argparse.ArgumentParser, flag: str, known: Collection[str]) -> str:
    """The end of the message about a flag that the command lacks."""
    is_vllms_command = command.prog.endswith("serve")
    has_engine_flags = "--enforce-eager" in command._option_string_actions
    if (advice := advice_for(flag)) and (is_vllms_command or (has_engine_flags and flag.startswith("--"))):
        return f"; {advice}"
    return nearest(flag, known) or f"; `{command.prog} --help` lists those that are"


def _undotted(stored: dict[str, Any]) -> dict[str, Any]:
    """The file with `component-paths.vae: X` read as `component-paths: {vae: X}`, as on the command line."""
    plain: dict[str, Any] = {}
    for key, value in stored.items():
        flag, _, component = key.removeprefix("--").replace("-", "_").partition(".")
        if flag not in BY_COMPONENT:
            plain[key] = value
            continue
        if value is None:
            raise fault(key, f"{key} has no value; give one, or remove the line")
        paths = plain.setdefault(placed(flag, key), {})
        for name, path in paths_by_component(key, {component: value} if component else value).items():
            if paths.setdefault(name, path) != path:
                raise fault(key, f"{flag}.{name} is given twice")
    return plain


def _read(action: argparse.Action, key: str, value: Any) -> Any:
    """A value from the file, as argparse would store it for the flag."""
    items = value if isinstance(value, list) else [value]
    if not items or None in items:  # often a secret that a template failed to fill in
        raise fault(key, f"{key} has no value; give one, or remove the line")
    if action.nargs == 0:
        try:
            switch = TypeAdapter(bool).validate_python(value)
        except ValidationError:
            raise fault(key, f"{key} must be true or false (got {value!r:.60})") from None
        negated = isinstance(action, argparse.BooleanOptionalAction) and key.lstrip("-").startswith(("no-", "no_"))
        return not switch if negated else switch
    if action.nargs in ("+", "*") or isinstance(action, argparse._AppendAction):
        return [_convert(action, key, item) for item in items]
    return value if action.type is as_given else _convert(action, key, value)


def _convert(action: argparse.Action, key: str, value: Any) -> Any:
    if not isinstance(value, str):
        raise fault(key, f"{key} takes a plain value, not a list or a mapping")
    try:
        converted = action.type(str(value)) if callable(action.type) else str(value)
    except (ValueError, argparse.ArgumentTypeError):
        raise fault(key, f"{key} cannot be {value!r:.60}") from None
    if action.choices and converted not in action.choices:
        raise fault(key, f"{key} must be one of {', '.join(map(str, action.choices))} (got {value!r:.60})")
    return converted


def as_given(value: Any) -> Any:
    """The type of a flag whose value the engine's settings check. From a file, it may be a list or a mapping."""
    return value
