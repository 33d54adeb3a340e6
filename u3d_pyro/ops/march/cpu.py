"""Numba kernels for ray marching.

The backward pass traverses a ray again, up to its maximum, unless only its hit plane has a gradient. That is so for the
background, where the gradient reaches only the cell that the forward pass recorded in `peaks`.
"""

import math

import numpy as np
from jaxtyping import Float, Int, UInt64
from numba import prange
from numpy import ndarray

from u3d_pyro.ops.march.reference import DEPTH_PLANE, HIT_PLANE, MEAN, QUANTILE
from u3d_pyro.utils import cached_kernel, kernel_function

JOBS_PER_VIEW = 4  # so that a few views occupy every thread
EXIT_TIME = 2**48  # The fixed-point time at which a ray leaves the cube, which it enters at time 0.


@kernel_function
def _intersect_slab(origin: float, direction: float) -> tuple[float, float, float]:
    """The depths between which a ray is within [-1, 1] on one axis, and `1 / direction`."""
    inverse = 1 / (direction if abs(direction) > 1e-12 else 1e-12)
    midpoint = -origin * inverse
    return midpoint - abs(inverse), midpoint + abs(inverse), inverse


@kernel_function
def _start_axis(position: float, inverse: float, side: int, time_scale: float) -> tuple[int, int, int, int]:
    """For one axis: the first cell, the direction's sign, the time of the next face, and the time between faces."""
    cell = min(max(int((position + 1) * side / 2), 0), side - 1)
    is_positive = inverse > 0
    face = (cell + is_positive) * (2 / side) - 1
    next_time = min(max((face - position) * inverse * time_scale, 0.0), 2.0 * EXIT_TIME)
    period = min(abs(inverse) * (2 / side) * time_scale, 2.0 * EXIT_TIME)
    return cell, 2 * is_positive - 1, int(next_time) & ~3, int(period) & ~3


@kernel_function
def _traverse(
    volume: Float[ndarray, " values"],
    side: int,
    channels: int,
    rays: Float[ndarray, "3 4"],
    row: int,
    column: int,
    stop_occupancy: float,
    path: UInt64[ndarray, "cells 2"],
    strides: Int[ndarray, " 3"],
    keep_all: bool = False,
) -> tuple[int, float, float]:
    """Record in `path` the offset and entry time of each cell that raises the running maximum, up to `stop_occupancy`.

    Returns the cell count, the depth at time 0 and the depth per unit of time. Times are integers with the face's
    axis in their two low bits, so the loop needs no branch, which would often be mispredicted.
    `strides` is a work buffer. With `keep_all`, every cell on the ray is recorded.
    """
    u, v = column + 0.5, row + 0.5
    ox, oy, oz = np.float64(rays[0, 3]), np.float64(rays[1, 3]), np.float64(rays[2, 3])
    dx = rays[0, 0] * u + rays[0, 1] * v + rays[0, 2]
    dy = rays[1, 0] * u + rays[1, 1] * v + rays[1, 2]
    dz = rays[2, 0] * u + rays[2, 1] * v + rays[2, 2]
    near_x, far_x, inverse_x = _intersect_slab(ox, dx)
    near_y, far_y, inverse_y = _intersect_slab(oy, dy)
    near_z, far_z, inverse_z = _intersect_slab(oz, dz)
    near = max(near_x, near_y, near_z)
    start = max(near, 0.0)
    length = min(far_x, far_y, far_z) - 1e-9 - start
    if not length > 0:
        return 0, 0.0, 0.0
    time_scale = EXIT_TIME / length
    x, sign_x, next_x, period_x = _start_axis(ox + start * dx, inverse_x, side, time_scale)
    y, sign_y, next_y, period_y = _start_axis(oy + start * dy, inverse_y, side, time_scale)
    z, sign_z, next_z, period_z = _start_axis(oz + start * dz, inverse_z, side, time_scale)
    time, next_y, next_z = (0 if near == near_x else 1 if near == near_y else 2), next_y + 1, next_z + 2
    offset = ((x * side + y) * side + z) * channels
    strides[0], strides[1], strides[2] = sign_x * side * side * channels, sign_y * side * channels, sign_z * channels
    count, running_max = np.uint64(0), np.float32(0)
    while time < EXIT_TIME and np.uint64(offset) < np.uint64(len(volume)) and not running_max >= stop_occupancy:
        occupancy = volume[np.uint64(offset)]
        path[count, 0], path[count, 1] = offset, time
        count += np.uint64(keep_all or not occupancy <= running_max)
        running_max = running_max if occupancy <= running_max else occupancy
        time = min(next_x, next_y, next_z)
        offset += strides[np.uint64(time & 3)]
        next_x += period_x if next_x == time else 0
        next_y += period_y if next_y == time else 0
        next_z += period_z if next_z == time else 0
    return np.int64(count), start, length / EXIT_TIME


