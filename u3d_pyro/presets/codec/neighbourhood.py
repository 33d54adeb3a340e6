"""The causal neighbourhood of a voxel: earlier voxels near it and near its reflections.

Voxels are ordered in wavefronts. None depends on another of its wavefront, so each wavefront is decoded in parallel.
"""

import functools
import itertools
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

WAVEFRONT_NORMAL = (9, 3, 1)  # A voxel's wavefront is the dot product of this with its index.


def _list_offsets(max_squared_norm: int) -> list[tuple[int, ...]]:
    """Return the integer offsets in a ball, nearest first."""
    cube = itertools.product(range(-3, 4), repeat=3)
    offsets = [offset for offset in cube if _dot(offset, offset) <= max_squared_norm]
    return sorted(offsets, key=lambda offset: _dot(offset, offset))


def _dot(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    return sum(a * b for a, b in zip(first, second, strict=True))


CAUSAL_OFFSETS = [offset for offset in _list_offsets(10) if _dot(offset, WAVEFRONT_NORMAL) < 0]
CAUSAL_OFFSETS += [tuple(-distance * (axis == k) for k in range(3)) for axis in range(3) for distance in (4, 6, 9)]
# Each neighbour is an offset, and the axes that are then reflected.
NEIGHBOURS = [((0, 0, 0), (0,)), ((0, 0, 0), (1,)), *[(offset, ()) for offset in CAUSAL_OFFSETS]]
NEIGHBOURS += [(offset, (axis,)) for axis in (0, 1) for offset in _list_offsets(4)[1:]]
TRIGGER_NEIGHBOUR_COUNT = 2 + 16  # The network runs only where one of this many leading neighbours is solid.


class NeighbourLayout(NamedTuple):
    # The index `cells` denotes a voxel outside the grid, and `cells + 1` one that is not yet decoded.
    neighbour_indices: Int[Tensor, "cells neighbours"]
    slab_indices: Int[Tensor, "3 cells"]  # each cell's three rows of the canvas
    wavefronts: list[Int[Tensor, " wavefront"]]


@functools.lru_cache(maxsize=2)
def get_neighbour_layout(side: int, device: torch.device) -> NeighbourLayout:
    index, normal = torch.cartesian_prod(*[torch.arange(side)] * 3), torch.tensor(WAVEFRONT_NORMAL)
    wavefront, columns = index @ normal, []
    for offset, reflected_axes in NEIGHBOURS:
        neighbour = index + torch.tensor(offset)
        neighbour[:, reflected_axes] = side - 1 - neighbour[:, reflected_axes]
        is_inside = ((neighbour >= 0) & (neighbour < side)).all(1)
        column = (neighbour @ torch.tensor([side**2, side, 1])).where(is_inside, side**3)
        columns.append(column.where(neighbour @ normal < wavefront, side**3 + 1).int())
    wavefronts = wavefront.argsort(stable=True).to(device).split(wavefront.unique(return_counts=True)[1].tolist())
    slab_indices = index.T + side * torch.arange(3)[:, None]
    return NeighbourLayout(torch.stack(columns, 1).to(device), slab_indices.to(device), list(wavefronts))
