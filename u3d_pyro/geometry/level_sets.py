"""Definite solids, cut from occupancy grids at a level field."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.geometry.grid import resample_volumes

SMOOTHING_WEIGHT = 0.3  # in log-odds
SMOOTHING_ITERATIONS = 2


def cut_at_level(
    voxels: Float[Tensor, "*batch x y z channels"], level: Float[Tensor, "*batch _ _ _"]
) -> Float[Tensor, "*batch x y z channels"]:
    """Set the occupancy to 1 where it exceeds `level` and to 0 elsewhere. Albedo is unchanged.

    A cell whose occupancy is near the level follows its neighbours, since the sign of that difference is noise.
    """
    smoothed = margin = compute_margin(voxels, level)
    for _ in range(SMOOTHING_ITERATIONS):
        smoothed = margin.add(_compute_neighbour_votes(smoothed.clamp(-0.5, 0.5)), alpha=2 * SMOOTHING_WEIGHT)
    return torch.cat([(smoothed > 0).to(voxels)[..., None], voxels[..., 1:].expand(*margin.shape, -1)], -1)


def compute_margin(voxels: Float[Tensor, "*batch x y z channels"], level: Float[Tensor, "*batch _ _ _"]) -> Tensor:
    """The log-odds of the occupancy minus those of `level`."""
    resampled = resample_volumes(level.reshape(-1, *level.shape[-3:], 1), voxels.shape[-2])
    level = resampled.view(*level.shape[:-3], *resampled.shape[1:-1])
    occupancy = voxels[..., 0].detach().contiguous()  # `logit` is four times slower on strided values.
    return occupancy.logit(1e-6) - level.logit(1e-4)  # A certain cell never changes.


def _compute_neighbour_votes(signs: Float[Tensor, "*batch x y z"]) -> Float[Tensor, "*batch x y z"]:
    """Sum the neighbours along the most solid and the most empty axis. That is 0 in a thin plate or rod."""
    padded, inner = F.pad(signs, [1] * 6, value=-0.5), slice(1, -1)
    x = padded[..., 2:, inner, inner] + padded[..., :-2, inner, inner]
    y = padded[..., inner, 2:, inner] + padded[..., inner, :-2, inner]
    z = padded[..., inner, inner, 2:] + padded[..., inner, inner, :-2]
    return x.maximum(y).clamp_(min=z) + x.clamp_(max=y).clamp_(max=z)
