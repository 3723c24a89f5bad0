"""Finds the stored tensors that an adapter means by a layer's name, in either layout, fused or not."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from impasto.weights.lora_formats import Leaf
from impasto.weights.original_layouts import Origin, all_origins
from impasto.weights.placeholders import Piece

# What may follow a layer's name in its tensor's. A table is named by itself.
_ENDINGS: dict[Leaf, tuple[str, ...]] = {
    "weight": ("_weight", "_scale", "", "_0_weight"),
    "bias": ("_bias", "_0_bias"),
    "modulation": ("_modulation", "_scale_shift_table"),
}

# The layers that diffusers' `fuse_projections` makes.
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}

# Spellings that no layout explains, each with the one that stands for it.
_RESPELLINGS = {
    r"^(text_model_|model_|language_model_|encoder_)+": "",  # a text encoder is saved with these or without
    r"^shared_": "embed_tokens_",  # T5's vocabulary
    r"_self_attn_to_(q|k|v|out)_": r"_self_attn_\1_proj_",  # CLIP, in early versions of diffusers
    r"^single_blocks_(\d+)_linear1_qkv_": r"single_transformer_blocks_\1_attn_to_qkv_",  # FLUX.1's, less the MLP
    r"^sformer_blocks_": "transformer_blocks_",  # from FLUX.2 exports that cut off a prefix of the wrong length
    # LTX-2's connectors
    r"^(video_|audio_)?aggregate_embed_": r"\1text_proj_in_",
    r"_embeddings_connector_(.*)_(q|k)_norm_": r"_embeddings_connector_\1_norm_\2_",
    r"_embeddings_connector_transformer_1d_": "_connector_transformer_",
    r"_embeddings_connector_": "_connector_",
}


@dataclass(frozen=True)
class Place:
    """A stored tensor, and which rows of a named layer it holds."""

    tensor: Piece
    rows: tuple[range, ...]


def _canonical(name: str) -> str:
    """The spelling in which names are compared. kohya's have underscores for dots, which cannot be undone."""
    name = name.replace(".", "_")
    for pattern, replacement in _RESPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _end_to_end(tensors: Iterable[Piece]) -> list[Place]:
    places = []
    top = 0
    for tensor in tensors:
        places.append(Place(tensor, (range(top, top + tensor.shape[0]),)))
        top += tensor.shape[0]
    return places


class LayerNames:
    """Every name of one component's tensors. `architecture` is the name of its class."""

    def __init__(self, architecture: str, tensors: Iterable[Piece]) -> None:
        self._architecture = architecture
        self._tensors = {tensor.key: tensor for tensor in tensors if tensor.shape}

    def find(self, layer: str, leaf: Leaf) -> list[Place]:
        """The tensors that make up this layer; none if the component lacks it."""
        names = (_canonical(layer + ending) for ending in _ENDINGS[leaf])
        return next((self._places[name] for name in names if name in self._places), [])

    def is_own_name(self, layer: str, leaf: Leaf) -> bool:
        """Whether diffusers has a layer of this name."""
        return any(_canonical(layer + ending) in self._own for ending in _ENDINGS[leaf])

    @cached_property
    def _places(self) -> Mapping[str, list[Place]]:
        return self._fused() | self._original() | self._own

    @cached_property
    def _own(self) -> dict[str, list[Place]]:
        return {_canonical(key): _end_to_end([tensor]) for key, tensor in self._tensors.items()}

    def _original(self) -> dict[str, list[Place]]:
        shapes = {key: tensor.shape for key, tensor in self._tensors.items()}
        layouts = [self._placed(origins) for origins in all_origins(self._architecture, shapes)]
        return {name: places for layout in reversed(layouts) for name, places in layout.items()}

    def _placed(self, origins: Mapping[str, Origin]) -> dict[str, list[Place]]:
        places = defaultdict(list)
        for key, origin in origins.items():
            places[_canonical(origin.key)].append(Place(self._tensors[key], origin.rows))
        return dict(places)

    def _fused(self) -> dict[str, list[Place]]:
        places = {}
        for fused, members in _FUSED.items():
            for key in self._tensors:
                before, found, after = key.partition(f".{members[0]}.")
                keys = [f"{before}.{member}.{after}" for member in members]
                if not found or not all(each in self._tensors for each in keys):
                    continue
                tensors = [self._tensors[each] for each in keys]
                if len({tensor.shape[1:] for tensor in tensors}) == 1:
                    places[_canonical(f"{before}.{fused}.{after}")] = _end_to_end(tensors)
        return places
