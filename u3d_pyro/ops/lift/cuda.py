"""The Triton kernel for lifting, fused with the sum over views. Images are padded with one pixel of zeros."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 512  # cells times channels
MAX_CHANNEL_BLOCK = 64


@triton.jit
def _dot_row(row, x, y, z):
    return tl.load(row) * x + tl.load(row + 1) * y + tl.load(row + 2) * z + tl.load(row + 3)


@triton.jit
def project_cells(matrix, cell, side, height, width):
    """Return the padded-image coordinates and the depth of each cell. One that is out of view maps to the padding."""
    x = (cell // (side * side) + 0.5) * (2 / side) - 1
    y, z = (cell // side % side + 0.5) * (2 / side) - 1, (cell % side + 0.5) * (2 / side) - 1
    depth = _dot_row(matrix + 8, x, y, z)
    u, v = _dot_row(matrix, x, y, z) / depth + 0.5, _dot_row(matrix + 4, x, y, z) / depth + 0.5
    is_visible = (depth > 0) & (u > 0) & (u < width - 1) & (v > 0) & (v < height - 1)
    return tl.where(is_visible, u, 0.0), tl.where(is_visible, v, 0.0), depth


@triton.jit
def get_bilinear_tap(u, v, width, TAP: tl.constexpr):
    """Return the pixel index and the weight of one of the four taps."""
    column, row = u.to(tl.int32) + TAP % 2, v.to(tl.int32) + TAP // 2
    return row * width + column, (1 - tl.abs(u - column)) * (1 - tl.abs(v - row))


@triton.jit
def _lift_kernel(
    images,
    projections,
    grid,
    view_count,
    height,
    width,
    channel_count,
    cell_count,
    side,
    BACKWARD: tl.constexpr,
    CELL_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
):
    """Gather `images` into `grid` or, if `BACKWARD`, scatter `grid` into `images`."""
    block_count = tl.cdiv(cell_count, CELL_BLOCK)
    item = (tl.program_id(0) // block_count).to(tl.int64)
    cell = tl.program_id(0) % block_count * CELL_BLOCK + tl.arange(0, CELL_BLOCK)[:, None]
    channel = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[None, :]
    is_valid = (cell < cell_count) & (channel < channel_count)
    grid += (item * cell_count + cell) * channel_count + channel
    values = tl.load(grid, is_valid, 0.0) if BACKWARD else tl.zeros([CELL_BLOCK, CHANNEL_BLOCK], tl.float32)
    image = item * view_count
    while image < (item + 1) * view_count:
        u, v, _depth = project_cells(projections + 12 * image, cell, side, height, width)
        for tap in tl.static_range(4):
            pixel, weight = get_bilinear_tap(u, v, width, tap)
            pointers = images + (image * height * width + pixel) * channel_count + channel
            if BACKWARD:  # Cells that are out of view would all contend for one pixel of the padding.
                tl.atomic_add(pointers, weight * values, is_valid & (u > 0), "relaxed")
            else:
                values += weight * tl.load(pointers, is_valid, 0.0)
        image += 1
    if not BACKWARD:
        tl.store(grid, values, is_valid)


def _launch(images: Tensor, projections: Tensor, grid: Tensor, side: int, is_backward: bool) -> None:
    objects, cell_count, channel_count = grid.shape
    channel_block = min(triton.next_power_of_2(channel_count), MAX_CHANNEL_BLOCK)
    cell_block = BLOCK_SIZE // channel_block
    kernel = _lift_kernel[objects * triton.cdiv(cell_count, cell_block), triton.cdiv(channel_count, channel_block)]
    sizes = *images.shape[1:], cell_count, side
    kernel(images, projections.float().contiguous(), grid, *sizes, is_backward, cell_block, channel_block)


def forward(images: Tensor, projections: Tensor, side: int, slice_count: int) -> Tensor:
    grid = images.new_empty(len(images), slice_count * side**2, images.shape[-1])
    _launch(images.contiguous(), projections, grid, side, False)
    return grid


def backward(grad_grid: Tensor, projections: Tensor, side: int, view_count: int, height: int, width: int) -> Tensor:
    grad_images = grad_grid.new_zeros(len(grad_grid), view_count, height, width, grad_grid.shape[-1])
    _launch(grad_images, projections, grad_grid.contiguous(), side, True)
    return grad_images
