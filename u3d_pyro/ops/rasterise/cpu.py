"""Numba kernels for rasterisation.

Each face visits only the pixels near its bounding box, and no intermediate result is saved between the passes.
"""

import math

import numpy as np
from jaxtyping import Float, Int
from numba import prange
from numpy import ndarray

from u3d_pyro.ops.rasterise.reference import EPSILON, LOGIT_CUTOFF, MIN_AREA, NEAR_PLANE, UNCOVERED_PENALTY
from u3d_pyro.utils import cached_kernel, kernel_function

Point = tuple[float, float]
Triangle = tuple[Point, Point, Point]
Face = tuple[int, int, int]
SOFTPLUS_THRESHOLD = 20.0  # Above this, softplus(x) is approximated by x.


@kernel_function
def _load_triangle(points: Float[ndarray, "vertices 3"], face: Face) -> tuple[Triangle, float]:
    """A face's image coordinates, and twice its signed area, or zero if it is culled."""
    a = np.float64(points[face[0], 0]), np.float64(points[face[0], 1])
    b = np.float64(points[face[1], 0]), np.float64(points[face[1], 1])
    c = np.float64(points[face[2], 0]), np.float64(points[face[2], 1])
    area = (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])
    in_front = min(points[face[0], 2], points[face[1], 2], points[face[2], 2]) > NEAR_PLANE
    return (a, b, c), area if in_front and abs(area) > MIN_AREA else 0.0


@kernel_function
def _get_pixel_range(corners: Triangle, axis: int, blur: float, count: int) -> tuple[int, int]:
    a, b, c = corners[0][axis], corners[1][axis], corners[2][axis]
    low, high = min(a, b, c) - blur - 0.5, max(a, b, c) + blur + 0.5
    return math.ceil(min(max(low, 0.0), count)), int(min(max(high, 0.0), count))


@kernel_function
def _centre_on_pixel(corners: Triangle, row: int, column: int) -> Triangle:
    (a, b, c), u, v = corners, column + 0.5, row + 0.5
    return (a[0] - u, a[1] - v), (b[0] - u, b[1] - v), (c[0] - u, c[1] - v)


@kernel_function
def _compute_barycentrics(a: Point, b: Point, c: Point, area: float) -> tuple[float, float, float]:
    """Barycentric coordinates of the origin."""
    inverse_area = 1 / area
    return (
        (b[0] * c[1] - b[1] * c[0]) * inverse_area,
        (c[0] * a[1] - c[1] * a[0]) * inverse_area,
        (a[0] * b[1] - a[1] * b[0]) * inverse_area,
    )


@kernel_function
def _integrate_edge(a: Point, b: Point, blur: float) -> float:
    """The signed area, in square pixels, of the part of the square around the origin that is left of the edge."""
    top, bottom = min(max(a[1], -blur), blur), min(max(b[1], -blur), blur)
    if top == bottom or max(a[0], b[0]) <= -blur:
        return 0.0
    slope = (b[0] - a[0]) / (b[1] - a[1])
    first, last = a[0] + slope * (top - a[1]) + blur, a[0] + slope * (bottom - a[1]) + blur
    start, stop = min(max(first, 0.0), 2 * blur), min(max(last, 0.0), 2 * blur)
    if abs(last - first) < 1e-6 or start == stop:
        return (bottom - top) * (start + stop) / 2
    overshoot = max(last - 2 * blur, 0.0) - max(first - 2 * blur, 0.0)
    return ((stop * stop - start * start) / 2 + 2 * blur * overshoot) / slope


@kernel_function
def _clip_edge(a: Point, b: Point, blur: float) -> tuple[float, float]:
    """The fractions along the edge at which it enters and leaves the square around the origin."""
    t_enter, t_exit = 0.0, 1.0
    for axis in range(2):
        delta = b[axis] - a[axis]
        inverse_delta = 1 / (delta if abs(delta) > EPSILON else EPSILON)
        low, high = (-blur - a[axis]) * inverse_delta, (blur - a[axis]) * inverse_delta
        t_enter, t_exit = max(t_enter, min(low, high)), min(t_exit, max(low, high))
    return t_enter, max(t_enter, t_exit)


@kernel_function
def _project_to_edge(a: Point, b: Point, edge: int) -> tuple[float, int, float, float, float]:
    """For the edge's point nearest the origin: its squared distance, `edge`, its fraction along the edge, x and y."""
    x, y = b[0] - a[0], b[1] - a[1]
    fraction = min(max(-(a[0] * x + a[1] * y) / (x * x + y * y), 0.0), 1.0)
    x, y = a[0] + fraction * x, a[1] + fraction * y
    return x * x + y * y, edge, fraction, x, y


@kernel_function
def _find_nearest_edge(a: Point, b: Point, c: Point) -> tuple[float, int, float, float, float]:
    first, second, third = _project_to_edge(a, b, 0), _project_to_edge(b, c, 1), _project_to_edge(c, a, 2)
    first = second if second[0] < first[0] else first
    return third if third[0] < first[0] else first


