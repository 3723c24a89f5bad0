"""The two kinds of diffusers pipeline behind one face: a call with its siblings, and a modular pipeline's blocks."""

import inspect
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, Protocol

import diffusers
import torch
from torch import nn

from impasto.catalog.checkpoint import INDEX, Checkpoint
from impasto.catalog.pipeline_calls import blocks_named
from impasto.catalog.pipeline_files import is_denoiser, scheduler_changes
from impasto.worker.pipeline_sizes import report_planned_sizes
from impasto.worker.signature import blocks_of
from impasto.worker.stock_components import load_part


class Observer(Protocol):
    """What a running pipeline reports to."""

    def progress_bar(self, iterable: Any = None, total: int | None = None) -> Any: ...
    def before_forward(self) -> None: ...
    def check_planned_size(self, width: int, height: int) -> None: ...


class Siblings:
    """A pipeline, and those that run the same models from a picture or with a mask."""

    def __init__(self, checkpoint: Checkpoint, models: dict[str, Any], dtype: torch.dtype, observer: Observer) -> None:
        index = checkpoint.read(INDEX)
        absent = [name for name, entry in index.items() if entry == [None, None] or name in checkpoint.left_out]
        changed = {*checkpoint.replaced, *(["scheduler"] if scheduler_changes(checkpoint) else [])}
        parts = {name: load_part(checkpoint, name, dtype) for name in changed - models.keys()}
        self.pipeline = diffusers.DiffusionPipeline.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            use_safetensors=True,
            local_files_only=True,
            **dict.fromkeys(absent) | models | parts,
        )
        siblings = {name: self._sibling(name) for name in checkpoint.calls if name != checkpoint.pipeline}
        self._pipelines = {checkpoint.pipeline: self.pipeline} | siblings
        for pipeline in self._pipelines.values():
            pipeline.progress_bar = observer.progress_bar  # of our instance
            report_planned_sizes(pipeline, observer.check_planned_size)

    def _sibling(self, name: str) -> Any:
        """Made directly, since `from_pipe` would cast the models. A pipeline may change its scheduler's config."""
        kind = getattr(diffusers, name)
        given = dict(self.pipeline.config) | self.pipeline.components
        arguments = {each: given[each] for each in inspect.signature(kind).parameters if each in given}
        return kind(**arguments | {each: deepcopy(part) for each, part in arguments.items() if "scheduler" in each})

    def run(self, name: str, arguments: dict[str, Any]) -> Any:
        return self._pipelines.get(name, self.pipeline)(**arguments)


class Modular:
    """A modular pipeline, whose blocks choose their way by the inputs that they get."""

    def __init__(self, checkpoint: Checkpoint, models: dict[str, Any], dtype: torch.dtype, observer: Observer) -> None:
        blocks = blocks_for(checkpoint)
        self.pipeline = modular_pipeline(checkpoint, blocks, models, dtype)
        self._outputs = [output.name for output in blocks.outputs if output.name != "latents"]
        self._scales = {name: each["guider"] for name, each in checkpoint.call.items() if "guider" in each}
        self._guiders = {component: getattr(self.pipeline, component) for component in self._scales.values()}
        progress_bar = _as_function(observer.progress_bar)
        for block in _all_blocks(blocks):
            if hasattr(block, "progress_bar"):
                block.progress_bar = progress_bar
        for name, model in models.items():
            if is_denoiser(name) and isinstance(model, nn.Module):
                model.register_forward_pre_hook(lambda *_: observer.before_forward(), prepend=True)

    def run(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        inputs = dict(arguments)
        for scale, component in self._scales.items():
            setattr(self.pipeline, component, _guider_at(self._guiders[component], inputs.pop(scale, None)))
        outputs = self.pipeline(**inputs, output=self._outputs)
        return {"video" if name == "videos" else name: value for name, value in outputs.items()}


def blocks_for(checkpoint: Checkpoint) -> Any:
    return blocks_of(getattr(diffusers, checkpoint.pipeline), blocks_named(checkpoint))


def modular_pipeline(checkpoint: Checkpoint, blocks: Any, models: dict[str, Any], dtype: torch.dtype) -> Any:
    """The pipeline of these blocks and models. Its other parts come from the checkpoint, never the hub."""
    expected = {spec.name for spec in blocks.expected_components}
    options = {name: value for name, value in checkpoint.read(INDEX).items() if name not in expected}
    pipeline = getattr(diffusers, checkpoint.pipeline)(blocks=blocks, config_dict=options)
    others = expected.intersection(checkpoint.components()) - models.keys()
    parts = {name: load_part(checkpoint, name, dtype) for name in others}
    pipeline.register_components(**parts, **{name: models[name] for name in expected.intersection(models)})
    return pipeline


def _guider_at(guider: Any, scale: float | None) -> Any:
    """A fresh guider like the checkpoint's. A scale above 1 turns on one that the checkpoint leaves off."""
    if scale is None:
        return guider.new()
    is_off = not guider.config.get("enabled", True)
    return guider.new(guidance_scale=scale, **({"enabled": scale > 1} if is_off else {}))


def _all_blocks(block: Any) -> Iterator[Any]:
    yield block
    for inner in block.sub_blocks.values():
        yield from _all_blocks(inner)


def _as_function(method: Callable[..., Any]) -> Callable[..., Any]:
    """diffusers makes deep copies of blocks, and a bound method would have its whole object copied."""
    return lambda *arguments, **keywords: method(*arguments, **keywords)
