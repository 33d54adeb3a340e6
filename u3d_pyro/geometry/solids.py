"""Analytic boxes, cylinders and ellipsoids."""

from __future__ import annotations

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

# A point is inside a solid if, for each of these groups of axes, its squared local coordinates sum to at most 1.
KINDS = {"box": ([0], [1], [2]), "cylinder": ([0, 1], [2]), "ellipsoid": ([0, 1, 2],)}


class Solid(NamedTuple):
    """An analytic solid, centred on the origin."""

    kind: str
    extents: Float[Tensor, " 3"]  # half the size direction each local axis
    rotation: Float[Tensor, "3 3"]  # from the local frame to the world

    @staticmethod
    def from_vector(vector: Float[Tensor, " 13"]) -> Solid:
        return Solid(list(KINDS)[int(vector[0])], vector[1:4], vector[4:].view(3, 3))

    def to_vector(self) -> Float[Tensor, " 13"]:
        """The index of `kind`, then `extents`, then the flattened `rotation`."""
        return torch.cat([torch.tensor([list(KINDS).index(self.kind)]), self.extents, self.rotation.flatten()])

    def to_local(self, points: Float[Tensor, "*batch 3 points"]) -> Float[Tensor, "*batch 3 points"]:
        """Transform world `points` into the frame in which the solid spans [-1, 1]."""
        return (self.rotation / self.extents).T @ points

    def contains(self, points: Float[Tensor, "3 points"]) -> Bool[Tensor, " points"]:
        squares = self.to_local(points).square()
        return torch.stack([squares[axes].sum(0) <= 1 for axes in KINDS[self.kind]]).all(0)

    def intersect_rays(
        self, origin: Float[Tensor, "*batch 3"], rays: Float[Tensor, "*batch 3 rays"]
    ) -> tuple[Float[Tensor, "*batch rays"], Float[Tensor, "*batch 3 rays"]]:
        """The t at which `origin + t * ray` enters the solid from outside (0 for a miss), and an unscaled normal."""
        groups = torch.stack([torch.eye(3)[axes].sum(0) for axes in KINDS[self.kind]])
        start, direction = self.to_local(origin[..., None]), self.to_local(rays)
        # Solve a t² + 2 b t + c = 0 for each group.
        a = (groups @ direction.square()).clamp(min=1e-12)
        b, c = groups @ (start * direction), groups @ start.square() - 1
        root = (b.square() - a * c).sqrt()  # NaN for a miss
        t_enter, entry_group = ((-b - root) / a).max(-2)
        t_hit = t_enter.where((t_enter > 0) & (t_enter <= ((root - b) / a).amin(-2)), 0)
        points = start + t_hit[..., None, :] * direction
        return t_hit, self.rotation / self.extents @ (groups[entry_group].mT * points)
