"""Canvases that are occupancy grids."""

from jaxtyping import Float
from torch import Tensor

from u3d_pyro.representations.base import Representation
from u3d_pyro.representations.shapes import Shapes


class OccupancyGrid(Representation):
    """A canvas `[x, y, z, channels]`: the probability that each cell is solid, and then any albedo.

    Args:
        fill: As for `Representation`.
    """

    cuts_to_canvas = True

    def to_occupancy(self, canvas: Float[Tensor, "*batch x y z channels"]) -> Float[Tensor, "*batch x y z channels"]:
        return canvas

    def to_shapes(self, canvases: Float[Tensor, "samples x y z channels"]) -> Shapes:
        return Shapes(self._to_voxels(canvases), is_smooth=self.is_smooth)


class SampledVolume(OccupancyGrid):
    """A canvas that only conditions an autoregressive likelihood. Its shape is a volume sampled from that."""

    requires_sampling = True
    is_differentiable = False

    def check_canvas(self, canvas: Float[Tensor, "samples ..."]) -> None:
        """Any canvas that the likelihood takes is valid."""
