"""Refinement of the most uncertain voxels, in a frame computed from the shape's moments.

One cell locates a surface only approximately. Moments average over all cells, so they locate flat and round surfaces
more precisely, and give a voxel's reflections at any rotation of the shape.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.utils import create_constant

VOXELS_PER_REFINED_VOXEL = 10
HIDDEN_WIDTH = 32
PRECISION_POWER = 8  # This power of the precision matrix retains only the directions of smallest variance.


class MomentFrame(NamedTuple):
    centre: Float[Tensor, "shapes 1 3"]
    precision: Float[Tensor, "shapes 3 3"]
    minor_projector: Float[Tensor, "shapes 3 3"]  # onto the minor axes (1 for a plate, 2 for a rod), with trace 1
    minor_deviation: Float[Tensor, "shapes 1 1"]  # the standard deviation along those axes
    descriptors: Float[Tensor, "shapes 1 5"]  # logs of the principal deviations, the volume and the confidence


def _compute_trace(matrices: Float[Tensor, "shapes 3 3"]) -> Float[Tensor, "shapes 1 1"]:
    return matrices.diagonal(0, 1, 2).sum(1)[:, None, None]


def compute_eigenvalues_and_inverse(
    symmetric: Float[Tensor, "shapes 3 3"],
) -> tuple[Float[Tensor, "shapes 1 3"], Float[Tensor, "shapes 3 3"]]:
    """Use closed forms (Smith 1961), since torch's solvers synchronise the GPU. The eigenvalues are ascending."""
    mean = _compute_trace(symmetric) / 3
    centred = symmetric - mean * create_constant(torch.eye(3), symmetric)
    deviation = (_compute_trace(centred @ centred) / 6).sqrt()
    angle = (_compute_trace(centred @ centred @ centred) / (6 * deviation**3)).nan_to_num().clamp(-1, 1).acos()
    cosines = ((angle + create_constant([2 * math.pi, 4 * math.pi, 0], angle)) / 3).cos()
    adjugate = torch.linalg.cross(symmetric.roll(-1, 1), symmetric.roll(1, 1))
    return mean + 2 * deviation * cosines, 3 * adjugate / _compute_trace(adjugate @ symmetric)


class VoxelRefiner(nn.Module):
    """Adds a learned correction to the logits that are closest to zero."""

    monomials: Float[Tensor, "cells 4 4"]

    def __init__(self, resolution: int) -> None:
        super().__init__()
        self.voxel_size = 2 / resolution
        homogeneous = F.pad(get_cell_centres(resolution).T, (0, 1), value=1)
        self.register_buffer("monomials", homogeneous[:, None] * homogeneous[..., None], persistent=False)
        self.voxel_embedding, self.shape_embedding = nn.Linear(7, HIDDEN_WIDTH), nn.Linear(5, HIDDEN_WIDTH)
        self.out = nn.Linear(HIDDEN_WIDTH, 1)
        with torch.no_grad():
            self.out.weight.mul_(0.1)
            self.out.bias.zero_()

    def forward(self, logits: Float[Tensor, "*batch x y z 1"]) -> Float[Tensor, "*batch x y z 1"]:
        flat = logits.reshape(-1, len(self.monomials))
        with torch.no_grad():
            indices = flat.abs().topk(flat.shape[1] // VOXELS_PER_REFINED_VOXEL, largest=False, sorted=False).indices
            frame = self.compute_frame(flat.sigmoid())
            features = self._compute_features(flat.view(-1, 1, *logits.shape[-4:-1]), indices, frame)
        features = torch.cat([flat.gather(1, indices)[..., None] / 4, features], -1)
        correction = 4 * self.out((self.voxel_embedding(features) + self.shape_embedding(frame.descriptors)).relu_())
        return flat.scatter_add(1, indices, correction[..., 0]).view_as(logits)

    def compute_frame(self, occupancy: Float[Tensor, "shapes cells"]) -> MomentFrame:
        moments = torch.tensordot(occupancy.square() + 1e-8, self.monomials, 1)
        mass = moments[:, 3:, 3:]
        centre = moments[:, 3:, :3] / mass
        voxel_covariance = create_constant(torch.eye(3), occupancy) * self.voxel_size**2 / 4
        covariance = moments[:, :3, :3] / mass - centre * centre.mT + voxel_covariance
        variances, precision = (part.to(occupancy) for part in compute_eigenvalues_and_inverse(covariance.double()))
        projector = torch.linalg.matrix_power(precision * variances[..., :1], PRECISION_POWER)
        projector = projector / _compute_trace(projector)
        volume_fraction, confidence = mass / occupancy.shape[1], mass / (occupancy.sum(1)[:, None, None] + 1e-3)
        descriptors = 0.5 * torch.cat([variances.sqrt(), volume_fraction, confidence**2], -1).log() + 1
        return MomentFrame(centre, precision, projector, _compute_trace(projector @ covariance).sqrt(), descriptors)

    def _compute_features(
        self, logits: Float[Tensor, "shapes 1 x y z"], indices: Int[Tensor, "shapes refined"], frame: MomentFrame
    ) -> Float[Tensor, "shapes refined 6"]:
        """Return three distances of each voxel, and the logits at three related points.

        The points are its projection onto the shape's medial plane or axis, and its reflections in that and the centre.
        """
        offset = self.monomials[:, 3, :3][indices] - frame.centre
        minor_offset = offset @ frame.minor_projector
        mahalanobis = torch.linalg.vecdot(offset, offset @ frame.precision).abs().sqrt()
        minor_distance = torch.linalg.vecdot(offset, minor_offset).abs().sqrt()
        distances = [mahalanobis, minor_distance / frame.minor_deviation[:, 0], minor_distance / self.voxel_size]
        points = frame.centre[:, None] + torch.stack([offset - minor_offset, offset - 2 * minor_offset, -offset], 1)
        sampled = F.grid_sample(logits, points.flip(-1)[:, None], padding_mode="border", align_corners=False)
        return torch.cat([torch.stack(distances, -1).clamp(max=4) - 2, sampled[:, 0, 0].mT.clamp(-12, 12) / 4], -1)
