"""Triton kernels for rasterisation, with one face per warp, whose threads cover the pixels near its bounding box.

They compute in float64, as the reference does, and no intermediate result is saved between the passes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from u3d_pyro.ops.rasterise import reference

FACE_BLOCK, PIXEL_BLOCK = 4, 32
NEAR_PLANE, MIN_AREA = tl.constexpr(reference.NEAR_PLANE), tl.constexpr(reference.MIN_AREA)
LOGIT_CUTOFF, EPSILON = tl.constexpr(reference.LOGIT_CUTOFF), tl.constexpr(reference.EPSILON)
UNCOVERED_PENALTY = tl.constexpr(reference.UNCOVERED_PENALTY)
NO_FACE_KEY = 2**63 - 1  # Above every key, and with the low half of the face index -1.


@triton.jit
def _clamp(value, low, high):
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _load_vertex(points, offset, is_face):
    x, y = tl.load(points + offset, is_face, 0.0), tl.load(points + offset + 1, is_face, 0.0)
    return x.to(tl.float64), y.to(tl.float64), tl.load(points + offset + 2, is_face, 0.0).to(tl.float64)


@triton.jit
def _get_pixel_range(a, b, c, blur, count):
    """Return the first pixel and the pixel count along one axis."""
    low = tl.ceil(_clamp(tl.minimum(a, tl.minimum(b, c)) - blur - 0.5, 0, count)).to(tl.int32)
    return low, _clamp(tl.maximum(a, tl.maximum(b, c)) + blur + 0.5, 0, count).to(tl.int32) - low


@triton.jit
def _integrate_edge(ax, ay, bx, by, blur):
    """The signed area, in square pixels, of the part of the square around the origin that is left of the edge."""
    top, bottom = _clamp(ay, -blur, blur), _clamp(by, -blur, blur)
    slope = (bx - ax) / tl.where(top == bottom, 1, by - ay)
    first, last = ax + slope * (top - ay) + blur, ax + slope * (bottom - ay) + blur
    start, stop, is_vertical = _clamp(first, 0, 2 * blur), _clamp(last, 0, 2 * blur), tl.abs(last - first) < 1e-6
    overshoot = tl.maximum(last - 2 * blur, 0) - tl.maximum(first - 2 * blur, 0)
    integral = (stop - start) * (stop + start) / 2 + 2 * blur * overshoot
    return (bottom - top) * tl.where(is_vertical, (start + stop) / 2, integral / tl.where(is_vertical, 1, last - first))


@triton.jit
def _clip_axis(a, b, blur):
    inverse = 1 / tl.where(tl.abs(b - a) > EPSILON, b - a, EPSILON)
    return -a * inverse - blur * tl.abs(inverse), -a * inverse + blur * tl.abs(inverse)


@triton.jit
def _project_to_edge(ax, ay, bx, by):
    """For the edge's point nearest the origin: its squared distance, its fraction along the edge, x and y."""
    x, y = bx - ax, by - ay
    fraction = _clamp(-(ax * x + ay * y) / tl.maximum(x * x + y * y, 1e-30), 0, 1)
    x, y = ax + fraction * x, ay + fraction * y
    return x * x + y * y, fraction, x, y


@triton.jit
def _accumulate_edge_gradient(grad_a, grad_b, ax, ay, bx, by, factor, blur, SIGMOID: tl.constexpr):
    """Add to the edge's two vertices the gradient of half its squared distance, or of the area, times `factor`."""
    if SIGMOID:
        _distance, fraction, x, y = _project_to_edge(ax, ay, bx, by)
    else:  # The area's derivative is the outward normal times the length of the edge inside the square.
        enter_x, exit_x = _clip_axis(ax, bx, blur)
        enter_y, exit_y = _clip_axis(ay, by, blur)
        t_enter = tl.maximum(tl.maximum(enter_x, enter_y), 0)
        length = tl.maximum(tl.minimum(tl.minimum(exit_x, exit_y), 1) - t_enter, 0)
        fraction, x, y = t_enter + length / 2, length * (by - ay), length * (ax - bx)
    for axis in tl.static_range(2):
        gradient = tl.where(factor != 0, factor * (y if axis else x), 0)
        total, at_b = tl.sum(gradient, 1, keep_dims=True), tl.sum(fraction * gradient, 1, keep_dims=True)
        tl.atomic_add(grad_a + axis, (total - at_b).to(tl.float32), total != at_b, "relaxed")
        tl.atomic_add(grad_b + axis, at_b.to(tl.float32), at_b != 0, "relaxed")


