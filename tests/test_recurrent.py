"""`StepLinear`, compared with `nn.Linear`."""

import copy

import pytest
import torch

from u3d_pyro.nn import step_linear
from u3d_pyro.nn.step_linear import StepLinear


def compute_unrolled_loss(layer, inputs):
    """Run a recurrence with a particle dimension from the second step on, and an unused last step."""
    state = layer(inputs).tanh() * torch.tensor([1.0, -2.0])[:, None, None]
    for _ in range(3):
        state = layer(state).tanh()
    layer(state)
    return state.square().sum()


@pytest.fixture(params=["torch", "oneDNN"])
def layers(request, monkeypatch):
    if request.param == "oneDNN":
        monkeypatch.setattr(step_linear, "_HAS_ONEDNN_AVX512", torch.backends.mkldnn.is_available())
        monkeypatch.setattr(step_linear, "_MIN_ONEDNN_MULTIPLICATIONS", 1)
    step_layer, reference = StepLinear(5, 5), torch.nn.Linear(5, 5)
    reference.load_state_dict(step_layer.state_dict())
    return step_layer, reference


def test_gradients_equal_nn_linear_after_partial_and_repeated_backward_passes(layers):
    inputs, results = torch.randn(3, 5, requires_grad=True), []
    for layer in layers:
        optimiser, losses = torch.optim.SGD(layer.parameters(), 0.1), []
        for _ in range(2):
            losses += [compute_unrolled_loss(layer, inputs), compute_unrolled_loss(layer, 2 * inputs)]
            (gradient,) = torch.autograd.grad(losses[-2], inputs, retain_graph=True)
            losses[-1].backward(retain_graph=True)
            losses[-1].backward()
            optimiser.step()
        results.append([gradient, layer.weight.grad, layer.bias.grad])
    torch.testing.assert_close(*results)


def test_the_layer_can_be_copied_and_converted_while_a_graph_is_alive(layers):
    inputs, results = torch.randn(3, 5), []
    for layer in layers:
        live_loss = compute_unrolled_loss(layer, inputs)
        for converted in (copy.deepcopy(layer).double(), layer.double()):
            results.append(torch.autograd.grad(compute_unrolled_loss(converted, inputs.double()), converted.weight))
        del live_loss
    torch.testing.assert_close(results[:2], results[2:])


def test_second_derivatives_equal_nn_linear(layers):
    inputs, results = torch.randn(3, 5, requires_grad=True), []
    for layer in layers:
        gradients = torch.autograd.grad(compute_unrolled_loss(layer, inputs), [inputs, layer.weight], create_graph=True)
        results.append(
            torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), list(layer.parameters()))
        )
    torch.testing.assert_close(*results)


def test_function_transforms_and_autocast_work(layers):
    inputs, results = torch.randn(3, 5), []
    for layer in layers:
        with torch.autocast("cpu"):
            loss = compute_unrolled_loss(layer, inputs)
        results.append([torch.func.vmap(torch.func.jacrev(layer))(inputs), torch.autograd.grad(loss, layer.weight)])
    torch.testing.assert_close(*results)
