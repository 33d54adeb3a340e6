"""The random level at which an occupancy grid is cut into one solid."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.distributions import Distribution

from u3d_pyro.utils import fork_seeded_rng

COMMON_VARIANCE = 0.4  # of the underlying Gaussian field. The rest varies over the cube.
KERNEL_WIDTH = 0.45  # in sides of the cube. Rougher fields add specks, which true shapes lack.
MAX_KNOT_COUNT = 4  # along each axis
MOMENT_SAMPLE_COUNT = 1000


class LevelField(nn.Module):
    """Maps standard normal latents to a smooth field, whose value at each cell is uniform in (0, 1).

    A cell of occupancy p therefore lies in the solid `occupancy > level` with probability p, and neighbouring cells
    decide together.

    Args:
        resolution: Cells along each side of the field.
        latents: The number of latents; at least 2.
    """

    def __init__(self, resolution: int, latents: int) -> None:
        super().__init__()
        knot_count = max(count for count in range(1, MAX_KNOT_COUNT + 1) if count**3 < latents)
        offsets = (torch.arange(resolution)[:, None] + 0.5) / resolution - torch.linspace(0, 1, knot_count)
        self.kernel = nn.Buffer(F.normalize((-(offsets / KERNEL_WIDTH).square()).exp(), dim=1), persistent=False)

    def forward(self, z: Float[Tensor, "*batch latents"]) -> Float[Tensor, "*batch x y z"]:
        """The field. The leading latents are its values at a grid of knots, and the rest add up to a common offset."""
        knot_count = self.kernel.shape[1]
        knots, rest = z.tensor_split([knot_count**3], -1)
        knots = math.sqrt(1 - COMMON_VARIANCE) * knots.unflatten(-1, [knot_count] * 3)
        common = math.sqrt(COMMON_VARIANCE / rest.shape[-1]) * rest.sum(-1)
        planes = self.kernel @ knots @ self.kernel.T  # `einsum` would search for this order in every call.
        local = (self.kernel @ planes.flatten(-2)).unflatten(-1, planes.shape[-2:])
        return torch.special.ndtr(local + common[..., None, None, None])


def standardise(z: Float[Tensor, "*batch latents"], prior: Distribution) -> Float[Tensor, "*batch latents"]:
    """Give `z` zero mean and unit variance under a variant's `prior`. No image would correct a bias of the level."""
    try:
        mean, deviation = prior.mean, prior.stddev
    except NotImplementedError:
        with fork_seeded_rng(0):
            deviation, mean = torch.std_mean(prior.sample([MOMENT_SAMPLE_COUNT]).to(z), 0)
    return (z - mean) / deviation


def sample_levels(count: int, resolution: int) -> Float[Tensor, "count x y z"]:
    """Sample level fields for a model that has no such site. A volume cut at one keeps its voxels' probabilities."""
    latent_count = MAX_KNOT_COUNT**3 + 1
    return LevelField(resolution, latent_count)(torch.randn(count, latent_count))
