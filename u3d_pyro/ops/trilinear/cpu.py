"""Numba kernels for ray marching through an interpolated grid.

Points are in the padded grid's coordinates, in which cell centres are integers. Eight adjacent centres span a *block*.
Grids are flat and offsets unsigned, so that indexing is one addition. `peaks` is as in `ops.march.cpu`.
"""

import math

import numpy as np
from jaxtyping import Float, Int, UInt32
from numba import prange
from numpy import float32, int32, ndarray, uint32, uint64

from u3d_pyro.ops.march.cpu import compute_student_t_density, has_only_hit_gradient
from u3d_pyro.ops.march.reference import DEPTH_PLANE, HIT_PLANE, MEAN, QUANTILE
from u3d_pyro.ops.trilinear.reference import MAX_LOGIT, MIN_PROBABILITY
from u3d_pyro.utils import cached_kernel, kernel_function

ZERO, ONE = float32(0), float32(1)
FLOOR, RANGE = float32(MIN_PROBABILITY), float32(1 - 2 * MIN_PROBABILITY)
LANE_COUNT = 8  # Loops are padded to a multiple of it, so that they have no scalar remainder.
# The rows of `Samples`: each axis's block index, with its fraction three rows on. The last row is in a path's order.
X, Y, Z, INDEX, OCCUPANCY = 0, 1, 2, 6, 7
Samples = Float[ndarray, "rows samples"]
Indices = UInt32[ndarray, " samples"]
Vector = tuple[float, float, float]
Block = tuple[int, int, int, int]  # the offset of its lowest corner, and the strides along x, y and z


@kernel_function
def _find_block_maxima(logits: Float[ndarray, " cells"], size: int) -> tuple[ndarray, Float[ndarray, "2 3"]]:
    """Each block's maximum, at the offset of its lowest corner, and the bounding box of those that are not empty."""
    maxima, box = logits, np.zeros((2, 3), float32)
    for stride in (1, size, size * size):  # `np.maximum` takes seconds to compile.
        previous, maxima = maxima, np.empty(len(maxima) - stride, float32)
        for index in range(uint64(len(maxima))):
            lower, upper = previous[index], previous[index + uint64(stride)]
            maxima[index] = lower if lower > upper or lower != lower else upper
    box[0, 0] = box[0, 1] = box[0, 2] = size
    for x in range(size - 1):
        for y in range(size - 1):
            column, first, last = maxima[(x * size + y) * size :], size, 0
            for z in range(size - 1):
                is_empty = column[z] <= -MAX_LOGIT
                first, last = min(first, size if is_empty else z), max(last, 0 if is_empty else z + 1)
            if last:
                box[0, 0], box[0, 1], box[0, 2] = min(box[0, 0], x), min(box[0, 1], y), min(box[0, 2], first)
                box[1, 0], box[1, 1], box[1, 2] = x + 1, max(box[1, 1], y + 1), max(box[1, 2], last)
    return maxima, box


@kernel_function
def _clip_axis(
    camera: Float[ndarray, "3 4"], box: Float[ndarray, "2 3"], axis: int, row: int, column: int, side: int
) -> tuple[float, float, float, float]:
    """For one axis: the origin, the stride between samples, and the sample indices at which a ray is in `box`."""
    origin = (camera[axis, 3] + 1.0) * (side / 2) + 0.5
    stride = (camera[axis, 0] * (column + 0.5) + camera[axis, 1] * (row + 0.5) + camera[axis, 2]) / 2
    inverse = 1 / (stride if abs(stride) > 1e-12 else 1e-12)
    first, second = (box[0, axis] - origin) * inverse, (box[1, axis] - origin) * inverse
    return origin, stride, min(first, second), max(first, second)


@kernel_function
def _locate(samples: Samples, offsets: Indices, sample: int, side: int) -> tuple[Block, Vector]:
    """A sample's block in the padded grid, and its fractions of that block."""
    size, fractions = uint64(side + 2), (samples[X + 3, sample], samples[Y + 3, sample], samples[Z + 3, sample])
    return (uint64(offsets[sample]), size * size, size, uint64(1)), fractions


@kernel_function
def _to_canvas_block(samples: Samples, sample: int, side: int, channels: int) -> Block:
    """The canvas has no padding, so a block on its boundary repeats the nearest cell."""
    i, j, k = int(samples[X, sample]), int(samples[Y, sample]), int(samples[Z, sample])
    offset = ((max(i - 1, 0) * side + max(j - 1, 0)) * side + max(k - 1, 0)) * channels
    x, y, z = (0 < i < side) * side * side, (0 < j < side) * side, 0 < k < side
    return uint64(offset), uint64(x * channels), uint64(y * channels), uint64(z * channels)


