"""Solid voxelisation of closed meshes."""

import math

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numba import prange
from numpy import ndarray
from torch import Tensor

from u3d_pyro.structures import Meshes
from u3d_pyro.utils import cached_kernel, kernel_function, sync_thread_count, to_numpy

JITTER = (1e-6 * math.e, 1e-6 * math.pi, 0)  # In cells, so that no column of centres intersects an edge exactly.


def voxelise(meshes: Meshes, resolution: int, half_side: float = 1.0) -> Bool[Tensor, "*batch x y z"]:
    """Voxelise closed meshes by their winding numbers.

    Args:
        meshes: Closed, consistently oriented meshes of shape `[*batch]`.
        resolution: The number of cells along each axis.
        half_side: Half the side of the grid's cube, which is centred on the origin.

    Returns:
        True where the winding number at a cell's centre is nonzero, on the CPU.
    """
    winding = compute_winding_numbers(meshes, resolution, half_side)
    return torch.from_numpy(winding != 0).view(*meshes.shape, *winding.shape[1:])


def compute_winding_numbers(meshes: Meshes, resolution: int, half_side: float = 1.0) -> Int[ndarray, "meshes x y z"]:
    """For each cell centre, the number of upward-facing faces above it minus the number of downward-facing ones."""
    points = to_numpy(meshes.vertices.cpu().double().reshape(-1, *meshes.vertices.shape[-2:]))
    winding = np.zeros((len(points), resolution, resolution, resolution), np.int8)
    sync_thread_count()
    grid_points = (points / half_side + 1) * (resolution / 2) - 0.5 + JITTER
    _accumulate_crossings(grid_points, to_numpy(meshes.faces.cpu()), winding)
    return winding


@cached_kernel(parallel=True, error_model="numpy")
def _accumulate_crossings(
    points: Float[ndarray, "meshes vertices 3"], faces: Int[ndarray, "faces 3"], winding: Int[ndarray, "meshes x y z"]
) -> None:
    side = winding.shape[1]
    for mesh in prange(len(points)):
        for face in faces:
            ax, ay, az = points[mesh, face[0]]
            bx, by, bz = points[mesh, face[1]]
            cx, cy, cz = points[mesh, face[2]]
            for x in range(_ceil_index(min(ax, bx, cx), side), _ceil_index(max(ax, bx, cx), side)):
                for y in range(_ceil_index(min(ay, by, cy), side), _ceil_index(max(ay, by, cy), side)):
                    a = (bx - x) * (cy - y) - (by - y) * (cx - x)
                    b = (cx - x) * (ay - y) - (cy - y) * (ax - x)
                    c = (ax - x) * (by - y) - (ay - y) * (bx - x)
                    if a * b > 0 and a * c > 0:
                        for z in range(_ceil_index((a * az + b * bz + c * cz) / (a + b + c), side)):
                            winding[mesh, x, y, z] += 1 if a > 0 else -1


@kernel_function
def _ceil_index(coordinate: float, side: int) -> int:
    return math.ceil(min(coordinate, side)) if coordinate > 0 else 0
