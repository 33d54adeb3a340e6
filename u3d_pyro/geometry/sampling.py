"""Interpolation of images and grids."""

import math

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.utils import create_constant


def sample_images(
    images: Float[Tensor, "objects views channels height width"],
    pixels: Float[Tensor, "objects views 2 points"],
    mode: str = "bilinear",
) -> Float[Tensor, "objects views channels points"]:
    """Interpolate `images` at pixel coordinates (u, v), with zero padding."""
    scale = create_constant([[2 / images.shape[-1]], [2 / images.shape[-2]]], pixels)
    grid = (pixels * scale).sub_(1).flatten(0, 1).mT[:, None]
    sampled = F.grid_sample(images.flatten(0, 1), grid, mode, align_corners=False)
    return sampled.squeeze(2).unflatten(0, images.shape[:2])


def sample_grids(
    grid: Float[Tensor, "*#batch x y z width"], points: Float[Tensor, "*batch points 3"]
) -> Float[Tensor, "*batch points width"]:
    """Interpolate grids over the cube trilinearly. A point outside takes the value at the border."""
    # The points of all particles that share a grid are sampled in one call.
    grouped = points.flip(-1).reshape(-1, math.prod(grid.shape[:-4]), 1, *points.shape[-2:]).transpose(0, 1)
    sampled = F.grid_sample(grid.flatten(0, -5).movedim(-1, 1), grouped, padding_mode="border", align_corners=False)
    return sampled.permute(2, 0, 3, 4, 1).reshape(*points.shape[:-1], -1)
