"""Triton kernels for ray marching, with one ray per thread.

Only the hit plane is saved between the passes. The backward pass traverses each ray again, up to its maximum.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from u3d_pyro.ops.march import reference

BLOCK_SIZE = 32  # One warp, so that the test for unfinished rays needs no barrier.
# The rays of a tile have more similar lengths and cells than those of a row.
TILE_WIDTH, TILE_HEIGHT, TILE_SIZE = tl.constexpr(8), tl.constexpr(4), tl.constexpr(32)
HIT_PLANE, DEPTH_PLANE = tl.constexpr(reference.HIT_PLANE), tl.constexpr(reference.DEPTH_PLANE)
MEAN, QUANTILE = tl.constexpr(reference.MEAN), tl.constexpr(reference.QUANTILE)
PI = tl.constexpr(math.pi)


@triton.jit
def locate_pixels(image_count, height, width, BLOCK: tl.constexpr):
    """Return each ray's image, row and column, and whether that pixel exists."""
    tile_columns, tile_rows = tl.cdiv(width, TILE_WIDTH), tl.cdiv(height, TILE_HEIGHT)
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tile = lane // TILE_SIZE
    column = tile % tile_columns * TILE_WIDTH + lane % TILE_WIDTH
    row = tile // tile_columns % tile_rows * TILE_HEIGHT + lane % TILE_SIZE // TILE_WIDTH
    image = tile // (tile_columns * tile_rows)
    is_pixel = (row < height) & (column < width) & (image < image_count)
    return tl.minimum(image, image_count - 1).to(tl.int64), row, column, is_pixel


def count_programs(images: Tensor, block_size: int) -> int:
    """The grid size for `locate_pixels` on `[objects, views, height, width]` images."""
    objects, views, height, width = images.shape
    tile_count = objects * views * triton.cdiv(width, TILE_WIDTH.value) * triton.cdiv(height, TILE_HEIGHT.value)
    return triton.cdiv(tile_count * TILE_SIZE.value, block_size)


@triton.jit
def compute_student_t_density(error, scale):
    base = 1 + error * error / (scale * scale)
    return 2 / (PI * scale * base * base)


@triton.jit
def _intersect_slab(camera_row, u, v):
    """For one axis: the origin, `1 / direction`, and the depths between which a ray is within [-1, 1]."""
    direction = tl.load(camera_row) * u + tl.load(camera_row + 1) * v + tl.load(camera_row + 2)
    origin, inverse = tl.load(camera_row + 3), 1 / tl.where(tl.abs(direction) > 1e-12, direction, 1e-12)
    return origin, inverse, -origin * inverse - tl.abs(inverse), -origin * inverse + tl.abs(inverse)


@triton.jit
def _find_cell(origin, inverse, depth, side):
    return tl.minimum(tl.maximum(((origin + depth / inverse + 1) * side / 2).to(tl.int32), 0), side - 1)


@triton.jit
def _get_exit_depth(cell, origin, inverse, side):
    """It is computed from the cell's index, since a running sum would accumulate rounding errors."""
    return ((cell + (inverse > 0)) * (2 / side) - 1 - origin) * inverse


@triton.jit
def _step_axis(cell, inverse, is_crossed):
    return cell + tl.where(is_crossed, tl.where(inverse > 0, 1, -1), 0)


