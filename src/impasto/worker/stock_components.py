"""Loads the models of a stock pipeline, and refuses those whose files and layers do not match.

Left to itself, diffusers drops a stored tensor that no layer takes, and leaves a missing weight random.
"""

import re
from collections.abc import Iterable
from typing import Any

import diffusers
import torch
import transformers
from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj

from impasto.catalog.checkpoint import INDEX, Checkpoint
from impasto.catalog.weight_names import variant_of
from impasto.errors import CheckpointError

# Stored with a text or image encoder, and not read by a pipeline that names a class without them.
_UNNEEDED = re.compile(r"(.*\.)?position_ids|logit_scale|(lm_head|text_projection|visual_projection)\.weight")


def load_models(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Any]:
    """By component, for the pipeline's `from_pretrained`, which loads the rest. An absent one is None."""
    index = checkpoint.read(INDEX)
    models: dict[str, Any] = {name: None for name, entry in index.items() if entry == [None, None]}
    for component in checkpoint.weighted_components():
        kind = simple_get_class_obj(*index[component])
        if not issubclass(kind, diffusers.ModelMixin | transformers.PreTrainedModel):
            continue
        folder = checkpoint.path(component)
        file = checkpoint.weight_files(component)[0]
        stored_as = dict(variant=variant_of(file.name), use_safetensors=file.suffix == ".safetensors")
        models[component], report = kind.from_pretrained(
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
    return models


def _some(keys: Iterable[str]) -> str:
    first, *others = sorted(keys)
    return f"the tensor {first!r:.120}" + (f" and {len(others)} more" if others else "")
