"""The learned prior p(z_1 | c) of the `volumes` preset."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from pyro.distributions import Normal, TorchDistribution, constraints
from pyro.nn import ConditionalAutoRegressiveNN
from torch import Tensor, distributions, nn

from u3d_pyro.nn.core import MIN_SCALE
from u3d_pyro.presets.volumes.ladder import create_collapsed_gaussian
from u3d_pyro.presets.volumes.pyramid import PyramidEncoding

COMPONENT_COUNT = 4


class AutoregressivePrior(nn.Module):
    """Each latent is a mixture of Gaussians, given the context's summary and the latents before it.

    The codes of real shapes lie near a low-dimensional manifold, which N(0, I) mostly misses. It also ignores labels.
    """

    def __init__(self, latent_count: int, summary_size: int) -> None:
        super().__init__()
        self.latents = latent_count
        widths, order = [max(2 * summary_size, latent_count)] * 2, torch.LongTensor(range(latent_count))
        self.net = ConditionalAutoRegressiveNN(
            latent_count, summary_size, widths, [COMPONENT_COUNT] * 3, order, skip_connections=False
        )

    def forward(self, context: PyramidEncoding) -> TorchDistribution:
        if context.pyramid:
            return Normal(*create_collapsed_gaussian(context, self.latents)).to_event(1)
        return AutoregressiveMixture(self, context.summary)

    def compute_conditionals(self, z: Float[Tensor, "*batch latents"], summary: Tensor) -> distributions.Distribution:
        logits, loc, scale = (part.mT for part in self.net(z, summary))
        components = distributions.Normal(2 * loc, F.softplus(2 * scale) + MIN_SCALE, validate_args=False)
        weights = distributions.Categorical(logits=logits, validate_args=False)
        return distributions.MixtureSameFamily(weights, components)


class AutoregressiveMixture(TorchDistribution):
    """The distribution of z_1 that an `AutoregressivePrior` defines, given a summary."""

    arg_constraints: ClassVar = {}
    support = constraints.real_vector

    def __init__(self, prior: AutoregressivePrior, summary: Float[Tensor, "*batch summary"]) -> None:
        self.prior, self.summary = prior, summary
        super().__init__(summary.shape[:-1], torch.Size([prior.latents]), validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "AutoregressiveMixture":
        return AutoregressiveMixture(self.prior, self.summary.expand(*batch_shape, -1))

    def log_prob(self, value: Float[Tensor, "*#batch latents"]) -> Float[Tensor, "*batch"]:
        value = value.expand(*np.broadcast_shapes(value.shape[:-1], self.batch_shape), -1)
        return self.prior.compute_conditionals(value, self.summary).log_prob(value).sum(-1)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Float[Tensor, "*batch latents"]:
        z = self.summary.new_zeros(self.shape(torch.Size(sample_shape)))
        for index in range(self.prior.latents):
            z[..., index] = self.prior.compute_conditionals(z, self.summary).sample()[..., index]
        return z
