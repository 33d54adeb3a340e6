"""Canvases of learned features."""

from dataclasses import dataclass
from typing import NoReturn

from jaxtyping import Float
from torch import Tensor

from u3d_pyro.representations.base import Representation
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.utils import InputError

NO_SHAPE_MESSAGE = "a learned camera's canvas holds features and is no shape; `expected_views` renders its new views"


class FeatureGrid(Representation):
    """A canvas of features that only a learned projection can interpret."""

    has_shape = False
    is_differentiable = False

    def to_occupancy(self, canvas: Float[Tensor, "*batch_and_canvas"]) -> NoReturn:
        raise InputError(NO_SHAPE_MESSAGE)

    def check_canvas(self, canvas: Float[Tensor, "samples ..."]) -> None:
        """Any canvas that the projection takes is valid."""

    def to_shapes(self, canvases: Float[Tensor, "samples ..."]) -> Shapes:
        return FeatureSamples(canvases.cpu())


@dataclass(frozen=True, eq=False, repr=False)
class FeatureSamples(Shapes):
    """Samples that have only `canvases`."""

    @property
    def voxels(self) -> NoReturn:
        raise InputError(NO_SHAPE_MESSAGE)
