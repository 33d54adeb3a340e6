"""Latent corrections of cameras whose poses are rough: their prior, and a guide's reader of them."""

from collections.abc import Callable

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.structures import Camera, Views
from u3d_pyro.utils import create_constant

CAMERA_SITE = "camera"
LEARNING_RATE_MULTIPLIER = 4.0  # Scales the raw scalar parameters, which must change by more than a weight does.
ROTATION_PER_WIDTH, ZOOM_PER_WIDTH = 2.0, 0.8  # With these, each explains about half of the errors of the widths.
# A view has thousands of pixels, so a correction is cheap. Unbounded, it would absorb the errors of the shape too.
MAX_LOG_RATIO = 0.4  # of a learned scale to its initial value
MAX_LOCATION = 3.0  # in standard deviations of the prior
REFERENCE_SCALE = 1e-3  # likewise


class CameraNoise(nn.Module):
    """Maps six standard normal latents of each view to a rotation about the origin, a shift and a zoom.

    Args:
        centre_error: The typical error of a silhouette's centre, in world units. The learned scales start from it.
        width_error: Likewise for half of its width, which a rotation or a zoom changes.
    """

    def __init__(self, centre_error: float, width_error: float) -> None:
        super().__init__()
        self.initial_scales = (
            [ROTATION_PER_WIDTH * width_error] * 3 + [centre_error] * 2 + [ZOOM_PER_WIDTH * width_error]
        )
        self.raw_scales = nn.Parameter(torch.zeros(6))

    @property
    def scales(self) -> Float[Tensor, " 6"]:
        """The standard deviations of the rotation vector, the shift and the log of the zoom, in the camera's axes."""
        ratios = (MAX_LOG_RATIO * (LEARNING_RATE_MULTIPLIER * self.raw_scales).tanh()).exp()
        return create_constant(self.initial_scales, ratios) * ratios

    def prior(self, view_count: int) -> dist.TorchDistribution:
        """The distribution of one object's `[view_count, 6]` latents."""
        loc = self.raw_scales.new_zeros(view_count, 6)
        return dist.Normal(loc, loc + 1).to_event(2)

    def forward(self, cameras: Camera, z: Float[Tensor, "*batch views 6"]) -> Camera:
        """The corrected `[*batch, views]` cameras."""
        vector, shift, log_zoom = (self.scales * z).split([3, 2, 1], -1)
        cameras, vector = cameras.expand(*z.shape[:-1]), vector[..., None] / 2
        rotation, translation = cameras.pose.split([3, 1], -1)
        change = torch.linalg.cross(vector, rotation, dim=-2)  # These lines apply Cayley's rotation to each column.
        change = (change + torch.linalg.cross(vector, change, dim=-2)) * 2 / (1 + vector.square().sum(-2, True))
        pose = torch.cat([rotation + change, translation + F.pad(shift, (0, 1))[..., None]], -1)
        return Camera(cameras.intrinsics * F.pad(log_zoom.expand_as(shift), (0, 2)).exp(), pose, cameras.size)


class CameraReader(nn.Module):
    """Aligns the centroid and area of each rendered silhouette with the observed one, then takes a gradient step."""

    def __init__(self) -> None:
        super().__init__()
        self.raw_gains = nn.Parameter(torch.tensor([[0.0] * 3 + [0.7, 0.7, 0.3], [0.1] * 6]) / LEARNING_RATE_MULTIPLIER)
        self.raw_log_scales = nn.Parameter(torch.full([6], -1.5 / LEARNING_RATE_MULTIPLIER))

    def forward(
        self,
        noise: CameraNoise,
        views: Views,
        hit: Float[Tensor, "*batch views height width"],
        compute_log_likelihood: Callable[[Views, Camera], Tensor],
        reference: Camera,
    ) -> dist.TorchDistribution:
        """The posterior of the latents, given the canvas's `hit` from the stated cameras and the views' likelihood.

        A view from the `[objects, 1]` camera `reference` is not corrected, so that it fixes the canvas's frame.
        """
        moment_gains, gradient_gains = LEARNING_RATE_MULTIPLIER * self.raw_gains
        predicted = hit if views.known is None else hit * views.known
        offsets = _compute_moments(views.pixels("mask"), views.cameras) - _compute_moments(predicted, views.cameras)
        loc = moment_gains * F.pad(offsets, (3, 0)) / noise.scales
        with torch.inference_mode(False), torch.enable_grad():
            coarse, start = views.strided(min(2, *views.cameras.size), 0, 0), _bound(loc.detach()).requires_grad_()
            log_likelihood = compute_log_likelihood(coarse, noise(coarse.cameras, start)).sum()
            # A variant's projection may have no gradient by the cameras.
            (gradient,) = torch.autograd.grad(log_likelihood + 0 * start.sum(), start)
        loc = _bound(loc + gradient_gains * (gradient / max(coarse.cameras.size)).asinh())
        scale = (LEARNING_RATE_MULTIPLIER * self.raw_log_scales).exp()
        is_free = (views.cameras.pose != reference.pose).any(-1).any(-1, keepdim=True)
        return dist.Normal(loc * is_free, scale.where(is_free, REFERENCE_SCALE)).to_event(2)


def _bound(loc: Tensor) -> Tensor:
    return MAX_LOCATION * (loc / MAX_LOCATION).tanh()


def _compute_moments(masks: Float[Tensor, "*views height width"], cameras: Camera) -> Float[Tensor, "*views 3"]:
    """Each silhouette's offset from the image's centre in world units, and the log of the root of its area."""
    area = masks.sum((-2, -1)) + 1
    sums = [
        (profile * (torch.arange(size, device=masks.device) - (size - 1) / 2)).sum(-1)
        for profile, size in zip((masks.sum(-2), masks.sum(-1)), cameras.size[::-1], strict=True)
    ]
    pixel_size = cameras.position.norm(dim=-1, keepdim=True) / cameras.intrinsics[..., :2]
    return torch.cat([torch.stack(sums, -1) / area[..., None] * pixel_size, area.log()[..., None] / 2], -1)
