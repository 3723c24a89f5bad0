"""serve a model over HTTP, with OpenAI's routes"""

import argparse

from impasto.cli.engine_flags import add_engine_flags, engine_settings
from impasto.config.engine import build_config
from impasto.errors import ConfigError
from impasto.logs import configure_logging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub id or a folder (default: demo)")
    parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)
    parser.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument("--served-model-name", nargs="+", metavar="NAME", help="what clients call the model")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    from impasto.server.serve import serve

    if args.model and args.model_flag not in (None, args.model):
        raise ConfigError(f"the model is given twice, as {args.model!r} and as {args.model_flag!r}")
    configure_logging()
    config = build_config(model=args.model or args.model_flag, **engine_settings(args))
    serve(config, args.host, args.port, args.served_model_name)
