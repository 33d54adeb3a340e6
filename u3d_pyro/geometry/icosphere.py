"""The sphere that a mesh canvas deforms, and smooth fields over its vertices."""

import functools
import itertools

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

GOLDEN_RATIO = (1 + 5**0.5) / 2
MAX_SH_DEGREE = 5  # of the spherical harmonics
DETAIL_DECAY = 0.5  # The ratio between the detail scales of consecutive levels.


def _create_icosahedron() -> tuple[Float[Tensor, "12 3"], Int[Tensor, "20 3"]]:
    rectangle = torch.tensor([[0, y, z] for y in (-1, 1) for z in (-GOLDEN_RATIO, GOLDEN_RATIO)])
    points = F.normalize(torch.cat([rectangle.roll(shift, 1) for shift in range(3)]), dim=1)
    triples = torch.tensor(list(itertools.combinations(range(12), 3)))
    faces = triples[(points[triples] * points[triples.roll(1, 1)]).sum(-1).amin(1) > 0]
    return points, faces.where(points[faces].det()[:, None] > 0, faces.flip(1))


def _find_edges(faces: Int[Tensor, "faces 3"]) -> tuple[Int[Tensor, "edges 2"], Int[Tensor, "faces 3"]]:
    """Each edge's two vertex indices, and each face's three edge indices."""
    endpoints = torch.stack([faces, faces.roll(-1, 1)], -1).sort(-1).values
    edges, face_edges = endpoints.flatten(0, 1).unique(dim=0, return_inverse=True)
    return edges, face_edges.view_as(faces)


def _compute_sh_basis(directions: Float[Tensor, "vertices 3"], degree: int) -> Float[Tensor, "vertices harmonics"]:
    """Spherical harmonics, orthogonalised over `directions`. Their RMS is 1 up to degree 3, and decays above it."""
    powers = torch.tensor([(x, n - x - z, z) for n in range(degree + 1) for z in (0, 1) for x in range(n - z + 1)])
    basis, triangular = torch.linalg.qr((directions.double()[:, None] ** powers).prod(-1))
    scales = (3 / powers.sum(1)).clamp(max=1) ** 2
    return (basis * triangular.diagonal().sign()).float() * len(directions) ** 0.5 * scales


class Icosphere(nn.Module):
    """A subdivided icosahedron on the unit sphere. Each level's vertices are a prefix of the next level's.

    Args:
        level: How many times each face is split into four. Level 2 has the paper's 162 vertices.

    Attributes:
        directions: Unit vertex positions, `[vertices, 3]`.
        faces: Vertex indices, `[faces, 3]`.
        vertex_counts: The number of vertices at each level.
        sh_basis: Spherical harmonics at the vertices, `[vertices, harmonics]`.
        face_adjacency: The two faces that meet at each edge, `[2, edges]`.
    """

    def __init__(self, level: int) -> None:
        super().__init__()
        directions, faces = _create_icosahedron()
        parents, detail_scales = [faces.new_zeros(12, 2)], [torch.ones(12)]
        self.vertex_counts = [12]
        for _ in range(level):
            edges, face_edges = _find_edges(faces)
            midpoints = face_edges + len(directions)
            corners = torch.stack([faces, midpoints, midpoints.roll(1, 1)], -1)
            faces = torch.cat([corners.flatten(0, 1), midpoints])
            directions = torch.cat([directions, F.normalize(directions[edges].sum(1), dim=1)])
            parents.append(edges)
            detail_scales.append(DETAIL_DECAY * detail_scales[-1][0].expand(len(edges)))
            self.vertex_counts.append(len(directions))
        self.directions = nn.Buffer(directions, persistent=False)
        self.faces = nn.Buffer(faces, persistent=False)
        self.parents = nn.Buffer(torch.cat(parents).T, persistent=False)
        self.detail_scales = nn.Buffer(torch.cat(detail_scales)[:, None], persistent=False)
        self.sh_basis = nn.Buffer(_compute_sh_basis(directions, min(MAX_SH_DEGREE, 2 * level + 2)), persistent=False)
        _, face_edges = _find_edges(faces)
        self.face_adjacency = nn.Buffer((face_edges.flatten().argsort() // 3).view(-1, 2).T, persistent=False)

    def subdivide(self, field: Float[Tensor, "*batch coarse channels"]) -> Float[Tensor, "*batch fine channels"]:
        """Upsample a field by one level.

        Args:
            field: Values at the vertices of a level below the finest.

        Returns:
            The field at the next level, where each new vertex has the mean of its two parents.
        """
        return torch.cat([field, self._average_parents(field, field.shape[-2], 4 * field.shape[-2] - 6)], -2)

    def from_details(self, details: Float[Tensor, "*batch vertices channels"]) -> Tensor:
        """Synthesise a field from multiresolution detail coefficients.

        Every field has such a representation, and independent coefficients give a smooth field.

        Args:
            details: Each vertex's offset from the mean of its two parents, before scaling by `DETAIL_DECAY**level`.

        Returns:
            The field, with the shape of `details`.
        """
        field, *finer = (details * self.detail_scales).tensor_split(self.vertex_counts[:-1], -2)
        for start, detail in zip(self.vertex_counts, finer, strict=False):
            field = torch.cat([field, self._average_parents(field, start, start + detail.shape[-2]) + detail], -2)
        return field

    def _average_parents(self, field: Tensor, start: int, stop: int) -> Tensor:
        first, second = self.parents[:, start:stop]
        return (field.index_select(-2, first) + field.index_select(-2, second)) / 2


get_icosphere = functools.cache(Icosphere)  # Read-only. A network needs its own instance to move between devices.
