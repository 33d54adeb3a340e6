"""Samples of one object's shape."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from jaxtyping import Bool, Float
from torch import Tensor

from u3d_pyro.geometry.grid import resample_volumes
from u3d_pyro.geometry.sampling import sample_grids
from u3d_pyro.likelihoods.pixels import MAX_ALBEDO
from u3d_pyro.ops.trilinear import MIN_OCCUPANCY
from u3d_pyro.representations.detail import ViewDetail
from u3d_pyro.representations.surface_colours import blend_surface_albedo
from u3d_pyro.structures import Meshes
from u3d_pyro.utils import Displayable

OCCUPANCY_THRESHOLD = 0.5
LOGIT_SLOPE = 0.05  # Maps the log-odds near a surface linearly into the range that `extract_surface` does not clip.
Shape = Bool[Tensor, "x y z"] | Meshes


@dataclass(frozen=True, eq=False, repr=False)
class Shapes(Displayable):
    """Samples of an object's shape.

    Attributes:
        canvases: The model's canvas for each sample. Here they are occupancy grids; a subclass converts others.
        is_smooth: Whether the log-odds are interpolated. The mesh of `best` then has twice the grid's resolution.
        detail: The input views' finer colours, which meshes and `expected_views` show.
    """

    canvases: Float[Tensor, "samples ..."]
    is_smooth: bool = field(default=False, kw_only=True)
    detail: ViewDetail | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"<{len(self.canvases)} sampled shapes, from canvases of {list(self.canvases.shape[1:])}>"

    @property
    def voxels(self) -> Float[Tensor, "samples x y z channels"]:
        """Each sample's occupancy, and then any albedo."""
        return self.canvases

    @property
    def samples(self) -> Bool[Tensor, "samples x y z"]:
        """Each sample's solid cells."""
        return self.voxels[..., 0] > OCCUPANCY_THRESHOLD

    @cached_property
    def occupancy(self) -> Float[Tensor, "x y z"]:
        """The probability that each cell is solid."""
        return self.voxels[..., 0].mean(0)

    @property
    def best(self) -> Shape:
        """The point estimate: the cells whose `occupancy` exceeds 0.5."""
        return self.occupancy > OCCUPANCY_THRESHOLD

    @cached_property
    def disagreement(self) -> Float[Tensor, "x y z"]:
        """The probability that two different samples disagree about each cell."""
        sample_count, solid_count = len(self.canvases), self.samples.sum(0)
        return 2 * solid_count * (sample_count - solid_count) / max(sample_count * (sample_count - 1), 1)

    def get_samples(self, count: int) -> list[Shape]:
        """The first `count` samples, in the form of `best`."""
        return list(self.samples[:count])

    def get_mesh(self, index: int | None = None) -> Meshes | None:
        """The surface of the sample `index`, or by default of `best`; None if it is empty."""
        if index not in self._meshes:  # Files and figures need the same meshes.
            self._meshes[index] = self._extract_mesh(index)
        return self._meshes[index]

    @cached_property
    def _meshes(self) -> dict[int | None, Meshes | None]:
        return {}

    def _extract_mesh(self, index: int | None) -> Meshes | None:
        voxels = self.voxels.mean(0) if index is None else self.voxels[index]
        mesh = extract_smooth_surface(voxels) if self.is_smooth and index is None else extract_coloured_surface(voxels)
        return self._add_detail(mesh, voxels)

    def _add_detail(self, mesh: Meshes | None, voxels: Float[Tensor, "x y z channels"]) -> Meshes | None:
        if not (self.detail and mesh and mesh.albedo is not None):
            return mesh
        detail = self.detail.sample(voxels, mesh.vertices, mesh.vertex_normals)
        return replace(mesh, albedo=(mesh.albedo + detail).clamp(0, 1))

    def resample(self, resolution: int) -> "Shapes":
        """The same samples on a grid of `resolution` cells along each side."""
        return Shapes(resample_volumes(self.voxels, resolution))


def extract_coloured_surface(voxels: Float[Tensor, "x y z channels"]) -> Meshes | None:
    """The surface of an occupancy grid, with its albedo only if that is RGB."""
    from u3d_pyro.geometry.surface import extract_surface  # It imports trimesh, which a model does not need.

    mesh = extract_surface(voxels if voxels.shape[-1] == 4 else voxels[..., 0])
    return mesh if mesh is None or mesh.albedo is None else replace(mesh, albedo=MAX_ALBEDO * mesh.albedo)


def extract_smooth_surface(voxels: Float[Tensor, "x y z channels"]) -> Meshes | None:
    """The surface of the interpolated log-odds at twice the grid's resolution, with albedo only if that is RGB."""
    logits = resample_volumes(voxels[None, ..., :1].logit(MIN_OCCUPANCY), 2 * len(voxels))[0]
    mesh = extract_coloured_surface(OCCUPANCY_THRESHOLD + LOGIT_SLOPE * logits)
    if mesh is None or voxels.shape[-1] != 4:
        return mesh
    albedo = blend_surface_albedo(voxels, voxels[..., 0] > OCCUPANCY_THRESHOLD)[None, ..., 1:]
    return replace(mesh, albedo=MAX_ALBEDO * sample_grids(albedo, mesh.vertices[None])[0])
