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
from impasto.catalog.settings import Settings
from impasto.errors import ConfigError, GenerationError, ImpastoError, one_line
from impasto.messages import StockRun
from impasto.worker.stock_components import load_models
from impasto.worker.stock_pipelines import blocks_for, modular_pipeline

_STOCK_NAMES = {"fps": "frame_rate", "model_fps": "frame_rate", "auto_resize": "_auto_resize"}
_NO_EFFECT_ON_PIXELS = {"fps", "frame_rate", "seconds"}


def _load(order: StockRun) -> Any:
    checkpoint = order.checkpoint
    index = diffusers.DiffusionPipeline.load_config(checkpoint.folder)
    dtypes = {"default": getattr(torch, order.dtype)}
    if index["_class_name"].startswith("Wan"):  # as its model cards load it
        dtypes |= dict.fromkeys(("vae", "image_encoder"), torch.float32)
    absent = {name: None for name, entry in index.items() if entry == [None, None] or name in checkpoint.left_out}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        checkpoint.folder, dtype=dtypes, variant=checkpoint.variant, local_files_only=True, **absent
    )
    if order.request.pictures and isinstance(pipeline, diffusers.WanPipeline):  # TI2V-5B's other pipeline
        pipeline = diffusers.WanImageToVideoPipeline(**pipeline.components, expand_timesteps=True)
    if isinstance(pipeline, diffusers.LTX2Pipeline | diffusers.LTX2ImageToVideoPipeline):
        kind: Any = diffusers.LTX2ImageToVideoPipeline if order.request.pictures else diffusers.LTX2Pipeline
        pipeline = kind(**pipeline.components)
    if order.offload and order.device != "cpu":
        pipeline.enable_model_cpu_offload(device=order.device)
        return pipeline
    return pipeline.to(order.device)


def _load_modular(order: StockRun) -> Any:
    dtype = getattr(torch, order.dtype)
    blocks = blocks_for(order.checkpoint)
    if not getattr(order.settings, "enable_prompt_rewrite", True):
        blocks.sub_blocks.pop("prompt_upsampler", None)
    models = load_models(order.checkpoint, dtype)
    pipeline = modular_pipeline(order.checkpoint, blocks, models, dtype)
    if not order.offload or order.device == "cpu":
        return pipeline.to(order.device)
    manager = diffusers.ComponentsManager()
    for name, model in models.items():
        manager.add(name, model)
    manager.enable_auto_cpu_offload(device=order.device)
    return pipeline


def _set_guider(pipeline: Any, settings: Settings) -> set[str]:
    """Gives the request's scales to a pipeline that reads them from its guider, and returns their names."""
    if not isinstance(getattr(pipeline, "guider", None), diffusers.ClassifierFreeGuidance):
        return set()
    pipeline.guider = pipeline.guider.new(
        guidance_scale=getattr(settings, settings.cfg_scale_name),
        guidance_rescale=getattr(settings, "guidance_rescale", 0.0),
        enabled=settings.guided,
        use_original_formulation=settings.guidance_counts_from_zero,
    )
    return {settings.cfg_scale_name, "guidance_rescale"}


def _arguments(order: StockRun, pipeline: Any) -> dict[str, Any]:
    """The request with its defaults filled in, since a model card's are not the pipeline's."""
    request = order.request
    if order.checkpoint.is_modular:
        taken = set(pipeline.blocks.input_names)
    else:
        taken = set(inspect.signature(pipeline.__call__).parameters)
    own_values = order.settings.stock_values()
    settings = order.settings.model_dump() | own_values
    asked = {_STOCK_NAMES.get(name, name) for name, value in request.settings.items() if value is not None}
    asked -= {*own_values, *_set_guider(pipeline, order.settings), "enable_prompt_rewrite"}
    asked |= {"mask"} if request.mask and "mask_image" not in taken else set()
    asked |= {"image"} if request.pictures and "reference_images" not in taken else set()
    asked |= {"video"} if request.video else set()
    if foreign := sorted(asked - taken - _NO_EFFECT_ON_PIXELS):
        raise ConfigError(f"the stock pipeline has no argument for {foreign[0]}; leave it out")
    given = {_STOCK_NAMES.get(name, name): value for name, value in settings.items() if value is not None}
    return {name: value for name, value in given.items() if name in taken} | _inputs(order, taken)


def _inputs(order: StockRun, taken: set[str]) -> dict[str, Any]:
    """The request's pictures, mask and video, under the pipeline's names."""
    pictures = list(order.request.pictures)
    if order.settings.video_is_control:
        return _control_clips(order.settings.inputs) | {"reference_images": pictures or None}
    inputs: dict[str, Any] = {"mask_image": order.request.mask} if order.request.mask else {}
    if len(pictures) == 2 and "last_image" in taken:
        inputs["last_image"] = pictures.pop()
    return inputs | ({"image": pictures if len(pictures) > 1 else pictures[0]} if pictures else {})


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
    is_modular = order.checkpoint.is_modular
    pipeline = _load_modular(order) if is_modular else _load(order)
    arguments = _arguments(order, pipeline)
    for seed in order.seeds:
        started = time.perf_counter()
        made = pipeline(**arguments, generator=torch.Generator().manual_seed(seed), output_type="np")
        if is_modular:
            made = [made.get("images") if order.settings.frame_rate is None else made.get("videos")]
    return (np.asarray(made[0][0]) * 255).round().astype(np.uint8), time.perf_counter() - started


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
