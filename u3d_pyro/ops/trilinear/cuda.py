"""Triton kernels for ray marching through an interpolated grid.

Points are in the padded grid's coordinates, in which cell centres are integers. Only the hit plane is saved between
the passes, and the backward pass traverses each ray that hit again.
"""

import triton
import triton.language as tl
from torch import Tensor

from u3d_pyro.ops.march import reference as march_reference
from u3d_pyro.ops.march.cuda import (
    DEPTH_PLANE,
    HIT_PLANE,
    MEAN,
    QUANTILE,
    compute_student_t_density,
    count_programs,
    locate_pixels,
)
from u3d_pyro.ops.trilinear import reference

BLOCK_SIZE = 8  # rays, whose corners one warp shares. A test over them then needs no barrier.
MAX_LOGIT, MIN_PROBABILITY = tl.constexpr(reference.MAX_LOGIT), tl.constexpr(reference.MIN_PROBABILITY)


@triton.jit
def _clip_axis(camera_row, u, v, side):
    """For one axis: the origin, the stride between samples, and the sample indices at which a ray is in the grid."""
    origin = (tl.load(camera_row + 3) + 1) * side / 2 + 0.5
    stride = (tl.load(camera_row) * u + tl.load(camera_row + 1) * v + tl.load(camera_row + 2)) / 2
    inverse = 1 / tl.where(tl.abs(stride) > 1e-12, stride, 1e-12)
    first, second = -origin * inverse, (side + 1 - origin) * inverse
    return origin, stride, tl.minimum(first, second), tl.maximum(first, second)


@triton.jit
def _get_corners(coordinate, steps, side):
    """For one axis, `[rays, 8]`: the indices in the padded grid and in the canvas, and the weights."""
    lower = tl.minimum(tl.maximum(coordinate.to(tl.int32), 0), side)
    index, fraction = lower[:, None] + steps, (coordinate - lower)[:, None]
    return index, tl.minimum(tl.maximum(index - 1, 0), side - 1), tl.where(steps == 1, fraction, 1 - fraction)


