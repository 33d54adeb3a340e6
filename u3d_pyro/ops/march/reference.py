"""The reference implementation of ray marching.

A ray samples a threshold uniformly from [0, 1], and terminates on the face of the first cell whose occupancy exceeds
it. The probability of terminating in a cell, its weight, is therefore the increase in the running maximum there.

The output is a stack of planes: the summed weights of the faces normal to x, y and z; their total, the hit
probability; a statistic of depth; and the weighted sum of each albedo channel.
"""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from u3d_pyro.geometry.grid import get_cell_index
from u3d_pyro.utils import create_constant

HIT_PLANE, DEPTH_PLANE, ALBEDO_PLANE = 3, 4, 5
MEAN, DENSITY, QUANTILE = range(3)  # The depth plane's statistic. The last two skip rays whose query is zero.


def march_rays(
    canvas: Float[Tensor, "objects x y z channels"],
    rays: Float[Tensor, "objects views 3 4"],
    query: Float[Tensor, "objects views height width"],
    mode: int,
    blur: float,
) -> Float[Tensor, "objects views planes height width"]:
    objects, side = canvas.shape[:2]
    rows, columns = (create_constant(torch.arange(count), rays) + 0.5 for count in query.shape[-2:])
    per_column, per_row, offset, origin = rays[:, :, None, None, :, :, None].unbind(-2)
    direction = per_column * columns[:, None, None] + per_row * rows[:, None, None, None] + offset
    direction = direction.where(direction.abs() > 1e-12, 1e-12)

    crossings = (create_constant(torch.linspace(-1, 1, side + 1), rays) - origin) / direction
    near, entry_axis = crossings.amin(-1).max(-1, keepdim=True)
    far = crossings.amax(-1).amin(-1, keepdim=True)
    crossings, order = crossings.flatten(-2).sort(-1)
    axis = (order // (side + 1)).where(crossings > 0, entry_axis)[..., :-1]
    crossings = crossings.clamp(near.clamp(min=0), far)
    depth, exit_depth = crossings[..., :-1], crossings[..., 1:]

    cells = get_cell_index(origin + direction * (depth + exit_depth)[..., None, :] / 2, side)
    values = canvas.flatten(1, 3)[torch.arange(objects, device=cells.device).view(-1, 1, 1, 1, 1), cells]
    occupancy = values[..., 0] * (exit_depth > depth)
    if mode != MEAN:
        occupancy = occupancy * (query[..., None] > 0)
    # Among cells of equal occupancy, the first receives the gradient.
    is_new_max = occupancy > F.pad(occupancy[..., :-1].cummax(-1).values, (1, 0))
    running_max = F.pad((occupancy * is_new_max).cummax(-1).values, (1, 0))
    weights = running_max.diff(dim=-1)

    statistic = compute_depth_statistic(running_max, depth, query, mode, blur)
    facets = [(weights * (axis == index)).sum(-1) for index in range(3)]
    albedo = (weights[..., None] * values[..., 1:]).sum(-2).unbind(-1)
    return torch.stack([*facets, running_max[..., -1], statistic, *albedo], 2)


def compute_depth_statistic(
    running_max: Float[Tensor, "*rays samples+1"],
    depth: Float[Tensor, "*rays samples"],
    query: Float[Tensor, "*rays"],
    mode: int,
    blur: float,
) -> Float[Tensor, "*rays"]:
    weights = running_max.diff(dim=-1)
    if mode == MEAN:
        return (weights * depth).sum(-1)
    if mode == DENSITY:
        return (weights * 2 / (math.pi * blur) / (1 + ((depth - query[..., None]) / blur) ** 2) ** 2).sum(-1)
    return (depth * ((weights > 0) & (running_max[..., :-1] < query[..., None]))).amax(-1)


def allocate_outputs(
    canvas: Float[Tensor, "objects x y z channels"], query: Float[Tensor, "objects views height width"]
) -> tuple[Float[Tensor, "objects views planes height width"], Int[Tensor, "objects views height width"]]:
    """A kernel's planes, at zero, and its *peaks*: the index of each ray's maximum, or -1 if it is not recorded."""
    planes = canvas.new_zeros(*query.shape[:2], DEPTH_PLANE + canvas.shape[-1], *query.shape[2:])
    return planes, torch.full_like(query, -1, dtype=torch.int32, memory_format=torch.contiguous_format)
