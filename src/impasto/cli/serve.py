"""serve a model over HTTP, with OpenAI's routes"""

import argparse
import logging
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from impasto.cli.delivery_flags import add_delivery_flags, read_delivery
from impasto.cli.engine_flags import FAULTS_GROUP, MODEL_GROUP, REPLICAS_GROUP, add_engine_flags, engine_settings
from impasto.cli.help_page import put_first, section
from impasto.cli.http_flags import ACCESS_GROUP, HTTP_GROUP, RESULTS_GROUP, add_http_flags, http_options
from impasto.cli.interrupt import exit_on_interrupt
from impasto.cli.log_flags import add_log_flags, log_format, start_logging, with_worker_logging
from impasto.cli.model_flags import add_model_flags, given_model
from impasto.errors import ConfigError, ImpastoError

if TYPE_CHECKING:
    from impasto.config.engine import EngineConfig
    from impasto.server.fleet.fleet import FleetOptions
    from impasto.server.outbound.destinations import DestinationOptions

logger = logging.getLogger(__name__)

USAGE = "[MODEL] [flags]"
EXAMPLES = {
    "The small built-in model; try it at http://127.0.0.1:8000": "impasto serve",
    "A model from Hugging Face, open to other machines that have the key": (
        'impasto serve Tongyi-MAI/Z-Image-Turbo --host 0.0.0.0 --api-key "$KEY"'
    ),
    "A folder of your own, with a LoRA merged in": "impasto serve ./my-model --lora-path ink.safetensors",
    "A model that is too large for the GPU": "impasto serve Qwen/Qwen-Image --enable-cpu-offload --quantization int8",
    "Four GPUs, in the layout that is predicted to be best": "impasto serve Qwen/Qwen-Image --num-gpus 4",
}
_COMMON = (
    *("--host", "--port", "--api-key", "--served-model-name", "--num-gpus", "--num-replicas"),
    *("--transformer-weights-path", "--lora-path", "--quantization", "--enable-cpu-offload", "--enforce-eager"),
    "--config",
)
_TURN_SECONDS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_http_server_flags(parser)
    _add_access_flags(parser)
    _add_result_flags(parser)
    add_delivery_flags(parser, embeds_settings=False)
    add_model_flags(parser)
    add_engine_flags(parser)
    _add_flags_beside_the_engines(parser)
    add_http_flags(parser)
    add_log_flags(parser)
    put_first(parser, _COMMON)


def _add_http_server_flags(parser: argparse.ArgumentParser) -> None:
    add = section(parser, HTTP_GROUP).add_argument
    add("--config", metavar="FILE", help="a YAML file of flags and their values; the command line beats it")
    add("--host", default="127.0.0.1", help="the address to listen on; 0.0.0.0 is all (default: %(default)s)")
    add("--port", type=int, default=8000, help="the port to listen on; 0 takes a free one (default: %(default)s)")
    add(
        "--served-model-name",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="what clients call the model (default: MODEL)",
    )


def _add_access_flags(parser: argparse.ArgumentParser) -> None:
    add = section(parser, ACCESS_GROUP).add_argument
    add(
        "--api-key",
        action="extend",
        nargs="+",
        metavar="KEY",
        help="a key that clients must send; repeat for more (default: IMPASTO_API_KEY, or else the server is open)",
    )
    add(
        "--keys-file",
        type=_path,
        metavar="FILE",
        help="customers' names, keys and limits, in YAML; it may change while serving",
    )
    add(
        "--allowed-media-domains",
        action="extend",
        nargs="+",
        default=[],
        metavar="HOST",
        help="hosts from which a request's input URLs may be fetched; by default none",
    )


def _add_result_flags(parser: argparse.ArgumentParser) -> None:
    add = section(parser, RESULTS_GROUP).add_argument
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    add(
        "--video-store",
        type=Path,
        default=os.environ.get("VLLM_OMNI_SERVER_STORAGE__PATH") or state / "impasto/videos",
        metavar="FOLDER",
        help="where video jobs and their files are kept (default: %(default)s)",
    )
    add(
        "--video-ttl",
        type=float,
        default=os.environ.get("VLLM_OMNI_SERVER_STORAGE__FILE_TTL") or 86400,
        metavar="SECONDS",
        help="how long a finished video job is kept (default: %(default)s)",
    )
    add("--output-store", metavar="URL", help="s3://BUCKET/PREFIX or a folder, for pictures behind URLs and for clips")
    spool = state / "impasto/spool"
    add("--output-spool", type=Path, default=spool, metavar="FOLDER", help="where pictures wait for --output-store")
    add("--output-spool-size", metavar="SIZE", help="with this much waiting, no more URLs are given (default: 10GiB)")
    add(
        "--webhook-url",
        action="extend",
        nargs="+",
        default=[],
        metavar="URL",
        help="an address that is told when each video job ends; repeat for more",
    )
    add("--webhook-secret", metavar="SECRET", help="whsec_..., which signs those events (or IMPASTO_WEBHOOK_SECRET)")