@kernel_function
def _read_cell(
    volume: Float[ndarray, " values"], path: UInt64[ndarray, "cells 2"], step: int, start: float, unit: float
) -> tuple[int, int, float, float]:
    """The offset, face axis, depth and weight of the cell at `path[step]`."""
    offset, time = path[np.uint64(step), 0], np.int64(path[np.uint64(step), 1])
    previous = volume[path[np.uint64(step - 1), 0]] if step else np.float32(0)
    return offset, np.uint64(time & 3), start + unit * time, volume[offset] - previous


@kernel_function
def compute_student_t_density(error: float, scale: float) -> float:
    """The density of a Student-t with 3 degrees of freedom and standard deviation `scale`."""
    base = 1 + (error / scale) ** 2
    return 2 / (math.pi * scale * base * base)


@kernel_function
def has_only_hit_gradient(grad_image: Float[ndarray, "planes height width"], row: int, column: int) -> bool:
    nonzero_count = 0
    for plane in range(len(grad_image)):
        nonzero_count += (plane != HIT_PLANE) & (grad_image[plane, row, column] != 0)
    return nonzero_count == 0


@cached_kernel(parallel=True, error_model="numpy")
def forward(
    canvas: Float[ndarray, "objects values"],
    side: int,
    rays: Float[ndarray, "objects views 3 4"],
    query: Float[ndarray, "objects views height width"],
    mode: int,
    blur: float,
    planes: Float[ndarray, "objects views planes height width"],
    peaks: Int[ndarray, "objects views height width"],
) -> None:
    objects, views, _, height, width = planes.shape
    channels = canvas.shape[1] // side**3
    for job in prange(objects * views * JOBS_PER_VIEW):
        item, view = job // (views * JOBS_PER_VIEW), job // JOBS_PER_VIEW % views
        volume, camera, image = canvas[item], rays[item, view], planes[item, view]
        path, strides = np.empty((3 * side + 1, 2), np.uint64), np.empty(3, np.int64)
        for row in range(job % JOBS_PER_VIEW, height, JOBS_PER_VIEW):
            for column in range(width):
                value = 1.0 if mode == MEAN else query[item, view, row, column]
                if not value > 0:
                    continue
                count, start, unit = _traverse(
                    volume, side, channels, camera, row, column, np.float32(np.inf), path, strides
                )
                statistic = 0.0
                for step in range(count):
                    offset, axis, depth, weight = _read_cell(volume, path, step, start, unit)
                    image[axis, row, column] += weight
                    image[HIT_PLANE, row, column] = volume[offset]
                    peaks[item, view, row, column] = offset
                    if mode != QUANTILE:
                        statistic += weight * (
                            depth if mode == MEAN else compute_student_t_density(depth - value, blur)
                        )
                    elif volume[offset] - weight < value:
                        statistic = depth
                    for channel in range(1, channels):
                        image[DEPTH_PLANE + channel, row, column] += weight * volume[offset + np.uint64(channel)]
                image[DEPTH_PLANE, row, column] = statistic


