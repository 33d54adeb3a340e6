"""Pinhole cameras: OpenCV axes (x right, y down, z forward), pixel centres at half-integers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.utils import create_constant

DEFAULT_DISTANCE = 4.0
DEFAULT_FIELD_OF_VIEW = 52.0  # Degrees. At `DEFAULT_DISTANCE`, the cube just fits from any direction.


@dataclass(frozen=True, eq=False)
class Camera:
    """A batch of pinhole cameras with one image size. Indexing selects along `*batch`.

    Args:
        intrinsics: `fx, fy, cx, cy`, in pixels.
        pose: `[R|t]`, from world to camera coordinates.
        size: The image's `(height, width)` in pixels.
    """

    intrinsics: Float[Tensor, "*batch 4"]
    pose: Float[Tensor, "*batch 3 4"]
    size: tuple[int, int]

    @staticmethod
    def facing_centre(
        position: Float[Tensor, "*batch 3"], focal: Float[Tensor, "*#batch"] | float, size: tuple[int, int]
    ) -> Camera:
        """Create cameras that look at the origin, with z up.

        Args:
            position: Camera positions in world coordinates.
            focal: The focal length in pixels.
            size: The image's `(height, width)` in pixels.

        Returns:
            Cameras of shape `[*batch]`, with centred principal points.
        """
        forward = -F.normalize(position, dim=-1)
        azimuth = torch.atan2(position[..., 1], position[..., 0])
        right = torch.stack([-azimuth.sin(), azimuth.cos(), torch.zeros_like(azimuth)], -1)
        rotation = torch.stack([right, torch.linalg.cross(forward, right), forward], -2)
        one = torch.ones_like(azimuth)
        intrinsics = torch.stack([focal * one, focal * one, size[1] / 2 * one, size[0] / 2 * one], -1)
        return Camera(intrinsics, torch.cat([rotation, -rotation @ position[..., None]], -1), size)

    @staticmethod
    def orbit(
        azimuth: Float[Tensor, "*#batch"] | float,
        elevation: Float[Tensor, "*#batch"] | float,
        size: tuple[int, int] = (64, 64),
        distance: float = DEFAULT_DISTANCE,
        field_of_view: float = DEFAULT_FIELD_OF_VIEW,
    ) -> Camera:
        """Create cameras on a sphere that look at the origin, with z up.

        Args:
            azimuth: Degrees from +x towards +y.
            elevation: Degrees above the xy plane.
            size: The image's `(height, width)` in pixels.
            distance: The distance from the origin, in world units.
            field_of_view: The horizontal field of view in degrees.

        Returns:
            Cameras with the broadcast shape of `azimuth` and `elevation`.
        """
        phi, theta = torch.broadcast_tensors(
            torch.as_tensor(azimuth).float().deg2rad(), torch.as_tensor(elevation).float().deg2rad()
        )
        direction = torch.stack([theta.cos() * phi.cos(), theta.cos() * phi.sin(), theta.sin()], -1)
        focal = size[1] / 2 / math.tan(math.radians(field_of_view) / 2)
        return Camera.facing_centre(distance * direction, focal, size)

    @property
    def shape(self) -> torch.Size:
        """The batch shape."""
        return self.pose.shape[:-2]

    def map(self, function: Callable[[Tensor], Tensor]) -> Camera:
        """Transform `intrinsics` and `pose`.

        Args:
            function: A function of a tensor that changes only its leading dimensions, device or dtype.

        Returns:
            New cameras with the same image size.
        """
        return Camera(function(self.intrinsics), function(self.pose), self.size)

    def __getitem__(self, index: Any) -> Camera:
        return self.map(lambda tensor: tensor[index])

    def expand(self, *shape: int) -> Camera:
        """Return the cameras broadcast to the batch shape `shape`, without copying."""
        return Camera(self.intrinsics.expand(*shape, 4), self.pose.expand(*shape, 3, 4), self.size)

    @property
    def is_rigid(self) -> bool:
        """Whether every R is a rotation matrix, to a tolerance of 1e-3."""
        rotation = self.pose[..., :3]
        error = rotation @ rotation.mT - torch.eye(3, device=rotation.device)
        return bool((error.abs() < 1e-3).all() and (rotation.det() > 0).all())

    @property
    def position(self) -> Float[Tensor, "*batch 3"]:
        """The camera centre in world coordinates."""
        return -(self.pose[..., :3] * self.pose[..., 3:]).sum(-2)

    @property
    def azimuth(self) -> Float[Tensor, "*batch"]:
        """The position's angle from +x towards +y, in degrees."""
        position = self.position
        return torch.atan2(position[..., 1], position[..., 0]).rad2deg()

    @property
    def elevation(self) -> Float[Tensor, "*batch"]:
        """The position's angle above the xy plane, in degrees."""
        position = self.position
        return torch.atan2(position[..., 2], position[..., :2].norm(dim=-1)).rad2deg()

    @property
    def projection(self) -> Float[Tensor, "*batch 3 4"]:
        """The projection matrix K[R|t]."""
        focal, centre = self.intrinsics[..., :2, None], self.intrinsics[..., 2:, None]
        depth = self.pose[..., 2:, :]
        return torch.cat([focal * self.pose[..., :2, :] + centre * depth, depth], -2)

    @property
    def unprojection(self) -> Float[Tensor, "*batch 3 3"]:
        """The matrix that maps (u, v, 1) to a ray direction in world coordinates, scaled to unit depth."""
        per_pixel = self.pose[..., :2, :3] / self.intrinsics[..., :2, None]
        offset = self.pose[..., 2:, :3] - (per_pixel * self.intrinsics[..., 2:, None]).sum(-2, keepdim=True)
        return torch.cat([per_pixel, offset], -2).mT

    def directions(self) -> Float[Tensor, "*batch 3 height width"]:
        """Return the direction of the ray `position + depth * direction` through each pixel centre."""
        rows, columns = (torch.arange(count, device=self.pose.device) + 0.5 for count in self.size)
        per_column, per_row, offset = self.unprojection[..., None, None].unbind(-3)
        return (per_column * columns + offset) + per_row * rows[:, None]

    def unit_directions(self) -> Float[Tensor, "*batch 3 height width"]:
        """Return `directions()`, normalised to unit length."""
        directions = self.directions()
        return directions * directions.square().sum(-3, keepdim=True).rsqrt()

    def project(
        self, points: Float[Tensor, "*#batch 3 points"]
    ) -> tuple[Float[Tensor, "*batch 2 points"], Float[Tensor, "*batch points"]]:
        """Project points into each image.

        Args:
            points: World coordinates, one point per column.

        Returns:
            Pixel coordinates (u, v), and depth. Points behind the camera get coordinates far outside the image.
        """
        return project_points(self.projection, points)

    def resized(self, size: tuple[int, int]) -> Camera:
        """Change the image resolution, keeping the field of view.

        Args:
            size: The new `(height, width)` in pixels.

        Returns:
            Cameras with scaled intrinsics.
        """
        scale_x, scale_y = size[1] / self.size[1], size[0] / self.size[0]
        return Camera(self.intrinsics * create_constant([scale_x, scale_y] * 2, self.pose), self.pose, size)

    def rotated_about_z(self, degrees: Float[Tensor, " angles"]) -> Camera:
        """Rotate a single camera about the world's z axis.

        Args:
            degrees: The increments of azimuth.

        Returns:
            One camera per increment.
        """
        generator = self.pose.new_zeros(4, 4)
        generator[0, 1], generator[1, 0] = 1, -1
        pose = self.pose @ torch.matrix_exp(degrees.deg2rad()[:, None, None] * generator)
        return Camera(self.intrinsics.expand(len(pose), 4), pose, self.size)

    def strided(self, stride: int, row: int, column: int) -> Camera:
        """Adjust the intrinsics for subsampled images.

        Args:
            stride: The step between pixels, in both directions.
            row: The first row.
            column: The first column.

        Returns:
            The cameras of `image[row::stride, column::stride]`.
        """
        shift = create_constant([0, 0, column + (1 - stride) / 2, row + (1 - stride) / 2], self.pose)
        size = len(range(row, self.size[0], stride)), len(range(column, self.size[1], stride))
        return Camera((self.intrinsics - shift) / stride, self.pose, size)


def project_points(
    projection: Float[Tensor, "*batch 3 4"], points: Float[Tensor, "*#batch 3 points"]
) -> tuple[Float[Tensor, "*batch 2 points"], Float[Tensor, "*batch points"]]:
    """`Camera.project`, given the matrices K[R|t]."""
    homogeneous = (projection[..., :3] @ points).add_(projection[..., 3:])
    depth = homogeneous[..., 2:, :]
    return (homogeneous[..., :2, :] / depth).masked_fill_(depth <= 0, -1e6), depth.squeeze(-2)
