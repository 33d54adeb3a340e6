"""The distribution of a ray-marched mask, whose pixels are correlated."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from pyro.distributions import constraints
from torch import Tensor

from u3d_pyro.distributions.pixels import OUTLIER_PROBABILITY, PIXEL_DIMS, PixelDistribution
from u3d_pyro.ops.log_normaliser import compute_log_normalisers
from u3d_pyro.structures import FOREGROUND_THRESHOLD

SHIFT_GRID = (-2.4, 2.4, 9)  # `linspace` arguments of a discretised standard normal


class Silhouette(PixelDistribution):
    """A mask image. A pixel is 0 if its ray misses and 1 if it hits, or fractional with log-odds `soft_edge_logit`.

    An uncertain canvas causes correlated errors, so all rays of a view share one shift of their log-odds:
    `shift_scale` times a point of `SHIFT_GRID`, or zero if that is None. The shift is marginalised exactly.
    A fractional value is uniform in (0, 0.5) for a miss and in (0.5, 1) for a hit, so thresholding recovers the hit.
    """

    support = constraints.independent(constraints.unit_interval, 2)

    def __init__(
        self,
        hit: Float[Tensor, "*views height width"],
        shift_scale: Float[Tensor, ""] | None,
        soft_edge_logit: Float[Tensor, ""],
        known: Bool[Tensor, "*#views height width"] | None = None,
    ) -> None:
        self.hit, self.soft_edge_logit, self.known = hit, soft_edge_logit, known
        self.probs = OUTLIER_PROBABILITY + (1 - 2 * OUTLIER_PROBABILITY) * hit
        grid = hit.new_zeros(1) if shift_scale is None else torch.linspace(*SHIFT_GRID, device=hit.device)
        self.shifts = grid if shift_scale is None else shift_scale * grid
        self.shift_log_probs = (-grid.square() / 2).log_softmax(0)
        super().__init__(hit.shape[:-2], hit.shape[-2:])

    @property
    def mean(self) -> Float[Tensor, "*views height width"]:
        return self.hit

    def log_prob(self, value: Tensor) -> Tensor:
        known = torch.ones_like(value) if self.known is None else self.known.to(value)
        is_hit, is_soft = known * (value >= FOREGROUND_THRESHOLD), known * ((value > 0) & (value < 1))
        unshifted_log_prob = (torch.lerp(1 - self.probs, self.probs, is_hit).log() * known).sum(PIXEL_DIMS)
        edge_log_prob = is_soft.sum(PIXEL_DIMS) * (math.log(2) + F.logsigmoid(self.soft_edge_logit))
        edge_log_prob = edge_log_prob + (known - is_soft).sum(PIXEL_DIMS) * F.logsigmoid(-self.soft_edge_logit)
        # A shift b multiplies a pixel's probability by exp(b is_hit) / (1 + probs (exp(b) - 1)).
        log_normalisers = compute_log_normalisers((self.probs * known).flatten(-2), self.shifts.expm1())
        shift_terms = self.shift_log_probs + is_hit.sum(PIXEL_DIMS)[..., None] * self.shifts - log_normalisers
        return unshifted_log_prob + edge_log_prob + shift_terms.logsumexp(-1)

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        probs = self.probs.expand(self.shape(torch.Size(sample_shape)))
        shift_prior = torch.distributions.Categorical(logits=self.shift_log_probs, validate_args=False)
        shift = self.shifts[shift_prior.sample(probs.shape[:-2])]
        shifted_probs = probs.logit().add_(shift[..., None, None]).sigmoid_()
        # One uniform sample also decides softness: a pixel is soft if it lies near the end of its outcome's interval.
        uniform = torch.rand_like(probs)
        is_miss = (uniform >= shifted_probs).to(probs)
        hardness = uniform.sub_(is_miss).div_(shifted_probs.sub_(is_miss).mul_(self.soft_edge_logit.sigmoid()))
        return hardness.clamp_(1e-6, 1).add_(1).div_(2).sub_(is_miss).abs_()
