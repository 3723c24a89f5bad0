"""The flags that the three examples share, and their way to `Omni`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from impasto import DiffusionParallelConfig, ImpastoError, Omni, OmniDiffusionSamplingParams, OmniRequestOutput

DEGREES = ("ulysses-degree", "ring-degree", "cfg-parallel-size", "tensor-parallel-size", "vae-patch-parallel-size")
LAYOUT_NUMBERS = (*DEGREES, "hsdp-shard-size", "hsdp-replicate-size")
LAYOUT_SWITCHES = ("use-hsdp", "enable-expert-parallel")
ENGINE_TEXTS = ("model", "dtype", "quantization", "cache-backend")
ENGINE_SWITCHES = (
    "enforce-eager",
    "vae-use-slicing",
    "vae-use-tiling",
    "enable-cpu-offload",
    "enable-layerwise-offload",
)
SAMPLING_NUMBERS = ("seed", "width", "height", "num-inference-steps")


def make_parser(description: str | None, model: str, output: str) -> argparse.ArgumentParser:
    """An omitted flag stays None, which leaves the choice to the model."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--negative-prompt")
    parser.add_argument("--output", type=Path, default=output)
    parser.add_argument("--cfg-scale", type=float, help="true classifier-free guidance, with a negative prompt")
    parser.add_argument("--guidance-scale", type=float)
    for name in (*SAMPLING_NUMBERS, *LAYOUT_NUMBERS):
        parser.add_argument(f"--{name}", type=int)
    for name in ENGINE_TEXTS:
        parser.add_argument(f"--{name}")
    for name in (*LAYOUT_SWITCHES, *ENGINE_SWITCHES):
        parser.add_argument(f"--{name}", action="store_true")
    parser.set_defaults(model=model)
    return parser


def generate(args: argparse.Namespace, images: list[Path] | None = None, **settings: Any) -> OmniRequestOutput:
    def chosen(*flags: str) -> dict[str, Any]:
        return {name: getattr(args, name) for name in (flag.replace("-", "_") for flag in flags)}

    prompt = {"prompt": args.prompt, "negative_prompt": args.negative_prompt, "multi_modal_data": {"image": images}}
    params = OmniDiffusionSamplingParams(
        true_cfg_scale=args.cfg_scale, guidance_scale=args.guidance_scale, **chosen(*SAMPLING_NUMBERS), **settings
    )
    try:
        if missing := [path for path in images or [] if not path.is_file()]:  # before the model loads
            sys.exit(f"there is no file {missing[0]}")
        args.output.parent.mkdir(parents=True, exist_ok=True)
        layout = DiffusionParallelConfig(**chosen(*LAYOUT_NUMBERS, *LAYOUT_SWITCHES))
        with Omni(parallel_config=layout, **chosen(*ENGINE_TEXTS, *ENGINE_SWITCHES)) as omni:
            return omni.generate(prompt, params)[0]
    except (ImpastoError, OSError, ValueError) as error:
        sys.exit(str(error))


def save_pictures(pictures: list[Any], target: Path) -> None:
    for index, picture in enumerate(pictures):
        path = target if len(pictures) == 1 else target.with_stem(f"{target.stem}_{index}")
        picture.save(path)
        print(f"Saved {path}")
