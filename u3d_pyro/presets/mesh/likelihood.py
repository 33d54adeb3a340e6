"""The likelihood of images, given a rendered mesh."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from jaxtyping import Bool
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from u3d_pyro.distributions.independent import BernoulliMask, Fallback, LaplaceImage
from u3d_pyro.distributions.reinforce import ReinforceDistribution
from u3d_pyro.likelihoods.independent import IndependentPixelLikelihood
from u3d_pyro.likelihoods.pixels import LEARNING_RATE_MULTIPLIER
from u3d_pyro.presets.mesh.config import MeshConfig
from u3d_pyro.presets.mesh.projection import MeshRendering
from u3d_pyro.structures import Camera, Modalities

FALLBACK_NOISE_SCALE = 0.3  # of colour and depth at pixels that the mesh does not cover


class MeshLikelihood(IndependentPixelLikelihood[MeshRendering]):
    """Learns one noise scale for depth and one for colour. Perturbed copies add a REINFORCE gradient."""

    blur: Callable[[Tensor, Camera], Tensor] | None = None  # sums a displacement of the surface out of the masks

    def __init__(self, config: MeshConfig, modalities: Modalities) -> None:
        super().__init__(modalities)
        self.outlier_probability, self.min_noise_scale = config.stray, config.least_noise
        initial_scales = torch.full([len(self.kinds) - 1], -2 / LEARNING_RATE_MULTIPLIER)
        self.raw_noise_scale = nn.Parameter(initial_scales, requires_grad=len(self.kinds) > 1)

    def forward(
        self,
        kind: str,
        projected: MeshRendering,
        earlier: Mapping[str, Tensor],
        known: Bool[Tensor, "*#views height width"] | None = None,
    ) -> TorchDistribution:
        distribution = super().forward(kind, projected, earlier, known)
        if (copies := projected.copies) is None:
            return distribution
        earlier = {"mask": copies.subsample(earlier["mask"])} if kind != "mask" else {}
        known = None if known is None else copies.subsample(known)
        perturbed = super().forward(kind, MeshRendering(copies.views), earlier, known)
        return ReinforceDistribution(distribution, perturbed, copies)

    def create_mask_distribution(self, projected: MeshRendering, known: Tensor | None) -> BernoulliMask:
        blurred = self.blur(projected.hit, projected.views.cameras) if self.blur else None
        return BernoulliMask(projected.hit, known, outlier_probability=self.outlier_probability, blurred=blurred)

    def create_image_distribution(self, kind: str, projected: MeshRendering, foreground: Tensor) -> LaplaceImage:
        views, raw_scale = projected.views, self.raw_noise_scale[self.kinds.index(kind) - 1]
        scale = self.min_noise_scale + F.softplus(LEARNING_RATE_MULTIPLIER * raw_scale)
        fallback_loc = views.cameras.position.norm(dim=-1)[..., None, None, None] if kind == "depth" else 0.5
        fallback = Fallback(views.mask > 0, fallback_loc, FALLBACK_NOISE_SCALE)
        return LaplaceImage(kind, views.images[kind], scale, foreground, fallback)
