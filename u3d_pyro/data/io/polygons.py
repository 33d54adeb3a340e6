"""The result of a mesh parser, and the triangulation of polygons, which may be concave."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray

from u3d_pyro.data.io.textures import AppearanceBuilder

MAX_FACE_COUNT = 20_000_000


class ParsedMesh(NamedTuple):
    """Triangles in a file's coordinates. Parsers raise `ValueError` for invalid content."""

    vertices: Float[ndarray, "vertices 3"]
    faces: Int[ndarray, "faces 3"]
    skipped: str = ""  # a description of the file's other geometry, if it has any
    corners: Int[ndarray, "faces 3"] | None = None  # positions in the concatenated indices of the file's polygons
    read_appearance: Callable[[AppearanceBuilder], None] | None = None  # Separate, so that its errors lose no geometry.


def check_face_count(face_count: int) -> None:
    if face_count > MAX_FACE_COUNT:
        raise ValueError(f"its {face_count:,} faces exceed the limit of {MAX_FACE_COUNT:,}")


def check_indices(indices: ndarray, vertex_count: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < vertex_count:
        raise ValueError(f"a face has a vertex index that is out of range for {vertex_count} vertices")


def triangulate_polygons(
    points: Float[ndarray, "vertices 3"],
    indices: Int[ndarray, " corners"],
    side_counts: Int[ndarray, " polygons"],
    line_count: int = 0,
) -> ParsedMesh:
    """Triangulate each polygon as a fan, or by ear clipping if the fan has a flipped triangle.

    Args:
        points: The vertices.
        indices: The vertex indices of all polygons, concatenated.
        side_counts: The number of indices of each polygon.
        line_count: The number of lines and points that the file has besides its polygons.
    """
    check_indices(indices, len(points))
    check_face_count((side_counts - 2).clip(0).sum())
    starts, triangles = side_counts.cumsum() - side_counts, [np.empty((0, 3), int)]
    for side_count in np.unique(side_counts[side_counts >= 3]):
        group = starts[side_counts == side_count, None] + np.arange(side_count)
        if side_count == 3:
            triangles.append(group)
            continue
        fans = np.stack([group[:, :1].repeat(side_count - 2, 1), group[:, 1:-1], group[:, 2:]], -1)
        a, b, c = np.moveaxis(points[indices[fans]], 2, 0)
        normals = np.cross(b - a, c - a)
        polygon_normals = normals.sum(1, keepdims=True)
        has_flip = ((normals * polygon_normals).sum(-1) < -1e-9 * (polygon_normals**2).sum(-1)).any(1)
        triangles.append(fans[~has_flip].reshape(-1, 3))
        for polygon, normal in zip(group[has_flip], polygon_normals[has_flip, 0], strict=True):
            triangles.append(polygon[_clip_ears(points[indices[polygon]], normal)])
    line_count += (side_counts < 3).sum()
    corners = np.concatenate(triangles)
    return ParsedMesh(points, indices[corners], f"{line_count} lines or points" if line_count else "", corners)


def _clip_ears(points: Float[ndarray, "corners 3"], normal: ndarray) -> list[list[int]]:
    """Clip convex corners that contain no other vertex. If a self-intersecting polygon has none, clip any corner."""
    polygon, triangles, skipped_count = list(range(len(points))), [], 0
    while len(polygon) > 3:
        corners = points[polygon[:3]]
        inward = np.cross(normal, corners[[1, 2, 0]] - corners)
        offsets = points[polygon[3:], None] - corners
        is_inside = ((offsets * inward).sum(-1) >= 0).all(1) & offsets.any(-1).all(1)
        if skipped_count > len(polygon) or (inward[0] @ (corners[2] - corners[0]) >= 0 and not is_inside.any()):
            triangles.append(polygon[:3])
            polygon, skipped_count = [polygon[0], *polygon[2:]], 0
        else:
            polygon, skipped_count = [*polygon[1:], polygon[0]], skipped_count + 1
    return [*triangles, polygon]
