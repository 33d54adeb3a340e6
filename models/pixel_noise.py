"""Each object's colours have a noise level of their own, the latent site `noise`.

A new site needs a guide that draws it, so this file brings one.
"""

from collections.abc import Callable
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import u3d_pyro as u3d


class Model(u3d.Model):
    likelihood: u3d.PixelLikelihood

    def __init__(self, config: u3d.Config, modalities: u3d.Modalities) -> None:
        if config.name != "images":
            raise u3d.InputError(f"{__file__}: is for the preset images, not {config.name}")
        if not modalities.colours:
            raise u3d.InputError(f"{__file__}: models the noise of grey or colour images, and there are none")
        super().__init__(**u3d.default_parts(config, modalities))
        self.spread = torch.nn.Buffer(torch.tensor(1.0))

    def noise_prior(self) -> dist.TorchDistribution:
        return dist.LogNormal(0, self.spread)

    def sensor(self) -> Callable[..., dist.TorchDistribution]:
        return partial(self.likelihood, noise=pyro.sample("noise", self.noise_prior()))


class Guide(u3d.Guide):
    model: Model

    def __init__(self, model: Model, config: u3d.Config, modalities: u3d.Modalities) -> None:
        super().__init__(model, u3d.HullReader(model.core, config, modalities))
        self.head = u3d.GaussianHead(modalities.colours, latents=1)

    def sensor(self, batch: u3d.Batch) -> None:
        pyro.sample("noise", self.noise_posterior(batch.observed) if batch.observed else self.model.noise_prior())

    def noise_posterior(self, views: u3d.Views) -> dist.TorchDistribution:
        loc, scale = self.head(roughness(views))
        return dist.LogNormal(loc[..., 0], scale[..., 0])


def roughness(views: u3d.Views) -> Tensor:
    """The log of the mean difference between neighbouring colours on the foreground."""
    shown = views.pixels("mask")[..., None] >= 0.5
    pairs, pixels = shown[:, :, 1:] & shown[:, :, :-1], (1, 2, 3)
    total = (views.pixels("colour").diff(dim=2).abs() * pairs).sum(pixels)
    return (total / pairs.sum(pixels).clamp(min=1) + 0.01).log()
