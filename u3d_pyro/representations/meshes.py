"""Canvases that are meshes with fixed faces."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from u3d_pyro.geometry.voxelise import voxelise
from u3d_pyro.representations.base import Representation
from u3d_pyro.representations.shapes import Shape, Shapes
from u3d_pyro.structures import Meshes
from u3d_pyro.utils import require


class MeshVertices(Representation):
    """A canvas `[vertices, channels]`: each vertex's position, and then any albedo.

    Args:
        faces: The vertex indices of a closed mesh, anticlockwise as seen from outside.
        resolution: Cells along each side of the occupancy grid.
    """

    is_differentiable = False
    cuts_to_canvas = True

    def __init__(self, faces: Int[Tensor, "faces 3"], resolution: int) -> None:
        super().__init__(fill="none")
        # Shapes are on the CPU. An `nn.Buffer` would be registered here, and would follow the model to a GPU.
        self.faces, self.resolution = faces.to("cpu", copy=True), resolution

    def to_occupancy(self, canvas: Float[Tensor, "*batch vertices channels"]) -> Float[Tensor, "*batch x y z 1"]:
        return self.to_shapes(canvas).voxels

    def cut(
        self, canvas: Float[Tensor, "*batch vertices channels"], level: Float[Tensor, "*batch x y z"]
    ) -> Float[Tensor, "*batch vertices channels"]:
        """A mesh is already a definite solid. A subclass may displace its surface."""
        return canvas

    def to_mesh(self, canvas: Float[Tensor, "vertices channels"], voxels: Float[Tensor, "x y z channels"]) -> Meshes:
        return self.to_shapes(canvas).meshes

    def check_canvas(self, canvas: Float[Tensor, "samples ..."]) -> None:
        vertex_count = int(self.faces.max()) + 1
        require(
            canvas.shape[1:] in [(vertex_count, 3 + colours) for colours in (0, 1, 3)],
            f"the representation MeshVertices needs a canvas of {vertex_count} vertices with 3, 4 or 6 channels, "
            f"not of shape {tuple(canvas.shape[1:])}",
        )

    def to_shapes(self, canvases: Float[Tensor, "samples vertices channels"]) -> "MeshShapes":
        return MeshShapes(canvases.cpu(), self.faces, self.resolution)

    def to_level_sets(
        self, canvases: Float[Tensor, "samples vertices channels"], levels: Float[Tensor, "samples x y z"]
    ) -> "MeshShapes":
        return replace(self.to_shapes(canvases), displaced=self.cut(canvases, levels).detach().cpu())


@dataclass(frozen=True, eq=False, repr=False)
class MeshShapes(Shapes):
    """Samples as meshes. Their voxels cover only the cube, which a mesh may extend past.

    Attributes:
        canvases: Each vertex's position and then any albedo, `[samples, vertices, channels]`.
        faces: The faces that all samples share.
        resolution: Cells along each side of `voxels`.
        displaced: The canvases with their surfaces displaced by the level field, if the model has one.
    """

    faces: Int[Tensor, "faces 3"]
    resolution: int
    displaced: Float[Tensor, "samples vertices channels"] | None = None

    @property
    def meshes(self) -> Meshes:
        """All samples, as one batch."""
        return Meshes.from_canvas(self.canvases if self.displaced is None else self.displaced, self.faces)

    @cached_property
    def voxels(self) -> Float[Tensor, "samples x y z 1"]:
        return voxelise(self.meshes, self.resolution).float()[..., None]

    @cached_property
    def best(self) -> Meshes:
        """The medoid of the canvases. A mean of different poses would be no plausible shape."""
        meshes = Meshes.from_canvas(self.canvases, self.faces)
        vertices = meshes.vertices.flatten(1).double()
        return meshes[torch.cdist(vertices, vertices).sum(1).argmin()]

    def get_samples(self, count: int) -> list[Shape]:
        return [self.meshes[index] for index in range(min(count, len(self.canvases)))]

    def get_mesh(self, index: int | None = None) -> Meshes:
        return self.best if index is None else self.meshes[index]

    def resample(self, resolution: int) -> Self:
        return replace(self, resolution=resolution)
