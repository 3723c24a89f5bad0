"""The entry point."""

import argparse
import sys

from impasto.cli.interrupt import INTERRUPTED, exit_on_interrupt
from impasto.errors import ImpastoError, nearest


def main() -> None:
    try:
        with exit_on_interrupt():
            args = _parse()
        args.run(args)
    except ImpastoError as error:
        sys.exit(f"impasto: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _parse() -> argparse.Namespace:
    from importlib.metadata import version

    from impasto.cli import bench, generate, models, serve, sweep

    parser = argparse.ArgumentParser(prog="impasto", description="Serve and run diffusion image and video models.")
    parser.add_argument("--version", action="version", version=version("impasto"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    modules = dict(serve=serve, generate=generate, models=models, bench=bench) | {"bench sweep": sweep}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_arguments(command)

    words = [_with_dashes(word) for word in sys.argv[1:]]
    if words[:2] == ["bench", "sweep"]:
        words[:2] = ["bench sweep"]
    args, unknown = parser.parse_known_args(words)
    command = commands.choices[args.command]
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        sys.exit(f"impasto: {flags[0]} is not a supported flag{nearest(flags[0], command._option_string_actions)}")
    if unknown:  # positional arguments among the flags
        args = command.parse_intermixed_args(words[1:])
    return args


def _with_dashes(word: str) -> str:
    """As in vLLM, `--max_num_seqs` is `--max-num-seqs`."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") and " " not in name else word
