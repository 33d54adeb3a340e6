"""Metrics that compare a set of sampled shapes with a set of real ones, under the distance 1 - IoU."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

Solids = Bool[Tensor, "count x y z"]


def compute_iou_distances(first: Solids, second: Solids) -> Float[Tensor, "first second"]:
    """Return 1 - IoU for every pair."""
    rows, distances = first.flatten(1).float(), []
    for chunk in second.split(256):
        columns = chunk.flatten(1).float()
        intersection = rows @ columns.T
        union = rows.sum(1, keepdim=True) + columns.sum(1) - intersection
        distances.append((union - intersection) / union.clamp(min=1))
    return torch.cat(distances, 1)


def nearest_neighbour_accuracy(samples: Solids, real: Solids) -> float:
    """Compute 1-NNA: the leave-one-out accuracy of a nearest-neighbour classifier of sampled against real shapes.

    Args:
        samples: Sampled Boolean volumes, `[samples, x, y, z]`.
        real: Real Boolean volumes of the same resolution, `[objects, x, y, z]`.

    Returns:
        The accuracy, in [0, 1]. For sets of equal size 0.5 is ideal, and copies of the real shapes give 0.
    """
    pooled = torch.cat([samples, real])
    is_real = torch.arange(len(pooled)) >= len(samples)
    nearest = compute_iou_distances(pooled, pooled).fill_diagonal_(torch.inf).argmin(1)
    return (is_real[nearest] == is_real).float().mean().item()


def coverage(samples: Solids, real: Solids) -> float:
    """Compute the fraction of real shapes that are the nearest neighbour of at least one sample.

    Args:
        samples: Sampled Boolean volumes, `[samples, x, y, z]`.
        real: Real Boolean volumes of the same resolution, `[objects, x, y, z]`.

    Returns:
        The fraction, in [0, 1]. Higher means more diverse samples.
    """
    return len(compute_iou_distances(samples, real).argmin(1).unique()) / len(real)
