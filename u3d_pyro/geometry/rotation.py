"""Rotation matrices, which act on column vectors."""

import torch
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.structures import normalise_vectors


def rotation_from_6d(pair: Float[Tensor, "*batch 6"]) -> Float[Tensor, "*batch 3 3"]:
    """Orthonormalise two vectors into the images of x and y (Zhou et al. 2019).

    The representation is continuous, which none with fewer than five dimensions is.
    A standard normal `pair` gives a uniform rotation.
    """
    x = normalise_vectors(pair[..., :3])
    z = normalise_vectors(torch.linalg.cross(x, pair[..., 3:]))
    return torch.stack([x, torch.linalg.cross(z, x), z], -1)


def fit_rotation(source: Float[Tensor, "points 3"], target: Float[Tensor, "*batch points 3"]) -> Tensor:
    """The rotation that maps `source` to `target` with the least squared error."""
    left, _, right = torch.linalg.svd(target.mT @ source)
    left[..., 2] *= (left @ right).det().sign()[..., None]
    return left @ right


def compute_angle_degrees(
    first: Float[Tensor, "*batch 3 3"], second: Float[Tensor, "*batch 3 3"]
) -> Float[Tensor, "*batch"]:
    return (((first * second).sum((-2, -1)) - 1) / 2).clamp(-1, 1).acos().rad2deg()


def wrap_degrees(angles: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    """The equivalent angles from -180° to 180°."""
    return (angles + 180) % 360 - 180
