"""Distributions of images with independent pixels: a Bernoulli mask, and Laplace depth or colour."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from pyro.distributions import constraints
from torch import Tensor

from u3d_pyro.distributions.pixels import PIXEL_DIMS, PixelDistribution
from u3d_pyro.structures import FOREGROUND_THRESHOLD


class BernoulliMask(PixelDistribution):
    """A mask image, thresholded at `FOREGROUND_THRESHOLD` so that soft edges have a proper likelihood.

    A pixel is foreground with probability `hit`, and is then inverted with `outlier_probability`. Without outliers,
    pass the `logits` of `hit` too: they keep `log_prob` finite where `hit` rounds to 0 or 1. If the outline is
    uncertain, `blurred` replaces `hit` as that probability, and `mean` stays the noise-free image.
    """

    support = constraints.independent(constraints.unit_interval, 2)

    def __init__(
        self,
        hit: Float[Tensor, "*views height width"],
        known: Bool[Tensor, "*#views height width"] | None = None,
        *,
        outlier_probability: float = 0.0,
        logits: Float[Tensor, "*views height width"] | None = None,
        blurred: Float[Tensor, "*views height width"] | None = None,
    ) -> None:
        self.hit, self.known, self.logits = hit, known, logits
        probs = hit if blurred is None else blurred
        self.probs = outlier_probability + (1 - 2 * outlier_probability) * probs if outlier_probability else probs
        super().__init__(hit.shape[:-2], hit.shape[-2:])

    @property
    def mean(self) -> Float[Tensor, "*views height width"]:
        return self.hit

    def log_prob(self, value: Tensor) -> Tensor:
        background = (value < FOREGROUND_THRESHOLD).to(value)
        sign = 1 - 2 * background
        if self.logits is None:
            log_probs = torch.addcmul(background, self.probs, sign).log_()
        else:
            log_probs = F.logsigmoid(sign * self.logits)
        return (log_probs if self.known is None else log_probs * self.known).sum(PIXEL_DIMS)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        return self.probs.detach().expand(self.shape(torch.Size(sample_shape))).bernoulli()


class Fallback(NamedTuple):
    """The Laplace parameters of the pixels for which a renderer gives no value."""

    rendered: Bool[Tensor, "*views height width"]  # False where `loc` and `scale` apply
    loc: Float[Tensor, "*#views 1 1 1"] | float
    scale: float


class LaplaceImage(PixelDistribution):
    """A depth or colour image, with Laplace noise around `loc` on `foreground` and 0 elsewhere.

    A depth image has no channel dimension, and a depth of 0 is a missing measurement.
    """

    support = constraints.real

    def __init__(
        self,
        kind: str,
        loc: Float[Tensor, "*views height width"] | Float[Tensor, "*views height width channels"],
        scale: Float[Tensor, ""] | Float[Tensor, "*views height width"],
        foreground: Bool[Tensor, "*#views height width"],
        fallback: Fallback | None = None,
    ) -> None:
        self.is_depth = kind == "depth"
        self.loc = loc[..., None] if self.is_depth else loc
        self.scale, self.foreground, self.fallback = scale, foreground, fallback
        batch_shape = self.loc.shape[:-3]
        super().__init__(batch_shape, loc.shape[len(batch_shape) :])

    @property
    def mean(self) -> Tensor:
        return self._to_image(self._create_laplace().loc)

    def log_prob(self, value: Tensor) -> Tensor:
        # The fallback is a separate term: merging it into `loc` and `scale` is slower on a black box's many copies.
        value, valid = (value[..., None], self.foreground & (value != 0)) if self.is_depth else (value, self.foreground)
        channel_count = value.shape[-1]
        weights = (valid if self.fallback is None else valid & self.fallback.rendered).to(value)
        errors = (self.loc - value).abs().mul(weights[..., None])
        log_normaliser = channel_count * (2 * self.scale).log()
        if self.scale.dim():
            log_prob = -(errors.sum(-1) / self.scale + log_normaliser * weights).sum(PIXEL_DIMS)
        else:  # Summing first is faster.
            log_prob = -errors.sum((-3, -2, -1)) / self.scale - log_normaliser * weights.sum(PIXEL_DIMS)
        if self.fallback is None:
            return log_prob
        _, loc, scale = self.fallback
        fallback_log_probs = -(value - loc).abs().sum(-1) / scale - channel_count * math.log(2 * scale)
        return log_prob + (fallback_log_probs * (valid.to(value) - weights)).sum(PIXEL_DIMS)

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        return self._to_image(self._create_laplace().sample(torch.Size(sample_shape)))

    def _create_laplace(self) -> torch.distributions.Laplace:
        loc, scale = self.loc, self.scale[..., None]
        if self.fallback is not None:
            rendered = self.fallback.rendered[..., None]
            loc, scale = loc.where(rendered, self.fallback.loc), scale.where(rendered, self.fallback.scale)
        return torch.distributions.Laplace(loc, scale, validate_args=False)

    def _to_image(self, pixels: Float[Tensor, "*views height width channels"]) -> Tensor:
        image = pixels.where(self.foreground[..., None], 0)
        return image[..., 0] if self.is_depth else image
