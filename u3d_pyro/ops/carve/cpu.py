"""The Numba kernel for space carving, fused with the maximum over views. Images are padded with one pixel of zeros."""

import numpy as np
from jaxtyping import Float
from numba import prange
from numpy import ndarray

from u3d_pyro.ops.lift.cpu import get_bilinear_taps, project_column
from u3d_pyro.utils import cached_kernel


@cached_kernel(parallel=True, error_model="numpy")
def forward(
    background: Float[ndarray, "objects views height width"],
    depth: Float[ndarray, "objects views height width"] | None,
    projections: Float[ndarray, "objects views 3 4"],
    grid: Float[ndarray, "objects columns side"],
) -> None:
    objects, views, height, width = background.shape
    side, zero, half = grid.shape[2], np.float32(0), np.float32(0.5)
    for item in prange(objects):
        projected = np.empty((3, side), np.float32)
        for view in range(views):
            image = background[item, view]
            for column in range(grid.shape[1]):
                project_column(projections[item, view], column, height, width, projected)
                for z in range(side):
                    if grid[item, column, z] >= 1:  # An earlier view has carved it completely.
                        continue
                    x, y = projected[0, z], projected[1, z]
                    top, bottom, left, right, a, b, c, d = get_bilinear_taps(x, y)
                    empty = a * image[top, left] + b * image[top, right] + c * image[bottom, left]
                    empty += d * image[bottom, right]
                    if depth is not None:
                        surface = depth[item, view, np.uint32(y + half), np.uint32(x + half)]
                        clearance = (surface - projected[2, z]) * np.float32(side) * half if surface > 0 else zero
                        empty = max(empty, min(clearance, np.float32(1)))
                    grid[item, column, z] = max(grid[item, column, z], empty)
