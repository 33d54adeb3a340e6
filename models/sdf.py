"""A canvas of signed distances, with a hyperparameter of its own.

u3d train images --model models/sdf.py --softness 0.05 ...
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

import u3d_pyro as u3d


@dataclass(frozen=True)
class Config(u3d.Config):
    softness: float = 0.05
    """The distance, in world units, over which the log-odds of occupancy change by 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.softness > 0:
            raise u3d.InputError(f"softness must be positive, not {self.softness}")


class SignedDistance(u3d.Representation):
    """Each cell has its signed distance to the surface, negative inside, and then albedo."""

    def __init__(self, softness: float) -> None:
        super().__init__()
        self.softness = softness

    def to_occupancy(self, canvas: Float[Tensor, "*batch x y z channels"]) -> Float[Tensor, "*batch x y z channels"]:
        return torch.cat([(-canvas[..., :1] / self.softness).sigmoid(), canvas[..., 1:]], -1)


class DistanceWriter(u3d.VolumeWriter):
    """The default writes, decoded to a field whose zero level is the surface. No eikonal term constrains its slope."""

    def develop(self, canvas: Tensor, context: u3d.ViewEncoding) -> Float[Tensor, "*batch x y z channels"]:
        logits = self.compute_logits(canvas, context)
        return torch.cat([-0.05 * logits[..., :1], logits[..., 1:].sigmoid()], -1)


class Model(u3d.Model):
    def __init__(self, config: Config, modalities: u3d.Modalities) -> None:
        if config.name != "images":
            raise u3d.InputError(f"{__file__}: is for the preset images, not {config.name}")
        parts, representation = u3d.default_parts(config, modalities), SignedDistance(config.softness)
        parts["writer"] = DistanceWriter(config, modalities)
        parts["representation"], parts["projection"] = representation, representation.render
        super().__init__(**parts)
