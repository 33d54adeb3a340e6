"""Numba kernels for separable resampling. They process the axes from last to first, and skip out-of-range samples."""

import numpy as np
from jaxtyping import Float
from numba import prange
from numpy import ndarray

from u3d_pyro.utils import cached_kernel, kernel_function, sum_pairwise

Vector = Float[ndarray, " values"]
Sizes = tuple[int, int, int]  # the row count, and the axis's input and output sizes


@kernel_function
def _resample(
    source: Vector, target: Vector, grad_source: Vector | None, sizes: Sizes, inner: int, scale: float, shift: float
) -> tuple[float, float]:
    """Resample `source`, of shape `[rows, size, inner]`, and add it to `target`, of shape `[rows, side, inner]`.

    If `grad_source` is given, run the backward pass instead: `target` holds the output's gradient, the source's is
    added to `grad_source`, and the gradients of `scale` and `shift` are returned.
    """
    rows, size, side = sizes
    grad_scale, grad_shift = 0.0, 0.0
    terms = np.empty(inner, np.float32)
    for cell in range(side):
        position = (cell + 0.5) * (2 / side) - 1
        index = (scale * position + shift) * (size / 2) + (size - 1) / 2
        if index <= -1 or index >= size:
            continue
        low = min(max(int(np.floor(index)), -1), size - 1)
        has_low, has_high = np.float32(low >= 0), np.float32(low + 1 < size)
        low_weight, high_weight = np.float32(low + 1 - index) * has_low, np.float32(index - low) * has_high
        if grad_source is not None:
            terms[:] = 0
        for row in range(rows):
            low_start = np.uint64((row * size + max(low, 0)) * inner)
            high_start = np.uint64((row * size + min(low + 1, size - 1)) * inner)
            start = np.uint64((row * side + cell) * inner)
            if grad_source is None:
                for k in range(np.uint64(inner)):
                    target[start + k] += low_weight * source[low_start + k] + high_weight * source[high_start + k]
            else:
                for k in range(np.uint64(inner)):
                    difference = has_high * source[high_start + k] - has_low * source[low_start + k]
                    terms[k] += target[start + k] * difference
                for k in range(np.uint64(inner)):
                    grad_source[low_start + k] += low_weight * target[start + k]
                for k in range(np.uint64(inner)):
                    grad_source[high_start + k] += high_weight * target[start + k]
        if grad_source is not None:
            grad_index = sum_pairwise(terms)
            grad_scale, grad_shift = grad_scale + grad_index * position, grad_shift + grad_index
    return grad_scale * size / 2, grad_shift * size / 2


@cached_kernel(error_model="numpy")
def _resample_axis(
    source: Vector, target: Vector, grad_source: Vector | None, sizes: Sizes, inner: int, scale: float, shift: float
) -> tuple[float, float]:
    if inner == 1:  # With a literal 1, the compiler removes the innermost loops, whose overhead would dominate.
        return _resample(source, target, grad_source, sizes, 1, scale, shift)
    return _resample(source, target, grad_source, sizes, inner, scale, shift)


@kernel_function
def _compute_stages(source: Vector, scale: Vector, shift: Vector, size: int, side: int) -> list[Vector]:
    """The input of each axis's pass, from the last axis to the first: `source` with all later axes resampled."""
    stages, inner = [source], len(source) // size ** len(scale)
    for axis in range(len(scale) - 1, 0, -1):
        stages.append(np.zeros(size**axis * side * inner, np.float32))
        _resample_axis(stages[-2], stages[-1], None, (size**axis, size, side), inner, scale[axis], shift[axis])
        inner *= side
    return stages


@cached_kernel(parallel=True, error_model="numpy")
def forward(
    inputs: Float[ndarray, "objects steps values"],
    scale: Float[ndarray, "objects steps axes"],
    shift: Float[ndarray, "objects steps axes"],
    size: int,
    side: int,
    output: Float[ndarray, "objects values"],
) -> None:
    for item in prange(len(inputs)):
        output[item] = 0
        for step in range(inputs.shape[1]):
            scales, shifts = scale[item, step], shift[item, step]
            last = _compute_stages(inputs[item, step], scales, shifts, size, side)[-1]
            _resample_axis(last, output[item], None, (1, size, side), len(last) // size, scales[0], shifts[0])


@cached_kernel(parallel=True, error_model="numpy")
def backward(
    inputs: Float[ndarray, "objects steps values"],
    scale: Float[ndarray, "objects steps axes"],
    shift: Float[ndarray, "objects steps axes"],
    size: int,
    side: int,
    grad_output: Float[ndarray, "objects values"],
    grad_inputs: Float[ndarray, "objects steps values"],
    grad_map: Float[ndarray, "2 objects steps axes"],
) -> None:
    objects, steps, axes = scale.shape
    for job in prange(objects * steps):
        item, step = job // steps, job % steps
        scales, shifts, grad_target = scale[item, step], shift[item, step], grad_output[item]
        stages = _compute_stages(inputs[item, step], scales, shifts, size, side)
        for axis in range(axes):
            stage = stages[-1 - axis]
            grad_source = grad_inputs[item, step] if axis == axes - 1 else np.empty_like(stage)
            grad_source[:] = 0
            sizes, inner = (size**axis, size, side), len(stage) // size ** (axis + 1)
            grad_map[0, item, step, axis], grad_map[1, item, step, axis] = _resample_axis(
                stage, grad_target, grad_source, sizes, inner, scales[axis], shifts[axis]
            )
            grad_target = grad_source
