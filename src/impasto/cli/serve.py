"""serve a model over HTTP, with OpenAI's routes"""

import argparse
import os
from pathlib import Path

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
    add = parser.add_argument
    add(
        "--allowed-media-domains",
        nargs="+",
        default=[],
        metavar="HOST",
        help="where input URLs may point; by default nowhere",
    )
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    store = os.environ.get("VLLM_OMNI_SERVER_STORAGE__PATH") or state / "impasto/videos"
    add("--video-store", type=Path, default=store, metavar="FOLDER", help="for video jobs and their files")
    lifetime = os.environ.get("VLLM_OMNI_SERVER_STORAGE__FILE_TTL") or 86400
    add("--video-ttl", type=float, default=lifetime, metavar="SECONDS", help="keep a finished job (default: a day)")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    from impasto.server.serve import ServerOptions, serve

    if args.model and args.model_flag not in (None, args.model):
        raise ConfigError(f"the model is given twice, as {args.model!r} and as {args.model_flag!r}")
    if not 0 < args.video_ttl < 2**40:
        raise ConfigError(f"--video-ttl must be a positive number of seconds (got {args.video_ttl})")
    configure_logging()
    config = build_config(model=args.model or args.model_flag, **engine_settings(args))
    hosts, store = (
        [host for word in args.allowed_media_domains for host in word.split(",")],
        args.video_store.expanduser(),
    )
    serve(config, ServerOptions(args.host, args.port, args.served_model_name, hosts, store, args.video_ttl))
