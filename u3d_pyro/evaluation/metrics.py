"""Metrics of binary volumes, and their aggregation over objects."""

from typing import TYPE_CHECKING, TypeVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from u3d_pyro.geometry.grid import dilate, find_surface_cells

if TYPE_CHECKING:
    import xarray as xr

Array = TypeVar("Array", Tensor, "xr.DataArray")
Volumes = Bool[Tensor, "*batch x y z"]
INTERVAL_PROBABILITY = 0.9  # of every predictive interval
MIN_DRAW_COUNT = 19  # Fewer draws cannot span a 90% interval.
VIEW_COUNT_SUFFIXES = {1: "_1", 2: "_2", 3: ""}  # of the keys in a check's summary, by the number of input views


def compute_masked_mean(values: Tensor, mask: Tensor, dims: tuple[int, ...] = (-3, -2, -1)) -> Tensor:
    """Average `values` over `dims` where `mask` is set. An empty mask gives NaN."""
    return (values * mask).sum(dims) / mask.sum(dims)


def compute_iou(predicted: Volumes, target: Volumes) -> Float[Tensor, "*batch"]:
    return compute_masked_mean(predicted & target, predicted | target).nan_to_num(1.0)


def compute_f_score(predicted: Volumes, target: Volumes) -> Float[Tensor, "*batch"]:
    """Return the harmonic mean of the fractions of each surface that lie within one cell of the other."""
    predicted, target = find_surface_cells(predicted), find_surface_cells(target)
    precision, recall = compute_masked_mean(dilate(target), predicted), compute_masked_mean(dilate(predicted), target)
    return (2 * precision * recall / (precision + recall)).nan_to_num(0.0)


def compute_mean_and_error(name: str, values: Float[Tensor, " objects"]) -> dict[str, float | None]:
    """Return the mean as `name` and its standard error as `<name>_se`, ignoring NaN."""
    values = values[~torch.isnan(values)].double()
    return {
        name: values.mean().item() if len(values) else None,
        f"{name}_se": values.std().item() / len(values) ** 0.5 if len(values) > 1 else None,
    }


def linearise_ratio(numerator: Array, denominator: Array) -> Array:
    """Return per-object values whose mean is the ratio of the means, with the delta method's standard error."""
    ratio = numerator.mean() / denominator.mean()
    return ratio + (numerator - ratio * denominator) / denominator.mean()
