"""The calls that serve a model with no family: its stock pipeline's, and its siblings' for a picture or a mask."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from impasto.catalog.checkpoint import CONTROLNET, INDEX, Checkpoint
from impasto.catalog.inputs import Given
from impasto.catalog.modular_index import BLOCKS
from impasto.errors import CheckpointError, RequestError

Calls = Mapping[str, dict[str, Any]]  # by the pipeline's class, with the checkpoint's own first

_OWN_CODE = "modular_config.json"  # which names the Python file of a repository's own blocks


def describe_pipeline(name: str, pipeline: str, blocks: str | None = None) -> Calls:
    """The calls' arguments, read in another process, since this one must not import torch."""
    names = [each for each in (pipeline, blocks) if each]
    if not all(map(str.isidentifier, names)):
        raise CheckpointError(f"the index of {name!r} names {names[-1]!r:.80}, which is no class of diffusers")
    command = [sys.executable, "-P", "-m", "impasto.worker.signature", *names]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise CheckpointError(f"{name!r} is a {pipeline!r:.80} checkpoint, which cannot be served: {reason}")
    return json.loads(result.stdout.rpartition("\n")[2])


def blocks_named(checkpoint: Checkpoint) -> str | None:
    """The class of a modular pipeline's blocks, if its index names one. It refuses blocks of the checkpoint's own."""
    if not checkpoint.is_modular:
        return None
    if _OWN_CODE in checkpoint.listing or (checkpoint.folder / _OWN_CODE).is_file():
        raise CheckpointError(
            f"{checkpoint.repo or checkpoint.folder} has blocks of its own ({_OWN_CODE}), so it cannot be served:"
            " a checkpoint's code is never run"
        )
    name = checkpoint.read(INDEX).get(BLOCKS)
    return None if name is None else str(name)


def with_calls(checkpoint: Checkpoint, calls: Calls) -> Checkpoint:
    """The checkpoint with its calls, and as its `call` every argument that any of them takes."""
    if checkpoint.is_modular:
        calls = {name: _for_its_components(call, checkpoint) for name, call in calls.items()}
    own, *siblings = calls.values()
    merged = dict(own)
    for call in siblings:  # each has defaults of its own
        merged |= {
            name: argument | {"required": False, "default": None}
            for name, argument in call.items()
            if name not in merged
        }
    return replace(checkpoint, call=merged, calls=calls)


def _for_its_components(call: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """A modular pipeline's inputs, less those of a ControlNet that it lacks, and with its saved guiders' scales."""
    components = checkpoint.components()
    fitted = {}
    for name, argument in call.items():
        if name.startswith(("control_", "controlnet_", "guess_mode")) and "control_image" in call:
            if CONTROLNET not in components:
                continue
        elif argument.get("guider") in components:
            saved = checkpoint.read(str(checkpoint.path(argument["guider"]) / "guider_config.json"))
            argument = argument | {"default": saved.get("guidance_scale") if saved.get("enabled", True) else 1.0}
        fitted[name] = argument
    return fitted


def pipeline_for(given: Given) -> str:
    """The first pipeline that takes the request's picture and mask; or else the checkpoint's own."""
    needed = {name for name, there in (("image", given.pictures), ("mask_image", given.mask)) if there}
    return next((name for name, call in given.checkpoint.calls.items() if needed <= call.keys()), "")


def call_for(given: Given) -> dict[str, Any]:
    """The arguments of the pipeline that runs the request."""
    return given.checkpoint.calls.get(pipeline_for(given), given.checkpoint.call)


def check_call(given: Given) -> None:
    """Refuses a request's setting that only a request with other inputs could use. A default is for those that can."""
    calls = given.checkpoint.calls
    call = call_for(given)
    for name in ("strength", "denoising_start"):
        if name in given.names and not given.pictures and call.get("image", {}).get("redrawn"):
            raise RequestError(f"{name} needs an input image to start from", param=name)
    for name in sorted(given.names & given.checkpoint.call.keys() - call.keys() - {"width", "height"}):
        other = next(each for each in calls.values() if name in each)
        if "mask_image" in other and given.mask is None:
            raise RequestError(f"{name} needs an input image with a mask", param=name)
        if "image" in other and not given.pictures:
            raise RequestError(f"{name} needs an input image to start from", param=name)
        raise RequestError(f"{name} cannot apply with these inputs, which {pipeline_for(given)} runs", param=name)
