"""The Triton kernel for space carving, fused with the maximum over views. Images are padded with one pixel of zeros."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from u3d_pyro.ops.lift.cuda import get_bilinear_tap, project_cells

BLOCK_SIZE = 256


@triton.jit
def _carve_kernel(background, depth, projections, grid, view_count, height, width, side, BLOCK: tl.constexpr):
    cell_count = side * side * side
    block_count = tl.cdiv(cell_count, BLOCK)
    item = (tl.program_id(0) // block_count).to(tl.int64)
    cell = tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)
    image, score = item * view_count, tl.zeros([BLOCK], tl.float32)
    while image < (item + 1) * view_count:
        u, v, cell_depth = project_cells(projections + 12 * image, cell, side, height, width)
        first_pixel, empty = image * height * width, tl.zeros([BLOCK], tl.float32)
        for tap in tl.static_range(4):
            pixel, weight = get_bilinear_tap(u, v, width, tap)
            empty += weight * tl.load(background + first_pixel + pixel)
        if depth is not None:
            surface = tl.load(depth + first_pixel + (v + 0.5).to(tl.int32) * width + (u + 0.5).to(tl.int32))
            empty = tl.maximum(empty, tl.where(surface > 0, tl.minimum((surface - cell_depth) * side / 2, 1.0), 0.0))
        score = tl.maximum(score, empty)
        image += 1
    tl.store(grid + item * cell_count + cell, score, cell < cell_count)


def forward(background: Tensor, depth: Tensor | None, projections: Tensor, side: int) -> Tensor:
    grid = background.new_empty(len(background), side**3)
    background = F.pad(background, [1] * 4).contiguous()
    depth = None if depth is None else F.pad(depth, [1] * 4).contiguous()
    kernel = _carve_kernel[len(grid) * triton.cdiv(side**3, BLOCK_SIZE),]
    kernel(background, depth, projections.float().contiguous(), grid, *background.shape[1:], side, BLOCK_SIZE)
    return grid
