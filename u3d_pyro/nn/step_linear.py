"""A linear layer for recurrent networks, whose weight gradient is deferred until all steps are done."""

from collections import defaultdict
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

# The outputs of `_WeightGradient`, by weight. Each lives as long as an autograd graph refers to it.
_DEPENDENCY_TOKENS: WeakValueDictionary[tuple[object, ...], Tensor] = WeakValueDictionary()
_HAS_ONEDNN_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
_MIN_ONEDNN_MULTIPLICATIONS = 2**21  # For fewer, oneDNN's setup overhead exceeds its speedup.


class StepLinear(nn.Linear):
    """An `nn.Linear` that computes its weight gradient in one matrix product over all T steps, not in T small ones."""

    def forward(self, inputs: Float[Tensor, "*batch inputs"]) -> Float[Tensor, "*batch outputs"]:
        weight, bias = self.weight, self.bias
        needs_grad = torch.is_grad_enabled() and weight.requires_grad and bias.requires_grad
        if not needs_grad or torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active():
            return F.linear(inputs, weight, bias)
        key = id(weight), id(bias), weight._version, weight.device, weight.dtype
        if (token := _DEPENDENCY_TOKENS.get(key)) is None:
            token = _DEPENDENCY_TOKENS[key] = _WeightGradient.apply(weight, bias)
        return _LinearStep.apply(inputs, token, weight, bias)


def _apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through oneDNN if no gradient is recorded: on AMD CPUs with AVX-512 it is twice as fast as MKL."""
    is_supported = _HAS_ONEDNN_AVX512 and weight.is_cpu and weight.dtype == torch.float32
    if is_supported and not torch.is_grad_enabled() and inputs.numel() * len(weight) >= _MIN_ONEDNN_MULTIPLICATIONS:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


class _WeightGradient(torch.autograd.Function):
    """Returns an empty token on which every `_LinearStep` depends, so that its backward runs after all of theirs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor) -> Tensor:
        # Keyed by backward pass, since a pass that needs no weight gradient never removes its entry.
        ctx.pending_steps = defaultdict(list)
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, Tensor]:
        steps = ctx.pending_steps.pop(torch._C._current_graph_task_id())
        inputs, grad_outputs = map(torch.cat, zip(*steps, strict=True))
        return _apply_linear(grad_outputs.T, inputs.T), grad_outputs.sum(0)


class _LinearStep(torch.autograd.Function):
    """Computes the input gradient, and queues its inputs and output gradient for `_WeightGradient`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, token: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.token = token
        return _apply_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows = inputs.reshape(-1, weight.shape[1]), grad_output.reshape(-1, len(weight))
        ctx.token.grad_fn.pending_steps[torch._C._current_graph_task_id()].append(rows)
        return _apply_linear(grad_output, weight.T), None, None, None
