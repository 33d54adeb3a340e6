"""The colours that images show at a surface of an interpolated grid."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from u3d_pyro.geometry.grid import dilate, get_cell_centres
from u3d_pyro.geometry.sampling import sample_grids
from u3d_pyro.ops.trilinear import MIN_OCCUPANCY

RAY_OFFSETS = torch.linspace(-3, 3, 13)  # in cells, from outside to inside


def blend_surface_albedo(
    voxels: Float[Tensor, "x y z channels"], solid: Bool[Tensor, "x y z"]
) -> Float[Tensor, "x y z channels"]:
    """Give the cells on both sides of the surface of `solid` the expected albedo of a ray along their normal.

    Images constrain only that mean. Where a surface is uncertain, its outer and inner cells may have opposite tints.
    A grey grid is unchanged, since its meshes have no colours.
    """
    is_near = dilate(solid) & dilate(~solid)
    if voxels.shape[-1] != 4 or not is_near.any():
        return voxels
    logits, side = voxels[..., 0].logit(MIN_OCCUPANCY), len(voxels)
    directions = F.normalize(torch.stack(torch.gradient(logits), -1)[is_near], dim=-1)
    points = get_cell_centres(side).T[is_near.flatten(), None] + directions[:, None] * RAY_OFFSETS[:, None] * 2 / side
    grid = torch.cat([logits[..., None], voxels[..., 1:]], -1)
    samples = sample_grids(grid[None], points.flatten(0, 1)[None])[0].unflatten(0, points.shape[:2])
    occupancy = samples[..., 0].sigmoid()
    start = occupancy[:, : len(RAY_OFFSETS) // 2 + 1].argmin(1, keepdim=True)  # Further out lies another part.
    running_max = (occupancy * (torch.arange(len(RAY_OFFSETS)) >= start)).cummax(1).values
    weights = F.normalize(F.pad(running_max, (1, 0)).diff(), p=1, dim=1)
    voxels = voxels.clone()
    voxels[..., 1:][is_near] = (weights[..., None] * samples[..., 1:]).sum(1)
    return voxels