@triton.jit
def _trilinear_kernel(
    logits,
    canvas,
    rays,
    query,
    planes,
    hits,
    grad_logits,
    grad_canvas,
    grad_rays,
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
    """Accumulate into `planes` or, if `BACKWARD`, read their gradient there and accumulate into the `grad_*`."""
    image, row, column, is_pixel = locate_pixels(image_count, height, width, BLOCK)
    pixel, pixel_count, size = row * width + column, height * width, side + 2
    planes += image * (DEPTH_PLANE + CHANNELS) * pixel_count + pixel
    first_logit = (image // view_count * size * size * size)[:, None]
    first_value = (image // view_count * side * side * side * CHANNELS)[:, None]
    corner = tl.arange(0, 8)[None, :]
    step_x, step_y, step_z = corner // 4, corner // 2 % 2, corner % 2
    du, dv, dw = 2.0 * step_x - 1, 2.0 * step_y - 1, 2.0 * step_z - 1

    origin_x, stride_x, near_x, far_x = _clip_axis(rays + 12 * image, column + 0.5, row + 0.5, side)
    origin_y, stride_y, near_y, far_y = _clip_axis(rays + 12 * image + 4, column + 0.5, row + 0.5, side)
    origin_z, stride_z, near_z, far_z = _clip_axis(rays + 12 * image + 8, column + 0.5, row + 0.5, side)
    index = tl.ceil(tl.maximum(tl.maximum(near_x, near_y), tl.maximum(near_z, 1.0)))
    far = tl.minimum(tl.minimum(far_x, far_y), tl.minimum(far_z, index + 4 * size))
    is_active = is_pixel & (index < far) & (far < 2**23)  # Beyond that, adding 1 would not change the index.
    if MODE != MEAN:
        target = tl.load(query + image * pixel_count + pixel, is_active, 0.0)
        is_active &= target > 0

    zero = tl.zeros([BLOCK], tl.float32)
    running_max, previous, statistic = zero - MAX_LOGIT, zero, zero
    sum_x, sum_y, sum_z = zero, zero, zero  # of the log-odds' gradient or, if `BACKWARD`, of the gradient by the origin
    if BACKWARD:
        is_active &= tl.load(hits + image * pixel_count + pixel, is_active, 0.0) != 0
        grad_x = tl.load(planes, is_active, 0.0)[:, None]
        grad_y = tl.load(planes + pixel_count, is_active, 0.0)[:, None]
        grad_z = tl.load(planes + 2 * pixel_count, is_active, 0.0)[:, None]
        grad_hit = tl.load(planes + HIT_PLANE * pixel_count, is_active, 0.0)
        grad_statistic = tl.load(planes + DEPTH_PLANE * pixel_count, is_active, 0.0)
        moment_x, moment_y, moment_z = zero, zero, zero  # the gradient by the stride
        # Of the previous maximum: its index, its corners, and its occupancy's derivatives by them and by its point.
        last_index, last_x, last_y, last_z = zero, zero, zero, zero
        last_offsets, last_derivatives = tl.zeros([BLOCK, 8], tl.int32), tl.zeros([BLOCK, 8], tl.float32)

    while tl.max(is_active.to(tl.int32)) > 0:
        i, x, u = _get_corners(origin_x + stride_x * index, step_x, side)
        j, y, v = _get_corners(origin_y + stride_y * index, step_y, side)
        k, z, w = _get_corners(origin_z + stride_z * index, step_z, side)
        offsets, corner_weights = (i * size + j) * size + k, u * v * w
        values = tl.load(logits + first_logit + offsets, is_active[:, None], 0.0)
        logit = tl.sum(corner_weights * values, 1)
        is_new_max = is_active & ~(logit <= running_max)  # A NaN is one, so that it reaches the image.
        if tl.max(is_new_max.to(tl.int32)) > 0:
            sigmoid, is_saturated, is_read = tl.sigmoid(logit), logit >= MAX_LOGIT, is_new_max[:, None]
            occupancy = tl.where(is_saturated, 1.0, (sigmoid - MIN_PROBABILITY) / (1 - 2 * MIN_PROBABILITY))
            weight, term = tl.where(is_new_max, occupancy - previous, 0.0), (index - 0.5) / side
            normal_x, normal_y = tl.sum(du * v * w * values, 1), tl.sum(u * dv * w * values, 1)
            normal_z, cells = tl.sum(u * v * dw * values, 1), first_value + ((x * side + y) * side + z) * CHANNELS
            if MODE == QUANTILE:
                statistic = tl.where(is_new_max & (previous < target), term, statistic)
            elif MODE != MEAN:
                term = compute_student_t_density(term - target, blur)

            if BACKWARD:
                albedo_terms = tl.zeros([BLOCK, 8], tl.float32)
                for channel in tl.static_range(1, CHANNELS):
                    grad_albedo = tl.load(planes + (DEPTH_PLANE + channel) * pixel_count, is_new_max, 0.0)[:, None]
                    albedo_terms += grad_albedo * tl.load(canvas + cells + channel, is_read, 0.0)
                    grad_values = grad_albedo * weight[:, None] * corner_weights
                    tl.atomic_add(grad_canvas + cells + channel, grad_values, is_read, "relaxed")
                normal_terms = grad_x * du * v * w + grad_y * u * dv * w + grad_z * u * v * dw
                gradient = tl.sum(albedo_terms * corner_weights + values * normal_terms, 1)
                gradient = tl.where(is_new_max, gradient + grad_hit + grad_statistic * term, 0.0)
                derivative = tl.where(is_saturated, 0.0, sigmoid * (1 - sigmoid) / (1 - 2 * MIN_PROBABILITY))
                derivatives = derivative[:, None] * corner_weights
                grad_values = weight[:, None] * normal_terms + gradient[:, None] * derivatives
                tl.atomic_add(grad_logits + first_logit + offsets, grad_values, is_read, "relaxed")
                # Raising the previous maximum lowers this sample's weight.
                grad_values, has_previous = -gradient[:, None] * last_derivatives, is_read & (previous > 0)[:, None]
                tl.atomic_add(grad_logits + first_logit + last_offsets, grad_values, has_previous, "relaxed")
                point_x = weight * tl.sum(du * (albedo_terms * v * w + values * (grad_y * dv * w + grad_z * v * dw)), 1)
                point_y = weight * tl.sum(dv * (albedo_terms * u * w + values * (grad_x * du * w + grad_z * u * dw)), 1)
                point_z = weight * tl.sum(dw * (albedo_terms * u * v + values * (grad_x * du * v + grad_y * u * dv)), 1)
                normal_x, normal_y, normal_z = derivative * normal_x, derivative * normal_y, derivative * normal_z
                sum_x += point_x + gradient * (normal_x - last_x)
                sum_y += point_y + gradient * (normal_y - last_y)
                sum_z += point_z + gradient * (normal_z - last_z)
                moment_x += index * point_x + gradient * (index * normal_x - last_index * last_x)
                moment_y += index * point_y + gradient * (index * normal_y - last_index * last_y)
                moment_z += index * point_z + gradient * (index * normal_z - last_index * last_z)
                last_index, last_x = tl.where(is_new_max, index, last_index), tl.where(is_new_max, normal_x, last_x)
                last_y, last_z = tl.where(is_new_max, normal_y, last_y), tl.where(is_new_max, normal_z, last_z)
                last_offsets = tl.where(is_read, offsets, last_offsets)
                last_derivatives = tl.where(is_read, derivatives, last_derivatives)
            else:  # These additions are atomic only because those do not wait for a load.
                sum_x, sum_y, sum_z = sum_x + weight * normal_x, sum_y + weight * normal_y, sum_z + weight * normal_z
                for channel in tl.static_range(1, CHANNELS):
                    albedo = weight * tl.sum(corner_weights * tl.load(canvas + cells + channel, is_read, 0.0), 1)
                    tl.atomic_add(planes + (DEPTH_PLANE + channel) * pixel_count, albedo, is_new_max, "relaxed")
                if MODE != QUANTILE:
                    statistic += weight * term
            running_max, previous = tl.where(is_new_max, logit, running_max), tl.where(is_new_max, occupancy, previous)
        index += 1
        is_active &= (index < far) & (running_max < MAX_LOGIT)

    if BACKWARD:
        grad_rays += 6 * (image * pixel_count + pixel)
        tl.store(grad_rays, sum_x, is_pixel)
        tl.store(grad_rays + 1, sum_y, is_pixel)
        tl.store(grad_rays + 2, sum_z, is_pixel)
        tl.store(grad_rays + 3, moment_x, is_pixel)
        tl.store(grad_rays + 4, moment_y, is_pixel)
        tl.store(grad_rays + 5, moment_z, is_pixel)
    else:
        tl.store(planes, sum_x, is_pixel)
        tl.store(planes + pixel_count, sum_y, is_pixel)
        tl.store(planes + 2 * pixel_count, sum_z, is_pixel)
        tl.store(planes + HIT_PLANE * pixel_count, previous, is_pixel)
        tl.store(planes + DEPTH_PLANE * pixel_count, statistic, is_pixel)


def _launch(
    logits: Tensor, canvas: Tensor, rays: Tensor, query: Tensor, mode: int, blur: float, *buffers: Tensor | None
) -> None:
    objects, views, height, width = query.shape
    query_argument = None if mode == march_reference.MEAN else query.contiguous()
    inputs = logits.contiguous(), canvas.contiguous(), rays.contiguous(), query_argument
    sizes = objects * views, views, height, width, canvas.shape[1]
    constants = canvas.shape[-1], mode, buffers[1] is not None, BLOCK_SIZE
    kernel = _trilinear_kernel[count_programs(query, BLOCK_SIZE),]
    kernel(*inputs, *buffers, *sizes, float(blur), *constants, num_warps=1)


def forward(
    logits: Tensor, canvas: Tensor, rays: Tensor, query: Tensor, mode: int, blur: float
) -> tuple[Tensor, Tensor]:
    planes, peaks = march_reference.allocate_outputs(canvas, query)
    _launch(logits, canvas, rays, query, mode, blur, planes, *[None] * 4)
    return planes, peaks


def backward(
    logits: Tensor,
    canvas: Tensor,
    rays: Tensor,
    query: Tensor,
    mode: int,
    blur: float,
    hits: Tensor,
    peaks: Tensor,
    grad_planes: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = logits.new_zeros(logits.shape), canvas.new_zeros(canvas.shape), hits.new_empty(*hits.shape, 6)
    _launch(logits, canvas, rays, query, mode, blur, grad_planes.contiguous(), hits.contiguous(), *gradients)
    return gradients
