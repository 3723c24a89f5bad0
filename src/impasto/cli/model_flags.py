"""The model of a command that takes it as vLLM does: as the first word, or after --model."""

import argparse

from impasto.cli.engine_flags import MODEL_GROUP, MODEL_HELP
from impasto.cli.help_page import section
from impasto.errors import ConfigError


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP} (default: demo, a small built-in one)")
    section(parser, MODEL_GROUP).add_argument("--model", dest="model_flag", metavar="MODEL", help="the same as MODEL")


def given_model(args: argparse.Namespace) -> str | None:
    if args.model and args.model_flag not in (None, args.model):
        raise ConfigError(f"the model is given twice, as {args.model!r} and as {args.model_flag!r}")
    model: str | None = args.model or args.model_flag
    return model
