"""turn a file of prompts into a folder of files; run it again, and it makes only what is missing"""

import argparse
import logging
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from impasto.cli.delivery_flags import add_delivery_flags, read_delivery
from impasto.cli.engine_flags import MODEL_HELP, add_engine_flags, engine_settings
from impasto.cli.interrupt import exit_on_interrupt
from impasto.cli.request_flags import add_request_flags, read_request
from impasto.config.build import build_config, gather_settings
from impasto.config.vae_default import with_default_bands
from impasto.errors import ConfigError
from impasto.logs import configure_logging, level_from_environment

if TYPE_CHECKING:
    from impasto.batch.maker import Maker
    from impasto.batch.report import Report
    from impasto.batch.rows import Defaults

USAGE = "MODEL FILE -o DIR [flags]"
EXAMPLES = {
    "A picture for each line; flags such as --steps apply to the rows that do not give their own": (
        "impasto batch demo prompts.txt -o out --steps 8"
    ),
    "On a server that is already running": "impasto batch demo prompts.csv -o out --server http://127.0.0.1:8000",
}
_RETRY_FOR = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}; with --server, the served name")
    parser.add_argument("file", type=Path, metavar="FILE", help="CSV, JSON lines, or one prompt a line")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for the results; made if it is missing",
    )
    add = parser.add_argument_group("the batch").add_argument
    add("--format", choices=["csv", "jsonl", "text"], help="the format of FILE (default: by its suffix)")
    add(
        "--encoding",
        type=_encoding,
        default="utf-8",
        help="the encoding of FILE, such as cp1252 or utf-16 (default: utf-8)",
    )
    add(
        "--ignore-column",
        action="append",
        default=[],
        metavar="NAME",
        help="a column of FILE to leave unread; repeat for more",
    )
    add("--overwrite", action="store_true", help="replace files in DIR that this batch did not write")
    add(
        "--concurrency",
        type=int,
        metavar="ROWS",
        help="most rows under way at once (default: enough to keep every device busy)",
    )
    add("--server", metavar="URL", help="use a running server, and load no model")
    add("--api-key", metavar="KEY", help="the server's key (default: IMPASTO_API_KEY, or else OPENAI_API_KEY)")
    add(
        "--retry-for",
        type=float,
        metavar="SECONDS",
        help=f"how long to wait for a server that is away (default: {_RETRY_FOR})",
    )
    add_request_flags(parser)
    parser.add_argument(
        "-n", type=int, metavar="COUNT", help="files for each row, numbered from 0, each with the next seed"
    )
    before = len(parser._actions)
    add_delivery_flags(parser, embeds_settings=True)
    add_engine_flags(parser)
    # With no default, --embed-settings shows whether it was given.
    parser.set_defaults(embed_settings=None, local_flags=parser._actions[before:])


def run(args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        with exit_on_interrupt():
            from impasto.batch.folder import open_folder
            from impasto.batch.readers import read_records
            from impasto.batch.report import Report
            from impasto.batch.run import Run

            configure_logging(level=level_from_environment(logging.WARNING))
            _check_flags(args)
            defaults = _defaults(args)
            records = read_records(args.file, args.format, args.encoding, args.ignore_column)
            first = list(islice(records, 1))  # so that a file that cannot be read shows before any download
            if not first:
                raise ConfigError(f"{str(args.file)!r} has no rows")
            report = Report()
            if args.server is None:
                maker, defaults = _local(args, defaults)
            else:
                maker = _remote(args, report)
            folder = stack.enter_context(open_folder(args.output, args.overwrite))
            batch = Run(args.file, defaults, maker, folder, report)
            batch.plan(chain(first, records))
        try:
            batch.make_missing()
        finally:
            tally = batch.tally()
            print(tally)
    if tally.failed:
        sys.exit(1)


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding") from None
    return name


def _check_flags(args: argparse.Namespace) -> None:
    if args.concurrency is not None and args.concurrency < 1:
        raise ConfigError("--concurrency must be at least 1")
    if args.retry_for is not None and not args.retry_for >= 0:
        raise ConfigError("--retry-for must be at least 0")
    if args.server is None:
        if args.api_key is not None or args.retry_for is not None:
            raise ConfigError(f"{'--retry-for' if args.api_key is None else '--api-key'} needs --server")
        return
    given = [action.option_strings[0] for action in args.local_flags if getattr(args, action.dest) != action.default]
    if given:
        raise ConfigError(f"{', '.join(given)} cannot apply with --server: that is set when the server is started")


def _defaults(args: argparse.Namespace) -> "Defaults":
    """The request that the flags describe, with its inputs as paths. Reading it refuses a bad flag or input once."""
    from impasto.batch.rows import INPUTS, Defaults

    request = read_request(argparse.Namespace(**vars(args), prompt=""))
    given = {kind: paths for kind in INPUTS if (paths := getattr(args, kind))}
    inputs = {kind: paths if isinstance(paths, list) else [paths] for kind, paths in given.items()}
    return Defaults(request.settings, inputs, request.seed, args.n)


def _local(args: argparse.Namespace, defaults: "Defaults") -> tuple["Maker", "Defaults"]:
    """The maker, and the defaults with the engine's own seed and count, which a row would otherwise beat."""
    from impasto.batch.local import LocalMaker

    # Which rows would share a step depends on timing, and changes the rounding, so a second run would differ.
    settings = {"max_num_seqs": 1} | gather_settings(engine_settings(args) | {"model": args.model})
    config = with_default_bands(build_config(**settings))
    args.embed_settings = args.embed_settings is not False
    maker = LocalMaker(config, read_delivery(args, records_paths=True), args.file.parent, args.concurrency)
    engines = config.default_sampling_params
    seed = engines.get("seed") if defaults.seed is None else defaults.seed
    count = engines.get("num_outputs_per_prompt") if defaults.count is None else defaults.count
    return maker, replace(defaults, seed=seed, count=count)


def _remote(args: argparse.Namespace, report: "Report") -> "Maker":
    import asyncio

    from impasto.batch.remote import RemoteMaker

    key = args.api_key or os.environ.get("IMPASTO_API_KEY") or os.environ.get("OPENAI_API_KEY")
    retry_for = _RETRY_FOR if args.retry_for is None else args.retry_for
    maker = RemoteMaker(args.server, args.model, key, retry_for, report.say)
    asyncio.run(maker.connect(args.concurrency))
    return maker
