"""The distribution of a ray-marched depth pixel."""

import torch
from jaxtyping import Bool, Float
from pyro.distributions import constraints
from torch import Tensor

from u3d_pyro.distributions.pixels import OUTLIER_PROBABILITY, PixelDistribution
from u3d_pyro.renderers.march import Rendering


class RayDepth(PixelDistribution):
    """The depth at which a ray terminates, given that it hits, plus Student-t(3) noise of deviation `noise_scale`.

    It is a mixture over the cells on the ray, so it can be multimodal. Outside `foreground` the depth is 0.
    """

    support = constraints.real

    def __init__(self, rendering: Rendering, noise_scale: float, foreground: Bool[Tensor, "*#pixels"]) -> None:
        self.rendering, self.noise_scale, self.foreground = rendering, noise_scale, foreground
        distance = rendering.cameras.position.norm(dim=-1)[..., None, None]
        self.outliers = torch.distributions.Cauchy(distance, torch.ones_like(distance), validate_args=False)
        super().__init__(rendering.hit.shape)

    @property
    def mean(self) -> Float[Tensor, "*pixels"]:
        hit = self.rendering.hit
        return (self.rendering.depth / hit.where(hit > 0, 1)).where(self.foreground, 0)

    def log_prob(self, value: Tensor) -> Tensor:
        density = self.rendering.depth_density(value, self.noise_scale)
        density = density + OUTLIER_PROBABILITY * self.outliers.log_prob(value).exp()
        # A depth of 0 on the foreground is a missing measurement.
        return (density / (self.rendering.hit + OUTLIER_PROBABILITY)).log().where(self.foreground & (value != 0), 0)

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        hit = self.rendering.hit.expand(self.shape(torch.Size(sample_shape)))
        cumulative = (1 - torch.rand_like(hit)) * (hit + OUTLIER_PROBABILITY)
        normals = torch.randn(4, *hit.shape, device=hit.device)
        noise = self.noise_scale * normals[0] / normals[1:].square().sum(0).sqrt()
        depth = self.rendering.depth_quantile(cumulative * self.foreground) + noise
        return depth.where(cumulative <= hit, self.outliers.expand(hit.shape).sample()).where(self.foreground, 0)
