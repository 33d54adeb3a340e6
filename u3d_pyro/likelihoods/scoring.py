"""The log-likelihood of views outside a Pyro program, and its gradient by an occupancy grid."""

import math
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from pyro.distributions import TorchDistribution
from torch import Tensor

from u3d_pyro.structures import Camera, Views

# For each cell of one slice of the grid. Pixels are subsampled to it, so further views cost nothing.
MAX_RAYS_PER_CELL, MAX_SMOOTH_RAYS_PER_CELL = 64, 12
MAX_VIEW_RAYS_PER_CELL = 4  # the same limit for each view
GRADIENT_SCALE = 8.4  # for one ray a cell at the origin


def compute_log_likelihood(
    likelihood: Callable[..., TorchDistribution], kinds: Sequence[str], projected: object, views: Views
) -> Float[Tensor, "*batch views"]:
    """Return each view's log-likelihood, summed over the image `kinds`."""
    images = {kind: views.pixels(kind) for kind in kinds}
    return torch.stack([likelihood(k, projected, images, views.known).log_prob(images[k]) for k in kinds]).sum(0)


@torch.inference_mode(False)
@torch.enable_grad()
def compute_residual(
    likelihood: Callable[..., TorchDistribution],
    kinds: Sequence[str],
    project: Callable[[Tensor, Camera], object],
    voxels: Float[Tensor, "*batch x y z channels"],
    views: Views,
    smooth: bool = False,
) -> Float[Tensor, "*batch x y z"]:
    """Return the gradient of the log-likelihood of `[objects, views]` by each cell's log-odds, compressed by asinh."""
    slice_size = voxels.shape[-2] ** 2
    limit = MAX_SMOOTH_RAYS_PER_CELL if smooth else MAX_RAYS_PER_CELL  # An interpolated ray reaches more cells.
    max_ray_count = slice_size * min(limit, MAX_VIEW_RAYS_PER_CELL * views.cameras.shape[-1])
    stride = min(math.ceil(math.sqrt(views.mask[0].numel() / max_ray_count)), *views.cameras.size)
    views = views.strided(stride, (stride - 1) // 2, (stride - 1) // 2)
    grid = voxels.detach().clone().requires_grad_()
    log_likelihood = compute_log_likelihood(likelihood, kinds, project(grid, views.cameras), views)
    weights, cameras = views.distinct_weights, views.cameras
    rays_per_cell = 4 * cameras.intrinsics[..., :2].prod(-1) / (slice_size * cameras.position.square().sum(-1))
    (gradient,) = torch.autograd.grad((weights / rays_per_cell * log_likelihood).sum(), grid)
    scale, occupancy = GRADIENT_SCALE * weights.sum(1).clamp(min=1).rsqrt(), grid.detach()[..., 0]
    return (gradient[..., 0] * occupancy * (1 - occupancy) * scale[:, None, None, None]).asinh_()
