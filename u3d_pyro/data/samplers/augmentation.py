"""Augmentation of training volumes and views."""

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.structures import Camera, Views
from u3d_pyro.utils import copy_to_device, create_constant

_RIGHT_ANGLE_ROTATION = torch.tensor([[0.0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
RIGHT_ANGLE_ROTATIONS = torch.stack([_RIGHT_ANGLE_ROTATION.matrix_power(count) for count in range(4)])


def apply_random_symmetry(solid: Bool[Tensor, "x y z"], rotate: str, mirror: bool, rng: np.random.Generator) -> Tensor:
    """Rotate by multiples of 90° and mirror, which loses no voxel."""
    if mirror:
        solid = solid.flip([axis for axis in (0, 1) if rng.random() < 0.5])
    if rotate != "none":
        solid = solid.rot90(int(rng.integers(4)), (0, 1))
    if rotate == "any":
        # Point z up or down, and then along any axis: with the rotations about it, all 24 rotations.
        solid = solid.rot90(2 * int(rng.integers(2)), (1, 2))
        solid = solid.permute(np.roll(range(3), rng.integers(3)).tolist())
    return solid


def sample_known_mask(side: int, rng: np.random.Generator) -> Bool[Tensor, "x y z"]:
    """A mask of known cells: one side of a plane, all but a box, or random blocks."""
    cells, uniform = get_cell_centres(side).view(3, side, side, side), rng.random()
    if uniform < 0.7:
        return float(rng.choice([-1, 1])) * cells[rng.integers(3)] > rng.normal(0, 0.12)
    if uniform < 0.8:
        return torch.tensordot(torch.from_numpy(rng.normal(size=3)).float(), cells, 1) > rng.normal(0, 0.3)
    if uniform < 0.92:
        centre, half_extent = torch.from_numpy(rng.uniform([[-0.6], [0.15]], [[0.6], [0.8]], (2, 3))).view(
            2, 3, 1, 1, 1
        )
        return ((cells - centre).abs() > half_extent).any(0)
    block = torch.arange(side) // int(rng.integers(1, 7))
    return torch.from_numpy(rng.random((side,) * 3) < rng.uniform(0.05, 0.95))[block][:, block][:, :, block]


def rotate_views(views: Views, rng: np.random.Generator) -> Views:
    """The `[objects, views]` of each object after a random multiple of 90° about z. Only the cameras change."""
    rotations, cameras = RIGHT_ANGLE_ROTATIONS[rng.integers(4, size=len(views.mask))], views.cameras
    pose = cameras.pose @ copy_to_device(rotations, cameras.pose.device)[:, None]
    return replace(views, cameras=replace(cameras, pose=pose))


def mirror_views(views: Views) -> Views:
    """The `[objects, views]` of each object's reflection in x. Mirroring the images keeps the cameras right-handed."""
    cameras = views.cameras
    pose = cameras.pose * create_constant([[1, -1, -1, -1], [-1, 1, 1, 1], [-1, 1, 1, 1]], cameras.pose)
    signs, offsets = create_constant([[1, 1, -1, 1], [0, 0, cameras.size[1], 0]], pose)
    images = {name: image.flip(3) for name, image in views.images.items()}
    return Views(Camera(offsets.addcmul(signs, cameras.intrinsics), pose, cameras.size), **images)
