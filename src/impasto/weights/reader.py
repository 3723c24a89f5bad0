"""Ties a model's parameters to a checkpoint's files, and later fills them."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from math import prod
from pathlib import Path

import torch
from torch import Tensor, nn

from impasto.errors import CheckpointError
from impasto.weights.files import open_weights, shape_of
from impasto.weights.placeholders import Piece, pieces_of, placeholder


def attach(
    model: nn.Module,
    files: Sequence[Path],
    dtype_of: Callable[[str], torch.dtype],
    other_names: Callable[[str], Sequence[str]],
    movable: Sequence[str] = ("",),
    component: str = "",
) -> None:
    """Turns every weight into a placeholder for its stored tensor; with no files, for random values.

    `other_names` may stand for a weight's own; the first that is stored is used. `movable` are the prefixes of parts
    that may be stored under other prefixes.
    """
    stored: dict[str, tuple[Path, list[int]]] = {}
    for path in files:
        with open_weights(path) as file:
            stored.update({key: (path, shape_of(tensor)) for key, tensor in file.items()})
    weights: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    keys = {name: key for name in weights for key in reversed(other_names(name)) if key in stored}
    for part in movable:
        inner = [name.removeprefix(part) for name in weights if name.startswith(part) and name not in keys]
        prefix = _common_prefix(inner, stored) if inner else ""
        keys |= {part + name: prefix + name for name in inner}
    # Stored buffers, such as a VAE's statistics, are weights too.
    weights |= {name: value for name, value in model.state_dict().items() if name in stored and value.ndim}
    for name, weight in weights.items():
        key = keys.get(name, name)
        if files and key not in stored:
            raise CheckpointError(
                f"{files[0].parent} has no tensor {[*other_names(name), key][0]!r}, which its config calls for"
            )
        source, shape = stored.get(key, (None, list(weight.shape)))
        if shape != list(weight.shape):
            raise CheckpointError(
                f"{key!r} in {source} has shape {shape}, but its config calls for {list(weight.shape)}"
            )
        owner, _, leaf = name.rpartition(".")
        piece = Piece(source, key, tuple(shape), tuple(map(range, shape)), component)
        setattr(model.get_submodule(owner), leaf, placeholder([piece], dtype_of(name)))


def _common_prefix(names: list[str], stored: Mapping[str, object]) -> str:
    """Where the model sits inside what was saved: a text encoder is often stored with a head or a vision tower."""
    candidates = ["", *(key.removesuffix(names[0]) for key in stored if key.endswith(f".{names[0]}"))]
    return max(candidates, key=lambda prefix: sum(prefix + name in stored for name in names))


def fill(model: nn.Module, device: torch.device, amend: Callable[[Piece, Tensor], None] = lambda *_: None) -> None:
    """Reads the model's remaining placeholders. `amend` may then change each piece's data in place."""
    slots: list[tuple[Piece, Tensor]] = []
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
        for name, parameter in list(module.named_parameters(recurse=False)):
            if pieces := pieces_of(parameter):
                data = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
                parts = data.split([len(piece.index[0]) for piece in pieces]) if data.ndim else [data]
                slots += zip(pieces, parts, strict=True)
                setattr(module, name, nn.Parameter(data, requires_grad=False))
    slots = sorted((slot for slot in slots if slot[1].numel()), key=lambda slot: str(slot[0].file))
    for path, group in groupby(slots, key=lambda slot: slot[0].file):
        if path is None:
            for piece, target in group:
                _randomise(target, piece)
            continue
        with open_weights(path) as file:
            for piece, target in group:
                target.copy_(file[piece.key][piece.slices])
    for piece, target in slots:
        amend(piece, target)


def read_piece(piece: Piece) -> Tensor:
    """A piece's values, in float32 on the CPU."""
    values = torch.empty([len(kept) for kept in piece.index])
    if piece.file is None:
        _randomise(values, piece)
        return values
    with open_weights(piece.file) as file:
        return values.copy_(file[piece.key][piece.slices])


def _randomise(target: Tensor, piece: Piece) -> None:
    """Values that keep activations finite, and depend on the key alone: every layout gets the same model."""
    torch.manual_seed(zlib.crc32(piece.key.encode()))
    if piece.key.endswith("bias"):
        target.zero_()
    elif prod(piece.shape[1:]) == 1:  # a norm's scale
        target.fill_(1)
    else:
        whole = target.new_empty(piece.shape, dtype=torch.float32).normal_(0, 0.5 * prod(piece.shape[1:]) ** -0.5)
        target.copy_(whole[piece.slices])
