"""The recurrent guide with a normalising flow, which lets the latents of one step depend on each other."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import transforms
from torch import Tensor, nn

import u3d_pyro as u3d


class Guide(u3d.Guide):
    def __init__(self, model: u3d.Model, config: u3d.Config, modalities: u3d.Modalities) -> None:
        super().__init__(model, u3d.default_reader(model.core, config, modalities))
        sizes = map(model.core.latents_at, model.core.steps)
        self.flows: Any = nn.ModuleList(nn.ModuleList([coupling(size), coupling(size)]) for size in sizes)

    def posterior(self, t: int, x: Tensor, state: u3d.State) -> dist.TorchDistribution:
        loc, scale = self.reader(t, x, state)
        first, second = (layer.condition(loc) for layer in self.flows[t - 1])
        flip = transforms.Permute(torch.arange(loc.shape[-1], device=loc.device).flip(0))
        noise = dist.Normal(torch.zeros_like(loc), 1).to_event(1)
        return dist.TransformedDistribution(noise, [first, flip, second, transforms.AffineTransform(loc, scale, 1)])


def coupling(size: int) -> transforms.ConditionalAffineCoupling:
    """A layer that starts as the identity."""
    layer = transforms.conditional_affine_coupling(size, context_dim=size, hidden_dims=[128])
    for parameter in layer.nn.layers[-1].parameters():
        nn.init.zeros_(parameter)
    return layer
