"""Numba kernels for lifting, fused with the sum over views. Images are padded with one pixel of zeros."""

import numpy as np
from jaxtyping import Bool, Float
from numba import prange
from numpy import ndarray

from u3d_pyro.utils import cached_kernel, kernel_function


@kernel_function
def project_column(
    matrix: Float[ndarray, "3 4"], column: int, height: int, width: int, projected: Float[ndarray, "3 side"]
) -> None:
    """Write the padded-image coordinates and the depth of each cell in one column along z to `projected`."""
    side = projected.shape[1]
    cell_size, zero, one = np.float32(2 / side), np.float32(0), np.float32(1)
    first = cell_size / np.float32(2) - one
    x, y = first + cell_size * np.float32(column // side), first + cell_size * np.float32(column % side)
    u, du = matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * first + matrix[0, 3], matrix[0, 2] * cell_size
    v, dv = matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * first + matrix[1, 3], matrix[1, 2] * cell_size
    w, dw = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * first + matrix[2, 3], matrix[2, 2] * cell_size
    for z in range(side):
        steps = np.float32(z)
        depth = w + dw * steps
        image_x, image_y = (u + du * steps) / depth + np.float32(0.5), (v + dv * steps) / depth + np.float32(0.5)
        visible = (depth > 0) & (image_x > 0) & (image_x < width - 1) & (image_y > 0) & (image_y < height - 1)
        projected[0, z], projected[1, z] = (image_x if visible else zero), (image_y if visible else zero)
        projected[2, z] = depth


@kernel_function
def get_bilinear_taps(x: float, y: float) -> tuple[int, int, int, int, float, float, float, float]:
    """The top and bottom rows, the left and right columns, and the four weights in row-major order."""
    left, top = np.uint32(x), np.uint32(y)
    bottom, right = np.uint32(top + 1), np.uint32(left + 1)
    s, t, one = x - np.float32(left), y - np.float32(top), np.float32(1)
    return top, bottom, left, right, (one - t) * (one - s), (one - t) * s, t * (one - s), t * s


@kernel_function
def _mark_nonzero_taps(
    image: Float[ndarray, "height width channels"], is_needed: Bool[ndarray, "height width"]
) -> None:
    """Mark the top left pixel of each 2 × 2 block that is not all zeros."""
    is_needed.fill(False)
    for y in range(1, image.shape[0] - 1):
        for x in range(1, image.shape[1] - 1):
            for k in range(image.shape[2]):
                if image[y, x, k] != 0:
                    is_needed[y - 1, x - 1] = is_needed[y - 1, x] = is_needed[y, x - 1] = is_needed[y, x] = True
                    break


@cached_kernel(parallel=True, error_model="numpy")
def accumulate(
    images: Float[ndarray, "objects views height width channels"],
    projections: Float[ndarray, "objects views 3 4"],
    grid: Float[ndarray, "objects columns side channels"],
    backward: bool,
) -> None:
    """Gather `images` into `grid` or, if `backward`, scatter `grid` into `images`."""
    objects, views, height, width, channels = images.shape
    for item in prange(objects):
        projected, is_needed = np.empty((3, grid.shape[2]), np.float32), np.ones((height, width), np.bool_)
        for view in range(views):
            image = images[item, view]
            if not backward:  # Most cells project to the background, where colours are zero.
                _mark_nonzero_taps(image, is_needed)
            for column in range(grid.shape[1]):
                project_column(projections[item, view], column, height, width, projected)
                cells = grid[item, column]
                for z in range(len(cells)):
                    top, bottom, left, right, a, b, c, d = get_bilinear_taps(projected[0, z], projected[1, z])
                    if backward:
                        for y, x, weight in ((top, left, a), (top, right, b), (bottom, left, c), (bottom, right, d)):
                            for k in range(channels):
                                image[y, x, k] += weight * cells[z, k]
                    elif is_needed[top, left]:
                        for k in range(channels):
                            upper = a * image[top, left, k] + b * image[top, right, k]
                            cells[z, k] += upper + c * image[bottom, left, k] + d * image[bottom, right, k]
