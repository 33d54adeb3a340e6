"""Heuristic predictions of missing voxels: reflections, and extrapolation along the axes."""

import torch
from jaxtyping import Float, Int8
from torch import Tensor

from u3d_pyro.nn.layers import gather_blocks
from u3d_pyro.presets.volumes.scales import pad_volume
from u3d_pyro.structures import Voxels

# (axes, shift). An object of odd extent is half a voxel off centre, so its reflection is shifted by one voxel.
REFLECTIONS = [*[((axis,), shift) for axis in (1, 2) for shift in (-1, 0, 1)], ((3,), 0), ((1, 2, 3), 0)]
SYMMETRY_FEATURE_COUNT = len(REFLECTIONS) + 1


def compute_symmetry_features(voxels: Voxels) -> Float[Tensor, "objects half half half 8*features"]:
    """Return, in blocks of 2³ voxels, 1 to predict solid, -1 for empty, and 0 for no prediction or a known voxel."""
    signs = (2 * voxels.solid.to(torch.int8) - 1) * ~voxels.missing
    predictions = [signs.flip(axes).roll(shift, axes[0]) for axes, shift in REFLECTIONS] + [_extrapolate_signs(signs)]
    return gather_blocks(pad_volume(torch.stack(predictions, -1) * voxels.missing[..., None])).float()


def _extrapolate_signs(signs: Int8[Tensor, "objects x y z"]) -> Int8[Tensor, "objects x y z"]:
    """Return the majority vote of the nearest known voxels in the six axis directions."""
    votes = torch.zeros_like(signs)
    for axis in (1, 2, 3):
        slices, totals = signs.movedim(axis, 0).contiguous(), votes.movedim(axis, 0)
        for order in (range(len(slices)), reversed(range(len(slices)))):
            last_known = torch.zeros_like(slices[0])
            filled = torch.empty_like(slices)
            for index in order:
                last_known = filled[index] = (2 * slices[index] + last_known).sign()
            totals += filled
    return votes.sign()