@kernel_function
def _interpolate(grid: Float[ndarray, " values"], block: Block, fractions: Vector) -> tuple[float, Vector, Vector]:
    """The value, its gradient, and its second derivatives by yz, xz and xy. The compiler drops those not used."""
    (offset, x, y, z), (a, b, c) = block, fractions
    v00, v01, v10, v11 = grid[offset], grid[offset + y], grid[offset + x], grid[offset + x + y]
    d00, d01 = grid[offset + z] - v00, grid[offset + y + z] - v01
    d10, d11 = grid[offset + x + z] - v10, grid[offset + x + y + z] - v11
    v00, v01, v10, v11 = v00 + c * d00, v01 + c * d01, v10 + c * d10, v11 + c * d11
    dy0, dy1, dyz0, dyz1 = v01 - v00, v11 - v10, d01 - d00, d11 - d10
    v0, v1, dz0, dz1 = v00 + b * dy0, v10 + b * dy1, d00 + b * dyz0, d10 + b * dyz1
    gradient = v1 - v0, dy0 + a * (dy1 - dy0), dz0 + a * (dz1 - dz0)
    return v0 + a * (v1 - v0), gradient, (dyz0 + a * (dyz1 - dyz0), dz1 - dz0, dy1 - dy0)


@kernel_function
def _scatter(grid: Float[ndarray, " values"], block: Block, fractions: Vector, value: float, gradient: Vector) -> None:
    """The adjoint of `_interpolate`'s value and gradient."""
    (offset, x, y, z), (a, b, c), (dx, dy, dz) = block, fractions, gradient
    v1, dy1, dz1 = a * value + dx, a * dy, a * dz
    v0, dy0, dz0 = value - v1, dy - dy1, dz - dz1
    v01, v11, d01, d11 = b * v0 + dy0, b * v1 + dy1, b * dz0, b * dz1
    _scatter_edge(grid, offset, z, c, v0 - v01, dz0 - d01)
    _scatter_edge(grid, offset + y, z, c, v01, d01)
    _scatter_edge(grid, offset + x, z, c, v1 - v11, dz1 - d11)
    _scatter_edge(grid, offset + x + y, z, c, v11, d11)


@kernel_function
def _scatter_edge(grid: ndarray, offset: int, stride: int, fraction: float, value: float, derivative: float) -> None:
    upper = fraction * value + derivative
    grid[offset] += value - upper
    grid[offset + stride] += upper


@kernel_function
def _fill_axis(samples: Samples, axis: int, start: float, stride: float, count: int, side: int) -> None:
    """Split the samples' coordinate into a block index and a fraction, in a loop that is vectorised."""
    for sample in range(uint64(count)):
        coordinate = float32(start) + float32(stride) * samples[INDEX, sample]
        lower = np.floor(coordinate)
        lower = (lower if lower < float32(side) else float32(side)) if lower > ZERO else ZERO
        samples[axis, sample], samples[axis + 3, sample] = lower, coordinate - lower