@kernel_function
def _forward_image(
    points: Float[ndarray, "vertices 3"],
    faces: Int[ndarray, "faces 3"],
    blur: float,
    sigmoid: bool,
    face_index: Int[ndarray, "height width"],
    coverage: Float[ndarray, "2 height width"],
) -> None:
    height, width = face_index.shape
    min_rank = np.full((height, width), np.inf)
    for index in range(len(faces)):
        face = faces[index, 0], faces[index, 1], faces[index, 2]
        corners, area = _load_triangle(points, face)
        if not area:
            continue
        depth_a, depth_b, depth_c = points[face[0], 2], points[face[1], 2], points[face[2], 2]
        (top, bottom), (left, right) = (
            _get_pixel_range(corners, 1, blur, height),
            _get_pixel_range(corners, 0, blur, width),
        )
        for row in range(top, bottom):
            for column in range(left, right):
                a, b, c = _centre_on_pixel(corners, row, column)
                bary_a, bary_b, bary_c = _compute_barycentrics(a, b, c, area)
                inside, weight = min(bary_a, bary_b, bary_c) >= 0, 0.0
                if blur and sigmoid:
                    logit = LOGIT_CUTOFF / blur**2 * _find_nearest_edge(a, b, c)[0] * (1 if inside else -1)
                    if logit > -LOGIT_CUTOFF:
                        weight = logit if logit > SOFTPLUS_THRESHOLD else math.log(1 + math.exp(logit))
                elif blur:
                    covered = _integrate_edge(a, b, blur) + _integrate_edge(b, c, blur) + _integrate_edge(c, a, blur)
                    weight = abs(covered) / (2 * blur) ** 2
                coverage[int(area > 0), row, column] += weight
                rank = UNCOVERED_PENALTY * (depth_a + depth_b + depth_c) / weight if weight > EPSILON else np.inf
                if inside:
                    rank = 1 / (bary_a / depth_a + bary_b / depth_b + bary_c / depth_c)
                if rank < min_rank[row, column]:
                    min_rank[row, column], face_index[row, column] = rank, index


@kernel_function
def _accumulate_edge_gradient(
    grad_points: Float[ndarray, "vertices 3"], face: Face, edge: int, fraction: float, gradient: Point
) -> None:
    """Distribute the gradient of a point at `fraction` along an edge to the edge's two vertices."""
    for axis in range(2):
        grad_points[face[edge], axis] += (1 - fraction) * gradient[axis]
        grad_points[face[(edge + 1) % 3], axis] += fraction * gradient[axis]


@kernel_function
def _backward_image(
    points: Float[ndarray, "vertices 3"],
    faces: Int[ndarray, "faces 3"],
    blur: float,
    sigmoid: bool,
    grad_coverage: Float[ndarray, "2 height width"],
    grad_points: Float[ndarray, "vertices 3"],
) -> None:
    height, width = grad_coverage.shape[1:]
    for index in range(len(faces)):
        face = faces[index, 0], faces[index, 1], faces[index, 2]
        corners, area = _load_triangle(points, face)
        if not area:
            continue
        (top, bottom), (left, right) = (
            _get_pixel_range(corners, 1, blur, height),
            _get_pixel_range(corners, 0, blur, width),
        )
        for row in range(top, bottom):
            for column in range(left, right):
                grad_weight = grad_coverage[int(area > 0), row, column]
                if not grad_weight:
                    continue
                a, b, c = _centre_on_pixel(corners, row, column)
                if sigmoid:
                    squared_distance, edge, fraction, x, y = _find_nearest_edge(a, b, c)
                    logit_scale = LOGIT_CUTOFF / blur**2 * (1 if min(_compute_barycentrics(a, b, c, area)) >= 0 else -1)
                    if logit_scale * squared_distance > -LOGIT_CUTOFF:
                        factor = 2 * grad_weight * logit_scale / (1 + math.exp(-logit_scale * squared_distance))
                        _accumulate_edge_gradient(grad_points, face, edge, fraction, (factor * x, factor * y))
                    continue
                # The area's derivative is the outward normal times the length of each edge inside the square.
                for edge in range(3):
                    t_enter, t_exit = _clip_edge(a, b, blur)
                    factor = grad_weight * math.copysign(t_exit - t_enter, area) / (2 * blur) ** 2
                    gradient = factor * (b[1] - a[1]), factor * (a[0] - b[0])
                    _accumulate_edge_gradient(grad_points, face, edge, (t_enter + t_exit) / 2, gradient)
                    a, b, c = b, c, a


@cached_kernel(parallel=True)
def forward(
    points: ndarray, faces: ndarray, blur: float, sigmoid: bool, coverage: ndarray, face_index: ndarray
) -> None:
    for image in prange(len(points)):
        _forward_image(points[image], faces, blur, sigmoid, face_index[image], coverage[image])


@cached_kernel(parallel=True)
def backward(
    points: ndarray, faces: ndarray, blur: float, sigmoid: bool, grad_coverage: ndarray, grad_points: ndarray
) -> None:
    for image in prange(len(points)):
        _backward_image(points[image], faces, blur, sigmoid, grad_coverage[image], grad_points[image])
