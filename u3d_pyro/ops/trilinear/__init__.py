"""Ray marching through an occupancy grid whose log-odds are interpolated."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.ops.march.reference import HIT_PLANE, MEAN, allocate_outputs
from u3d_pyro.ops.trilinear import cpu, reference
from u3d_pyro.utils import AutogradContext, define_operator, has_kernel, sync_thread_count, to_numpy

MIN_OCCUPANCY = 1e-6  # It bounds the log-odds, whose precision float32 would lose near an occupancy of 1.
OUTSIDE_LOGIT = -14.0


def march_rays(
    canvas: Float[Tensor, "objects x y z channels"],
    rays: Float[Tensor, "objects views 3 4"],
    query: Float[Tensor, "objects views height width"],
    mode: int,
    blur: float,
) -> Float[Tensor, "objects views planes height width"]:
    """March one ray per pixel. The arguments are those of `ops.march.march_rays`, and `rays` has a gradient too."""
    arguments = to_padded_logits(canvas), canvas, rays, query, mode, blur
    return _forward_operator(*arguments)[0] if has_kernel(canvas) else reference.march_rays(*arguments)


def to_padded_logits(canvas: Float[Tensor, "objects x y z channels"]) -> Float[Tensor, "objects x+2 y+2 z+2"]:
    return F.pad(canvas[..., 0].contiguous().logit(MIN_OCCUPANCY), [1] * 6, value=OUTSIDE_LOGIT)


def _to_kernel_arguments(
    logits: Tensor, canvas: Tensor, rays: Tensor, query: Tensor, mode: int, blur: float
) -> tuple[object, ...]:
    grids, query = (to_numpy(grid.flatten(1)) for grid in (logits, canvas)), query[:0] if mode == MEAN else query
    return *grids, canvas.shape[1], to_numpy(rays), to_numpy(query), mode, blur


def _count_shards(object_count: int) -> int:
    return max(1, sync_thread_count() // object_count)


@define_operator("trilinear", cuda=f"{__name__}.cuda:forward")
def _forward_operator(
    logits: Tensor, canvas: Tensor, rays: Tensor, query: Tensor, mode: int, blur: float
) -> tuple[Tensor, Tensor]:
    planes, peaks = allocate_outputs(canvas, query)
    arguments = _to_kernel_arguments(logits, canvas, rays, query, mode, blur)
    cpu.forward(*arguments, planes.numpy(), peaks.numpy(), _count_shards(len(canvas)))
    return planes, peaks


@define_operator("trilinear_backward", cuda=f"{__name__}.cuda:backward")
def _backward_operator(
    logits: Tensor,
    canvas: Tensor,
    rays: Tensor,
    query: Tensor,
    mode: int,
    blur: float,
    hits: Tensor,
    peaks: Tensor,
    grad_planes: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients by `logits`, by `canvas`, and by each pixel's origin and stride in the grid's coordinates."""
    shard_count, grad_pixels = _count_shards(len(canvas)), hits.new_zeros(*hits.shape, 6)
    shards = [grid.new_zeros(len(grid), shard_count, *grid.shape[1:]) for grid in (logits, canvas)]
    buffers = map(to_numpy, (hits, peaks, grad_planes, *(grid.flatten(2) for grid in shards), grad_pixels))
    cpu.backward(*_to_kernel_arguments(logits, canvas, rays, query, mode, blur), *buffers)
    grad_logits, grad_canvas = (grid.sum(1) if shard_count > 1 else grid[:, 0] for grid in shards)
    return grad_logits, grad_canvas, grad_pixels


def _setup_context(ctx: AutogradContext, inputs: tuple[object, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.settings = inputs[4:]


def _backward(ctx: AutogradContext, grad_planes: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, planes, peaks = ctx.saved_tensors
    *gradients, grad_pixels = _backward_operator(*inputs, *ctx.settings, planes[:, :, HIT_PLANE], peaks, grad_planes)
    grad_rays = None
    if ctx.needs_input_grad[2]:
        rows, columns = (torch.arange(count, device=planes.device) + 0.5 for count in planes.shape[-2:])
        grad_origin, grad_stride = (grad_pixels / 2).chunk(2, -1)
        terms = grad_stride * columns[:, None], grad_stride * rows[:, None, None], grad_stride
        grad_rays = torch.stack([*terms, inputs[1].shape[1] * grad_origin], -1).sum((2, 3))
    return *gradients, grad_rays, None, None, None


torch.library.register_autograd(_forward_operator, _backward, setup_context=_setup_context)