@kernel_function
def _traverse(
    logits: Float[ndarray, " cells"],
    maxima: Float[ndarray, " blocks"],
    box: Float[ndarray, "2 3"],
    side: int,
    camera: Float[ndarray, "3 4"],
    row: int,
    column: int,
    samples: Samples,
    offsets: Indices,
    path: Indices,
    peak: int,
) -> tuple[int, int]:
    """Record in `path` the `samples` that raise the running maximum. Return their count, and the index of sample 0.

    Unless `peak` is negative, it is the index of the only sample to take.
    """
    origin_x, stride_x, near_x, far_x = _clip_axis(camera, box, 0, row, column, side)
    origin_y, stride_y, near_y, far_y = _clip_axis(camera, box, 1, row, column, side)
    origin_z, stride_z, near_z, far_z = _clip_axis(camera, box, 2, row, column, side)
    near, far = max(near_x, near_y, near_z, 1.0), min(far_x, far_y, far_z)
    if not (box[0, 0] < box[1, 0] and near < far < 1e9):
        return 0, 0
    first, last = (math.ceil(near), int(far)) if peak < 0 else (peak, peak)
    sample_count, size = min(last + 1 - first, len(path)), side + 2
    padded_count = (sample_count + LANE_COUNT - 1) & -LANE_COUNT
    _fill_axis(samples, X, origin_x + stride_x * first, stride_x, padded_count, side)
    _fill_axis(samples, Y, origin_y + stride_y * first, stride_y, padded_count, side)
    _fill_axis(samples, Z, origin_z + stride_z * first, stride_z, padded_count, side)
    for sample in range(uint64(padded_count)):
        i, j, k = int32(samples[X, sample]), int32(samples[Y, sample]), int32(samples[Z, sample])
        offsets[sample] = (i * size + j) * size + k
    count, running_max = uint64(0), float32(-MAX_LOGIT)
    for sample in range(uint64(sample_count)):
        block, fractions = _locate(samples, offsets, sample, side)
        if not maxima[block[0]] <= running_max:
            logit = _interpolate(logits, block, fractions)[0]
            path[count], samples[OCCUPANCY, count] = sample, logit
            count += uint64(not logit <= running_max)
            running_max = running_max if logit <= running_max else logit
            if not running_max < MAX_LOGIT:  # A NaN stops the ray too, and reaches the image.
                break
    for step in range(count):
        logit = samples[OCCUPANCY, step]
        samples[OCCUPANCY, step] = ONE if logit >= MAX_LOGIT else (ONE / (ONE + np.exp(-logit)) - FLOOR) / RANGE
    return int(count), first


@kernel_function
def _allocate_buffers(side: int) -> tuple[Samples, Indices, Indices]:
    """The `samples`, `offsets` and `path` of `_traverse`."""
    samples = np.empty((OCCUPANCY + 1, 4 * side + 4 + LANE_COUNT), float32)
    for sample in range(samples.shape[1]):
        samples[INDEX, sample] = sample
    return samples, np.empty(samples.shape[1], uint32), np.empty(4 * side + 4, uint32)


@cached_kernel(parallel=True, error_model="numpy")
def forward(
    logits: Float[ndarray, "objects cells"],
    canvas: Float[ndarray, "objects values"],
    side: int,
    rays: Float[ndarray, "objects views 3 4"],
    query: Float[ndarray, "objects views height width"],
    mode: int,
    blur: float,
    planes: Float[ndarray, "objects views planes height width"],
    peaks: Int[ndarray, "objects views height width"],
    shard_count: int,
) -> None:
    """Each of an object's `shard_count` jobs takes every such row."""
    objects, views, _, height, width = planes.shape
    channels = canvas.shape[1] // side**3
    for job in prange(objects * shard_count):
        item, (samples, offsets, path) = job // shard_count, _allocate_buffers(side)
        grid, volume = logits[item], canvas[item]
        maxima, box = _find_block_maxima(grid, side + 2)
        for view in range(views):
            camera, image = rays[item, view], planes[item, view]
            for row in range(job % shard_count, height, shard_count):
                for column in range(width):
                    target = 1.0 if mode == MEAN else query[item, view, row, column]
                    if not target > 0:
                        continue
                    previous, statistic, sum_x, sum_y, sum_z = ZERO, 0.0, ZERO, ZERO, ZERO
                    count, first = _traverse(grid, maxima, box, side, camera, row, column, samples, offsets, path, -1)
                    for step in range(uint64(count)):
                        sample, occupancy = path[step], samples[OCCUPANCY, step]
                        weight, depth = occupancy - previous, (first - 0.5 + samples[INDEX, sample]) * (1 / side)
                        peaks[item, view, row, column] = first + sample
                        if mode != QUANTILE:
                            term = depth if mode == MEAN else compute_student_t_density(depth - target, blur)
                            statistic += weight * term
                        elif previous < target:
                            statistic = depth
                        block, fractions = _locate(samples, offsets, sample, side)
                        dx, dy, dz = _interpolate(grid, block, fractions)[1]
                        sum_x, sum_y, sum_z = sum_x + weight * dx, sum_y + weight * dy, sum_z + weight * dz
                        previous, (offset, x, y, z) = occupancy, _to_canvas_block(samples, sample, side, channels)
                        for channel in range(1, channels):
                            albedo = _interpolate(volume, (offset + uint64(channel), x, y, z), fractions)[0]
                            image[DEPTH_PLANE + channel, row, column] += weight * albedo
                    image[0, row, column], image[1, row, column], image[2, row, column] = sum_x, sum_y, sum_z
                    image[HIT_PLANE, row, column], image[DEPTH_PLANE, row, column] = previous, statistic


