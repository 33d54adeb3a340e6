"""Baselines for `speed.py`, built from stock Pyro, torch, trimesh, SciPy and Pillow."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyro
import torch
import torch.nn.functional as F
import trimesh
from PIL import Image
from pyro.infer.autoguide import AutoNormal
from scipy.spatial.distance import cdist
from torch import Tensor

import u3d_pyro as u3d
from u3d_pyro.geometry.grid import get_cell_centres

MESH_FORMATS = "obj", "ply", "stl", "glb"


def run_svi(run: u3d.Run, batches: Iterable[u3d.Batch], per_object: bool = False) -> None:
    """Run SVI with a learning rate of zero, which leaves the run's weights unchanged."""
    pyro.clear_param_store()
    model = pyro.poutine.block(run.model, hide_types=["param"]) if per_object else run.model
    guide = AutoNormal(model) if per_object else run.guide
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0}), pyro.infer.Trace_ELBO())
    with pyro.validation_enabled(False):
        for batch in batches:
            svi.step(batch)


def run_predictive(run: u3d.Run, batch: u3d.Batch, samples: int) -> None:
    with pyro.validation_enabled(False):
        pyro.infer.Predictive(run.model, guide=run.guide, num_samples=samples)(batch)


@torch.no_grad()
def compute_elbo(run: u3d.Run, batch: u3d.Batch, particles: int) -> None:
    with pyro.validation_enabled(False):
        pyro.infer.Trace_ELBO(particles, max_plate_nesting=1, vectorize_particles=True).loss(
            run.model, run.guide, batch
        )


def lift_features(features: Tensor, cameras: u3d.Camera, side: int) -> Tensor:
    pixels, _ = cameras.project(get_cell_centres(side))
    grid = (2 * pixels / cameras.size[0] - 1).mT[:, None]
    return F.grid_sample(features, grid, align_corners=False).sum(0)


def warp_volumes(volumes: Tensor, maps: Tensor, side: int) -> Tensor:
    grid = F.affine_grid(maps[:, 0], [len(maps), 1, side, side, side], align_corners=False)
    return F.grid_sample(volumes.movedim(-1, 1), grid, align_corners=False)


def extract_surface(solid: Tensor) -> trimesh.Trimesh:
    return trimesh.voxel.ops.matrix_to_marching_cubes(solid.numpy())


def compute_mass_properties(solids: Tensor) -> list[object]:
    return [(mesh.mass_properties, mesh.convex_hull) for mesh in map(extract_surface, solids)]


def export_meshes(solids: Tensor) -> list[object]:
    """Export only the meshes, with no physics, animation or viewer page."""
    best = extract_surface(solids.any(0))
    samples = [extract_surface(solid).export(file_type="obj") for solid in solids]
    return samples + [best.export(file_type=extension) for extension in MESH_FORMATS]


def find_jaccard_neighbours(first: Tensor, second: Tensor) -> np.ndarray:
    return cdist(first.flatten(1).numpy(), second.flatten(1).numpy(), "jaccard").argmin(1)


def decode_images(files: Iterable[Path]) -> None:
    for file in files:
        with Image.open(file) as image:
            np.asarray(image)
