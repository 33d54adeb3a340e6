"""One image whose camera is known roughly, or not at all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from jaxtyping import UInt8
from torch import Tensor

from u3d_pyro.structures.views import Views

DEFAULT_ANGLE_ERROR = 10.0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Photo(Views):
    """One view, as `read_picture` returns it. `reconstruct` infers its camera, for which `cameras` is only a guess.

    Args:
        azimuth: The stated azimuth in degrees, or None.
        elevation: The stated elevation in degrees, or None.
        angle_error: The standard deviation of the stated angles, in degrees.
        is_framed: Whether the object could have the size that `cameras` gives it.
        uncropped_mask: The mask of the whole image, from 0 to 255.
    """

    azimuth: float | None = None
    elevation: float | None = None
    angle_error: float = DEFAULT_ANGLE_ERROR
    is_framed: bool = False
    uncropped_mask: UInt8[Tensor, "height width"] | None = None

    @property
    def has_camera(self) -> bool:
        """Whether `cameras` can be used with no inference."""
        return self.is_framed and self.azimuth is not None and self.elevation is not None

    def map(self, function: Callable[[Tensor], Tensor]) -> Photo:
        """Like `Views.map`, with `function` applied to the same tensors."""
        return replace(self, **vars(super().map(function)))
