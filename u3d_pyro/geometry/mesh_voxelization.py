"""Solid voxelisation of arbitrary triangles, which may be open, overlapping or inconsistently oriented."""

import math

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from torch import Tensor

from u3d_pyro.geometry.grid import find_exterior
from u3d_pyro.geometry.voxelise import compute_winding_numbers
from u3d_pyro.structures import Meshes
from u3d_pyro.utils import cached_kernel

SAMPLE_SPACING = 0.45  # In cells, between a face's sample points. Below 0.5, the flood fill cannot leak.
Grid = Bool[ndarray, "x y z"]


def solidify(mesh: Meshes, resolution: int) -> Bool[Tensor, "x y z"]:
    """Voxelise a mesh that need not be watertight. Enclosed cavities and surfaces with holes are filled.

    A cell is inside if it is walled in, or has an odd number of faces on both sides along two axes. So a cup whose wall
    is a single sheet is filled. A part is thin if it spans under two cells.

    Args:
        mesh: A single mesh on the CPU, in the cube [-1, 1]³.
        resolution: The number of cells along each axis.

    Returns:
        True for cells whose centres are inside the mesh, and for cells that its thin parts intersect.
    """
    side = resolution + 2  # A margin of one cell on each side.
    vertices = mesh.vertices.double() * (resolution / side)
    surface = np.zeros((side,) * 3, bool)
    # Shrink slightly, so that a face on the cube's boundary marks the cell inside it.
    _mark_surface((vertices.numpy() * (1 - 1e-6) + 1) * (side / 2), mesh.faces.numpy(), surface)
    inside = _find_interior_by_parity(vertices, mesh.faces, side)
    exterior = np.pad(find_exterior((surface | inside)[1:-1, 1:-1, 1:-1]), 1, constant_values=True)
    # Surface cells would dilate the shape by half a cell, so keep them only on and next to thin parts.
    thin = surface & ~_dilate(_apply_opening(inside))
    excess = surface & ~inside & ~_dilate(thin) & _dilate(exterior)
    return torch.from_numpy(~(exterior | excess)[1:-1, 1:-1, 1:-1])


def _find_interior_by_parity(vertices: Float[Tensor, "vertices 3"], faces: Int[Tensor, "faces 3"], side: int) -> Grid:
    """Grid with an odd number of faces on both sides, along at least two axes (Nooruddin and Turk 2003)."""
    votes = np.zeros((side,) * 3, np.uint8)
    for shift, crossings in enumerate(
        compute_winding_numbers(Meshes(torch.stack([vertices.roll(k, 1) for k in range(3)]), faces), side)
    ):
        odd = (crossings & 1).view(np.uint8)
        votes += (odd > odd[..., :1]).transpose(np.roll(range(3), -shift))
    return votes >= 2


def _apply_opening(cells: Grid) -> Grid:
    """Morphological opening: keep the cells that belong to a full 2 × 2 × 2 block."""
    flat, strides = cells.flatten(), (1, len(cells), len(cells) ** 2)
    for stride in strides:
        flat[:-stride] &= flat[stride:]
    for stride in strides:
        flat[stride:] |= flat[:-stride]
    return flat.reshape(cells.shape)


def _dilate(cells: Grid) -> Grid:
    """Dilate to all 26 neighbours. Shifting the flat array is fast, and the margin absorbs the wraparound."""
    flat = cells.ravel()
    for stride in (1, len(cells), len(cells) ** 2):
        previous, flat = flat, flat.copy()
        flat[stride:] |= previous[:-stride]
        flat[:-stride] |= previous[stride:]
    return flat.reshape(cells.shape)


@cached_kernel()
def _mark_surface(points: Float[ndarray, "vertices 3"], faces: Int[ndarray, "faces 3"], surface: Grid) -> None:
    """Mark the cells of sample points, in rows from each face's sharpest corner to its shortest edge."""
    side, lengths = len(surface), np.empty(3)
    for face in faces:
        for corner in range(3):
            u, v = points[face[corner - 1]], points[face[corner - 2]]
            lengths[corner] = math.sqrt((u[0] - v[0]) ** 2 + (u[1] - v[1]) ** 2 + (u[2] - v[2]) ** 2)
        apex = lengths.argmin()
        a, b, c = points[face[apex]], points[face[apex - 1]], points[face[apex - 2]]
        rows = int(lengths.max() / SAMPLE_SPACING) + 1
        for row in range(rows + 1):
            t = row / rows
            columns = int(t * lengths[apex] / SAMPLE_SPACING) + 1
            for column in range(columns + 1):
                s = t * column / columns
                x = a[0] + t * (b[0] - a[0]) + s * (c[0] - b[0])
                y = a[1] + t * (b[1] - a[1]) + s * (c[1] - b[1])
                z = a[2] + t * (b[2] - a[2]) + s * (c[2] - b[2])
                if min(x, y, z) >= 1 and max(x, y, z) < side - 1:
                    surface[int(x), int(y), int(z)] = True
