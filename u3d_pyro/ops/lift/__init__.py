"""Unprojection of images into voxel grids."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.ops.lift import cpu, reference
from u3d_pyro.utils import AutogradContext, define_operator, has_kernel, sync_thread_count, to_numpy


def lift_features(
    features: Float[Tensor, "objects views channels height width"],
    projections: Float[Tensor, "objects views 3 4"],
    side: int,
    slice_count: int,
) -> Float[Tensor, "objects cells channels"]:
    """Sample `features` bilinearly at each cell's projection, and sum over views.

    Args:
        features: Feature images. The kernel gives a gradient to this input only.
        projections: Each camera's matrix K[R|t].
        side: The grid's resolution.
        slice_count: The number of leading slices along x to compute.

    Returns:
        The features of `slice_count * side**2` cells, in row-major `[x, y, z]` order.
    """
    if has_kernel(features):
        padded = F.pad(features.movedim(2, -1), (0, 0, 1, 1, 1, 1))
        return _forward_operator(padded, projections, side, slice_count)
    return reference.lift_features(features, projections, side, slice_count)


@define_operator("lift", cuda=f"{__name__}.cuda:forward")
def _forward_operator(images: Tensor, projections: Tensor, side: int, slice_count: int) -> Tensor:
    grid = images.new_zeros(len(images), slice_count * side**2, images.shape[-1])
    sync_thread_count()
    cpu.accumulate(to_numpy(images), to_numpy(projections), grid.unflatten(1, (-1, side)).numpy(), False)
    return grid


@define_operator("lift_backward", cuda=f"{__name__}.cuda:backward")
def _backward_operator(
    grad_grid: Tensor, projections: Tensor, side: int, view_count: int, height: int, width: int
) -> Tensor:
    grad_images = grad_grid.new_zeros(len(grad_grid), view_count, height, width, grad_grid.shape[-1])
    sync_thread_count()
    cpu.accumulate(grad_images.numpy(), to_numpy(projections), to_numpy(grad_grid.unflatten(1, (-1, side))), True)
    return grad_images


def _setup_context(ctx: AutogradContext, inputs: tuple[Tensor, Tensor, int, int], output: Tensor) -> None:
    images, ctx.projections, ctx.side, _ = inputs
    ctx.shape = images.shape[1:4]


def _backward(ctx: AutogradContext, grad_grid: Tensor) -> tuple[Tensor | None, ...]:
    return _backward_operator(grad_grid, ctx.projections, ctx.side, *ctx.shape), *[None] * 3


torch.library.register_autograd(_forward_operator, _backward, setup_context=_setup_context)
