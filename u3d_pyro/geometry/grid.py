"""Voxel grids: `[x, y, z]` over the cube [-1, 1]³, with values at cell centres."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from scipy import ndimage
from torch import Tensor

from u3d_pyro.structures import Camera


def get_cell_centres(resolution: int, device: torch.device | None = None) -> Float[Tensor, "3 cells"]:
    coordinates = (torch.arange(resolution, device=device) + 0.5) * (2 / resolution) - 1
    return torch.stack(torch.meshgrid(coordinates, coordinates, coordinates, indexing="ij")).flatten(1)


def get_cell_index(points: Float[Tensor, "*batch 3 points"], resolution: int) -> Int[Tensor, "*batch points"]:
    """The flat index of the cell that contains, or is nearest to, each point."""
    x, y, z = ((points + 1) * (resolution / 2)).clamp_(0, resolution - 1).long().unbind(-2)
    return (x * resolution + y) * resolution + z


def find_depth_cells(
    depth: Float[Tensor, "objects views height width"], cameras: Camera, resolution: int
) -> Bool[Tensor, "objects x y z"]:
    """The cells in which a pixel's ray ends. Zero depth means no measurement."""
    # A point exactly on a cell's face is assigned to the cell behind it.
    biased_depth = depth.flatten(-2)[..., None, :] + 1e-4
    points = cameras.position[..., None] + biased_depth * cameras.directions().flatten(-2)
    dummy_index = resolution**3  # Pixels with no measurement scatter to this extra element.
    index = get_cell_index(points, resolution).where(depth.flatten(-2) > 0, dummy_index).flatten(1)
    is_hit = index.new_zeros(len(depth), dummy_index + 1, dtype=torch.bool).scatter_(1, index, True)
    return is_hit[:, :dummy_index].unflatten(1, [resolution] * 3)


def find_surface_cells(solid: Bool[Tensor, "*batch x y z"]) -> Bool[Tensor, "*batch x y z"]:
    """Solid cells that have a face on an empty cell or on the grid's boundary."""
    return solid & ~_stack_neighbours(solid).all(0)


def dilate(solid: Bool[Tensor, "*batch x y z"]) -> Bool[Tensor, "*batch x y z"]:
    return solid | _stack_neighbours(solid).any(0)


def _stack_neighbours(solid: Bool[Tensor, "*batch x y z"]) -> Bool[Tensor, "6 *batch x y z"]:
    padded = F.pad(solid, [1] * 6)
    return torch.stack([padded.roll(shift, axis) for axis in (-3, -2, -1) for shift in (-1, 1)])[..., 1:-1, 1:-1, 1:-1]


def resample_volumes(
    volumes: Float[Tensor, "count x y z channels"], resolution: int
) -> Float[Tensor, "count x y z channels"]:
    if volumes.shape[1] == resolution:
        return volumes
    return F.interpolate(volumes.movedim(-1, 1), [resolution] * 3, mode="trilinear").movedim(1, -1)


def resample_solid(solid: Bool[Tensor, "x y z"], resolution: int) -> Bool[Tensor, "x y z"]:
    """Resample to `resolution`. Downsampling takes the maximum over fine cells, which preserves thin parts."""
    side = len(solid)
    for axis in range(3):
        if resolution >= side:
            solid = solid.index_select(axis, (2 * torch.arange(resolution) + 1) * side // (2 * resolution))
        else:
            coarse = solid.new_zeros([resolution if k == axis else size for k, size in enumerate(solid.shape)])
            solid = coarse.index_add_(axis, (2 * torch.arange(side) + 1) * resolution // (2 * side), solid)
    return solid


def find_exterior(solid: Bool[ndarray, "x y z"]) -> Bool[ndarray, "x y z"]:
    """The empty cells that are 6-connected to the outside of the grid."""
    regions, _ = ndimage.label(np.pad(~solid, 1, constant_values=True))
    return regions[1:-1, 1:-1, 1:-1] == regions[0, 0, 0]


def measure_largest_component(solids: Bool[Tensor, "count x y z"]) -> Float[Tensor, " count"]:
    """The fraction of each solid's cells in its largest 26-connected component; 0 if it is empty."""
    labels = (ndimage.label(solid, np.ones((3, 3, 3)))[0][solid] for solid in solids.numpy())
    return torch.tensor([np.bincount(label, minlength=1).max() / max(len(label), 1) for label in labels]).float()


def fill_enclosed(occupancy: Float[Tensor, "*batch x y z"]) -> Float[Tensor, "*batch x y z"]:
    """Set each cell to the minimum, over the six axis directions, of the maximum occupancy in that direction."""
    enclosed = torch.ones_like(occupancy)
    for axis in (-3, -2, -1):
        # A loop over slices, with the axis outermost, is many times faster than `cummax`.
        forward = occupancy.movedim(axis, 0).clone(memory_format=torch.contiguous_format)
        backward = forward.flip(0)
        for running_max in (forward, backward):
            for previous, current in itertools.pairwise(running_max):
                current.clamp_(min=previous)
        enclosed.clamp_(max=forward.minimum(backward.flip(0)).movedim(0, axis))
    return enclosed
