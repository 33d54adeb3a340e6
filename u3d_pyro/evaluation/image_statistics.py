"""The test statistics of images: ours, and a user's own."""

import os
import re
from collections.abc import Callable, Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.distributions.pixels import PIXEL_DIMS
from u3d_pyro.presets.variants import FileVariant
from u3d_pyro.structures import Views
from u3d_pyro.utils import PathLike, require

Statistics = Mapping[str, Callable[[Views], Float[Tensor, " images"]]]
# These would clash with a dimension of the check file, or with a key of its summary.
RESERVED_NAME = re.compile(r"area|depth|outline|chain|draw|object|view|given|mask|foreground_.*|.*_dim_\d+")


def compute_area(views: Views) -> Float[Tensor, " images"]:
    return views.mask.sum(PIXEL_DIMS)


def compute_mean_depth(views: Views) -> Float[Tensor, " images"]:
    """Average the pixels that have a depth. It is NaN if there are none."""
    depth = torch.zeros_like(views.mask) if views.depth is None else views.depth
    return depth.sum(PIXEL_DIMS) / depth.sign().sum(PIXEL_DIMS)


def compute_outline_length(views: Views) -> Float[Tensor, " images"]:
    return views.mask.diff(dim=-1).abs_().sum(PIXEL_DIMS) + views.mask.diff(dim=-2).abs_().sum(PIXEL_DIMS)


DEFAULT_STATISTICS: Statistics = {"area": compute_area, "depth": compute_mean_depth, "outline": compute_outline_length}


def resolve_statistics(extra: Statistics | PathLike | None) -> Statistics:
    """Return the default statistics and a user's: a mapping, or a Python file that defines one as `STATISTICS`."""
    source, statistics = "statistics", {} if extra is None else extra
    if isinstance(extra, str | os.PathLike):
        source, statistics = f"{extra}: STATISTICS", FileVariant.read(extra).namespace.get("STATISTICS")  # type: ignore[assignment]
    require(
        isinstance(statistics, Mapping) and all(map(callable, statistics.values())),
        f"{source} must be a mapping from names to functions",
    )
    assert isinstance(statistics, Mapping)
    for name in statistics:
        require(isinstance(name, str) and name.isidentifier(), f"{source}: the name {name!r} is not an identifier")
        require(not RESERVED_NAME.fullmatch(name), f"{source}: the name {name!r} is reserved")
    return {**DEFAULT_STATISTICS, **statistics}


def compute_statistics(statistics: Statistics, views: Views) -> dict[str, Float[Tensor, "*views"]]:
    """Evaluate each statistic on `[*views]` images, which it gets as one flat batch."""
    shape, values = views.cameras.shape, {}
    images = views.map(lambda tensor: tensor.flatten(0, len(shape) - 1))
    for name, function in statistics.items():
        # A user's function may modify its input.
        result = function(images if name in DEFAULT_STATISTICS else images.map(Tensor.clone))
        require(result is not None, f"the statistic {name} returned None")
        value = torch.as_tensor(result)
        require(
            value.shape == (shape.numel(),),
            f"the statistic {name} must return one value per image, shape ({shape.numel()},), not {tuple(value.shape)}",
        )
        values[name] = value.float().reshape(shape)
    return values
