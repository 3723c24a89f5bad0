"""Flags for one request, beside a command's `model` and `prompt`."""

import argparse
import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from impasto.cli.words import names_a_model
from impasto.errors import ConfigError

if TYPE_CHECKING:
    from impasto.request import Request

_SETTINGS = {
    "negative_prompt": [],
    "width": [],
    "height": [],
    "num_inference_steps": ["--steps"],
    "guidance_scale": [],
    "true_cfg_scale": ["--cfg-scale"],
    "num_frames": [],
    "fps": [],
    "strength": [],
    "sample_solver": ["--sampler"],
    "sigmas": [],
    "timesteps": [],
    "controlnet_conditioning_scale": ["--control-scale"],
    "control_guidance_start": [],
    "control_guidance_end": [],
    "conditioning_scale": [],
    "frame_indices": [],
}


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="an input picture; repeat for more"
    )
    parser.add_argument("--audio", action="append", default=[], metavar="FILE", help="a voice; repeat for more")
    parser.add_argument("--mask", metavar="FILE", help="transparent, or else white, where the first image may change")
    parser.add_argument(
        "--video",
        action="append",
        default=[],
        metavar="FILE",
        help="a clip to start from, as far as --strength says; or a reference, which may be repeated",
    )
    parser.add_argument("--mask-video", metavar="FILE", help="a clip that is white where the --video may change")
    parser.add_argument("--control-image", metavar="FILE", help="edges, depth or a pose, for the --controlnet")
    parser.add_argument(
        "--lora",
        action="append",
        type=_adapter,
        metavar="NAME[:SCALE]",
        help="an adapter for this request; repeat for more",
    )
    section = parser.add_argument_group("the picture (each defaults to the model's choice)")
    section.add_argument("--size", metavar="WxH")
    for name, others in _SETTINGS.items():
        section.add_argument(f"--{name.replace('_', '-')}", *others, metavar=name.rpartition("_")[2].upper())
    section.add_argument("--seed", type=int)
    section.add_argument("--extra-params", type=_json_object, metavar="JSON", help="more of the model's settings")


def read_request(args: argparse.Namespace) -> "Request":
    from impasto.media.input_videos import read_video
    from impasto.media.pictures import read_mask, read_picture
    from impasto.media.sounds import read_voice
    from impasto.request import Request, merge_settings, parse_size

    if args.model is None and names_a_model(args.prompt):
        raise ConfigError(f"{args.prompt!r} is a model, so the prompt is missing: impasto {args.command} MODEL PROMPT")
    settings = merge_settings(
        {name: getattr(args, name) for name in _SETTINGS}, parse_size(args.size), {"lora": args.lora}, args.extra_params
    )
    pictures = [read_picture(path, path) for path in args.image]
    mask = args.mask and read_mask(args.mask, args.mask)
    voices = [read_voice(path, path) for path in args.audio]
    control = args.control_image and read_picture(args.control_image, args.control_image)
    videos = [read_video(path, path) for path in args.video]
    request = Request(args.prompt, settings, None, args.seed, pictures=pictures, mask=mask, voices=voices)
    request = replace(request, mask_video=args.mask_video and read_video(args.mask_video, args.mask_video))
    return replace(request, control=control, video=videos[0] if videos else None, later_videos=videos[1:])


def _adapter(text: str) -> dict[str, Any]:
    """An adapter as a request names it. A name may hold a colon itself, unless a number follows."""
    name, _, scale = text.rpartition(":")
    try:
        return {"path": name, "scale": float(scale)} if name else {"path": text}
    except ValueError:
        return {"path": text}


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError):
        raise argparse.ArgumentTypeError("must be a JSON object") from None
