"""rank the layouts of a model on some GPUs, without its weights"""

import argparse
import logging
import shlex
from typing import Any

from impasto.config.build import build_config
from impasto.config.engine import PATH_SETTINGS
from impasto.errors import ConfigError
from impasto.logs import configure_logging, level_from_environment

_REQUEST = {
    "num_frames": ["--frames"],
    "num_inference_steps": ["--steps"],
    "guidance_scale": [],
    "true_cfg_scale": ["--cfg-scale"],
    "negative_prompt": [],
}
_ENGINE = (
    "revision",
    "dtype",
    "gpu_memory_utilization",
    "model_card",
    "controlnet",
    *PATH_SETTINGS,
    "transformer_path",
    "vae_path",
    "encoder_devices",
    "decoder_devices",
)
_SHORT = dict(
    num_replicas="replicas",
    cfg_parallel_size="CFG",
    ulysses_degree="Ulysses",
    ring_degree="Ring",
    tensor_parallel_size="TP",
    text_encoder_tp_size="text TP",
    use_hsdp="HSDP",
    elastic="elastic",
    enable_expert_parallel="experts",
    quantization="quantization",
    enable_cpu_offload="offload",
    enable_layerwise_offload="layer offload",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, a folder or a file")
    add("--gpus", "--num-gpus", default="1", metavar="N", help="how many devices (default: 1)")
    add("--gpu", metavar="NAME", help="such as h100, a100, l40s, 4090 or cpu (default: this machine's)")
    add("--gpu-memory", type=float, metavar="GIB", help="in place of the card's")
    add("--link", type=float, metavar="GB/S", help="between two devices, one way, in place of the card's")
    add("--goal", choices=("latency", "throughput", "both"), default="both", help="both is for a load that varies")
    add("--top", type=int, default=8, metavar="N", help="layouts to list (default: 8)")
    for name in _ENGINE:
        add(f"--{name.replace('_', '-')}", help="as for serve")
    section = parser.add_argument_group("the request (each defaults to the model's choice)")
    section.add_argument("--size", metavar="WxH")
    for name, others in _REQUEST.items():
        section.add_argument(f"--{name.replace('_', '-')}", *others, metavar=name.rpartition("_")[2].upper())


def run(args: argparse.Namespace) -> None:
    from dataclasses import replace

    from impasto.catalog.model import open_model
    from impasto.costs.devices import GIB
    from impasto.plan.census import Workload
    from impasto.plan.hardware import find_device
    from impasto.plan.launch import count_model, device_count
    from impasto.plan.search import NODE, rank_layouts
    from impasto.request import parse_size

    configure_logging(level=level_from_environment(logging.INFO))
    for flag, value in {"--gpu-memory": args.gpu_memory, "--link": args.link, "--top": args.top}.items():
        if value is not None and not 0 < value < 1e6:
            raise ConfigError(f"{flag} must be a positive number below a million (got {value})")
    count = device_count("--gpus", args.gpus)
    device = find_device(args.gpu, count)
    device = replace(device, memory=args.gpu_memory * GIB) if args.gpu_memory else device
    device = replace(device, link=args.link * 1e9) if args.link else device
    own: dict[str, Any] = {name: value for name in _ENGINE if (value := getattr(args, name)) is not None}
    if count > NODE and not device.is_cpu:
        own["distributed_executor_backend"] = "ray"
    config = build_config(model=args.model, **own)
    model = open_model(config, weights=False)
    if not model.has_family:
        raise ConfigError(f"{model.family.name!r:.80} runs on one device, so its only layout is --num-replicas {count}")
    asked = {name: getattr(args, name) for name in _REQUEST} | (parse_size(args.size) if args.size else {})
    work = Workload.of(model, config, asked)
    plans = rank_layouts(count_model(model, config, device), work, device, count, args.goal, own)

    print(f"{model.family.name} on {count} x {device.name} ({device.memory / GIB:.0f} GiB): {work.describe()}")
    print(f"Goal: {args.goal}. These are predictions, not measurements.\n")
    print("GiB/device  Latency, s  Requests/min  Layout")
    for plan in plans[: args.top]:
        layout = _describe(own | plan.settings)
        print(f"{plan.memory / GIB:10.1f}  {plan.latency:10.2f}  {60 * plan.throughput:12.2f}  {layout}")
    if "quantization" in plans[0].settings:
        print("\nNothing fits as it is. Quantization changes the picture a little; offload alone does not.")
    flags = replace(plans[0], settings=own | plans[0].settings).flags
    print("\n" + shlex.join(["impasto", "serve", args.model, *flags]))


def _describe(settings: dict[str, Any]) -> str:
    """A layout in a few words, such as "replicas 7, encoder on 7"."""
    named = {_SHORT[name]: value for name, value in settings.items() if name in _SHORT}
    words = [name if value is True else f"{name} {value}" for name, value in named.items()] or ["one device"]
    for role in ("encoder", "decoder"):
        if devices := settings.get(f"{role}_devices"):
            words.append(f"{role} on {devices}")
    return ", ".join(words)
