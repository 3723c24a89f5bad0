"""A diffusers pipeline that has no family here. Its settings are the arguments of its call."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, Self

from pydantic import ConfigDict, PrivateAttr, TypeAdapter, ValidationError

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, opaque
from impasto.catalog.settings import ClipSettings, Prompt, Settings, is_neutral
from impasto.config.ceilings import MAX_PICTURES
from impasto.errors import CheckpointError, RequestError, describe_invalid, nearest

LACKS = "batching, compilation and parallelism within a replica"
_SCALARS: dict[str, Any] = {"bool": bool, "int": int, "float": float, "str": Prompt}
_TYPES = _SCALARS | {"numbers": list[int | float], "pair": tuple[int, int]}
_FINITE = ConfigDict(allow_inf_nan=False)


def describe_pipeline(name: str, pipeline: str) -> dict[str, Any]:
    """The call's arguments, read in another process, since this one must not import torch."""
    command = [sys.executable, "-P", "-m", "impasto.worker.signature", pipeline]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise CheckpointError(f"{name!r} is a {pipeline!r:.80} checkpoint, which cannot be served: {reason}")
    return json.loads(result.stdout.rpartition("\n")[2])


def _typed(name: str, value: Any, kind: str) -> Any:
    """An argument's value, as the type that the call declares."""
    try:
        return TypeAdapter(_TYPES[kind], config=_FINITE).validate_python(value)
    except ValidationError as error:
        problem: dict[str, Any] = {**error.errors()[0], "loc": (name,)}
        if problem["type"] == "missing":  # the second of a pair
            problem |= {"type": "short", "msg": "must be two whole numbers"}
        raise RequestError(describe_invalid([problem])) from None


class PipelineSettings(Settings):
    """The settings of a stock pipeline: any argument of its call that has a plain type."""

    model_config = ConfigDict(extra="allow")

    takes_mask = True
    text_in_sequence = False

    _arguments: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def guided(self) -> bool:
        return False

    def guidance_warnings(self, given: Given) -> Iterator[str]:
        call = given.checkpoint.call
        name = "true_cfg_scale" if "true_cfg_scale" in call else "guidance_scale"
        scale = self._arguments.get(name, call.get(name, {}).get("default"))
        is_asked = "negative_prompt" in given.names and (self.negative_prompt or "").strip()
        if is_asked and isinstance(scale, int | float) and scale <= 1:
            yield f"negative_prompt has no effect in most pipelines at {name}={scale:g}"

    @property
    def size(self) -> str:
        return super().size if {"width", "height"} <= self._arguments.keys() else "auto"

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of the call. What is not here takes the pipeline's default."""
        return dict(self._arguments)

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        if "image" not in checkpoint.call:
            return range(1)
        image = checkpoint.call["image"]
        return range(int(image["required"]), 2 if image.get("redrawn") else MAX_PICTURES + 1)

    def size_from_pictures(self, given: Given) -> Size:
        return given.pictures[0].size

    def check(self, given: Given) -> None:
        call = given.checkpoint.call
        if given.mask is not None and "mask_image" not in call:
            raise RequestError("this model cannot use a mask")
        if given.mask is None and given.pictures and call.get("mask_image", {}).get("required"):
            raise RequestError("this model needs a mask")

    def adapt(self, given: Given) -> Self:
        call = given.checkpoint.call
        usable = [name for name, argument in call.items() if argument["type"]]
        arguments = {}
        for name, value in self._for_the_call(given).items():
            if name not in usable:
                raise RequestError(f"{name!r:.80} is not a setting of this pipeline{nearest(name, usable)}")
            arguments[name] = _typed(name, value, call[name]["type"])
        if arguments.get("true_cfg_scale", 1) > 1 and "negative_prompt" in usable:
            arguments.setdefault("negative_prompt", " ")  # or these pipelines do not guide
        return self.derive(_arguments=arguments)

    def _for_the_call(self, given: Given) -> dict[str, Any]:
        """The settings that the pipeline must take."""
        call = given.checkpoint.call
        chosen = self.model_dump(exclude_unset=True, exclude_none=True)
        if given.pictures and call["image"].get("redrawn"):  # or some would make a square of it
            chosen = {name: max(16, getattr(self, name) // 16 * 16) for name in ("width", "height")} | chosen
        if chosen.pop("seconds", None):
            chosen["num_frames"] = self.num_frames
        # Where the call lacks these, they are applied here, or say nothing.
        dispensable = {name for name, value in chosen.items() if is_neutral(name, value)}
        if self.frame_rate:
            dispensable.add("fps")
        if given.pictures:
            dispensable |= {"width", "height"}
        if not self.prompt:
            dispensable.add("prompt")
        if self.num_frames == 1:
            dispensable.add("num_frames")
        return {name: value for name, value in chosen.items() if name in call or name not in dispensable}

    def scale_inputs(self, given: Given) -> Inputs:
        """The pictures as they are; or at the output's size, for a pipeline that takes its size from them."""
        if "width" not in given.checkpoint.call:
            return super().scale_inputs(given)
        return Inputs(tuple(Picture.of(opaque(picture)) for picture in given.pictures))


class ClipPipelineSettings(ClipSettings, PipelineSettings):
    """For a pipeline whose call takes a number of frames."""
