"""Numba kernels for the log-normaliser."""

import math

import numpy as np
from jaxtyping import Float
from numba import prange
from numpy import ndarray

from u3d_pyro.utils import cached_kernel, sum_pairwise

FACTORS_PER_LOG = 32  # Their product must fit a float64.


@cached_kernel(parallel=True, error_model="numpy")
def forward(
    probs: Float[ndarray, "views pixels"], gains: Float[ndarray, " shifts"], output: Float[ndarray, "views shifts"]
) -> None:
    for view in prange(len(probs)):
        products = np.empty(max(1, math.ceil(probs.shape[1] / FACTORS_PER_LOG)))
        for shift, gain in enumerate(gains):
            total, products[:] = 0.0, 1
            for start in range(0, probs.shape[1], len(products)):
                lanes = probs[view, start : start + len(products)]
                for lane in range(len(lanes)):
                    products[lane] *= 1 + np.float64(gain) * lanes[lane]
            for product in products:
                total += math.log(product)
            output[view, shift] = total


@cached_kernel(parallel=True, error_model="numpy")
def backward(probs: ndarray, gains: ndarray, grad_output: ndarray, grad_probs: ndarray, grad_gains: ndarray) -> None:
    """Accumulate into `grad_probs`, and write one row of `grad_gains` per view."""
    for view in prange(len(probs)):
        terms = np.empty(probs.shape[1], np.float32)
        for shift, gain in enumerate(gains):
            grad_log = grad_output[view, shift]
            for pixel in range(probs.shape[1]):
                grad_factor = grad_log / (np.float32(1) + gain * probs[view, pixel])
                grad_probs[view, pixel] += grad_factor * gain
                terms[pixel] = grad_factor * probs[view, pixel]
            grad_gains[view, shift] = sum_pairwise(terms)
