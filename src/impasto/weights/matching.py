"""Finds each of a model's weights in a checkpoint, and refuses a checkpoint that holds less, or more."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from impasto.catalog.headers import is_gguf, unreadable_format
from impasto.catalog.original_names import Shapes
from impasto.errors import CheckpointError
from impasto.weights.files import endings_of
from impasto.weights.layouts import Found, Layout, Weights, by_endings, by_keys, other_layouts
from impasto.weights.stored import Identity, Plain, Rows, Stored

# Stored tensors that no model needs, as patterns for the end of a key.
_UNNEEDED = (
    "position_ids|inv_freq|rope_freqs.weight|num_batches_tracked",  # follow from the config, or count in training
    "scaled_fp8|logit_scale|spiece_model|tekken_model",  # ComfyUI's marker, CLIP's temperature, and tokenizers
    r"model_sampling\.(log_)?sigmas|model_ema\.(decay|num_updates)",  # a sampler's table, and a trainer's counters
    r"[kv]_scale|\w+_quantizer\._amax",  # for a cache of keys and values in fp8, and from ModelOpt's calibration
    r"norm_added_q\.weight|norm_final\.weight",  # in Wan's and Z-Image's files, and never run
    r"per_channel_statistics\.(channel|mean-of-stds.*)",  # of LTX's VAE
    r"decoder\.mask_token|latents_(mean|std)",  # of MiniMax-H3's VAEs: for training, and copies from their configs
)
# And those that a family may do without in an encoder.
_SPARE_PARTS = (
    r"(lm_head|output|text_projection|visual_projection)(\.weight)?",  # heads
    r"(shared|embed_tokens)\.weight",  # the second copy of a tied vocabulary
    r"(norm|output_norm|post_layernorm)\.(weight|bias)",  # after the last layer
    r"(decoder|dec)\..+",  # T5's
    r"head\.(probe|(attention|layernorm|mlp)\..+)",  # SigLIP's, which pools its tokens
)
_VISION_TOWER = r"(visual|vision_tower|vision_model|multi_modal_projector|vision_embedder|embed_vision|embed_audio)\..+"
_STATISTICS = re.compile(r"_(mean|var|std)$")  # the buffers that are learnt
_PROJECTION = "text_projection.weight"
_SHARD = re.compile(r"-\d+-of-\d+")
_CLEAN_REFERENCES = "__index_timestep_zero__"  # ComfyUI's marker for what diffusers' config calls zero_cond_t


@dataclass(frozen=True)
class Naming:
    """How a component's keys may differ from its model's names."""

    other_names: Callable[[str], Sequence[str]] = lambda _: ()  # for a weight; the first that is stored is used
    movable: Sequence[str] = ("",)  # the prefixes of parts that may be stored under other prefixes
    unneeded: Sequence[str] = ()  # patterns for the ends of keys, of parts that this model does without


def spare_parts(encoder: nn.Module, config: Any) -> list[str]:
    """Patterns for what a stored encoder may have beyond this one, which is cut to the part that is read."""
    names = [name for name, _ in encoder.named_parameters()]
    depth = getattr(config.get_text_config(), "num_hidden_layers", 0)
    cut = [index for index in range(depth) if not any(f"layers.{index}." in name for name in names)]
    sees = any("patch_embed" in name for name in names)
    return [*_SPARE_PARTS, *(rf"(layers|blk)\.{index}\..+" for index in cut), *([] if sees else [_VISION_TOWER])]


def match(model: nn.Module, stored: Weights, naming: Naming, component: str) -> Layout:
    """The stored weight for each of the model's parameters, and for those of its buffers that are stored."""
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
    required = [name for name in shapes if name in parameters or _STATISTICS.search(name)]
    layout = _own_layout(shapes, stored, naming)
    if not layout.keys() >= set(required):
        fullest = max(other_layouts(model, shapes, stored), key=len)
        layout = layout | fullest if len(fullest) > len(layout) else fullest | layout
    layout = {name: layout[name] for name in shapes if name in layout}
    if component == "text_encoder" and _PROJECTION in shapes.keys() - layout.keys() and layout:
        # Stable Diffusion 3's own CLIP-L file has none, and diffusers takes the identity for it.
        beside = next(iter(layout.values()))
        layout[_PROJECTION] = Found(beside.key, Identity(beside.weight.raw, shapes[_PROJECTION]))
    for name, found in layout.items():
        layout[name] = Found(found.key, _fitted(found, shapes[name]))
    if missing := [name for name in required if name not in layout]:
        raise _missing_error([*naming.other_names(missing[0]), missing[0]][0], stored, component)
    if unused := _unused(model, stored, {found.key for found in layout.values()}, naming):
        raise _unused_error(unused, stored, component)
    return layout


