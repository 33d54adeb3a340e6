"""Ray marching through an occupancy grid."""

import torch
from jaxtyping import Float
from numpy import ndarray
from torch import Tensor

from u3d_pyro.ops.march import cpu, reference
from u3d_pyro.ops.march.reference import HIT_PLANE, MEAN, allocate_outputs
from u3d_pyro.utils import AutogradContext, define_operator, has_kernel, sync_thread_count, to_numpy

MIN_VECTORISED_DRAWS = 4  # From this many draws on, it is faster to traverse each ray once for all of them.


def march_rays(
    canvas: Float[Tensor, "objects x y z channels"],
    rays: Float[Tensor, "objects views 3 4"],
    query: Float[Tensor, "objects views height width"],
    mode: int,
    blur: float,
    draw_count: int,
) -> Float[Tensor, "objects views planes height width"]:
    """March one ray per pixel. The `reference` module defines the output planes.

    Args:
        canvas: Occupancy, then any albedo channels. It is the only input with a gradient.
        rays: Each camera's `unprojection` matrix, with its position as the fourth column.
        query: A depth per pixel in `DENSITY` mode, or a probability in `QUANTILE` mode. `MEAN` uses only its shape.
        mode: The statistic in the depth plane: `MEAN`, `DENSITY` or `QUANTILE`.
        blur: The standard deviation of the depth noise in `DENSITY` mode.
        draw_count: The number of equal consecutive blocks of `objects` that have the same `rays`.

    Returns:
        Three facet planes, the hit plane, the depth plane and the albedo planes.
    """
    if has_kernel(canvas):
        return _forward_operator(canvas, rays, query, mode, blur, draw_count)[0]
    return reference.march_rays(canvas, rays, query, mode, blur)


def _to_kernel_arguments(
    canvas: Tensor, rays: Tensor, query: Tensor, mode: int, blur: float
) -> tuple[ndarray, int, ndarray, ndarray, int, float]:
    query = query[:0] if mode == MEAN else query
    return to_numpy(canvas.flatten(1)), canvas.shape[1], to_numpy(rays), to_numpy(query), mode, blur


@define_operator("march", cuda=f"{__name__}.cuda:forward")
def _forward_operator(
    canvas: Tensor, rays: Tensor, query: Tensor, mode: int, blur: float, draw_count: int
) -> tuple[Tensor, Tensor]:
    sync_thread_count()
    planes, peaks = allocate_outputs(canvas, query)
    if mode == MEAN and draw_count >= MIN_VECTORISED_DRAWS:
        draws_last = to_numpy(canvas.reshape(draw_count, -1).T).reshape(len(canvas) // draw_count, -1, draw_count)
        planes_by_draw = planes.unflatten(0, (draw_count, -1)).numpy()
        cpu.forward_draws(draws_last, canvas.shape[1], to_numpy(rays[: len(draws_last)]), planes_by_draw)
    else:
        cpu.forward(*_to_kernel_arguments(canvas, rays, query, mode, blur), planes.numpy(), peaks.numpy())
    return planes, peaks


@define_operator("march_backward", cuda=f"{__name__}.cuda:backward")
def _backward_operator(
    canvas: Tensor,
    rays: Tensor,
    query: Tensor,
    mode: int,
    blur: float,
    hits: Tensor,
    peaks: Tensor,
    grad_planes: Tensor,
) -> Tensor:
    shard_count = max(1, sync_thread_count() // len(canvas))
    grad_canvas = canvas.new_empty(len(canvas), shard_count, canvas[0].numel())
    arguments = _to_kernel_arguments(canvas, rays, query, mode, blur)
    cpu.backward(*arguments, *map(to_numpy, (hits, peaks, grad_planes, grad_canvas)))
    return (grad_canvas.sum(1) if shard_count > 1 else grad_canvas).view(canvas.shape)


def _setup_context(ctx: AutogradContext, inputs: tuple[object, ...], output: tuple[Tensor, Tensor]) -> None:
    # Saving a view of the output would make a reference cycle, which only a backward pass frees.
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.settings = inputs[3:5]


def _backward(ctx: AutogradContext, grad_planes: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, planes, peaks = ctx.saved_tensors
    return _backward_operator(*inputs, *ctx.settings, planes[:, :, HIT_PLANE], peaks, grad_planes), *[None] * 5


torch.library.register_fake(_forward_operator, lambda canvas, rays, query, *_: allocate_outputs(canvas, query))
torch.library.register_fake(_backward_operator, lambda canvas, *_: canvas.new_empty(canvas.shape))
torch.library.register_autograd(_forward_operator, _backward, setup_context=_setup_context)
