"""The likelihood of images, given the ray marcher's output."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from u3d_pyro.distributions.facet_colour import FacetColour
from u3d_pyro.distributions.independent import LaplaceImage
from u3d_pyro.distributions.pixels import OUTLIER_PROBABILITY
from u3d_pyro.distributions.ray_depth import RayDepth
from u3d_pyro.distributions.silhouette import Silhouette
from u3d_pyro.renderers.march import Rendering
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Modalities

DEPTH_NOISE_SCALE = 1.0  # in cells
MIN_COLOUR_NOISE_SCALE = 0.02
# A texture's errors are alike over many pixels. At a weight of 1, their gradient dominates that of the silhouette.
SMOOTH_COLOUR_WEIGHT = 0.1
MAX_SHIFT_SCALE = 1.2  # in log-odds. With larger shifts, training converges to a canvas that is wrong in every view.
MAX_ALBEDO = 1.25  # Above 1, so that white has a finite logit.
UNIFORM_FACET_PROBABILITY = 0.1  # The weight of a uniform face axis, which bounds the gradient of an improbable one.
LEARNING_RATE_MULTIPLIER = 8.0  # Scales the raw scalar parameters, which must change by more than a weight does.


class PixelLikelihood(nn.Module):
    """p(mask) p(depth | mask) p(colour | mask), with views independent given the canvas.

    Colour is albedo under ambient light and a headlight at the camera, whose relative intensity is learned.

    Args:
        modalities: The image kinds to model.
        widest_spread: Upper bound of the learned scale of the log-odds shift that a view's mask pixels share.
            With None they are independent, and there is no such parameter.
        least_noise: Lower bound of the learned Laplace scale of colours, which range from 0 to 1.
        colour_weight: The scale of the site `x_colour`. None is 0.1 for smooth surfaces, and 1 for voxels, whose
            shading this likelihood describes exactly.
    """

    def __init__(
        self,
        modalities: Modalities,
        widest_spread: float | None = MAX_SHIFT_SCALE,
        least_noise: float = MIN_COLOUR_NOISE_SCALE,
        colour_weight: float | None = None,
    ) -> None:
        super().__init__()
        self.kinds, self.max_shift_scale, self.min_noise_scale = modalities.kinds, widest_spread, least_noise
        default_weight = SMOOTH_COLOUR_WEIGHT if modalities.smooth else 1.0
        self.site_scales = {"colour": default_weight if colour_weight is None else colour_weight}
        if widest_spread is not None:
            self.raw_shift_scale = nn.Parameter(torch.tensor(-2 / LEARNING_RATE_MULTIPLIER))
        self.raw_soft_edge_logit = nn.Parameter(torch.tensor(-4 / LEARNING_RATE_MULTIPLIER))
        if modalities.colours:
            self.raw_headlight_fraction = nn.Parameter(torch.tensor(0.0))
            self.raw_noise_scale = nn.Parameter(torch.tensor(-2 / LEARNING_RATE_MULTIPLIER))

    def forward(
        self,
        kind: str,
        rendering: Rendering,
        earlier: Mapping[str, Tensor],
        known: Bool[Tensor, "*#views height width"] | None = None,
        noise: Float[Tensor, "*#batch"] | None = None,
    ) -> TorchDistribution:
        """Create the distribution of one kind of image.

        Args:
            kind: "mask", "depth" or "colour".
            rendering: The output of `march`.
            earlier: The images of the preceding kinds. Depth and colour need "mask".
            known: False at pixels that are not scored. None scores all pixels.
            noise: A multiplier of the learned colour noise scale, for each object.

        Returns:
            A distribution with batch shape `[*batch, views]`, whose event is one image and whose `mean` is the
            noise-free image.
        """
        if kind == "mask":
            shift_scale = None
            if self.max_shift_scale is not None:
                shift_scale = self.max_shift_scale * (LEARNING_RATE_MULTIPLIER * self.raw_shift_scale).sigmoid()
            return Silhouette(rendering.hit, shift_scale, LEARNING_RATE_MULTIPLIER * self.raw_soft_edge_logit, known)
        foreground = earlier["mask"] >= FOREGROUND_THRESHOLD
        foreground = foreground if known is None else foreground & known
        if kind == "depth":
            return RayDepth(rendering, DEPTH_NOISE_SCALE * 2 / rendering.canvas.shape[-2], foreground).to_event(2)
        multiplier = 1 if noise is None else noise[..., None, None, None]
        scale = F.softplus(LEARNING_RATE_MULTIPLIER * self.raw_noise_scale) * multiplier
        scale = self.min_noise_scale + scale
        if rendering.normals is None:
            return FacetColour(*self._shade_facets(rendering), scale, foreground).to_event(2)
        cosines = (rendering.normals * rendering.cameras.unit_directions()).sum(-3).abs()
        gain = MAX_ALBEDO * self._shade(cosines) / (rendering.hit + OUTLIER_PROBABILITY)
        return LaplaceImage("colour", (gain.unsqueeze(-3) * rendering.albedo).movedim(-3, -1), scale, foreground)

    def _shade(self, cosines: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """The shading of a surface whose normal has these `cosines` with the ray."""
        return 1 + (LEARNING_RATE_MULTIPLIER * self.raw_headlight_fraction).sigmoid() * (cosines - 1)

    def _shade_facets(
        self, rendering: Rendering
    ) -> tuple[Float[Tensor, "*views 3 height width"], Float[Tensor, "*views 3 channels height width"]]:
        """Return the probability and the colour of each face axis, given that the ray hits."""
        inverse_hit = 1 / (rendering.hit.unsqueeze(-3) + OUTLIER_PROBABILITY)
        shading = self._shade(rendering.cameras.unit_directions().abs())
        albedo = MAX_ALBEDO * inverse_hit * rendering.albedo
        weights = (1 - UNIFORM_FACET_PROBABILITY) * (rendering.facets + OUTLIER_PROBABILITY / 3) * inverse_hit
        return weights + UNIFORM_FACET_PROBABILITY / 3, shading.unsqueeze(-3) * albedo.unsqueeze(-4)
