"""The likelihood of a volume whose voxels are independent, given the canvas."""

import pyro.distributions as dist
from jaxtyping import Bool, Float
from torch import Tensor, nn

from u3d_pyro.structures import Voxels

MAX_LOGIT = 15.0  # Its sigmoid is still below 1 in float32.


def to_chance(logits: Float[Tensor, "*batch x y z 1"], given: Voxels | None = None) -> Float[Tensor, "*batch x y z 1"]:
    """Convert logits to occupancy probabilities, after clamping them smoothly to ±15.

    Args:
        logits: The log-odds that each voxel is solid.
        given: Partial volumes, whose known voxels override `logits`.

    Returns:
        Probabilities strictly between 0 and 1.
    """
    if given:
        logits = logits.where(given.missing[..., None], MAX_LOGIT * (8 * given.values[..., None] - 4))
    return (MAX_LOGIT * (logits / MAX_LOGIT).tanh()).sigmoid()


class VoxelLikelihood(nn.Module):
    """Each voxel is solid with the canvas's probability, and is then inverted with probability `flip`."""

    def forward(
        self, canvas: Float[Tensor, "*batch x y z 1"], known: Bool[Tensor, "*#batch x y z"] | None, flip: float
    ) -> dist.TorchDistribution:
        occupancy = canvas.squeeze(-1)
        voxels = dist.Bernoulli(flip + (1 - 2 * flip) * occupancy if flip else occupancy)
        return (voxels if known is None else voxels.mask(known)).to_event(3)


def compute_clean_posterior(
    occupancy: Float[Tensor, "*batch x y z"], noisy: Bool[Tensor, "*#batch x y z"], flip: float | Tensor
) -> Float[Tensor, "*batch x y z"]:
    """Return the probability that each voxel was solid before `VoxelLikelihood`'s noise, by Bayes' rule."""
    solid_likelihood = flip + (1 - 2 * flip) * noisy.float()
    return occupancy * solid_likelihood / (occupancy * solid_likelihood + (1 - occupancy) * (1 - solid_likelihood))
