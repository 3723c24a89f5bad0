"""A VAE pass in overlapping tiles, shared among ranks and blended as diffusers blends them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import prod

import torch
from torch import Tensor

from impasto.parallel.group import Group, balance


@dataclass(frozen=True)
class Tiling:
    """The size and spacing of a VAE's square tiles."""

    side: int  # in input pixels
    stride: int
    zoom: Fraction  # output pixels for each input pixel
    smallest: int = 1  # that the network takes. The tile before a smaller one covers it anyway.

    def scaled(self, length: int) -> int:
        return int(length * self.zoom)


def run_tiled(
    network: Callable[[Tensor], Tensor], source: Tensor, tiling: Tiling, lead: tuple[int, ...], group: Group
) -> Tensor:
    """`network` over tiles of the last two dimensions; the dimensions of its output before those are `lead`."""
    tops, lefts = (range(0, length - tiling.smallest + 1, tiling.stride) for length in source.shape[-2:])
    tiles = [source[..., top : top + tiling.side, left : left + tiling.side] for top in tops for left in lefts]
    shapes = [(*lead, *map(tiling.scaled, tile.shape[-2:])) for tile in tiles]
    tiles = run_shared(network, tiles, shapes, group)
    grid = [tiles[start : start + len(lefts)] for start in range(0, len(tiles), len(lefts))]
    return _stitch(grid, tiling)


def run_shared(
    network: Callable[[Tensor], Tensor], tiles: list[Tensor], shapes: Sequence[tuple[int, ...]], group: Group
) -> list[Tensor]:
    """Each tile's result, of that tile's dtype and of these shapes, on every rank. One rank computes each."""
    results = list(tiles)
    sizes = [prod(shape) for shape in shapes]
    placed = balance(sizes, group.size)

    own_outputs = (network(tiles[index]).flatten() for index in placed[group.index])
    own = torch.cat([tiles[0].new_empty(0), *own_outputs])  # a rank may have no tiles
    gathered = group.gather(own, [sum(sizes[index] for index in indices) for indices in placed])
    for indices, packed in zip(placed, gathered, strict=True):
        for index, flat in zip(indices, packed.split([sizes[index] for index in indices]), strict=True):
            results[index] = flat.view(shapes[index])
    return results


def _stitch(grid: list[list[Tensor]], tiling: Tiling) -> Tensor:
    """One picture from a grid of tiles, each faded in over its neighbours above and to the left."""
    stride = tiling.scaled(tiling.stride)
    overlap = tiling.scaled(tiling.side) - stride
    for row, tiles in enumerate(grid):
        for column, tile in enumerate(tiles):
            if row > 0:
                _fade_in(tile, grid[row - 1][column], overlap, dim=-2)
            if column > 0:
                _fade_in(tile, tiles[column - 1], overlap, dim=-1)
    return _join([_join(tiles, stride, dim=-1) for tiles in grid], stride, dim=-2)


def _join(tiles: list[Tensor], stride: int, dim: int) -> Tensor:
    return torch.cat([*(tile.narrow(dim, 0, stride) for tile in tiles[:-1]), tiles[-1]], dim)


def _fade_in(tile: Tensor, previous: Tensor, overlap: int, dim: int) -> None:
    extent = min(tile.shape[dim], previous.shape[dim], overlap)
    ramp = (torch.arange(extent, device=tile.device) / extent).view(-1, *[1] * (-1 - dim))
    edge = tile.narrow(dim, 0, extent)
    edge.copy_(previous.narrow(dim, -extent, extent) * (1 - ramp) + edge * ramp)
