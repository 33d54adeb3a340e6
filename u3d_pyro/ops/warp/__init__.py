"""Separable linear resampling."""

from functools import partial

import torch
from jaxtyping import Float
from numpy import ndarray
from torch import Tensor

from u3d_pyro.ops.warp import cpu, reference
from u3d_pyro.utils import AutogradContext, has_kernel, sync_thread_count, to_numpy


def resample_separable(
    inputs: Float[Tensor, "... size channels"],
    scale: Float[Tensor, "*batch steps axes"],
    shift: Float[Tensor, "*batch steps axes"],
    side: int,
) -> Float[Tensor, "... side channels"]:
    """Sample `inputs` at `scale * position + shift`, and sum over steps. It does not broadcast.

    Args:
        inputs: Cubes or squares, of shape `[*batch, steps, *[size] * axes, channels]`.
        scale: The factor on each axis.
        shift: The offset on each axis, in coordinates that span [-1, 1].
        side: The output's resolution.

    Returns:
        A tensor of shape `[*batch, *[side] * axes, channels]`.
    """
    implementation = _ResampleCpu.apply if has_kernel(inputs, cuda=False) else reference.resample_separable
    return implementation(inputs, scale, shift, side)


class _ResampleCpu(torch.autograd.Function):
    """Not a `define_operator`, because for one glimpse the dispatcher's overhead exceeds the kernel's run time."""

    @staticmethod
    def forward(ctx: AutogradContext, inputs: Tensor, scale: Tensor, shift: Tensor, side: int) -> Tensor:
        *batch, _, axes = scale.shape
        ctx.save_for_backward(inputs, scale, shift)
        ctx.side = side
        output = inputs.new_empty(*batch, *[side] * axes, inputs.shape[-1])
        arguments = _to_kernel_arguments(inputs, scale, shift, side)
        sync_thread_count()
        cpu.forward(*arguments, output.numpy().reshape(len(arguments[0]), -1))
        return output

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, scale, shift = ctx.saved_tensors
        if torch.is_grad_enabled():  # `create_graph=True` needs a differentiable gradient.
            vjp = torch.func.vjp(partial(reference.resample_separable, side=ctx.side), inputs, scale, shift)[1]
            return *vjp(grad_output), None
        arguments = _to_kernel_arguments(inputs, scale, shift, ctx.side)
        flat_inputs, flat_scale = arguments[:2]
        grad_inputs, grad_map = inputs.new_empty(inputs.shape), scale.new_empty(2, *scale.shape)
        buffers = grad_inputs.numpy().reshape(flat_inputs.shape), grad_map.numpy().reshape(2, *flat_scale.shape)
        sync_thread_count()
        cpu.backward(*arguments, to_numpy(grad_output).reshape(len(flat_inputs), -1), *buffers)
        return grad_inputs, *grad_map, None


def _to_kernel_arguments(
    inputs: Tensor, scale: Tensor, shift: Tensor, side: int
) -> tuple[ndarray, ndarray, ndarray, int, int]:
    scales, shifts = (to_numpy(tensor).reshape(-1, *scale.shape[-2:]) for tensor in (scale, shift))
    return to_numpy(inputs).reshape(*scales.shape[:2], -1), scales, shifts, inputs.shape[-2], side