@triton.jit
def _rasterise_kernel(
    points,
    faces,
    coverage,
    keys,
    grad_points,
    vertex_count,
    face_count,
    height,
    width,
    blur,
    BLURRED: tl.constexpr,
    SIGMOID: tl.constexpr,
    FACES: tl.constexpr,
    PIXELS: tl.constexpr,
):
    """Accumulate into `coverage` and `keys` or, given `grad_points`, read the gradient of `coverage` there.

    A key holds a face's rank at the pixel above its index, so that one atomic minimum finds the visible face.
    """
    block_count = tl.cdiv(face_count, FACES)
    image = (tl.program_id(0) // block_count).to(tl.int64)
    face = tl.program_id(0) % block_count * FACES + tl.arange(0, FACES)[:, None]
    is_face, blur = face < face_count, tl.cast(blur, tl.float64)
    offset_a = 3 * (image * vertex_count + tl.load(faces + 3 * face, is_face, 0))
    offset_b = 3 * (image * vertex_count + tl.load(faces + 3 * face + 1, is_face, 0))
    offset_c = 3 * (image * vertex_count + tl.load(faces + 3 * face + 2, is_face, 0))
    au, av, depth_a = _load_vertex(points, offset_a, is_face)
    bu, bv, depth_b = _load_vertex(points, offset_b, is_face)
    cu, cv, depth_c = _load_vertex(points, offset_c, is_face)
    area = (bu - au) * (cv - av) - (bv - av) * (cu - au)
    is_visible = (tl.minimum(depth_a, tl.minimum(depth_b, depth_c)) > NEAR_PLANE) & (tl.abs(area) > MIN_AREA)
    left, column_count = _get_pixel_range(au, bu, cu, blur, width)
    top, row_count = _get_pixel_range(av, bv, cv, blur, height)
    pixel_count, column_count = tl.where(is_visible, column_count * row_count, 0), tl.maximum(column_count, 1)
    coverage += (2 * image + (area > 0)) * height * width

    first_index, max_pixel_count = 0, tl.max(pixel_count)
    while first_index < max_pixel_count:
        index = first_index + tl.arange(0, PIXELS)[None, :]
        column, row, is_pixel = left + index % column_count, top + index // column_count, index < pixel_count
        ax, bx, cx = au - (column + 0.5), bu - (column + 0.5), cu - (column + 0.5)
        ay, by, cy = av - (row + 0.5), bv - (row + 0.5), cv - (row + 0.5)
        area_a, area_b, area_c = bx * cy - by * cx, cx * ay - cy * ax, ax * by - ay * bx
        is_inside = (area_a * area >= 0) & (area_b * area >= 0) & (area_c * area >= 0)
        pixel = row * width + column
        if BLURRED and SIGMOID:
            distance_ab, distance_bc = _project_to_edge(ax, ay, bx, by)[0], _project_to_edge(bx, by, cx, cy)[0]
            distance = tl.minimum(tl.minimum(distance_ab, distance_bc), _project_to_edge(cx, cy, ax, ay)[0])
            logit_scale = tl.where(is_inside, 1, -1) * LOGIT_CUTOFF / (blur * blur)
            logit = logit_scale * distance
            is_pixel &= logit > -LOGIT_CUTOFF

        if grad_points is None:
            weight = tl.zeros([FACES, PIXELS], tl.float64)
            if BLURRED and SIGMOID:
                weight = tl.maximum(logit, 0) + tl.log(1 + tl.exp(-tl.abs(logit)))
            elif BLURRED:
                weight = _integrate_edge(ax, ay, bx, by, blur) + _integrate_edge(bx, by, cx, cy, blur)
                weight = tl.abs(weight + _integrate_edge(cx, cy, ax, ay, blur)) / (4 * blur * blur)
            tl.atomic_add(coverage + pixel, weight.to(tl.float32), is_pixel & (weight > 0), "relaxed")
            depth = area / (area_a / depth_a + area_b / depth_b + area_c / depth_c)
            rank = tl.where(is_inside, depth, UNCOVERED_PENALTY * (depth_a + depth_b + depth_c) / weight)
            key = rank.to(tl.float32).to(tl.int32, bitcast=True).to(tl.int64) << 32 | face
            is_candidate = is_pixel & (is_inside | (weight > EPSILON))
            tl.atomic_min(keys + image * height * width + pixel, key, is_candidate, "relaxed")
        elif BLURRED:
            factor = tl.load(coverage + pixel, is_pixel, 0.0).to(tl.float64)
            if SIGMOID:  # Only the nearest edge has a gradient.
                factor *= 2 * logit_scale / (1 + tl.exp(-logit))
                is_ab, is_bc = distance == distance_ab, (distance == distance_bc) & (distance != distance_ab)
                factor_ab, factor_bc = tl.where(is_ab, factor, 0), tl.where(is_bc, factor, 0)
                factor_ca = tl.where(is_ab | is_bc, 0, factor)
            else:
                factor_ab = factor * tl.where(area > 0, 1, -1) / (4 * blur * blur)
                factor_bc, factor_ca = factor_ab, factor_ab
            grad_a, grad_b, grad_c = grad_points + offset_a, grad_points + offset_b, grad_points + offset_c
            _accumulate_edge_gradient(grad_a, grad_b, ax, ay, bx, by, factor_ab, blur, SIGMOID)
            _accumulate_edge_gradient(grad_b, grad_c, bx, by, cx, cy, factor_bc, blur, SIGMOID)
            _accumulate_edge_gradient(grad_c, grad_a, cx, cy, ax, ay, factor_ca, blur, SIGMOID)
        first_index += PIXELS


def _launch(
    points: Tensor,
    faces: Tensor,
    blur: float,
    sigmoid: bool,
    coverage: Tensor,
    keys: Tensor | None = None,
    grad_points: Tensor | None = None,
) -> None:
    tensors = points.contiguous(), faces.contiguous(), coverage, keys, grad_points
    sizes, constants = (points.shape[1], len(faces), *coverage.shape[2:]), (blur > 0, sigmoid, FACE_BLOCK, PIXEL_BLOCK)
    # Without fused multiply-adds, two faces agree exactly on which side of their shared edge a pixel is.
    kernel = _rasterise_kernel[len(points) * triton.cdiv(len(faces), FACE_BLOCK),]
    kernel(*tensors, *sizes, float(blur), *constants, enable_fp_fusion=False)


def forward(
    points: Tensor, faces: Tensor, height: int, width: int, blur: float, sigmoid: bool
) -> tuple[Tensor, Tensor]:
    coverage = points.new_zeros(len(points), 2, height, width)
    keys = faces.new_full((len(points), height, width), NO_FACE_KEY, dtype=torch.int64)
    _launch(points, faces, blur, sigmoid, coverage, keys)
    return coverage, keys.int().to(faces.dtype)


def backward(points: Tensor, faces: Tensor, blur: float, sigmoid: bool, grad_coverage: Tensor) -> Tensor:
    grad_points = points.new_zeros(points.shape)
    _launch(points, faces, blur, sigmoid, grad_coverage.contiguous(), grad_points=grad_points)
    return grad_points
