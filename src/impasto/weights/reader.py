"""Ties a model's parameters to a checkpoint's weights, and later fills them."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from math import prod

import torch
from torch import Tensor, nn

from impasto.weights.copier import Copier
from impasto.weights.files import close_pickles
from impasto.weights.matching import Naming, match
from impasto.weights.placeholders import Piece, pieces_of, placeholder
from impasto.weights.stored import Stored, whole

_AS_NAMED = Naming()


def attach(
    model: nn.Module,
    stored: Mapping[str, Stored] | None,
    dtype_of: Callable[[str], torch.dtype],
    naming: Naming = _AS_NAMED,
    component: str = "",
) -> None:
    """Turns every weight into a placeholder for its stored one; with nothing stored, for random values."""
    weights: Mapping[str, Stored | None] = {name: None for name, _ in model.named_parameters(remove_duplicate=False)}
    if stored is not None:
        weights = {name: found.weight for name, found in match(model, stored, naming, component).items()}
    for name, weight in weights.items():
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        shape = tuple(getattr(module, leaf).shape)
        setattr(module, leaf, placeholder([Piece(weight, name, shape, whole(shape), component)], dtype_of(name)))


def fill(
    model: nn.Module,
    device: torch.device,
    amend: Callable[[Piece, Tensor], None] = lambda *_: None,
    threads: int = 4,
) -> None:
    """Reads the model's remaining placeholders. `amend` may then change each piece's data in place, on this thread."""
    places = list(_allocate(model, device))
    with Copier(device, threads) as copier:
        for piece, part in places:
            if piece.stored is not None and piece.stored.format is None:
                copier.copy(part, piece.stored.read(piece.index))
            else:  # one at a time: decoding takes several times a weight's memory, and drawing sets the global seed
                _read_into(part, piece)
    for piece, part in places:
        amend(piece, part)
    close_pickles()


def _allocate(model: nn.Module, device: torch.device) -> Iterator[tuple[Piece, Tensor]]:
    """Gives each placeholder its memory on the device, and yields each piece with its part of that."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
        for name, parameter in list(module.named_parameters(recurse=False)):
            if pieces := pieces_of(parameter):
                data = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
                parts = data.split([len(piece.index[0]) for piece in pieces]) if data.ndim else [data]
                yield from ((piece, part) for piece, part in zip(pieces, parts, strict=True) if part.numel())
                setattr(module, name, nn.Parameter(data, requires_grad=False))


def read_piece(piece: Piece) -> Tensor:
    """A piece's values, in float32 on the CPU."""
    values = torch.empty([len(kept) for kept in piece.index])
    if values.numel():
        _read_into(values, piece)
    return values


def _read_into(target: Tensor, piece: Piece) -> None:
    if piece.stored is None:
        _randomise(target, piece)
    else:
        target.copy_(piece.stored.read(piece.index))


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
