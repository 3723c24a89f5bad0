"""The ways in which a file may name and arrange a model's weights, besides its library's own."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from impasto.catalog.headers import is_gguf
from impasto.catalog.original_names import Shapes, renamed
from impasto.catalog.registry import installed
from impasto.weights.files import endings_of, metadata_of
from impasto.weights.original_layouts import Origin, all_origins, in_turns
from impasto.weights.stored import Rows, Shifted, Stored

Weights = Mapping[str, Stored]

# By the model's class.
_CONVERTERS = {
    "AutoencoderKL": "convert_ldm_vae_checkpoint",
    "AutoencoderKLFlux2": "convert_ldm_vae_checkpoint",
    "AutoencoderKLWan": "convert_wan_vae_to_diffusers",
    "AutoencoderKLQwenImage": "convert_wan_vae_to_diffusers",
    "AutoencoderKLLTX2Video": "convert_ltx2_vae_to_diffusers",
    "AutoencoderKLLTX2Audio": "convert_ltx2_audio_vae_to_diffusers",
}
# FLUX.2's VAE keeps its two middle convolutions inside the encoder and the decoder.
_VAE_PREFIX = re.compile(r"^((vae|audio_vae|first_stage_model)\.)?((en|de)coder\.(?=(post_)?quant_conv))?")
_INTERLEAVING = ("llama", "mistral3")  # llama.cpp's architectures that pair a head's features with their neighbours


@dataclass(frozen=True)
class Found:
    """One of the model's weights, and the key that it came from."""

    key: str
    weight: Stored


Layout = dict[str, Found]  # by the weight's name in the model


def by_keys(keys: Mapping[str, str], stored: Weights) -> Layout:
    """The weights that are stored under these keys, after the prefix that most of them have.

    A text encoder is often stored with a head or a vision tower, and ComfyUI's files have prefixes of their own.
    """
    wanted = set(keys.values())
    prefixes = Counter(key.removesuffix(ending) for key in stored for ending in endings_of(key) if ending in wanted)
    prefix = max(["", *prefixes], key=lambda each: prefixes[each])
    return {name: Found(prefix + key, stored[prefix + key]) for name, key in keys.items() if prefix + key in stored}


def by_endings(keys: Mapping[str, str], stored: Weights) -> Layout:
    """The weights that are stored under these keys, each after the shortest prefix that it has."""
    longest_first = sorted(stored, key=len, reverse=True)
    whole_keys = {ending: key for key in longest_first for ending in endings_of(key)}
    return {name: Found(whole_keys[key], stored[whole_keys[key]]) for name, key in keys.items() if key in whole_keys}


def other_layouts(model: nn.Module, shapes: Shapes, stored: Weights) -> Iterator[Layout]:
    """What is found of the model under each layout that it is known to come in."""
    architecture = type(model).__name__
    for places in all_origins(architecture, shapes):
        yield _original_network(in_turns(places, model), shapes, stored)
    if rules := installed().renaming(architecture):
        yield by_endings({name: renamed(name, rules) for name in shapes}, stored)
    if converter := _CONVERTERS.get(architecture):
        yield _converted(converter, model.config, stored)
    for file in {weight.raw.file for weight in stored.values() if is_gguf(weight.raw.file)}:
        if hasattr(getattr(model, "config", None), "get_text_config"):
            yield _llama_cpp(metadata_of(file).get("general.architecture"), model.config, shapes, stored)


def _original_network(places: Mapping[str, Origin], shapes: Shapes, stored: Weights) -> Layout:
    heights: Counter[str] = Counter()
    for place in places.values():
        heights[place.key] += sum(map(len, place.rows))
    # ComfyUI now saves FLUX's norms with `.weight` for `.scale`.
    spellings = (
        {name: place.key for name, place in places.items()},
        {name: re.sub(r"\.scale$", ".weight", place.key) for name, place in places.items()},
    )
    layout = max((by_keys(keys, stored) for keys in spellings), key=len)
    for name, found in layout.items():
        rows = places[name].rows
        height = heights[places[name].key]
        # One of another height is left whole, to be refused for its shape.
        if rows and rows != (range(height),) and (fused := found.weight.with_shape((height, *shapes[name][1:]))):
            layout[name] = Found(found.key, Rows.of(fused, rows))
    return layout


def _converted(converter: str, config: Any, stored: Weights) -> Layout:
    """Follows the keys through one of diffusers' converters, which is given each tensor's number in its place."""
    from diffusers.loaders import single_file_utils

    convert: Callable[..., dict[str, torch.Tensor]] = getattr(single_file_utils, converter)
    keys = list(stored)
    numbers = {_VAE_PREFIX.sub("", key): torch.tensor([number]) for number, key in enumerate(keys)}
    with suppress(KeyError, ValueError, IndexError):  # the file is in another layout
        converted = convert(numbers, config=config)
        return {name: Found(keys[number], stored[keys[number]]) for name, number in converted.items()}
    return {}


def _llama_cpp(architecture: str | None, config: Any, shapes: Shapes, stored: Weights) -> Layout:
    from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

    known = {name: member for member, name in MODEL_ARCH_NAMES.items()}
    if architecture not in known:
        return {}
    config = config.get_text_config()
    table = get_tensor_name_map(known[architecture], config.num_hidden_layers)
    is_t5 = architecture.startswith("t5")
    layout = {}
    for name, shape in shapes.items():
        inner = name.removeprefix("model.language_model.")
        candidates = [f"{'encoder' if is_t5 else 'model'}.{inner}", inner]
        keys = (table.get_name(each, try_suffixes=(".weight", ".bias")) for each in candidates)
        if (key := next((key for key in keys if key in stored), None)) is not None:
            layout[name] = Found(key, _as_transformers(architecture, config, key, stored[key], shape))
    return layout


def _as_transformers(architecture: str, config: Any, key: str, weight: Stored, shape: tuple[int, ...]) -> Stored:
    """Undoes what llama.cpp's converter does to a weight."""
    if architecture in _INTERLEAVING and re.search(r"attn_[qk]\.", key) and weight.shape == shape:
        size = config.head_dim
        heads = range(0, shape[0], size)
        return Rows.of(weight, tuple(range(head + half, head + size, 2) for head in heads for half in (0, 1)))
    if architecture.startswith("gemma") and key.endswith("norm.weight"):
        return Shifted(weight.raw, weight.shape, weight, -1.0)
    if architecture.startswith("gemma") and key == "token_embd.weight" and 0 < shape[0] - weight.shape[0] <= 64:
        # It drops the rows past the tokenizer's vocabulary. No text reads them, so any rows will do.
        return Rows.of(weight, (range(weight.shape[0]), range(shape[0] - weight.shape[0])))
    return weight
