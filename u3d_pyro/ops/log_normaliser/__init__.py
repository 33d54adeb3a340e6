"""The log-normaliser of a mask whose log-odds all have the same shift, for several shifts at once."""

import torch
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.ops.log_normaliser import cpu, reference
from u3d_pyro.utils import AutogradContext, define_operator, has_kernel, sync_thread_count, to_numpy


def compute_log_normalisers(
    probs: Float[Tensor, "*views pixels"], gains: Float[Tensor, " shifts"]
) -> Float[Tensor, "*views shifts"]:
    """Sum `log(1 + probs * gain)` over pixels, for each `gain = exp(shift) - 1`."""
    if has_kernel(probs, cuda=False):
        return _forward_operator(probs.reshape(-1, probs.shape[-1]), gains).view(*probs.shape[:-1], len(gains))
    return reference.compute_log_normalisers(probs, gains)


@define_operator("log_normaliser")
def _forward_operator(probs: Tensor, gains: Tensor) -> Tensor:
    output = probs.new_empty(len(probs), len(gains))
    sync_thread_count()
    cpu.forward(to_numpy(probs), to_numpy(gains), output.numpy())
    return output


@define_operator("log_normaliser_backward")
def _backward_operator(probs: Tensor, gains: Tensor, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    grad_probs, grad_gains = probs.new_zeros(probs.shape), grad_output.new_empty(grad_output.shape)
    sync_thread_count()
    cpu.backward(to_numpy(probs), to_numpy(gains), to_numpy(grad_output), grad_probs.numpy(), grad_gains.numpy())
    return grad_probs, grad_gains.sum(0)


def _setup_context(ctx: AutogradContext, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    return _backward_operator(*ctx.saved_tensors, grad_output)


torch.library.register_autograd(_forward_operator, _backward, setup_context=_setup_context)
