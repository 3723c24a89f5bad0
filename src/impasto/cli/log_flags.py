"""Flags for the server's log and spans."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from impasto import logs
from impasto.cli.engine_flags import LOGS_GROUP
from impasto.cli.help_page import section

if TYPE_CHECKING:
    from impasto.config.engine import EngineConfig


def add_log_flags(parser: argparse.ArgumentParser) -> None:
    add = section(parser, LOGS_GROUP).add_argument
    switch = argparse.BooleanOptionalAction
    add(
        "--log-level",
        type=str.lower,
        choices=logs.LEVELS,
        help=f"the least severe lines to show (default: {logs.LEVEL_VARIABLE}, or info)",
    )
    add(
        "--log-format",
        type=str.lower,
        choices=logs.FORMATS,
        help=f"plain lines, or one JSON object a line (default: {logs.FORMAT_VARIABLE}, or text)",
    )
    add("--log-file", type=Path, metavar="FILE", help="also append the log to this file")
    add(
        "--uvicorn-log-level",
        type=str.lower,
        choices=("trace", *logs.LEVELS),
        help="the same for the HTTP server's own log; info has a line for each answer (default: warning)",
    )
    add("--disable-uvicorn-access-log", action=switch, help="log no line for each answer, at any level")
    add(
        "--disable-access-log-for-endpoints",
        metavar="PATHS",
        help="log no line for answers on these paths, such as /health,/metrics",
    )
    add("--disable-log-stats", action=switch, help="leave vLLM-Omni's statistics out of /metrics")
    add("--enable-request-id-headers", action=switch, help="changes nothing: every answer has X-Request-Id")
    add("--otlp-traces-endpoint", metavar="URL", help="send OpenTelemetry spans to this collector")


def start_logging(args: argparse.Namespace) -> None:
    logs.configure_logging(args.log_file, _level(args), log_format(args))


def log_format(args: argparse.Namespace) -> str:
    return args.log_format or logs.format_from_environment()


def with_worker_logging(config: "EngineConfig", args: argparse.Namespace) -> "EngineConfig":
    """The settings, with variables that make the workers log as the server does. A stage file's own beat them."""
    variables = {logs.LEVEL_VARIABLE: logging.getLevelName(_level(args)), logs.FORMAT_VARIABLE: log_format(args)}
    if args.log_file and config.distributed_executor_backend != "ray":  # the file is on this machine
        variables[logs.FILE_VARIABLE] = str(args.log_file.expanduser().absolute())
    return config.model_copy(update={"env": variables | config.env})


def _level(args: argparse.Namespace) -> int:
    return logs.level_named(args.log_level) if args.log_level else logs.level_from_environment(logging.INFO)
