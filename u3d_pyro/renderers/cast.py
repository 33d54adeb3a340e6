"""Exact ray casting of binary voxels and analytic solids, for generating data.

It has no logic in common with the ray marcher, so each tests the other: the marcher traverses cells along each ray,
while this intersects each exposed face with the rays in its projected bounding box.
"""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Bool, Float
from numba import prange
from numpy import ndarray
from torch import Tensor

from u3d_pyro.geometry.solids import Solid
from u3d_pyro.renderers.lights import HEADLAMP, Lights
from u3d_pyro.structures import Camera, Views
from u3d_pyro.utils import cached_kernel, kernel_function, sync_thread_count, to_numpy


def cast(solid: Bool[Tensor, "x y z"], cameras: Camera) -> Views:
    """Render a binary volume exactly, without gradients.

    Args:
        solid: A cubic grid over [-1, 1]³, on the CPU.
        cameras: Cameras of shape `[views]`.

    Returns:
        Masks, depth, and the grey level `0.25 + 0.75 |normal · ray|`.
    """
    padded = np.pad(solid.numpy(), 1)
    faces = []
    for axis in range(3):
        boundaries = np.flatnonzero(padded != np.roll(padded, 1, axis))  # `argwhere` is many times slower.
        corners = np.column_stack(np.unravel_index(boundaries, padded.shape)) - 1
        faces.append(np.column_stack([corners * (2 / len(solid)) - 1, np.full(len(corners), axis)]))
    double = cameras.map(Tensor.double)
    depth, cosines = np.zeros((2, *cameras.shape, *cameras.size))
    sync_thread_count()
    projections, positions, directions = map(to_numpy, (double.projection, double.position, double.directions()))
    _intersect_faces(np.concatenate(faces), 2 / len(solid), projections, positions, directions, depth, cosines)
    mask = torch.from_numpy(depth > 0).float()
    grey = mask * (HEADLAMP.ambient + (1 - HEADLAMP.ambient) * torch.from_numpy(cosines).float())
    return Views(cameras, mask, torch.from_numpy(depth).float(), grey[..., None])


def cast_solid(solid: Solid, cameras: Camera, lights: Lights, albedo: Callable[[Tensor], Tensor]) -> Views:
    """Render the mask, depth and shaded colour of an analytic solid. `albedo` takes points in its local frame."""
    origin, rays, rotation = cameras.position, cameras.directions().flatten(-2), cameras.pose[..., :3]
    depth, normals = solid.intersect_rays(origin, rays)
    offsets, mask = depth[:, None] * rays, depth.sign()
    shading = mask * lights.compute_shading((rotation @ offsets).movedim(1, 0), (rotation @ normals).movedim(1, 0))
    colour = albedo(solid.to_local(origin[..., None] + offsets).mT) * shading[..., None]
    return Views(cameras, *(image.unflatten(1, cameras.size) for image in (mask, depth, colour)))


@cached_kernel(parallel=True, error_model="numpy")
def _intersect_faces(
    faces: Float[ndarray, "faces 4"],  # the minimum corner, and the normal's axis
    cell_size: float,
    projections: Float[ndarray, "views 3 4"],
    positions: Float[ndarray, "views 3"],
    directions: Float[ndarray, "views 3 height width"],
    depth: Float[ndarray, "views height width"],
    cosines: Float[ndarray, "views height width"],
) -> None:
    views, height, width = depth.shape
    for view in prange(views):
        matrix, origin, rays = projections[view], positions[view], directions[view]
        point = np.empty(3)  # homogeneous image coordinates
        for face in faces:
            axis = int(face[3])
            first, second = (axis + 1) % 3, (axis + 2) % 3
            left, right, top, bottom = np.inf, -np.inf, np.inf, -np.inf
            for corner in range(4):
                for k in range(3):
                    point[k] = matrix[k, 0] * face[0] + matrix[k, 1] * face[1] + matrix[k, 2] * face[2] + matrix[k, 3]
                    point[k] += cell_size * (matrix[k, first] * (corner % 2) + matrix[k, second] * (corner // 2))
                if point[2] <= 0:
                    left, right, top, bottom = -np.inf, np.inf, -np.inf, np.inf
                    break
                u, v = point[0] / point[2], point[1] / point[2]
                left, right, top, bottom = min(left, u), max(right, u), min(top, v), max(bottom, v)
            for row in range(_clamp_index(top + 0.49, height), _clamp_index(bottom + 0.51, height)):
                for column in range(_clamp_index(left + 0.49, width), _clamp_index(right + 0.51, width)):
                    t = (face[axis] - origin[axis]) / rays[axis, row, column]
                    a = origin[first] + t * rays[first, row, column] - face[first]
                    b = origin[second] + t * rays[second, row, column] - face[second]
                    inside = -1e-9 <= a <= cell_size + 1e-9 and -1e-9 <= b <= cell_size + 1e-9
                    if inside and t > 0 and not 0 < depth[view, row, column] <= t:
                        x, y, z = rays[0, row, column], rays[1, row, column], rays[2, row, column]
                        depth[view, row, column] = t
                        cosines[view, row, column] = abs(rays[axis, row, column]) / np.sqrt(x * x + y * y + z * z)


@kernel_function
def _clamp_index(coordinate: float, count: int) -> int:
    return int(min(max(coordinate, 0.0), count))
