"""What `--help` shows."""

import re
import shlex
from contextlib import redirect_stdout
from functools import cache
from io import StringIO

import pytest

from impasto.cli import plan, sweep
from impasto.cli.engine_flags import engine_settings
from impasto.cli.main import parse
from impasto.config.build import build_config
from impasto.config.engine import EngineConfig

COMMANDS = ["serve", "generate", "batch", "check", "plan", "models", "bench", "bench sweep"]


@cache
def page(command):
    with redirect_stdout(StringIO()) as shown, pytest.raises(SystemExit):
        parse([*command.split(), "--help"])
    return shown.getvalue()


def flags_under(title, command):
    return re.findall(r"^  (-[\w-]+)", page(command).partition(f"\n{title}")[2].partition("\n\n")[0], re.MULTILINE)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_a_page_opens_with_examples_that_parse(command):
    opening = page(command).partition("\n  -")[0]
    examples = re.findall(rf"^  impasto ({command}.*)", opening, re.MULTILINE)
    assert examples
    for example in examples:
        args = parse(shlex.split(example))
        if hasattr(args, "enforce_eager"):
            build_config(**engine_settings(args))
        if args.command == "plan":
            plan._demand(args)
        if args.command == "bench sweep":
            assert len(sweep._grid(args)) > 1


def test_serve_shows_a_dozen_flags_first_and_the_rest_by_group():
    common = flags_under("common flags:", "serve")
    assert re.findall(r"^  (-[\w-]+)", page("serve"), re.MULTILINE)[:13] == common
    assert (common[:2], common[-1], len(common)) == (["--host", "--port"], "-h", 13)
    assert "--enable-layerwise-offload" in flags_under("memory:", "serve")
    ungrouped = flags_under("for those who come from vLLM", "serve")[1:4]  # where a new setting would land
    assert ungrouped == ["--omni", "--strict-settings", "--sequence-parallel-size"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_on_its_page_in_plain_words(command, monkeypatch):
    parsers = []
    monkeypatch.setattr("impasto.cli.words.refuse_abbreviations", lambda parser, _: parsers.append(parser))
    shown = page.__wrapped__(command)
    words = set(re.findall(r"-[\w-]+", shown))
    for action in parsers[0]._actions:
        assert action.help and not action.help.startswith("(default"), action.dest
        assert {flag for flag in action.option_strings if not flag.startswith("--no-")} <= words
    assert not re.search(r"front\s+process|\bteams?\b|(?<!-)\bstock\b", shown)
    assert "family" not in shown or "A family is" in shown


def test_every_described_setting_is_a_flag():
    described = {name for name, info in EngineConfig.model_fields.items() if info.description}
    assert described <= engine_settings(parse(["serve"])).keys()
