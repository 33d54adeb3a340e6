"""The likelihood of masks and depth, given the learned camera's output."""

from torch import Tensor

from u3d_pyro.distributions.independent import BernoulliMask, LaplaceImage
from u3d_pyro.likelihoods.independent import IndependentPixelLikelihood
from u3d_pyro.presets.learned_camera.projection import LearnedRendering
from u3d_pyro.structures import Modalities
from u3d_pyro.utils import require


class LearnedCameraLikelihood(IndependentPixelLikelihood[LearnedRendering]):
    """The learned camera predicts every parameter, for each pixel."""

    def __init__(self, modalities: Modalities) -> None:
        require(modalities.depth, "the learned camera needs depth images, and the data or the settings give none")
        super().__init__(modalities)

    def create_mask_distribution(self, projected: LearnedRendering, known: Tensor | None) -> BernoulliMask:
        return BernoulliMask(projected.hit, known, logits=projected.hit_logits)

    def create_image_distribution(self, kind: str, projected: LearnedRendering, foreground: Tensor) -> LaplaceImage:
        return LaplaceImage(kind, projected.depth_loc, projected.depth_scale, foreground)
