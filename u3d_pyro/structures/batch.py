"""The single argument of every model and guide."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from jaxtyping import Int
from torch import Tensor

from u3d_pyro.structures.camera import Camera
from u3d_pyro.structures.views import Views
from u3d_pyro.structures.voxels import Voxels
from u3d_pyro.utils import require


@dataclass(frozen=True, eq=False)
class Labels:
    """Class labels, as a context.

    Args:
        index: Each object's index into a run's `domain.labels`.
    """

    index: Int[Tensor, " objects"]

    def map(self, function: Callable[[Tensor], Tensor]) -> Labels:
        """Return the labels with `function` applied to `index`."""
        return Labels(function(self.index))

    def __getitem__(self, index: Any) -> Labels:
        return Labels(self.index[index])


Context = Views | Voxels | Labels
C = TypeVar("C", bound=Context)
X = TypeVar("X", bound=Views | Voxels)


@dataclass(frozen=True, eq=False)
class Batch(Generic[C, X]):
    """The inputs for a batch of objects. Any part may be `None`.

    Args:
        context: The paper's c, on which the model is conditioned.
        observed: The paper's x, which the likelihood scores and the guide reads.
        query: `[objects, views]` cameras for which the model samples images.
        size: The number of objects. It is inferred from the parts, if there are any.

    Raises:
        InputError: If the parts differ in their number of objects, or one has no views.
    """

    context: C | None = None
    observed: X | None = None
    query: Camera | None = None
    size: int = 1

    def __post_init__(self) -> None:
        shapes = [_get_leading_shape(part) for part in self._parts.values()]
        require(
            all(len(shape) == 2 and shape[0] == shapes[0][0] and shape[1] for shape in shapes),
            f"each part of a Batch must be None or [objects, views] of the same objects, not {shapes}",
        )
        if shapes:
            object.__setattr__(self, "size", shapes[0][0])

    @property
    def _parts(self) -> dict[str, Any]:
        parts = {"context": self.context, "observed": self.observed, "query": self.query}
        return {name: part for name, part in parts.items() if part}

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """Transform every tensor of every part.

        Args:
            function: A function of a tensor that changes only its leading dimensions, device or dtype.

        Returns:
            A new batch.
        """
        return replace(self, **{name: part.map(function) for name, part in self._parts.items()})

    def to(self, device: torch.device | str) -> Batch:
        """Move every tensor to a device.

        Args:
            device: The target device.

        Returns:
            A new batch.
        """
        return self.map(lambda tensor: tensor.to(device))

    def pin_memory(self) -> Batch:
        """Return a copy in pinned memory. `DataLoader` calls this, so that transfers overlap with GPU work."""
        return self.map(lambda tensor: tensor.contiguous().pin_memory())


def _get_leading_shape(part: Context | Camera) -> tuple[int, ...]:
    """`(objects, views)`. Volumes and labels count as one view."""
    if isinstance(part, Voxels):
        return len(part.solid), 1
    if isinstance(part, Labels):
        return *part.index.shape, 1
    return tuple((part.cameras if isinstance(part, Views) else part).shape)
