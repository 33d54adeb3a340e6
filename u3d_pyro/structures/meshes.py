"""Batches of triangle meshes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from u3d_pyro.structures.camera import Camera
from u3d_pyro.utils import require


@dataclass(frozen=True, eq=False)
class Meshes:
    """A batch of triangle meshes with the same faces. Indexing selects along `*batch`.

    Args:
        vertices: Vertex positions.
        faces: int64 vertex indices, anticlockwise when viewed from outside.
        albedo: Grey or RGB values from 0 to 1, per vertex.

    Raises:
        InputError: If the shapes are inconsistent, or an index in `faces` is out of range.
    """

    vertices: Float[Tensor, "*batch vertices 3"]
    faces: Int[Tensor, "faces 3"]
    albedo: Float[Tensor, "*batch vertices channels"] | None = None

    def __post_init__(self) -> None:
        shape = tuple(self.vertices.shape)
        require(len(shape) >= 2 and shape[-1] == 3, f"vertices must be [..., vertices, 3], not {shape}")
        require(
            self.faces.shape[1:] == (3,) and len(self.faces) and self.faces.dtype == torch.long,
            f"faces must be int64 and [faces, 3], not {self.faces.dtype} and {tuple(self.faces.shape)}",
        )
        low, high = self.faces.aminmax()
        check = require if self.faces.is_cpu else torch._assert_async  # It does not synchronise with a GPU.
        check((low >= 0) & (high < shape[-2]), f"faces must index vertices 0 to {shape[-2] - 1}")
        if self.albedo is not None:
            albedo_shape = tuple(self.albedo.shape)
            require(
                albedo_shape[:-1] == shape[:-1] and albedo_shape[-1] in (1, 3),
                f"albedo must be {shape[:-1]} with 1 or 3 channels, not {albedo_shape}",
            )

    @staticmethod
    def from_canvas(canvas: Float[Tensor, "*batch vertices channels"], faces: Int[Tensor, "faces 3"]) -> Meshes:
        """Interpret a mesh canvas.

        Args:
            canvas: Each vertex's position, then any albedo channels.
            faces: Vertex indices.

        Returns:
            Meshes that are views of `canvas`.
        """
        return Meshes(canvas[..., :3], faces, canvas[..., 3:] if canvas.shape[-1] > 3 else None)

    @property
    def shape(self) -> torch.Size:
        """The batch shape."""
        return self.vertices.shape[:-2]

    def __getitem__(self, index: Any) -> Meshes:
        return Meshes(self.vertices[index], self.faces, None if self.albedo is None else self.albedo[index])

    def to_camera_frames(self, cameras: Camera) -> tuple[Meshes, Camera]:
        """Transform the meshes into the frame of each camera.

        Args:
            cameras: Cameras that broadcast to `[*batch, views]`.

        Returns:
            One mesh per camera, as a flat batch, and the cameras expanded to `[*batch, views]`.
        """
        require(cameras.shape, "a renderer needs [..., views] cameras, not a single one; index it with [None]")
        cameras = cameras.map(lambda tensor: tensor.to(self.vertices))
        points = self.vertices.unsqueeze(-3) @ cameras.pose[..., :3].mT + cameras.pose[..., None, :, 3]
        albedo = self.albedo
        if albedo is not None:
            albedo = albedo.unsqueeze(-3).expand(*points.shape[:-1], -1).flatten(0, -3)
        return Meshes(points.flatten(0, -3), self.faces, albedo), cameras.expand(*points.shape[:-2])

    @property
    def normals(self) -> Float[Tensor, "*batch faces 3"]:
        """Unit face normals, or zero for a degenerate face."""
        return normalise_vectors(self._compute_area_normals())

    @property
    def vertex_normals(self) -> Float[Tensor, "*batch vertices 3"]:
        """Unit vertex normals: the mean of the adjacent faces' normals, weighted by area."""
        normals = self._compute_area_normals().repeat_interleave(3, -2)
        return normalise_vectors(torch.zeros_like(self.vertices).index_add(-2, self.faces.flatten(), normals))

    def _compute_area_normals(self) -> Float[Tensor, "*batch faces 3"]:
        a, b, c = (self.vertices.index_select(-2, corner) for corner in self.faces.T)
        return torch.linalg.cross(b - a, c - a)


def normalise_vectors(vectors: Tensor, dim: int = -1) -> Tensor:
    """Scale to unit length. Unlike `F.normalize`, it keeps the gradient small for a near-zero vector."""
    return vectors * (vectors.square().sum(dim, keepdim=True) + 1e-14).rsqrt()
