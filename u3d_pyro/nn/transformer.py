"""Spatial transformers. A map takes each output position, in [-1, 1], to the input position to sample.

Both transformers interpolate linearly, and treat the input as zero outside its bounds.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.ops.warp import resample_separable
from u3d_pyro.utils import require


def warp_separable(
    inputs: Float[Tensor, "... size channels"],
    scale: Float[Tensor, "*batch steps axes"],
    shift: Float[Tensor, "*batch steps axes"],
    side: int,
) -> Float[Tensor, "... side channels"]:
    """Sample cubes or squares at `scale * position + shift`, and sum over steps.

    Args:
        inputs: A tensor that broadcasts to `[*batch, steps, *[size] * axes, channels]`.
        scale: The factor on each axis.
        shift: The offset on each axis, in coordinates that span [-1, 1]. It broadcasts with `scale`.
        side: The output's resolution.

    Returns:
        A tensor of shape `[*batch, *[side] * axes, channels]`.

    Raises:
        InputError: If the spatial dimensions of `inputs` differ in size.
    """
    if scale.shape != shift.shape:
        scale, shift = torch.broadcast_tensors(scale, shift)
    *sides, channels = inputs.shape[-scale.shape[-1] - 1 :]
    require(len(set(sides)) == 1, f"warp_separable takes cubes or squares, not sides of {sides}")
    if inputs.shape != (shape := (*scale.shape[:-1], *sides, channels)):
        inputs = inputs.expand(shape)
    return resample_separable(inputs, scale, shift, side)


def warp_affine(
    volumes: Float[Tensor, "*batch x y z channels"], maps: Float[Tensor, "*batch count 3 4"], side: int
) -> Float[Tensor, "*batch count side side side channels"]:
    """Sample each volume at `A @ position + b`, once for each of its maps.

    Args:
        volumes: The volumes to sample.
        maps: Affine matrices `[A|b]`, in coordinates that span [-1, 1].
        side: The output's resolution.

    Returns:
        One resampled volume per map.
    """
    maps = maps.flip(-2)  # `grid_sample` lists the last axis first.
    grid = get_cell_centres(side, maps.device).to(maps).T @ maps[..., :3].mT + maps[..., None, :, 3]
    inputs = volumes.reshape(-1, *volumes.shape[-4:]).movedim(-1, 1)
    sampled = F.grid_sample(inputs, grid.view(len(inputs), -1, side, side, 3), align_corners=False)
    return sampled.movedim(1, -1).reshape(*maps.shape[:-2], side, side, side, -1)
