"""Speck removal and smoothing for the output of marching cubes. Points are in cells, with centres at integers."""

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy import ndarray
from scipy import ndimage, sparse

Points = Float[ndarray, "vertices 3"]
Faces = Int[ndarray, "faces 3"]
Indices = Int[ndarray, " edges"]
MAX_SPECK_FRACTION = 1 / 8  # of the longest component's length. A rule by volume would also remove thin legs.
BLUR_SIGMA = 1.0  # cells
MIN_SMOOTHED_THICKNESS = 3  # cells, of a part or a gap. Blurring would erase thinner ones.
MAX_TERRACE_HEIGHT = 1.25  # cells, within two edges of a vertex. A plateau that drops further ends in a sharp edge.
MIN_EDGE_FRACTION = 0.05  # It keeps a vertex off a cell's centre, where faces would degenerate.


def remove_specks(points: Points, faces: Faces) -> tuple[Points, Faces]:
    """Remove the connected components, bodies or cavities, that are short along every axis."""
    graph = sparse.coo_array((np.ones(faces.size), _list_edges(faces)), shape=(len(points), len(points)))
    count, labels = sparse.csgraph.connected_components(graph, directed=False)
    if count == 1:
        return points, faces
    sorted_points = points[labels.argsort()]
    starts = np.bincount(labels).cumsum() - np.bincount(labels)
    lengths = (np.maximum.reduceat(sorted_points, starts) - np.minimum.reduceat(sorted_points, starts)).max(1)
    is_kept = (lengths >= MAX_SPECK_FRACTION * lengths.max())[labels]
    return points[is_kept], (is_kept.cumsum() - 1)[faces[is_kept[faces[:, 0]]]]


def smooth_terraces(points: Points, faces: Faces, values: Float[ndarray, "x y z"]) -> Points:
    """Slide each vertex on a terrace along its grid edge, to the zero of the blurred `values`.

    The surface still separates the same cell centres. Flat faces, sharp edges and thin parts do not move.
    """
    is_fractional = points % 1 > 0
    axes, rows = is_fractional.argmax(1), np.arange(len(points))
    padding, steps = MIN_SMOOTHED_THICKNESS, np.eye(3, dtype=int)[axes]
    values, cells = np.pad(values, padding, constant_values=values.min()), points.astype(int) + padding
    blurred = ndimage.gaussian_filter(values, BLUR_SIGMA, mode="nearest", truncate=2)
    blurred = 2 * blurred - ndimage.gaussian_filter(blurred, BLUR_SIGMA, mode="nearest", truncate=2)  # No shrinkage.

    offsets = np.arange(1 - MIN_SMOOTHED_THICKNESS, 1 + MIN_SMOOTHED_THICKNESS)
    is_solid = values[*(cells + offsets[:, None, None] * steps).T].T > 0
    is_thick = (is_solid[1:] != is_solid[:-1]).sum(0) == 1
    signs = np.where(is_solid[0], 1, -1)
    start, end = signs * blurred[*cells.T], signs * blurred[*(cells + steps).T]
    fractions = (start / np.maximum(start - end, 1e-6)).clip(MIN_EDGE_FRACTION, 1 - MIN_EDGE_FRACTION)

    heights, (starts, ends) = points[rows, axes], _list_edges(faces)
    low, high = (bound[rows, axes] for bound in _compute_neighbourhood_bounds(points, starts, ends))
    drop, rise = heights - low, high - heights
    # The tip of a bump is also higher than all that is around it, but has no neighbours at its own height.
    is_plateau = np.bincount(starts, abs(points[ends, axes[starts]] - heights[starts]) < 0.05, len(points)) > 0
    is_sharp_edge = is_plateau & (np.minimum(drop, rise) < 0.25) & (np.maximum(drop, rise) > MAX_TERRACE_HEIGHT)
    is_on_grid_edge = is_fractional.sum(1) == 1  # Marching cubes adds a few vertices inside cubes.
    is_moved = is_thick & ~is_sharp_edge & is_on_grid_edge
    smoothed = points.copy()
    smoothed[rows, axes] = np.where(is_moved, (np.floor(heights) + fractions).clip(low, high), heights)
    return smoothed


def _list_edges(faces: Faces) -> tuple[Indices, Indices]:
    """The start and end vertices of every face's edges."""
    return faces.ravel(), np.roll(faces, 1, 1).ravel()


def _compute_neighbourhood_bounds(points: Points, starts: Indices, ends: Indices) -> tuple[Points, Points]:
    """The bounding box of the vertices within two edges of each vertex."""
    sources, targets = (torch.from_numpy(indices).long() for indices in (starts, ends))
    bounds = torch.from_numpy(np.hstack([-points, points]))
    for _ in range(2):
        bounds = bounds.scatter_reduce(0, targets[:, None].expand(-1, 6), bounds[sources], "amax")
    return -bounds[:, :3].numpy(), bounds[:, 3:].numpy()
