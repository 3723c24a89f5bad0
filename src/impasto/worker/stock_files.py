"""Builds a stock pipeline's model on a file of weights, in any layout and format that Impasto or diffusers knows."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.original_names import renamed
from impasto.errors import CheckpointError
from impasto.weights.formats import stored_weights
from impasto.weights.layouts import Weights
from impasto.weights.lora_formats import AdapterError
from impasto.weights.matching import Naming, spare_parts
from impasto.weights.reader import attach
from impasto.weights.stored import Index, Rows, Stored, View, slices_of, whole

# The parts of an encoder that files keep under prefixes of their own.
_MOVABLE = re.compile(r"(model\.)?(text_model|language_model|visual|vision_tower|multi_modal_projector)\.")
_OPEN_CLIP_SIGN = "transformer.resblocks."
_OPEN_CLIP_NAMES = {
    r"^transformer\.resblocks\.": "text_model.encoder.layers.",
    r"^positional_embedding$": "text_model.embeddings.position_embedding.weight",
    r"^token_embedding\.": "text_model.embeddings.token_embedding.",
    r"^ln_final\.": "text_model.final_layer_norm.",
    r"\.ln_(\d)\.": r".layer_norm\1.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
    r"\.attn\.": ".self_attn.",
}


@dataclass(frozen=True)
class _Transposed(View):
    def read(self, index: Index) -> Tensor:
        return self.source.read(index[::-1]).T


@dataclass(frozen=True)
class Deferred(Stored):
    """A weight whose values a function gives."""

    values: Callable[[], Tensor]

    def read(self, index: Index) -> Tensor:
        return self.values()[slices_of(index)]


def unknown_norms_error(key: str) -> AdapterError:
    """For a weight that only DoRA reads again, to measure it."""
    return AdapterError(f"is a DoRA, which needs {key!r:.200} as it is stored, and the model's files do not name it so")


def weights_of(checkpoint: Checkpoint, component: str) -> dict[str, Stored]:
    quantization = checkpoint.config(component).get("quantization_config")
    return stored_weights(checkpoint.weight_files(component), quantization, partial(checkpoint.owns, component))


def model_on_files(checkpoint: Checkpoint, component: str, kind: Any, dtype: torch.dtype) -> nn.Module:
    """The component with placeholders for the weights in its files. It refuses files that hold less, or more."""
    config = checkpoint.config(component)
    config.pop("quantization_config", None)
    is_encoder = issubclass(kind, transformers.PreTrainedModel)
    with init_empty_weights(include_buffers=False), no_init_weights():
        model = kind(kind.config_class.from_dict(config)) if is_encoder else kind.from_config(config)
    overflowing = set(model._keep_in_fp32_modules or ()) if dtype == torch.float16 or not is_encoder else set()

    def dtype_of(name: str) -> torch.dtype:
        return torch.float32 if overflowing & set(name.split(".")) else dtype

    stored = weights_of(checkpoint, component)
    if is_encoder:
        attach(model, _from_open_clip(stored, model), dtype_of, _encoder_naming(model), component)
        return model
    try:
        attach(model, stored, dtype_of, component=component)
    except CheckpointError:
        if (converted := _converted(stored, model)) is None:
            raise
        attach(model, converted, dtype_of, component=component)
    return model


def _encoder_naming(model: Any) -> Naming:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    tied = dict(getattr(model, "all_tied_weights_keys", None) or {})
    tied |= {source: copy for copy, source in tied.items()}
    movable = sorted({part[0] for name in names if (part := _MOVABLE.match(name))})
    return Naming(lambda name: [tied[name]] if name in tied else [], movable or [""], spare_parts(model, model.config))


def _from_open_clip(stored: Weights, model: Any) -> Weights:
    """OpenCLIP's text encoder under transformers' names. Any other is left as it is."""
    prefix = next((key.partition(_OPEN_CLIP_SIGN)[0] for key in stored if _OPEN_CLIP_SIGN in key), None)
    if prefix is None:
        return stored
    weights: dict[str, Stored] = {}
    for key, weight in stored.items():
        name = renamed(key.removeprefix(prefix), _OPEN_CLIP_NAMES)
        if name == "text_projection":
            weights[f"{name}.weight"] = _Transposed(weight.raw, weight.shape[::-1], weight)
        elif fused := re.fullmatch(r"(.*)\.in_proj_(weight|bias)", name):
            width = weight.shape[0] // 3
            for place, part in enumerate("qkv"):
                rows = range(place * width, (place + 1) * width)
                weights[f"{fused[1]}.{part}_proj.{fused[2]}"] = Rows.of(weight, (rows,))
        else:
            weights[name] = weight
    # Stable Diffusion 2 reads the layer before the last, so its config has one less than its files.
    unread = f".layers.{model.config.num_hidden_layers}."
    return {name: weight for name, weight in weights.items() if unread not in name}


def _take(tensors: dict[str, Tensor], key: str) -> Tensor:
    """A converted tensor, once, so that the host keeps no second copy of the model."""
    if key not in tensors:
        raise unknown_norms_error(key)
    return tensors.pop(key)


def _converted(stored: Weights, model: Any) -> Weights | None:
    """The weights after diffusers' converter for the model's class, with any that it passed over. None if it fails."""
    convert = SINGLE_FILE_LOADABLE_CLASSES.get(type(model).__name__, {}).get("checkpoint_mapping_fn")
    if convert is None or not stored:
        return None
    tensors = {key: weight.read(whole(weight.shape)) for key, weight in stored.items()}
    try:
        result = convert(checkpoint=dict(tensors), config=dict(model.config))
    except (KeyError, ValueError, IndexError, RuntimeError):  # the file is in no layout that it knows
        return None
    names = model.state_dict().keys()
    if 2 * len(result.keys() & names) < len(names):
        return None
    found = _passed_over(tensors, result) | result
    raw = next(iter(stored.values())).raw
    return {key: Deferred(raw, tuple(value.shape), partial(_take, found, key)) for key, value in found.items()}


def _passed_over(given: Mapping[str, Tensor], result: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that a converter has left out. It renames, cuts and joins the others, which loses no value."""
    lost = sum(map(Tensor.numel, given.values())) - sum(map(Tensor.numel, result.values()))
    kept = {tensor.untyped_storage().data_ptr() for tensor in result.values()}
    return {
        key: tensor
        for key, tensor in given.items()
        if 0 < tensor.numel() <= lost and tensor.untyped_storage().data_ptr() not in kept
    }
