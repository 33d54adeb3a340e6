"""Space carving: the evidence from masks and depth images that each cell is empty."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.ops.carve import cpu, reference
from u3d_pyro.utils import define_operator, has_kernel, sync_thread_count, to_numpy


@torch.no_grad()
def carve_cells(
    background: Float[Tensor, "objects views height width"],
    depth: Float[Tensor, "objects views height width"] | None,
    projections: Float[Tensor, "objects views 3 4"],
    side: int,
) -> Float[Tensor, "objects cells"]:
    """Score each cell by whether it projects onto the background or lies in front of the surface.

    Args:
        background: One minus the mask.
        depth: Depth images, with zero where there is no measurement.
        projections: Each camera's matrix K[R|t].
        side: The grid's resolution.

    Returns:
        The maximum score over views, from 0 to 1, in row-major `[x, y, z]` order. It has no gradient.
    """
    implementation = _forward_operator if has_kernel(background) else reference.carve_cells
    return implementation(background, depth, projections, side)


@define_operator("carve", cuda=f"{__name__}.cuda:forward")
def _forward_operator(background: Tensor, depth: Tensor | None, projections: Tensor, side: int) -> Tensor:
    grid = background.new_zeros(len(background), side**3)
    padded_background = to_numpy(F.pad(background, [1] * 4))
    padded_depth = None if depth is None else to_numpy(F.pad(depth, [1] * 4))
    sync_thread_count()
    cpu.forward(padded_background, padded_depth, to_numpy(projections), grid.unflatten(1, (-1, side)).numpy())
    return grid
