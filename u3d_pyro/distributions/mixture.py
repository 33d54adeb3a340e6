"""A reparameterised mixture of Gaussians."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from jaxtyping import Float
from pyro.distributions import Normal, TorchDistribution, constraints
from torch import Tensor


class GaussianMixture(TorchDistribution):
    """A mixture of diagonal Gaussians with equal weights.

    With fixed weights, the gradient needs no score function, and every component keeps being trained.
    """

    arg_constraints: ClassVar = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Float[Tensor, "*batch count size"], scale: Float[Tensor, "*batch count size"]) -> None:
        self.components = Normal(loc, scale, validate_args=False)
        super().__init__(loc.shape[:-2], loc.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "GaussianMixture":
        loc, scale = self.components.loc, self.components.scale
        return GaussianMixture(loc.expand(*batch_shape, -1, -1), scale.expand(*batch_shape, -1, -1))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Float[Tensor, "*batch size"]:
        samples = self.components.rsample(torch.Size(sample_shape))
        index = torch.randint(samples.shape[-2], (*samples.shape[:-2], 1, 1), device=samples.device)
        return samples.take_along_dim(index, -2).squeeze(-2)

    def log_prob(self, value: Float[Tensor, "*#batch size"]) -> Float[Tensor, "*batch"]:
        log_probs = self.components.log_prob(value.unsqueeze(-2)).sum(-1)
        return log_probs.logsumexp(-1) - math.log(log_probs.shape[-1])
