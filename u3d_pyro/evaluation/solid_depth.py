"""Exact depth images of many solids. Each solid is one bit of a cell, so a ray traverses the grid once for 64."""

import numpy as np
import torch
from jaxtyping import Bool, Float, UInt64
from numba import prange
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray
from torch import Tensor

from u3d_pyro.structures import Camera
from u3d_pyro.utils import cached_kernel, kernel_function, sync_thread_count, to_numpy

WORD_BITS = 64


def render_solid_depth(
    solids: Bool[Tensor, "solids n n n"], cameras: Camera
) -> Float[Tensor, "solids views height width"]:
    """Return the depth of solids over [-1, 1]³ from `[views]` cameras, as `cast` does: 0 where a ray misses."""
    cameras = cameras.map(lambda tensor: tensor.cpu().double())
    positions, directions = to_numpy(cameras.position), to_numpy(cameras.directions())
    depth = np.zeros((len(solids), *cameras.shape, *cameras.size), np.float32)
    sync_thread_count()
    for start in range(0, len(solids), WORD_BITS):
        chunk = slice(start, start + WORD_BITS)
        _traverse_rays(_pack_solids(to_numpy(solids[chunk].cpu())), positions, directions, depth[chunk])
    return torch.from_numpy(depth)


@cached_kernel()
def _pack_solids(solids: Bool[ndarray, "solids n n n"]) -> UInt64[ndarray, "n n n"]:
    words = np.zeros(solids[0].size, np.uint64)
    for bit in range(len(solids)):
        cells = solids[bit].ravel()
        for index in range(len(words)):
            words[index] |= np.uint64(cells[index]) << np.uint64(bit)
    return words.reshape(solids.shape[1:])


@cached_kernel(parallel=True, error_model="numpy")
def _traverse_rays(
    words: UInt64[ndarray, "n n n"],
    positions: Float[ndarray, "views 3"],
    directions: Float[ndarray, "views 3 height width"],
    depth: Float[ndarray, "solids views height width"],
) -> None:
    side, (_, view_count, height, width) = len(words), depth.shape
    for line in prange(view_count * height):
        view, row = line // height, line % height
        x, y, z = (positions[view] + 1) * (side / 2)  # in cells
        for column in range(width):
            rays = directions[view, :, row, column]
            dx, dy, dz = rays[0] * (side / 2), rays[1] * (side / 2), rays[2] * (side / 2)
            t = max(0.0, _find_entry(x, dx, side), _find_entry(y, dy, side), _find_entry(z, dz, side))
            if t >= -max(_find_entry(x, -dx, side), _find_entry(y, -dy, side), _find_entry(z, -dz, side)):
                continue
            i, i_step, next_x, x_interval = _start_axis(x, dx, t, side)
            j, j_step, next_y, y_interval = _start_axis(y, dy, t, side)
            k, k_step, next_z, z_interval = _start_axis(z, dz, t, side)
            finished = np.uint64(0)
            while 0 <= i < side and 0 <= j < side and 0 <= k < side:
                hits = words[i, j, k] & ~finished
                finished |= hits
                while hits:
                    depth[trailing_zeros(hits), view, row, column] = t  # type: ignore[call-arg]
                    hits &= hits - np.uint64(1)
                if next_x <= next_y and next_x <= next_z:
                    t, i, next_x = next_x, i + i_step, next_x + x_interval
                elif next_y <= next_z:
                    t, j, next_y = next_y, j + j_step, next_y + y_interval
                else:
                    t, k, next_z = next_z, k + k_step, next_z + z_interval


@kernel_function
def _find_entry(origin: float, direction: float, side: int) -> float:
    """The t at which `origin + t * direction` enters [0, `side`]."""
    if direction == 0:
        return -np.inf if 0 <= origin <= side else np.inf
    return ((0 if direction > 0 else side) - origin) / direction


@kernel_function
def _start_axis(origin: float, direction: float, t: float, side: int) -> tuple[int, int, float, float]:
    """Along one axis: the cell index at `t`, its step, the t of the next boundary, and the t between boundaries."""
    index = min(max(int(origin + t * direction), 0), side - 1)
    if direction == 0:
        return index, 0, np.inf, np.inf
    return index, 1 if direction > 0 else -1, (index + (direction > 0) - origin) / direction, 1 / abs(direction)
