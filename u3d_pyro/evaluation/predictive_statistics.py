"""Predictive p-values, and the calibration of predicted masks."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from u3d_pyro.evaluation.metrics import INTERVAL_PROBABILITY, Array, compute_masked_mean

CALIBRATION_BIN_EDGES = (0.025, 0.125, 0.275, 0.425, 0.575, 0.725, 0.875, 0.975)


def compute_p_value(draws: Float[Tensor, "draws *shape"], observed: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Return the probability that a draw exceeds `observed`, with ties broken at random.

    It is exactly uniform if `observed` is exchangeable with the draws, for any number of draws. NaN draws are ignored;
    if all are NaN, the p-value is 0.
    """
    greater_count, tie_count, valid_count = (
        (draws > observed).sum(0),
        (draws == observed).sum(0),
        (~draws.isnan()).sum(0),
    )
    p_value = (greater_count + torch.rand_like(observed) * (tie_count + 1)) / (valid_count + 1)
    return p_value.where(valid_count > 0, 0).where(~observed.isnan(), torch.nan)


def compute_nanstd(draws: Float[Tensor, "draws *shape"]) -> Float[Tensor, "*shape"]:
    """Return the sample standard deviation over draws, ignoring NaN."""
    return ((draws - draws.nanmean(0)).square().nansum(0) / ((~draws.isnan()).sum(0) - 1).clamp(min=1)).sqrt()


def is_covered(p_value: Array) -> Array:
    """Return whether each observation lies in the central predictive interval."""
    return abs(p_value - 0.5) <= INTERVAL_PROBABILITY / 2


def compute_mask_scores(
    probability: Float[Tensor, "views height width"], mask: Bool[Tensor, "views height width"]
) -> dict[str, Float[Tensor, ""]]:
    """Return the coverage and IoU of the true `mask` under each pixel's predicted foreground `probability`."""
    covered = torch.where(mask, probability, 1 - probability) >= (1 - INTERVAL_PROBABILITY) / 2
    return {
        "mask_coverage": covered.float().mean(),
        "foreground_mask_coverage": compute_masked_mean(covered, mask),
        "mask_iou": compute_masked_mean(mask & (probability > 0.5), mask | (probability > 0.5)),
    }


def compute_disagreements(
    probability: Float[Tensor, "views height width"], mask: Bool[Tensor, "views height width"], draw_count: int
) -> dict[str, Float[Tensor, ""]]:
    """Return the fraction of pixels in which a draw differs from another draw, and from the true `mask`."""
    return {
        "draw_disagreement": (2 * probability * (1 - probability)).mean() * draw_count / (draw_count - 1),
        "truth_disagreement": torch.where(mask, 1 - probability, probability).mean(),
    }


def compute_calibration_bins(
    probability: Float[Tensor, "views height width"], mask: Bool[Tensor, "views height width"]
) -> dict[str, Float[Tensor, "regions bins"]]:
    """Count all pixels, expected foreground pixels and true foreground pixels in each bin of `probability`."""
    edges = probability.new_tensor(CALIBRATION_BIN_EDGES)
    bins = torch.bucketize(probability, edges)
    # The foreground region includes predicted pixels, because the true mask alone contains no negatives.
    regions = torch.ones_like(mask), mask | (probability > edges[0])
    return {
        name: torch.stack([torch.bincount(bins[region], weight[region].float(), len(edges) + 1) for region in regions])
        for name, weight in {"pixels": regions[0], "predicted": probability, "hits": mask}.items()
    }
