import math

import pytest
import torch
from helpers import SMALL, make_irregular_cameras

import u3d_pyro as u3d
from u3d_pyro.likelihoods.pixels import LEARNING_RATE_MULTIPLIER
from u3d_pyro.nn.level_field import sample_levels
from u3d_pyro.presets.mesh.displacement import INITIAL_SCALE, DisplacedMeshVertices

SPHERE = u3d.Icosphere(3)


def create_representation(scale):
    representation = DisplacedMeshVertices(SPHERE.faces, 16).requires_grad_(False)
    representation.raw_scale.fill_(math.log(scale / INITIAL_SCALE) / LEARNING_RATE_MULTIPLIER)
    return representation


def test_the_blurred_mask_is_the_mean_of_the_displaced_masks():
    representation, cameras = create_representation(0.06), make_irregular_cameras(2, size=(60, 90))
    canvas = SPHERE.directions * torch.tensor([0.9, 0.8, 0.7])
    displaced = representation.cut(canvas, sample_levels(300, 16))
    expected = u3d.rasterise(u3d.Meshes(displaced, SPHERE.faces), cameras).mask.mean(0)
    sharp = u3d.rasterise(u3d.Meshes(canvas, SPHERE.faces), cameras).mask
    assert (representation.blur(sharp, cameras) - expected).abs().sum() < 0.35 * (sharp - expected).abs().sum()


def test_a_thin_mesh_keeps_its_orientation_under_displacement():
    canvas = SPHERE.directions * torch.tensor([0.9, 0.6, 0.02])
    displaced = create_representation(0.1).cut(canvas, sample_levels(50, 16))
    assert (displaced[..., 2] * canvas[:, 2] >= -1e-9).all()


@pytest.mark.parametrize("displacement", [True, False])
def test_samples_and_queries_are_displaced_and_the_point_estimate_is_not(displacement, data):
    run = u3d.create_run(data, u3d.MeshConfig(**SMALL, level=1, displacement=displacement))
    views = u3d.Dataset(data).item(0).views
    draws = u3d.infer(run, run.admit(u3d.Batch(views[None, :1], query=views.cameras[None]), data), 4)
    shapes = draws.to_shapes()
    assert torch.equal(shapes.meshes.vertices, shapes.canvases[..., :3]) != displacement
    assert (shapes.best.vertices == shapes.canvases[..., :3]).all((1, 2)).any()
    if displacement:
        masks = draws.model_trace.nodes["query_mask"]["value"][:, 0]
        torch.testing.assert_close(masks, u3d.rasterise(shapes.meshes, views.cameras).mask)
