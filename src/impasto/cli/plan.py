"""predict how best to spread a model over some GPUs, or how many GPUs a rate of requests needs"""

import argparse
import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from impasto.cli.engine_flags import MODEL_HELP
from impasto.cli.request_flags import add_picture_flags
from impasto.cli.setting_flags import flag_for, setting_options
from impasto.config.build import build_config
from impasto.config.engine import PATH_SETTINGS, EngineConfig
from impasto.errors import ConfigError
from impasto.logs import configure_logging, level_from_environment
from impasto.plan.ranking import GOALS

if TYPE_CHECKING:
    from impasto.costs.devices import Device
    from impasto.plan.capacity import Demand

USAGE = "MODEL [flags]"
EXAMPLES = {
    "The quickest single picture on eight H100s": "impasto plan Qwen/Qwen-Image --gpus 8 --gpu h100 --goal latency",
    "How many H100s answer 30 requests a minute, each within 20 seconds": (
        "impasto plan Qwen/Qwen-Image --gpu h100 --rate 30/min --deadline 20"
    ),
}

_REQUEST = ("num_frames", "num_inference_steps", "guidance_scale", "true_cfg_scale", "negative_prompt")
_ENGINE = (
    *("revision", "dtype", "gpu_memory_utilization", "model_card", "controlnet", *PATH_SETTINGS),
    *("transformer_path", "vae_path", "encoder_devices", "decoder_devices"),
)
_SECONDS_IN = {"s": 1, "min": 60, "h": 3600}
_LEGEND = """\
the words of a layout:
  replicas N     N copies of the model, each on its own devices
  CFG N          N devices each run one guidance branch of a step
  Ulysses N      N devices share a picture's tokens, and swap them to attend
  Ring N         N devices share the tokens, and pass keys and values round
  TP N           tensor parallel: each weight matrix is split over N devices
  text TP N      the same for the text encoder
  HSDP           each device stores part of the weights, and borrows the rest
  experts        each device holds some of a mixture's experts
  elastic        idle replicas join to speed up one request
  offload        a model waits in the host's memory while another runs
  layer offload  the weights come from the host's memory block by block
  quantization   8-bit weights, which change the picture a little
  encoder on     a pool: the devices with these ids only encode prompts
  decoder on     a pool: the devices with these ids only decode pictures
  Ray            the devices are on several machines"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It reads the model's configs, downloads no weights, and needs no GPU.\n\n" + _LEGEND
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--top", type=int, default=8, metavar="N", help="how many layouts to list (default: 8)")

    add = parser.add_argument_group("the best layout for so many GPUs").add_argument
    add("--gpus", "--num-gpus", metavar="N", help="how many there are (default: 1)")
    add(
        "--goal",
        choices=GOALS,
        help="the quickest single request, the most requests a minute, or both, for a load that varies (default: both)",
    )
    add = parser.add_argument_group("or the fewest GPUs for a load").add_argument
    add("--rate", help="requests that arrive on average, as 2/s, 30/min or 500/h; a bare number is a second")
    add("--deadline", type=float, metavar="SECONDS", help="within which 95%% of them must be answered, queue included")

    add = parser.add_argument_group("the card").add_argument
    add("--gpu", metavar="NAME", help="such as h100, a100, l40s, 4090 or cpu (default: this machine's)")
    add("--gpu-memory", type=float, metavar="GIB", help="its memory, in place of the data sheet's")
    add("--link", type=float, metavar="GB/S", help="its rate to another card, one way, in place of the data sheet's")

    add_picture_flags(parser, _REQUEST, num_frames=["--frames"])
    add = parser.add_argument_group("as for `impasto serve`").add_argument
    for name in _ENGINE:
        if info := EngineConfig.model_fields.get(name):
            options = setting_options(name, info)
            add(flag_for(name), metavar=options["metavar"], help=options["help"])
        else:
            add(flag_for(name), metavar="PATH", help=f"the same as --component-paths.{name.removesuffix('_path')}")


def run(args: argparse.Namespace) -> None:
    from impasto.catalog.model import open_model
    from impasto.cli.plan_commands import Commands
    from impasto.cli.plan_report import Report
    from impasto.plan.alternatives import rank_with_alternatives
    from impasto.plan.capacity import find_capacity
    from impasto.plan.census import Workload
    from impasto.plan.launch import count_model, device_count
    from impasto.plan.search import Search
    from impasto.request import parse_size

    configure_logging(level=level_from_environment(logging.INFO))
    positive = {"--gpu-memory": args.gpu_memory, "--link": args.link, "--top": args.top, "--deadline": args.deadline}
    for flag, value in positive.items():
        if value is not None and not 0 < value < 1e6:
            raise ConfigError(f"{flag} must be a positive number below a million (got {value})")
    demand = _demand(args)
    count = 1 if args.gpus is None else device_count("--gpus", args.gpus)
    device = _device(args, count)
    own: dict[str, Any] = {name: value for name in _ENGINE if (value := getattr(args, name)) is not None}
    config = build_config(model=args.model, **own)
    model = open_model(config, weights=False)
    if not model.has_family:
        raise ConfigError(
            f"{model.family.name!r:.80} runs as a plain diffusers pipeline, whose times the planner cannot predict."
            f" Its only layout is --num-replicas {'N' if demand else count}; `impasto bench sweep` measures that"
        )
    asked = {name: getattr(args, name) for name in _REQUEST} | parse_size(args.size)
    work = Workload.of(model, config, asked)
    census = count_model(model, config, device)
    report = Report(model.family.name, work, device, own, Commands(args.model, own, model, config, work, asked))
    if demand:
        print(report.of_capacity(find_capacity(Search(census, work, device, own), demand), demand, args.top))
    else:
        goal = args.goal or "both"
        ranking = rank_with_alternatives(census, work, device, count, goal, own)
        print(report.of_ranking(ranking, count, goal, args.top))


def _device(args: argparse.Namespace, count: int) -> "Device":
    from impasto.costs.devices import GIB
    from impasto.plan.hardware import find_device

    device = find_device(args.gpu, count)
    device = replace(device, memory=args.gpu_memory * GIB) if args.gpu_memory else device
    return replace(device, link=args.link * 1e9) if args.link else device


def _demand(args: argparse.Namespace) -> "Demand | None":
    """What --rate and --deadline ask for, if they are given."""
    from impasto.plan.capacity import Demand

    if args.rate is None and args.deadline is None:
        return None
    if args.rate is None or args.deadline is None:
        raise ConfigError("--rate and --deadline go together, as in --rate 30/min --deadline 20")
    for name in ("gpus", "goal", "encoder_devices", "decoder_devices"):
        if getattr(args, name) is not None:
            raise ConfigError(f"{flag_for(name)} cannot apply with --rate, which finds the devices and their layout")
    return Demand(_per_second(args.rate), args.deadline)


def _per_second(text: str) -> float:
    number, slash, unit = text.partition("/")
    try:
        rate = float(number) / _SECONDS_IN[unit.strip() if slash else "s"]
    except (ValueError, KeyError):
        raise ConfigError(
            f"--rate must be a number of requests such as 2/s, 30/min or 500/h (got {text!r:.60})"
        ) from None
    if not 1e-6 <= rate <= 1e6:
        raise ConfigError(f"--rate must be positive, from a millionth to a million a second (got {text!r:.60})")
    return rate
