"""`python -m impasto.worker.signature PIPELINE [BLOCKS]` prints the arguments of a diffusers pipeline's call as JSON.

Those of its siblings follow: the pipelines that run the same weights from a picture, or from a picture and a mask.
"""

import inspect
import json
import re
import sys
from types import UnionType
from typing import Any, Union, get_args, get_origin

import diffusers

Arguments = dict[str, dict[str, Any]]

# The worker gives these itself.
_RESERVED = ("output_type", "return_dict", "num_images_per_prompt", "num_videos_per_prompt", "batch_size", "callback")
# The arguments of pipelines that make only sound, or proteins.
_OF_OTHER_MEDIA = ("audio_length", "audio_end", "audio_duration", "num_waveforms_per_prompt", "num_designs_per_prompt")
_FROM_A_REQUEST = ("prompt", "image", "mask_image", "control_image", "generator", "latents", *_RESERVED)

# Many blocks state no type for these inputs.
_USUAL_TYPES = {
    r"(negative_)?prompt(_\d)?": str,
    r"height|width|num_frames|num_inference_steps|clip_skip|max_sequence_length": int,
    r"denoising_(start|end)|strength|guidance_scale|eta|\w*aesthetic_score": float,
    r"sigmas|timesteps|history_sizes|\w+_steps_list": list[float],
    r"(negative_)?(original_size|target_size|crops_coords_top_left)": tuple[int, int],
}
# As text, these would name a file or an address for the worker to open.
_MEDIA = re.compile(r"(\w+_)?(image|video|audio|mask|path)s?")
_GUIDER_SCALES = {"guider": "guidance_scale", "guider_2": "guidance_scale_2", "audio_guider": "audio_guidance_scale"}


def _kind(annotation: Any, default: Any) -> str | None:
    """The name of an argument's type; None unless it is a plain value, which alone may come from a request."""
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


def _argument(name: str, kind: str | None, default: Any, required: bool = False) -> dict[str, Any]:
    return {
        "type": None if name.startswith(_RESERVED) else kind,
        "default": default if isinstance(default, int | float) else None,
        "required": required,
    }


def describe(name: str, blocks: str | None = None) -> Arguments:
    """By argument, its type, its default and whether it is required. It exits for a pipeline that cannot be served."""
    pipeline = getattr(diffusers, name, None)
    if isinstance(pipeline, type) and issubclass(pipeline, diffusers.DiffusionPipeline):
        arguments = _of_call(pipeline)
    elif isinstance(pipeline, type) and issubclass(pipeline, diffusers.ModularPipeline):
        arguments = _of_blocks(pipeline(blocks=blocks_of(pipeline, blocks)))
    else:
        sys.exit(f"diffusers {diffusers.__version__} has no such pipeline, or lacks a package that it needs")
    if "output_type" not in arguments or any(each.startswith(_OF_OTHER_MEDIA) for each in arguments):
        sys.exit("it makes neither pictures nor video")
    for each, argument in arguments.items():
        if argument["required"] and not argument["type"] and each not in _FROM_A_REQUEST:
            sys.exit(f"it needs its input {each!r}, which no request can give")
    return arguments


def _of_call(pipeline: Any) -> Arguments:
    _, *parameters = inspect.signature(pipeline.__call__).parameters.values()
    arguments = {
        each.name: _argument(each.name, _kind(each.annotation, each.default), each.default, each.default is each.empty)
        for each in parameters
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    if any(word in pipeline.__name__ for word in ("Img2Img", "Inpaint", "Fill")):  # whose defaults cannot work
        for argument in arguments.keys() & {"image", "mask_image"}:
            arguments[argument] |= {"required": True, "redrawn": True}
    return arguments


def blocks_of(pipeline: Any, name: str | None) -> Any:
    """The blocks that a modular index names, or else its pipeline's own. They are always diffusers', never remote."""
    kind = getattr(diffusers, name or pipeline.default_blocks_name or "", None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModularPipelineBlocks)):
        sys.exit(f"diffusers {diffusers.__version__} has no blocks {name!r:.80}, and a checkpoint's code is never run")
    if not getattr(kind, "block_classes", None):  # one workflow, saved under the name of a base class
        return blocks_of(pipeline, None)
    return kind()


def _of_blocks(pipeline: Any) -> Arguments:
    arguments = {}
    for each in pipeline.blocks.inputs:
        if each.name is None:
            continue
        is_media = bool(_MEDIA.fullmatch(each.name))
        usual = (kind for pattern, kind in _USUAL_TYPES.items() if re.fullmatch(pattern, each.name))
        kind = _kind(each.type_hint, None) or _kind(next(usual, inspect.Parameter.empty), each.default)
        # Blocks call much else required that an earlier block makes.
        required = each.required and is_media and each.name not in ("mask", "processed_image")
        arguments[each.name] = _argument(each.name, None if is_media else kind, each.default, required)
    if "image" in arguments and "strength" in arguments and not arguments["image"]["required"]:
        arguments["image"]["redrawn"] = True
    for component, name in _GUIDER_SCALES.items():
        config = getattr(getattr(pipeline, component, None), "config", {})
        if "guidance_scale" in config and name not in arguments:
            default = config["guidance_scale"] if config.get("enabled", True) else 1.0
            arguments[name] = _argument(name, "float", default) | {"guider": component}
    if not arguments.keys() & {"fps", "frame_rate"} and (fps := getattr(pipeline, "fps", None)):
        arguments["fps"] = _argument("fps", None, fps)  # which is the model's, and no input
    return arguments


def describe_with_siblings(name: str, blocks: str | None = None) -> dict[str, Arguments]:
    """By class, the pipeline's arguments and then its siblings'. A request goes to the first that takes its inputs."""
    calls = {name: describe(name, blocks)}
    own = calls[name]
    takes_control_as_image = "ControlNet" in name and "control_image" not in own
    if name.endswith("ModularPipeline") or takes_control_as_image:  # the former's blocks choose for themselves
        return calls
    for needed in ("image", "mask_image"):
        if needed not in own and (sibling := _sibling(name, needed)):
            calls[sibling] = describe(sibling)
    return calls


def _sibling(name: str, needed: str) -> str | None:
    """The pipeline that takes this input too, and is made of the same components."""
    from diffusers.pipelines import auto_pipeline as auto

    if needed == "mask_image" and name.startswith("Kandinsky"):  # which inpaints with other weights
        return None
    task = "Img2Img" if needed == "image" else "Inpaint"
    table = auto.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING if needed == "image" else auto.AUTO_INPAINT_PIPELINES_MAPPING
    by_name = getattr(diffusers, re.sub(r"(Img2Img)?Pipeline$", f"{task}Pipeline", name), None)
    components = inspect.signature(getattr(diffusers, name)).parameters
    for kind in filter(None, (by_name, table.get(auto._get_model(name)))):
        lacking = [each for each in inspect.signature(kind).parameters.values() if each.name not in components]
        is_complete = all(each.default is not each.empty for each in lacking)
        if is_complete and {"image", needed} <= inspect.signature(kind.__call__).parameters.keys():
            return kind.__name__
    return None


def main(name: str, blocks: str | None = None) -> None:
    print(f"\n{json.dumps(describe_with_siblings(name, blocks))}", end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