@cached_kernel(parallel=True, error_model="numpy")
def backward(
    logits: Float[ndarray, "objects cells"],
    canvas: Float[ndarray, "objects values"],
    side: int,
    rays: Float[ndarray, "objects views 3 4"],
    query: Float[ndarray, "objects views height width"],
    mode: int,
    blur: float,
    hits: Float[ndarray, "objects views height width"],
    peaks: Int[ndarray, "objects views height width"],
    grad_planes: Float[ndarray, "objects views planes height width"],
    grad_logits: Float[ndarray, "objects shards cells"],
    grad_canvas: Float[ndarray, "objects shards values"],
    grad_rays: Float[ndarray, "objects views height width 6"],
) -> None:
    """Each job accumulates into its own shard. `grad_rays` receives the gradients by each origin and stride."""
    objects, views, height, width = hits.shape
    channels, shard_count = canvas.shape[1] // side**3, grad_canvas.shape[1]
    for job in prange(objects * shard_count):
        item, shard, (samples, offsets, path) = job // shard_count, job % shard_count, _allocate_buffers(side)
        grid, volume = logits[item], canvas[item]
        grad_grid, grad_volume = grad_logits[item, shard], grad_canvas[item, shard]
        maxima, box = _find_block_maxima(grid, side + 2)
        for view in range(views):
            camera, grad_image, grad_ray = rays[item, view], grad_planes[item, view], grad_rays[item, view]
            for row in range(shard, height, shard_count):
                for column in range(width):
                    if hits[item, view, row, column] == 0:
                        continue
                    target = 1.0 if mode == MEAN else query[item, view, row, column]
                    gx, gy, gz = grad_image[0, row, column], grad_image[1, row, column], grad_image[2, row, column]
                    grad_next_weight = ZERO  # Raising a sample's occupancy lowers the next sample's weight.
                    peak = peaks[item, view, row, column] if has_only_hit_gradient(grad_image, row, column) else -1
                    count, first = _traverse(grid, maxima, box, side, camera, row, column, samples, offsets, path, peak)
                    for step in range(count - 1, -1, -1):
                        sample, occupancy = path[uint64(step)], samples[OCCUPANCY, uint64(step)]
                        index = float32(first) + samples[INDEX, sample]
                        weight = occupancy - (samples[OCCUPANCY, uint64(step - 1)] if step else ZERO)
                        depth = (index - 0.5) * (1 / side)
                        term = float32(depth if mode == MEAN else compute_student_t_density(depth - target, blur))
                        block, fractions = _locate(samples, offsets, sample, side)
                        _, (dx, dy, dz), (dyz, dxz, dxy) = _interpolate(grid, block, fractions)
                        grad_weight = grad_image[HIT_PLANE, row, column] + grad_image[DEPTH_PLANE, row, column] * term
                        grad_weight += gx * dx + gy * dy + gz * dz
                        px, py, pz = gy * dxy + gz * dxz, gx * dxy + gz * dyz, gx * dxz + gy * dyz  # by the point
                        offset, x, y, z = _to_canvas_block(samples, sample, side, channels)
                        for channel in range(1, channels):
                            cells, grad = (
                                (offset + uint64(channel), x, y, z),
                                grad_image[DEPTH_PLANE + channel, row, column],
                            )
                            albedo, (ax, ay, az), _ = _interpolate(volume, cells, fractions)
                            grad_weight += grad * albedo
                            px, py, pz = px + grad * ax, py + grad * ay, pz + grad * az
                            _scatter(grad_volume, cells, fractions, weight * grad, (ZERO, ZERO, ZERO))
                        sigmoid = FLOOR + RANGE * occupancy
                        derivative = sigmoid * (ONE - sigmoid) / RANGE if occupancy < 1 else ZERO
                        grad_logit, grad_next_weight = (grad_weight - grad_next_weight) * derivative, grad_weight
                        _scatter(grad_grid, block, fractions, grad_logit, (weight * gx, weight * gy, weight * gz))
                        _add_to_ray(grad_ray, row, column, 0, index, weight * px + grad_logit * dx)
                        _add_to_ray(grad_ray, row, column, 1, index, weight * py + grad_logit * dy)
                        _add_to_ray(grad_ray, row, column, 2, index, weight * pz + grad_logit * dz)


@kernel_function
def _add_to_ray(grad_ray: ndarray, row: int, column: int, axis: int, index: float, grad_point: float) -> None:
    grad_ray[row, column, axis] += grad_point
    grad_ray[row, column, 3 + axis] += grad_point * index
