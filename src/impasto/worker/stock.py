"""Runs a request through the untouched diffusers pipeline, for `impasto check`. A program: pickles in and out."""

import inspect
import os
import pickle
import sys
import time
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image

from impasto.catalog.inputs import Inputs
from impasto.errors import ConfigError, GenerationError, ImpastoError, one_line
from impasto.messages import StockRun

_STOCK_NAMES = {"fps": "frame_rate", "model_fps": "frame_rate", "auto_resize": "_auto_resize"}
_NO_EFFECT_ON_PIXELS = {"fps", "frame_rate", "seconds"}


def _load(order: StockRun) -> Any:
    index = diffusers.DiffusionPipeline.load_config(order.folder)
    dtypes = {"default": getattr(torch, order.dtype)}
    if index["_class_name"].startswith("Wan"):  # as its model cards load it
        dtypes |= dict.fromkeys(("vae", "image_encoder"), torch.float32)
    absent = {name: None for name, entry in index.items() if entry == [None, None] or name in order.left_out}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        order.folder, dtype=dtypes, variant=order.variant, local_files_only=True, **absent
    )
    if order.request.pictures and isinstance(pipeline, diffusers.WanPipeline):  # TI2V-5B's other pipeline
        pipeline = diffusers.WanImageToVideoPipeline(**pipeline.components, expand_timesteps=True)
    if order.offload and order.device != "cpu":
        pipeline.enable_model_cpu_offload(device=order.device)
        return pipeline
    return pipeline.to(order.device)


def _set_guider(pipeline: Any, settings: dict[str, Any]) -> set[str]:
    """Gives the request's scales to a pipeline that reads them from its guider, and returns their names."""
    if not isinstance(getattr(pipeline, "guider", None), diffusers.ClassifierFreeGuidance):
        return set()
    scales = {name: settings[name] for name in ("guidance_scale", "guidance_rescale") if name in settings}
    is_guided = settings.get("guidance_scale", 0) > 1
    pipeline.guider = pipeline.guider.new(**scales, enabled=is_guided, use_original_formulation=False)
    return set(scales)


def _arguments(order: StockRun, pipeline: Any) -> dict[str, Any]:
    """The request with its defaults filled in, since a model card's are not the pipeline's."""
    taken = inspect.signature(pipeline.__call__).parameters
    settings = order.settings.model_dump(exclude_none=True)
    asked = {name for name, value in order.request.settings.items() if value is not None}
    asked -= _set_guider(pipeline, settings)
    asked |= {"mask"} if order.request.mask and "mask_image" not in taken else set()
    asked |= {"image"} if order.request.pictures and "reference_images" not in taken else set()
    asked |= {"video"} if order.request.video else set()
    if foreign := sorted(asked - taken.keys() - _NO_EFFECT_ON_PIXELS):
        raise ConfigError(f"the stock pipeline has no argument for {foreign[0]}; leave it out")
    arguments = {own: value for name, value in settings.items() if (own := _STOCK_NAMES.get(name, name)) in taken}
    pictures = list(order.request.pictures)
    if order.settings.video_is_control:
        return arguments | _control_clips(order.settings.inputs) | {"reference_images": pictures or None}
    if order.request.mask:
        arguments["mask_image"] = order.request.mask
    if len(pictures) == 2 and "last_image" in taken:
        arguments["last_image"] = pictures.pop()
    return arguments | ({"image": pictures if len(pictures) > 1 else pictures[0]} if pictures else {})


def _control_clips(inputs: Inputs) -> dict[str, Any]:
    """Any video that steers and its mask, each as a picture for every frame."""
    if inputs.footage is None:
        return {}
    video = [Image.fromarray(frame) for frame in inputs.footage.frames]
    if inputs.mask_footage is not None:
        return dict(video=video, mask=[Image.fromarray(frame[..., 0]) for frame in inputs.mask_footage.frames])
    return dict(video=video, mask=inputs.mask and [inputs.mask] * len(video))


def run(order: StockRun) -> tuple[np.ndarray, float]:
    """The pixels and the seconds of the last seed."""
    pipeline = _load(order)
    arguments = _arguments(order, pipeline)
    for seed in order.seeds:
        started = time.perf_counter()
        made = pipeline(**arguments, generator=torch.Generator().manual_seed(seed), output_type="np")[0][0]
    return (np.asarray(made) * 255).round().astype(np.uint8), time.perf_counter() - started


def main() -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints is no part of the answer
        try:
            pickle.dump(run(pickle.load(sys.stdin.buffer)), answers)
        except ImpastoError as error:
            pickle.dump(error, answers)
        except Exception as error:  # any of diffusers' pipelines, in any way
            hint = "; try --stock-offload" if isinstance(error, torch.OutOfMemoryError) else ""
            pickle.dump(GenerationError(f"the stock pipeline failed: {one_line(error)}{hint}"), answers)


if __name__ == "__main__":
    main()
