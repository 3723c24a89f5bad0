"""`python -m impasto.worker.signature PIPELINE` prints the arguments of a diffusers pipeline's call as JSON."""

import inspect
import json
import sys
from types import UnionType
from typing import Any, Union, get_args, get_origin

import diffusers

# The worker gives these itself.
_RESERVED = ("output_type", "return_dict", "num_images_per_prompt", "num_videos_per_prompt", "batch_size", "callback")
# The arguments of pipelines that make only sound, or proteins.
_OF_OTHER_MEDIA = ("audio_length", "audio_end", "audio_duration", "num_waveforms_per_prompt", "num_designs_per_prompt")


def _kind(annotation: Any, default: Any) -> str | None:
    """Only plain values may come from a request."""
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if annotation is inspect.Parameter.empty:
        options = (type(default),)
    for scalar in (bool, float, int, str):
        if scalar in options:
            return scalar.__name__
    for option in options:
        if get_origin(option) in (list, tuple) and set(get_args(option)) <= {int, float, ...}:
            return "pair" if get_origin(option) is tuple and get_args(option) == (int, int) else "numbers"
    return None


def describe(name: str) -> dict[str, Any]:
    """By argument, its type, its default and whether it is required. It exits for a pipeline that cannot be served."""
    pipeline = getattr(diffusers, name, None)
    if not (isinstance(pipeline, type) and issubclass(pipeline, diffusers.DiffusionPipeline)):
        sys.exit(f"diffusers {diffusers.__version__} has no such pipeline, or lacks a package that it needs")
    parameters = inspect.signature(pipeline.__call__).parameters
    if "output_type" not in parameters or any(each.startswith(_OF_OTHER_MEDIA) for each in parameters):
        sys.exit("it makes neither pictures nor video")
    arguments = {
        name: {
            "type": None if name.startswith(_RESERVED) else _kind(parameter.annotation, parameter.default),
            "default": parameter.default if isinstance(parameter.default, int | float) else None,
            "required": parameter.default is parameter.empty,
        }
        for name, parameter in parameters.items()
    }
    if any(word in name for word in ("Img2Img", "Inpaint", "Fill")):  # whose inputs have defaults that cannot work
        for argument in arguments.keys() & {"image", "mask_image"}:
            arguments[argument] |= {"required": True, "redrawn": True}
    return arguments


def main(name: str) -> None:
    print(f"\n{json.dumps(describe(name))}", end="")


if __name__ == "__main__":
    main(sys.argv[1])
