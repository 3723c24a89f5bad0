"""The entry point."""

import argparse
import sys

from impasto.cli.interrupt import INTERRUPTED, exit_on_interrupt
from impasto.errors import ImpastoError

EXAMPLES = {
    "A first picture, from the small built-in model": 'impasto generate "a red circle on a white background"',
    "A real model, behind OpenAI's API and a page to try it on": "impasto serve Tongyi-MAI/Z-Image-Turbo",
}


def main() -> None:
    try:
        with exit_on_interrupt():
            args = parse(sys.argv[1:])
        args.run(args)
    except ImpastoError as error:
        sys.exit(f"impasto: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def parse(words: list[str]) -> argparse.Namespace:
    from importlib.metadata import version

    from impasto.cli import batch, bench, check, generate, models, plan, serve, sweep
    from impasto.cli.help_page import Formatter, introduction
    from impasto.cli.words import complete_serve, normalise, refuse_abbreviations, refuse_unknown

    parser = argparse.ArgumentParser(
        prog="impasto",
        description=introduction("serve and run diffusion image and video models", EXAMPLES),
        epilog="`impasto COMMAND --help` has a command's own examples and flags.",
        formatter_class=Formatter,
    )
    parser.add_argument("--version", action="version", version=version("impasto"))
    commands = parser.add_subparsers(title="commands", dest="command", required=True, metavar="COMMAND")
    modules = dict(serve=serve, generate=generate, batch=batch, check=check, plan=plan, models=models, bench=bench)
    modules["bench sweep"] = sweep
    for name, module in modules.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            usage=f"%(prog)s {module.USAGE}",
            description=introduction(str(module.__doc__), module.EXAMPLES),
            formatter_class=Formatter,
            allow_abbrev=False,
        )
        command.set_defaults(run=module.run, command=name)
        module.add_arguments(command)

    words = normalise(words)
    if words[:2] == ["bench", "sweep"]:
        words[:2] = ["bench sweep"]
    if words and words[0] in commands.choices:
        refuse_abbreviations(commands.choices[words[0]], words[1:])
    args, unknown = parser.parse_known_args(words)
    command = commands.choices[args.command]
    refuse_unknown(command, unknown)
    if unknown:  # positional arguments among the flags
        args = command.parse_intermixed_args(words[1:])
    return complete_serve(command, args, words[1:]) if args.command == "serve" else args
