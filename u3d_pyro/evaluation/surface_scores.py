"""Chamfer distance and F-score between points on two surfaces."""

import math

import torch
import trimesh
from jaxtyping import Bool, Float
from numpy import ndarray
from scipy.spatial import KDTree
from torch import Tensor

from u3d_pyro.geometry.surface import to_mesh
from u3d_pyro.representations.shapes import Shape

POINT_COUNT = 10_000
F_SCORE_THRESHOLD = 0.05  # in world units, in which the cube's side is 2
MAX_DISTANCE = 2 * math.sqrt(3)  # the cube's diagonal, which an empty shape gets


def compute_surface_scores(predicted: Shape, target: Bool[Tensor, "x y z"]) -> dict[str, Float[Tensor, ""]]:
    """Return the mean distance from each surface's points to the other's, and the F-score of those distances."""
    meshes = to_mesh(predicted, raw=True), to_mesh(target, raw=True)
    if any(mesh.is_empty for mesh in meshes):
        distances = torch.full((2, 1), 0.0 if all(mesh.is_empty for mesh in meshes) else MAX_DISTANCE)
    else:
        first, second = (trimesh.sample.sample_surface(mesh, POINT_COUNT, seed=k)[0] for k, mesh in enumerate(meshes))
        distances = torch.stack([_measure_distances(first, second), _measure_distances(second, first)])
    precision, recall = (distances < F_SCORE_THRESHOLD).float().mean(1)
    f_score = (2 * precision * recall / (precision + recall)).nan_to_num()
    return {"chamfer_distance": distances.mean(), "surface_f_score": f_score}


def _measure_distances(points: Float[ndarray, "points 3"], targets: Float[ndarray, "targets 3"]) -> Tensor:
    # These options make queries far from a flat surface several times faster.
    return torch.from_numpy(KDTree(targets, leafsize=48, compact_nodes=False, balanced_tree=False).query(points)[0])
