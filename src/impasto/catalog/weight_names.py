"""Chooses, among the files of a component's folder, the one set that holds its weights."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from impasto.errors import CheckpointError

_DIFFUSERS = "diffusion_pytorch_model"
_BY_PRECISION = ("", "fp32", "bf16", "fp16")  # the plain weights, and then the variants that lose least
_VARIANT = re.compile(
    rf"(?:{_DIFFUSERS}|model|pytorch_model)(?:-\d+-of-\d+)?\.(\w+)(?:-\d+-of-\d+)?\.(?:safetensors|bin)"
)
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(.*)")


def variant_of(name: str) -> str | None:
    """The `fp16` of `model.fp16.safetensors`, or of one of its shards."""
    return match[1] if (match := _VARIANT.fullmatch(name)) else None


def choose_weights(where: str, names: Collection[str], library: str, read: Callable[[str], Any]) -> list[str]:
    """The chosen ones of a folder's file `names`; none if it has no weights. `read` gives a JSON file's content."""
    variants = dict.fromkeys([*_BY_PRECISION, *sorted(filter(None, map(variant_of, names)))])
    for suffix, of_transformers in (("safetensors", "model"), ("bin", "pytorch_model")):
        # A folder may hold both kinds, and each library reads its own.
        stems = (of_transformers, _DIFFUSERS) if library == "transformers" else (_DIFFUSERS, of_transformers)
        for variant in variants:
            for name in _usual_names(stems, variant, suffix):
                if name not in names:
                    continue
                is_index = name.endswith(".json")
                return listed_shards(f"{where}/{name}", read(name)) if is_index else [name]
    return _only_set(where, names)


def _usual_names(stems: tuple[str, str], variant: str, suffix: str) -> Iterator[str]:
    tag = f".{variant}" if variant else ""
    for stem in stems:
        yield f"{stem}.{suffix}.index{tag}.json"
        yield f"{stem}.{suffix}{tag}.index.json"
        yield f"{stem}{tag}.{suffix}.index.json"
        yield f"{stem}{tag}.{suffix}"


def listed_shards(where: str, index: dict[str, Any]) -> list[str]:
    """The files that a sharded checkpoint's index lists."""
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(name, str) for name in shards.values()):
        raise CheckpointError(f"{where} is damaged: its weight_map does not list the files")
    return sorted(set(shards.values()))


def _only_set(where: str, names: Collection[str]) -> list[str]:
    """The one file of any name, or the numbered shards of one."""
    found = sorted(name for name in names if name.endswith((".safetensors", ".gguf")) and not name.startswith("."))
    sets = {shard.groups() if (shard := _SHARD.fullmatch(name)) else name for name in found}
    if len(sets) > 1:
        raise CheckpointError(f"{where} holds several sets of weights ({', '.join(found[:6])}); name one file")
    if found and (shard := _SHARD.fullmatch(found[0])) and int(shard[2]) != len(found):
        raise CheckpointError(f"{where} holds {len(found)} of {int(shard[2])} shards; download the checkpoint again")
    return found
