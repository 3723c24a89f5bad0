"""A VAE pass in overlapping tiles, shared among ranks and blended as diffusers blends them."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from math import prod

import torch
from torch import Tensor

from impasto.parallel.group import Group


@dataclass(frozen=True)
class Tiling:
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

    placed: list[list[int]] = [[] for _ in range(group.size)]
    loads = [0] * group.size
    for index in sorted(range(len(tiles)), key=lambda index: -prod(shapes[index])):
        lightest = loads.index(min(loads))
        placed[lightest].append(index)
        loads[lightest] += prod(shapes[index])

    own = torch.cat([source.new_empty(0), *(network(tiles[index]).flatten() for index in placed[group.index])])
    for indices, packed in zip(placed, group.gather(own, loads), strict=True):
        for index, flat in zip(indices, packed.split([prod(shapes[index]) for index in indices]), strict=True):
            tiles[index] = flat.view(shapes[index])
    return _stitch([tiles[start : start + len(lefts)] for start in range(0, len(tiles), len(lefts))], tiling)


def _stitch(grid: list[list[Tensor]], tiling: Tiling) -> Tensor:
    stride = tiling.scaled(tiling.stride)
    overlap = tiling.scaled(tiling.side) - stride
    for row, tiles in enumerate(grid):
        for column, tile in enumerate(tiles):
            if row:
                _fade_in(tile, grid[row - 1][column], overlap, dim=-2)
            if column:
                _fade_in(tile, tiles[column - 1], overlap, dim=-1)
    return _join([_join(tiles, stride, dim=-1) for tiles in grid], stride, dim=-2)


def _join(tiles: list[Tensor], stride: int, dim: int) -> Tensor:
    return torch.cat([*(tile.narrow(dim, 0, stride) for tile in tiles[:-1]), tiles[-1]], dim)


def _fade_in(tile: Tensor, previous: Tensor, overlap: int, dim: int) -> None:
    extent = min(tile.shape[dim], previous.shape[dim], overlap)
    ramp = (torch.arange(extent, device=tile.device) / extent).view(-1, *[1] * (-1 - dim))
    edge = tile.narrow(dim, 0, extent)
    edge.copy_(previous.narrow(dim, -extent, extent) * (1 - ramp) + edge * ramp)
