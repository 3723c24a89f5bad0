"""make one picture with Impasto and with the diffusers library, and compare the pixels and the times"""

import argparse
import logging
import sys

from impasto.cli.engine_flags import add_engine_flags, engine_settings
from impasto.cli.interrupt import exit_on_interrupt
from impasto.cli.request_flags import add_request_flags, read_request
from impasto.config.build import build_config
from impasto.config.vae_default import with_default_bands
from impasto.logs import configure_logging, level_from_environment

USAGE = "MODEL [flags]"
EXAMPLES = {
    "The small built-in model": "impasto check demo",
    "Your own model, split over two GPUs": "impasto check ./my-model --tensor-parallel-size 2 --steps 20",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id such as Qwen/Qwen-Image, or a folder")
    parser.add_argument(
        "--prompt", default="a red circle on a white background", help="what both make (default: %(default)s)"
    )
    parser.add_argument(
        "--stock-offload",
        action="store_true",
        help="let diffusers keep weights in the host's memory, if one GPU cannot hold them",
    )
    add_request_flags(parser)
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    with exit_on_interrupt():
        from rich.console import Console

        from impasto.bench.check import check

        configure_logging(level=level_from_environment(logging.WARNING))
        config = with_default_bands(build_config(model=args.model, **engine_settings(args)))
        request = read_request(args)
    with Console(stderr=True).status("Running Impasto, and then stock diffusers"):
        found = check(config, request, args.stock_offload)
    print(f"{found.request}\n")
    print(f"Stock diffusers  {found.stock_seconds:.2f} s")
    print(f"Impasto          {found.seconds:.2f} s, {found.stock_seconds / found.seconds:.2f}x")
    print(f"Difference       mean {found.mean:.2f} levels of 255, worst {found.worst}, PSNR {found.psnr:.1f} dB")
    print(f"Another seed     mean {found.mean_between_seeds:.2f} levels")
    if not found.is_same:
        sys.exit("impasto: the pictures differ by more than rounding explains")
    print("\nThe pictures agree.")