@triton.jit
def _march_kernel(
    canvas,
    rays,
    query,
    planes,
    hits,
    grad_canvas,
    image_count,
    view_count,
    height,
    width,
    side,
    blur,
    CHANNELS: tl.constexpr,
    MODE: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Accumulate into `planes` or, if `BACKWARD`, read their gradient there and accumulate into `grad_canvas`."""
    image, row, column, is_pixel = locate_pixels(image_count, height, width, BLOCK)
    pixel, pixel_count = row * width + column, height * width
    planes += image * (DEPTH_PLANE + CHANNELS) * pixel_count + pixel
    first_value = image // view_count * side * side * side * CHANNELS

    origin_x, inverse_x, near_x, far_x = _intersect_slab(rays + 12 * image, column + 0.5, row + 0.5)
    origin_y, inverse_y, near_y, far_y = _intersect_slab(rays + 12 * image + 4, column + 0.5, row + 0.5)
    origin_z, inverse_z, near_z, far_z = _intersect_slab(rays + 12 * image + 8, column + 0.5, row + 0.5)
    near = tl.maximum(near_x, tl.maximum(near_y, near_z))
    axis, depth = tl.where(near == near_x, 0, tl.where(near == near_y, 1, 2)), tl.maximum(near, 0.0)
    is_active = is_pixel & (depth < tl.minimum(far_x, tl.minimum(far_y, far_z)))
    x, y = _find_cell(origin_x, inverse_x, depth, side), _find_cell(origin_y, inverse_y, depth, side)
    z = _find_cell(origin_z, inverse_z, depth, side)
    if MODE != MEAN:
        target = tl.load(query + image * pixel_count + pixel, is_active, 0.0)
        is_active &= target > 0

    running_max, statistic = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    final_max = tl.full([BLOCK], float("inf"), tl.float32)
    if BACKWARD:
        final_max = tl.load(hits + image * pixel_count + pixel, is_active, 0.0)
        grad_hit = tl.load(planes + HIT_PLANE * pixel_count, is_active, 0.0)
        grad_statistic = tl.load(planes + DEPTH_PLANE * pixel_count, is_active, 0.0)
        previous_index, previous_gradient = tl.zeros([BLOCK], tl.int64), tl.zeros([BLOCK], tl.float32)
        is_active &= final_max != 0

    while tl.max(is_active.to(tl.int32)) > 0:
        exit_x, exit_y = _get_exit_depth(x, origin_x, inverse_x, side), _get_exit_depth(y, origin_y, inverse_y, side)
        exit_depth = tl.minimum(tl.minimum(exit_x, exit_y), _get_exit_depth(z, origin_z, inverse_z, side))
        index = first_value + ((x * side + y) * side + z) * CHANNELS
        occupancy = tl.load(canvas + index, is_active & (exit_depth > depth), 0.0)
        is_new_max = is_active & ~(occupancy <= running_max)  # A NaN is one, so that it reaches the image.
        weight, term = tl.where(is_new_max, occupancy - running_max, 0.0), depth
        if MODE == QUANTILE:
            statistic = tl.where(is_new_max & (running_max < target), depth, statistic)
        elif MODE != MEAN:
            term = compute_student_t_density(depth - target, blur)

        if BACKWARD:
            gradient = tl.load(planes + axis * pixel_count, is_new_max, 0.0) + grad_hit + grad_statistic * term
            for channel in tl.static_range(1, CHANNELS):
                grad_albedo = tl.load(planes + (DEPTH_PLANE + channel) * pixel_count, is_new_max, 0.0)
                gradient += grad_albedo * tl.load(canvas + index + channel, is_new_max, 0.0)
                tl.atomic_add(grad_canvas + index + channel, grad_albedo * weight, is_new_max, "relaxed")
            # Raising the previous maximum lowers this cell's weight.
            has_previous = is_new_max & (running_max > 0)
            tl.atomic_add(grad_canvas + previous_index, previous_gradient - gradient, has_previous, "relaxed")
            previous_index = tl.where(is_new_max, index, previous_index)
            previous_gradient = tl.where(is_new_max, gradient, previous_gradient)
        else:  # A pixel has one thread. Its additions are atomic only because those do not wait for a load.
            tl.atomic_add(planes + axis * pixel_count, weight, is_new_max, "relaxed")
            for channel in tl.static_range(1, CHANNELS):
                albedo = weight * tl.load(canvas + index + channel, is_new_max, 0.0)
                tl.atomic_add(planes + (DEPTH_PLANE + channel) * pixel_count, albedo, is_new_max, "relaxed")
            if MODE != QUANTILE:
                statistic += tl.where(is_new_max, weight * term, 0.0)

        running_max, depth = tl.where(is_new_max, occupancy, running_max), tl.maximum(depth, exit_depth)
        axis = tl.where(exit_x == exit_depth, 0, tl.where(exit_y == exit_depth, 1, 2))
        x, y = _step_axis(x, inverse_x, axis == 0), _step_axis(y, inverse_y, axis == 1)
        z = _step_axis(z, inverse_z, axis == 2)
        is_inside = (tl.minimum(x, tl.minimum(y, z)) >= 0) & (tl.maximum(x, tl.maximum(y, z)) < side)
        is_active &= is_inside & (running_max < final_max)

    if BACKWARD:
        tl.atomic_add(grad_canvas + previous_index, previous_gradient, running_max > 0, "relaxed")
    else:
        tl.store(planes + HIT_PLANE * pixel_count, running_max, is_pixel)
        tl.store(planes + DEPTH_PLANE * pixel_count, statistic, is_pixel)


def _launch(
    canvas: Tensor,
    rays: Tensor,
    query: Tensor,
    mode: int,
    blur: float,
    planes: Tensor,
    hits: Tensor | None = None,
    grad_canvas: Tensor | None = None,
) -> None:
    objects, views, height, width = query.shape
    inputs = canvas.contiguous(), rays.contiguous(), None if mode == reference.MEAN else query.contiguous()
    sizes = objects * views, views, height, width, canvas.shape[1]
    constants = canvas.shape[-1], mode, hits is not None, BLOCK_SIZE
    kernel = _march_kernel[count_programs(query, BLOCK_SIZE),]
    kernel(*inputs, planes, hits, grad_canvas, *sizes, float(blur), *constants, num_warps=1)


def forward(
    canvas: Tensor, rays: Tensor, query: Tensor, mode: int, blur: float, draw_count: int
) -> tuple[Tensor, Tensor]:
    planes, peaks = reference.allocate_outputs(canvas, query)
    _launch(canvas, rays, query, mode, blur, planes)
    return planes, peaks


def backward(
    canvas: Tensor,
    rays: Tensor,
    query: Tensor,
    mode: int,
    blur: float,
    hits: Tensor,
    peaks: Tensor,
    grad_planes: Tensor,
) -> Tensor:
    grad_canvas = canvas.new_zeros(canvas.shape)
    _launch(canvas, rays, query, mode, blur, grad_planes.contiguous(), hits.contiguous(), grad_canvas)
    return grad_canvas
