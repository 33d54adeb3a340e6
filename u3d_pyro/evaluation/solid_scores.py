"""Scores of a posed mesh against a ground-truth analytic solid."""

import functools
import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from u3d_pyro.evaluation.metrics import compute_iou
from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.geometry.icosphere import get_icosphere
from u3d_pyro.geometry.rotation import compute_angle_degrees, fit_rotation
from u3d_pyro.geometry.solids import Solid
from u3d_pyro.geometry.voxelise import voxelise
from u3d_pyro.structures import Meshes

GRID_HALF_SIDE, GRID_RESOLUTION = 1.5, 64  # The grid contains every painted solid at any rotation.
SPHERE_RADII = torch.linspace(0.3, 1, 71)


@functools.cache
def _get_grid_points() -> Float[Tensor, "3 cells"]:
    return GRID_HALF_SIDE * get_cell_centres(GRID_RESOLUTION)


def compute_solid_iou(mesh: Meshes, solid: Solid) -> Float[Tensor, ""]:
    predicted = voxelise(mesh, GRID_RESOLUTION, GRID_HALF_SIDE)
    return compute_iou(predicted, solid.contains(_get_grid_points()).view_as(predicted))


def compute_rotation_error(mesh: Meshes, solid: Solid) -> Float[Tensor, ""]:
    """Return the angle in degrees, ignoring symmetries. Colours are fixed to the icosphere, so it defines the pose."""
    level = round(math.log(len(mesh.faces) / 20, 4))
    return compute_angle_degrees(fit_rotation(get_icosphere(level).directions, mesh.vertices), solid.rotation)


def compute_best_sphere_ious(solids: list[Solid]) -> Float[Tensor, " solids"]:
    """Return each solid's IoU with the centred sphere whose radius maximises the mean IoU."""
    radius_bins = torch.bucketize(_get_grid_points().norm(dim=0), SPHERE_RADII)

    def count_within_radii(bins: Int[Tensor, " cells"]) -> Int[Tensor, " radii+1"]:
        return torch.bincount(bins, minlength=len(SPHERE_RADII) + 1).cumsum(0)

    intersection = torch.stack(
        [count_within_radii(radius_bins[solid.contains(_get_grid_points())]) for solid in solids]
    )
    ious = (intersection / (count_within_radii(radius_bins) + intersection[:, -1:] - intersection))[:, :-1]
    return ious[:, ious.mean(0).argmax()]