def _add_flags_beside_the_engines(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that only a server has, to the groups of the engine's."""
    add = section(parser, MODEL_GROUP).add_argument
    add("--seed", type=int, help="makes the seeds that are drawn for requests the same in every run")
    add(
        "--models-file",
        type=_path,
        metavar="FILE",
        help="several models and their settings, in YAML, in place of MODEL",
    )
    add(
        "--model-turn-seconds",
        type=float,
        metavar="SECONDS",
        help=f"how long a busy model of --models-file keeps devices for which another waits (default: {_TURN_SECONDS})",
    )
    add = section(parser, REPLICAS_GROUP).add_argument
    add("--num-gpus", metavar="N", help="use this many GPUs, spreading the model over them as `impasto plan` would")
    add("--gpu", metavar="NAME", help="the card that --num-gpus plans for, such as h100 (default: this machine's)")
    add = section(parser, FAULTS_GROUP).add_argument
    add(
        "--client-timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="drop an upload or a download that stalls for this long (default: %(default)s)",
    )
    add(
        "--shutdown-timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="how long open requests may still run after SIGTERM (default: %(default)s)",
    )


@exit_on_interrupt()  # until the server takes the signals over
def run(args: argparse.Namespace) -> None:
    start_logging(args)  # before the libraries are imported, some of which keep the stream that they find
    try:
        _serve(args)
    except ImpastoError as error:
        if log_format(args) == "text":
            raise
        logger.critical("%s", error)
        sys.exit(1)


def _serve(args: argparse.Namespace) -> None:
    began = time.monotonic()
    from impasto.plan.launch import planned_config
    from impasto.server.serve import ServerOptions, serve

    model = given_model(args)
    for flag, seconds in {"--video-ttl": args.video_ttl, "--client-timeout": args.client_timeout}.items():
        if not 0 < seconds < 2**40:
            raise ConfigError(f"{flag} must be a positive number of seconds (got {seconds})")
    if not args.shutdown_timeout >= 0:
        raise ConfigError(f"--shutdown-timeout must be zero or more seconds (got {args.shutdown_timeout})")
    options = ServerOptions(
        host=args.host,
        port=args.port,
        names=args.served_model_name,
        allowed_hosts=[host for word in args.allowed_media_domains for host in word.split(",")],
        video_store=args.video_store.expanduser(),
        video_ttl=args.video_ttl,
        api_keys=_api_keys(args.api_key),
        client_timeout=args.client_timeout,
        shutdown_timeout=args.shutdown_timeout,
        http=http_options(args),
        uvicorn_log_level=args.uvicorn_log_level,
        has_access_log=not args.disable_uvicorn_access_log,
        unlogged_paths=(args.disable_access_log_for_endpoints or "").replace(",", " ").split(),
        has_stats=not args.disable_log_stats,
        traces_endpoint=args.otlp_traces_endpoint,
        began=began,
        destinations=_destinations(args),
        delivery=read_delivery(args, records_paths=False),
        keys_file=args.keys_file,
    )
    if args.models_file:
        return serve(_fleet(args), options)
    if args.model_turn_seconds is not None:
        raise ConfigError("--model-turn-seconds needs --models-file")
    settings = engine_settings(args) | {"model": model, "seed": args.seed}
    config = planned_config(args.num_gpus, args.gpu, **settings)
    serve(with_worker_logging(config, args), options)


def _path(word: str) -> Path:
    if not word.strip():  # as from a variable that is not set
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(word)


def _fleet(args: argparse.Namespace) -> "FleetOptions":
    from impasto.config.build import gather_settings
    from impasto.config.upstream import overlay
    from impasto.plan.launch import planned_config
    from impasto.server.fleet.fleet import FleetOptions
    from impasto.server.fleet.models_file import read_models

    of_one_model = {"MODEL": given_model(args), "--served-model-name": args.served_model_name}
    for name, value in (of_one_model | {"--num-gpus": args.num_gpus, "--gpu": args.gpu}).items():
        if value is not None:
            raise ConfigError(f"{name} cannot stand beside --models-file, which names each model and its devices")
    turn_seconds = _TURN_SECONDS if args.model_turn_seconds is None else args.model_turn_seconds
    if not 0 <= turn_seconds < 2**40:
        raise ConfigError(f"--model-turn-seconds must be zero or more seconds (got {turn_seconds})")
    common = gather_settings(engine_settings(args) | {"seed": args.seed})

    def configure(own: dict[str, Any]) -> "EngineConfig":
        inherited = {name: value for name, value in common.items() if own.get(name, value) is not None}
        return with_worker_logging(planned_config(**overlay(inherited, own)), args)

    return FleetOptions(read_models(args.models_file), configure, turn_seconds)


def _destinations(args: argparse.Namespace) -> "DestinationOptions":
    from impasto.server.outbound.destinations import SPOOL_BYTES, DestinationOptions

    size = args.output_spool_size
    if size is not None and args.output_store is None:
        raise ConfigError("--output-spool-size needs --output-store")
    try:
        spool_bytes = SPOOL_BYTES if size is None else TypeAdapter(ByteSize).validate_python(size)
    except ValidationError:
        spool_bytes = 0
    if spool_bytes <= 0:
        raise ConfigError(f"--output-spool-size must be a positive size, such as 10GiB (got {size!r:.60})")
    secret = args.webhook_secret
    if secret is None and args.webhook_url:
        secret = os.environ.get("IMPASTO_WEBHOOK_SECRET")
    return DestinationOptions(args.output_store, args.output_spool, spool_bytes, args.webhook_url, secret)


def _api_keys(flags: list[str] | None) -> list[str]:
    """The keys of the flags, or else of the environment.

    An empty one is an error: it is usually a secret that failed to arrive, and would leave the server open.
    """
    in_environment = [os.environ[name] for name in ("IMPASTO_API_KEY", "VLLM_API_KEY") if name in os.environ]
    keys = [key.strip() for key in flags or in_environment[:1]]
    if not all(keys):
        raise ConfigError("an API key is empty (--api-key, IMPASTO_API_KEY or VLLM_API_KEY)")
    return keys
