"""Flags for one request, beside a command's `model` and `prompt`."""

import argparse
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from impasto.cli.help_page import section
from impasto.cli.setting_flags import flag_for
from impasto.cli.words import names_a_model
from impasto.errors import ConfigError

if TYPE_CHECKING:
    from impasto.request import Request

_SETTINGS = {
    "negative_prompt": "what the picture should not show",
    "width": "in pixels, in place of --size",
    "height": "in pixels, in place of --size",
    "num_inference_steps": "denoising steps; more are slower, and often better",
    "guidance_scale": "how strongly to follow the prompt",
    "true_cfg_scale": "how strongly to steer away from the negative prompt, in models such as Qwen-Image",
    "num_frames": "the length of a clip",
    "fps": "a clip's frames a second",
    "strength": "how much of an input picture or clip to change, from 0 to 1",
    "sample_solver": "euler, heun, unipc, dpm++ or stochastic",
    "sigmas": "a noise level for each step, from 1 downwards",
    "timesteps": "a noise level for each step, from 1000 downwards",
    "controlnet_conditioning_scale": "how strongly the --control-image steers",
    "control_guidance_start": "the share of the steps after which it starts to steer, from 0 to 1",
    "control_guidance_end": "the share of the steps after which it stops",
    "conditioning_scale": "how strongly Wan VACE follows its input clip and pictures",
    "frame_indices": "the frames of a clip that the input pictures are; -1 is the last",
}
_OTHER_SPELLINGS = {
    "num_inference_steps": ["--steps"],
    "true_cfg_scale": ["--cfg-scale"],
    "sample_solver": ["--sampler"],
    "controlnet_conditioning_scale": ["--control-scale"],
}
_PICTURE_GROUP = "the picture (each defaults to the model's choice)"


def add_picture_flags(parser: argparse.ArgumentParser, names: Iterable[str], **spellings: list[str]) -> None:
    """Adds --size and these settings. `spellings` has further flags for some of them."""
    add = section(parser, _PICTURE_GROUP).add_argument
    add("--size", metavar="WxH", help="width and height in pixels, such as 1024x768")
    for name in names:
        others = (_OTHER_SPELLINGS | spellings).get(name, [])
        add(flag_for(name), *others, metavar=name.rpartition("_")[2].upper(), help=_SETTINGS[name])


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    add_picture_flags(parser, _SETTINGS)
    add = section(parser, _PICTURE_GROUP).add_argument
    add("--seed", type=int, help="the same seed makes the same picture")
    add("--extra-params", type=_json_object, metavar="JSON", help="more of the model's settings")
    add(
        "--lora",
        action="append",
        type=_adapter,
        metavar="NAME[:SCALE]",
        help="a LoRA adapter for this request, by its file or name; repeat for more",
    )

    add = section(parser, "inputs").add_argument
    add("--image", action="append", default=[], metavar="FILE", help="a picture to edit or start from; repeat for more")
    add("--audio", action="append", default=[], metavar="FILE", help="a recording of a voice; repeat for more")
    add(
        "--mask",
        metavar="FILE",
        help="a picture that is transparent, or else white, where the first --image may change",
    )
    add(
        "--video",
        action="append",
        default=[],
        metavar="FILE",
        help="a clip to start from, as far as --strength says; or a reference, which may be repeated",
    )
    add("--mask-video", metavar="FILE", help="a clip that is white where the --video may change")
    add("--control-image", metavar="FILE", help="edges, depth or a pose, for the --controlnet")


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
