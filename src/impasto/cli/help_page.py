"""Lays out a command's --help: examples, the flags that most people need, and then the rest by group."""

import argparse
import textwrap
from collections.abc import Mapping, Sequence


class Formatter(argparse.HelpFormatter):
    """Wraps no line at a flag's hyphen, and leaves indented lines whole, so that both can be searched and pasted."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        lines = []
        for line in text.splitlines():
            lines += [line] if line.startswith(" ") or not line else self._split_lines(line, width - len(indent))
        return textwrap.indent("\n".join(lines), indent)


def introduction(summary: str, examples: Mapping[str, str]) -> str:
    """The text above the flags. `examples` has each command by what it does."""
    shown = [f"  # {purpose}\n  {command}" for purpose, command in examples.items()]
    return f"{summary[0].upper()}{summary[1:]}.\n\nexamples:\n" + "\n\n".join(shown)


def section(parser: argparse.ArgumentParser, title: str) -> argparse._ArgumentGroup:
    """The group of flags with this title. The first call makes it, and so sets its place on the page."""
    existing = [group for group in parser._action_groups if group.title == title]
    return existing[0] if existing else parser.add_argument_group(title)


def put_first(parser: argparse.ArgumentParser, flags: Sequence[str]) -> None:
    """Moves these flags out of their groups, to the top of the page."""
    first = parser._optionals
    first.title = "common flags"
    actions = [parser._option_string_actions[flag] for flag in flags]
    for group in parser._action_groups:
        group._group_actions[:] = [action for action in group._group_actions if action not in actions]
    first._group_actions[:0] = actions
