"""The base class of the image distributions. Each subclass is normalised and can be sampled."""

from typing import ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints

# The probability that a marched pixel ignores the canvas, which keeps the log-likelihood finite.
OUTLIER_PROBABILITY = 1e-4
PIXEL_DIMS = (-2, -1)


class PixelDistribution(TorchDistribution):
    """A distribution without argument validation: images are validated once, at import.

    `mean` is the noise-free image of one canvas. For a mask it is the coverage, without outliers or shifts. For depth
    and colour it is the value given that the ray hits: finite everywhere, and 0 outside `foreground`.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]

    def __init__(self, batch_shape: torch.Size, event_shape: tuple[int, ...] = ()) -> None:
        super().__init__(batch_shape, torch.Size(event_shape), validate_args=False)
