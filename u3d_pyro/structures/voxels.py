"""Binary volumes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from u3d_pyro.utils import require


@dataclass(frozen=True, eq=False)
class Voxels:
    """Binary volumes, which may be incomplete or noisy. Indexing selects along `objects`.

    Args:
        solid: Cubic occupancy grids.
        known: False where a voxel is missing.
        flip: The probability that noise has inverted each voxel, from 0 to below 0.5.

    Raises:
        InputError: If a shape or dtype is wrong, or `flip` is out of range.
    """

    solid: Bool[Tensor, "objects x y z"]
    known: Bool[Tensor, "objects x y z"] | None = None
    flip: float = 0.0

    def __post_init__(self) -> None:
        shape = tuple(self.solid.shape)
        require(len(shape) == 4 and len(set(shape[1:])) == 1, f"Voxels takes cubes [objects, x, y, z], not {shape}")
        for name, grid in self._grids.items():
            require(grid.dtype == torch.bool, f"{name} must be Boolean, not {grid.dtype}")
            require(grid.shape == shape, f"known has shape {tuple(grid.shape)}, but the volumes have {shape}")
        require(0 <= self.flip < 0.5, f"flip must be at least 0 and below 0.5, not {self.flip}")

    @property
    def _grids(self) -> dict[str, Tensor]:
        return {"solid": self.solid} | ({} if self.known is None else {"known": self.known})

    @property
    def values(self) -> Float[Tensor, "objects x y z"]:
        """One where solid, and zero where empty or missing."""
        return (self.solid if self.known is None else self.solid & self.known).float()

    @property
    def missing(self) -> Bool[Tensor, "objects x y z"]:
        """True where a voxel is missing."""
        return torch.zeros_like(self.solid) if self.known is None else ~self.known

    @property
    def uncertainty(self) -> Float[Tensor, "objects x y z"]:
        """An encoder's second input channel: 1 where a voxel is missing, 0.5 where it may be flipped, otherwise 0."""
        return self.missing.float().clamp(min=0.5 * (self.flip > 0))

    def map(self, function: Callable[[Tensor], Tensor]) -> Voxels:
        """Transform `solid` and `known`.

        Args:
            function: A function of a tensor that changes only its leading dimensions, device or dtype.

        Returns:
            New volumes with the same `flip`.
        """
        return Voxels(flip=self.flip, **{name: function(grid) for name, grid in self._grids.items()})

    def __getitem__(self, index: Any) -> Voxels:
        return self.map(lambda tensor: tensor[index])
