"""The base class of image likelihoods with independent pixels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, TypeVar

from jaxtyping import Bool
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from u3d_pyro.distributions.independent import BernoulliMask, LaplaceImage
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Modalities

Projected = TypeVar("Projected")


class IndependentPixelLikelihood(nn.Module, ABC, Generic[Projected]):
    """A Bernoulli mask, and Laplace depth and colour on its foreground. A subclass supplies their parameters."""

    def __init__(self, modalities: Modalities) -> None:
        super().__init__()
        self.kinds = modalities.kinds

    def forward(
        self,
        kind: str,
        projected: Projected,
        earlier: Mapping[str, Tensor],
        known: Bool[Tensor, "*#views height width"] | None = None,
    ) -> TorchDistribution:
        if kind == "mask":
            return self.create_mask_distribution(projected, known)
        foreground = earlier["mask"] >= FOREGROUND_THRESHOLD
        return self.create_image_distribution(kind, projected, foreground if known is None else foreground & known)

    @abstractmethod
    def create_mask_distribution(self, projected: Projected, known: Tensor | None) -> BernoulliMask:
        """Return the distribution of the mask, which scores only `known` pixels."""

    @abstractmethod
    def create_image_distribution(self, kind: str, projected: Projected, foreground: Tensor) -> LaplaceImage:
        """Return the distribution of the depth or colour, which scores only `foreground` pixels."""
