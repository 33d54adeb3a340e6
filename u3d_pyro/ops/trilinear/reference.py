"""The reference implementation of ray marching through an interpolated grid.

Log-odds are interpolated trilinearly, so their level sets are continuous surfaces that can lie anywhere within a cell.
A ray samples them at every half cell of depth. As in `ops.march`, a sample's weight is the increase in the running
maximum of the occupancy there, and the planes are the same, except that the first three sum the log-odds' gradient.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.ops.march.reference import MEAN, compute_depth_statistic

MAX_LOGIT = 8.0  # Space below minus this is exactly empty, and a ray that reaches it has certainly terminated.
MIN_PROBABILITY = 1 / (1 + math.exp(MAX_LOGIT))


def march_rays(
    logits: Float[Tensor, "objects x+2 y+2 z+2"],
    canvas: Float[Tensor, "objects x y z channels"],
    rays: Float[Tensor, "objects views 3 4"],
    query: Float[Tensor, "objects views height width"],
    mode: int,
    blur: float,
) -> Float[Tensor, "objects views planes height width"]:
    side, device = canvas.shape[1], canvas.device
    rows, columns = (torch.arange(count, device=device) + 0.5 for count in query.shape[-2:])
    per_column, per_row, offset, position = rays[:, :, None, None, :, :, None].unbind(-2)
    # These are in the padded grid's coordinates, in which cell centres are integers.
    origin = (position + 1) * (side / 2) + 0.5
    stride = (per_column * columns[:, None, None] + per_row * rows[:, None, None, None] + offset) / 2
    inverse = 1 / stride.detach().where(stride.abs() > 1e-12, 1e-12)
    near = torch.minimum(-origin * inverse, (side + 1 - origin) * inverse).amax(-2).clamp(min=1).detach()
    indices = near.ceil() + torch.arange(math.ceil(2 * math.sqrt(3) * (side + 1)), device=device)
    points = origin + stride * indices[..., None, :]
    is_inside = ((points >= 0) & (points < side + 1)).all(-2) & (mode == MEAN or query[..., None] > 0)
    lower = points.detach().floor().clamp(0, side)
    item = torch.arange(len(canvas), device=device).view(-1, 1, 1, 1, 1)

    logit, features = points.new_zeros(()), points.new_zeros(())
    for corner in itertools.product((0, 1), repeat=3):
        x, y, z = (lower[..., axis, :].long() + corner[axis] for axis in range(3))
        u, v, w = (1 - corner[k] + (2 * corner[k] - 1) * (points - lower)[..., k, :] for k in range(3))
        signed_areas = [(2 * step - 1) * area for step, area in zip(corner, (v * w, u * w, u * v), strict=True)]
        i, j, k = ((index - 1).clamp(0, side - 1) for index in (x, y, z))
        value, albedo = logits[item, x, y, z], canvas[item, i, j, k, 1:]
        logit = logit + u * v * w * value
        gradient = torch.stack(signed_areas, -1) * value[..., None]
        features = features + torch.cat([gradient, (u * v * w)[..., None] * albedo], -1)

    occupancy = ((logit.sigmoid() - MIN_PROBABILITY) / (1 - 2 * MIN_PROBABILITY)).clamp(0, 1) * is_inside
    is_new_max = occupancy > F.pad(occupancy[..., :-1].cummax(-1).values, (1, 0))
    running_max = F.pad((occupancy * is_new_max).cummax(-1).values, (1, 0))
    depth = (indices - 0.5) / side  # The surface lies between this sample and the previous one.
    statistic = compute_depth_statistic(running_max, depth, query, mode, blur)
    sums = (running_max.diff(dim=-1)[..., None] * features).sum(-2).unbind(-1)
    return torch.stack([*sums[:3], running_max[..., -1], statistic, *sums[3:]], 2)