def _own_layout(shapes: Shapes, stored: Weights, naming: Naming) -> Layout:
    layout = {
        name: Found(key, stored[key]) for name in shapes for key in reversed(naming.other_names(name)) if key in stored
    }
    for part in naming.movable:
        inside = {name: name.removeprefix(part) for name in shapes if name.startswith(part) and name not in layout}
        layout |= by_keys(inside, stored)
    # A tied vocabulary or an output layer lies beside those parts.
    beside = {name: name for name in shapes if not name.startswith(tuple(naming.movable))}
    beside |= {name: others[0] for name in shapes if name not in layout and (others := naming.other_names(name))}
    layout = by_endings(beside, stored) | layout
    tied = {name: layout[other] for name in shapes for other in naming.other_names(name) if other in layout}
    return tied | layout


def _fitted(found: Found, shape: tuple[int, ...]) -> Stored:
    weight = found.weight
    raw = found.weight.raw
    source = weight.source if isinstance(weight, Rows) else weight
    if isinstance(source, Plain) and not (raw.dtype and raw.dtype.is_floating_point):
        raise unreadable_format(raw.file, f"unscaled {raw.entry.dtype} (as {found.key!r:.200})")
    if (fitted := weight.with_shape(shape)) is None:
        raise CheckpointError(
            f"{found.key!r:.200} in {raw.file} has shape {list(weight.shape)}, but its config calls for {list(shape)}"
        )
    return fitted


def _unused(model: nn.Module, stored: Weights, used: Collection[str], naming: Naming) -> list[str]:
    unneeded = re.compile(rf"(^|\.)({'|'.join((*_UNNEEDED, *naming.unneeded))})$")
    harmless = {name for name, _ in model.named_buffers()}  # those that the model computes for itself
    if getattr(getattr(model, "config", None), "zero_cond_t", False):
        harmless.add(_CLEAN_REFERENCES)
    left = (key for key in stored if key not in used and not unneeded.search(key))
    return [key for key in left if harmless.isdisjoint(endings_of(key))]


def _missing_error(name: str, stored: Weights, component: str) -> CheckpointError:
    files = sorted({weight.raw.file for weight in stored.values()})
    where = f"the {component}"
    if files:
        where = str(files[0] if len(files) == 1 else files[0].parent)
    if files and is_gguf(files[0]) and "visual." in name:
        advice = "a GGUF text encoder has no vision tower, which this model needs, so use a safetensors one"
    elif len(files) == 1 and _SHARD.search(files[0].name):
        advice = "it is one shard of several, so give their folder"
    else:
        advice = f"it is incomplete, or is not this model's {component}"
    return CheckpointError(f"{where} has no tensor {name!r}, which its config calls for; {advice}")


def _unused_error(keys: Sequence[str], stored: Weights, component: str) -> CheckpointError:
    if any(key.endswith(_CLEAN_REFERENCES) for key in keys):
        advice = "It is made for Qwen-Image-Edit-2511: name that as the base model"
    elif any("lora" in key for key in keys):
        advice = "They are an adapter's: merge them, or save them apart and give that file as lora_path"
    else:
        advice = (
            "They belong to another variant of the model, or to a quantization that Impasto cannot read: name the"
            " base model that the file was made for, or use its 16-bit weights"
        )
    return CheckpointError(
        f"{stored[keys[0]].raw.file} holds {len(keys)} tensor(s) that this model's {component} would not use,"
        f" such as {keys[0]!r:.200}. {advice}"
    )
