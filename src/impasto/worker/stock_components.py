"""Loads the components of a stock pipeline, and refuses models whose files and layers do not match.

Left to itself, diffusers drops a stored tensor that no layer takes, and leaves a missing weight random.
"""

import inspect
import re
from collections.abc import Iterable
from typing import Any

import diffusers
import torch
import transformers
from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj

from impasto.catalog.checkpoint import INDEX, Checkpoint, has_weights
from impasto.catalog.pipeline_files import scheduler_changes
from impasto.catalog.weight_names import variant_of
from impasto.errors import CheckpointError

# Stored with a text or image encoder, and not read by a pipeline that names a class without them.
_UNNEEDED = re.compile(r"(.*\.)?position_ids|logit_scale|(lm_head|text_projection|visual_projection)\.weight")


def class_of(checkpoint: Checkpoint, component: str) -> Any:
    """The library's class for a component: by the config of a folder that replaces it, or else by the index."""
    library, name = checkpoint.read(INDEX)[component]
    is_replaced = component in checkpoint.replaced and checkpoint.replaced[component].folder
    if name.startswith("AutoModel") or (is_replaced and component.endswith("scheduler")):
        config = checkpoint.config(component)
        name = config.get("_class_name") or config["architectures"][0]
    elif is_replaced:
        name = checkpoint.class_name(component)
    return simple_get_class_obj(library, name)


def model_classes(checkpoint: Checkpoint) -> dict[str, Any]:
    """By component, for those that are models of diffusers or transformers."""
    kinds = {component: class_of(checkpoint, component) for component in checkpoint.weighted_components()}
    bases = diffusers.ModelMixin | transformers.PreTrainedModel
    return {component: kind for component, kind in kinds.items() if issubclass(kind, bases)}


def load_model(checkpoint: Checkpoint, component: str, kind: Any, dtype: torch.dtype) -> Any:
    """A model from its folder, in the host's memory."""
    folder = checkpoint.path(component)
    file = checkpoint.weight_files(component)[0]
    stored_as = dict(variant=variant_of(file.name), use_safetensors=file.suffix == ".safetensors")
    model, report = kind.from_pretrained(
        folder, dtype=dtype, local_files_only=True, output_loading_info=True, **stored_as
    )
    if left_over := [key for key in report["unexpected_keys"] if not _UNNEEDED.fullmatch(key)]:
        raise CheckpointError(
            f"{folder} holds {_some(left_over)}, which {kind.__name__} does not take. If they are scales, the"
            " weights are quantized in a way that a stock pipeline cannot read: use the unquantized checkpoint"
        )
    if missing := report["missing_keys"]:
        raise CheckpointError(
            f"{folder} lacks {_some(missing)}, which its config calls for; download the checkpoint again"
        )
    return model


def load_models(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Any]:
    """By component, every model from its folder."""
    return {name: load_model(checkpoint, name, kind, dtype) for name, kind in model_classes(checkpoint).items()}


def load_part(checkpoint: Checkpoint, component: str, dtype: torch.dtype) -> Any:
    """A component that is no such model: a tokenizer, a processor, a scheduler or a guider."""
    kind = class_of(checkpoint, component)
    folder = checkpoint.path(component)
    if not folder.is_dir():  # the libraries would take it for a hub id
        raise CheckpointError(f"the checkpoint has no {component}: {folder} is missing")
    if issubclass(kind, diffusers.ConfigMixin) and not issubclass(kind, torch.nn.Module):
        changes = scheduler_changes(checkpoint) if component == "scheduler" else {}
        if lacking := changes.keys() - inspect.signature(kind).parameters.keys():
            raise CheckpointError(
                f"{checkpoint.replaced['unet']} needs a scheduler with {min(lacking)}, which {kind.__name__} lacks;"
                " give another with --component-paths.scheduler"
            )
        return kind.from_config(kind.load_config(folder, local_files_only=True), **changes)
    options = dict(dtype=dtype) if has_weights(component) else {}
    return kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False, **options)


def _some(keys: Iterable[str]) -> str:
    first, *others = sorted(keys)
    return f"the tensor {first!r:.120}" + (f" and {len(others)} more" if others else "")