@cached_kernel(parallel=True, error_model="numpy")
def forward_draws(
    canvas: Float[ndarray, "objects values draws"],
    side: int,
    rays: Float[ndarray, "objects views 3 4"],
    planes: Float[ndarray, "draws objects views planes height width"],
) -> None:
    """`forward` in `MEAN` mode for draws with the same cameras: one traversal per ray, and one SIMD lane per draw."""
    draws, objects, views, plane_count, height, width = planes.shape
    channels, zero = canvas.shape[1] // side**3, np.float32(0)
    for job in prange(objects * views * height):
        item, view, row = job // (views * height), job // height % views, job % height
        volume, row_buffer = canvas[item], np.zeros((width, plane_count, draws), np.float32)
        path, strides = np.empty((3 * side + 1, 2), np.uint64), np.empty(3, np.int64)
        weight = np.empty(draws, np.float32)
        proxy = volume.ravel()[: len(volume)]  # The traversal uses only its length.
        for column in range(width):
            pixel = row_buffer[column]
            count, start, unit = _traverse(
                proxy, side, channels, rays[item, view], row, column, np.inf, path, strides, True
            )
            for step in range(count):
                offset, axis, depth, _ = _read_cell(proxy, path, step, start, unit)
                increase_count = 0
                for draw in range(draws):
                    increase_count += not volume[offset, draw] <= pixel[HIT_PLANE, draw]
                if not increase_count:
                    continue
                for draw in range(draws):
                    weight[draw] = max(volume[offset, draw] - pixel[HIT_PLANE, draw], zero)
                    pixel[HIT_PLANE, draw] = max(volume[offset, draw], pixel[HIT_PLANE, draw])
                for draw in range(draws):
                    pixel[axis, draw] += weight[draw]
                    pixel[DEPTH_PLANE, draw] += weight[draw] * np.float32(depth)
                for channel in range(1, channels):
                    for draw in range(draws):
                        pixel[DEPTH_PLANE + channel, draw] += weight[draw] * volume[offset + np.uint64(channel), draw]
        for draw in range(draws):
            for plane in range(plane_count):
                for column in range(width):
                    planes[draw, item, view, plane, row, column] = row_buffer[column, plane, draw]


@cached_kernel(parallel=True, error_model="numpy")
def backward(
    canvas: Float[ndarray, "objects values"],
    side: int,
    rays: Float[ndarray, "objects views 3 4"],
    query: Float[ndarray, "objects views height width"],
    mode: int,
    blur: float,
    hits: Float[ndarray, "objects views height width"],
    peaks: Int[ndarray, "objects views height width"],
    grad_planes: Float[ndarray, "objects views planes height width"],
    grad_canvas: Float[ndarray, "objects shards values"],
) -> None:
    """Each job accumulates into its own shard of `grad_canvas`, so no two threads write to the same cell."""
    objects, views, _, height, width = grad_planes.shape
    channels, shards = canvas.shape[1] // side**3, grad_canvas.shape[1]
    for job in prange(objects * shards):
        item, shard = job // shards, job % shards
        volume, grad_volume = canvas[item], grad_canvas[item, shard]
        path, strides = np.empty((3 * side + 1, 2), np.uint64), np.empty(3, np.int64)
        grad_volume[:] = 0
        for view in range(views):
            camera, grad_image = rays[item, view], grad_planes[item, view]
            for row in range(shard, height, shards):
                for column in range(width):
                    value = 1.0 if mode == MEAN else query[item, view, row, column]
                    hit = hits[item, view, row, column]
                    if hit == 0:
                        continue
                    peak = peaks[item, view, row, column]
                    if peak >= 0 and has_only_hit_gradient(grad_image, row, column):
                        grad_volume[peak] += grad_image[HIT_PLANE, row, column]
                        continue
                    count, start, unit = _traverse(volume, side, channels, camera, row, column, hit, path, strides)
                    grad_next_weight = 0.0  # Raising a cell's occupancy lowers the next cell's weight.
                    for step in range(count - 1, -1, -1):
                        offset, axis, depth, weight = _read_cell(volume, path, step, start, unit)
                        statistic = depth if mode == MEAN else compute_student_t_density(depth - value, blur)
                        grad_weight = grad_image[axis, row, column] + grad_image[HIT_PLANE, row, column]
                        grad_weight += grad_image[DEPTH_PLANE, row, column] * statistic
                        for channel in range(1, channels):
                            grad_albedo = grad_image[DEPTH_PLANE + channel, row, column]
                            index = offset + np.uint64(channel)
                            grad_weight += grad_albedo * volume[index]
                            grad_volume[index] += grad_albedo * weight
                        grad_volume[offset] += grad_weight - grad_next_weight
                        grad_next_weight = grad_weight
