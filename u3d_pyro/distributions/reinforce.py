"""The paper's gradient estimator for a black-box renderer: multi-sample REINFORCE with leave-one-out baselines."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from pyro.distributions import TorchDistribution
from torch import Tensor

from u3d_pyro.distributions.pixels import PixelDistribution
from u3d_pyro.structures import Views


class PerturbedCopies(NamedTuple):
    """Renderings of perturbed copies of a canvas, at every `stride`-th pixel from `row` and `column`."""

    views: Views  # with a leading dimension of copies
    scores: Float[Tensor, "copies *batch 1"]  # surrogates with the gradient of log p(copy | canvas)
    stride: int
    row: int
    column: int

    def subsample(self, image: Tensor, has_channels: bool = False) -> Tensor:
        """Select the pixels of a full-size `image` at which the copies were rendered."""
        index = ..., slice(self.row, None, self.stride), slice(self.column, None, self.stride)
        return image[*index, :] if has_channels else image[index]


def compute_reinforce_surrogate(
    rewards: Float[Tensor, "copies *batch"], scores: Float[Tensor, "copies *#batch"]
) -> Float[Tensor, "*batch"]:
    """Return zero, with an unbiased gradient of the expected reward. A copy's baseline is the mean of the others."""
    baselines = (rewards.sum(0) - rewards) / (len(rewards) - 1)
    return ((rewards - baselines) * (scores - scores.detach())).mean(0)


class ReinforceDistribution(PixelDistribution):
    """The distribution `base`, whose `log_prob` has the gradient that is estimated from `perturbed`.

    The estimator is part of the likelihood, so every objective supports it unchanged.
    """

    def __init__(self, base: TorchDistribution, perturbed: TorchDistribution, copies: PerturbedCopies) -> None:
        self.base, self.perturbed, self.copies = base, perturbed, copies
        super().__init__(base.batch_shape, base.event_shape)

    @property
    def support(self) -> torch.distributions.constraints.Constraint | None:  # type: ignore[override]
        return self.base.support

    @property
    def mean(self) -> Tensor:
        return self.base.mean

    def log_prob(self, value: Tensor) -> Tensor:
        with torch.no_grad():
            rewards = self.copies.stride**2 * self.perturbed.log_prob(self.copies.subsample(value, self.event_dim > 2))
        return self.base.log_prob(value) + compute_reinforce_surrogate(rewards, self.copies.scores)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        return self.base.sample(torch.Size(sample_shape))
