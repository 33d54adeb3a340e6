"""The networks of the volumes preset."""

from dataclasses import replace

import pytest
import torch
from helpers import SMALL, make_asymmetric_solid
from scipy.spatial.transform import Rotation

import u3d_pyro as u3d
from u3d_pyro.data.domain import Domain
from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.nn.layers import scatter_blocks
from u3d_pyro.presets.volumes.prior import AutoregressivePrior
from u3d_pyro.presets.volumes.pyramid import PyramidEncoding
from u3d_pyro.presets.volumes.refiner import VoxelRefiner, compute_eigenvalues_and_inverse
from u3d_pyro.presets.volumes.symmetry import SYMMETRY_FEATURE_COUNT, compute_symmetry_features
from u3d_pyro.runs.checkpoint import Progress
from u3d_pyro.training.module import TrainingModule


def create_untrained_run(**settings):
    config = u3d.VolumesConfig(**SMALL | settings)
    return u3d.Run(config, Domain([], "", resolution=16), *u3d.build(config, u3d.Modalities(resolution=16)))


@torch.no_grad()
def test_the_first_prior_sums_to_one_and_samples_follow_it():
    network = AutoregressivePrior(2, 5)
    for weight in network.parameters():
        weight.mul_(1.5)
    prior, grid = network(PyramidEncoding(torch.randn(1, 5))), torch.arange(-12, 12, 0.05)
    points = torch.cartesian_prod(grid, grid)
    masses = prior.log_prob(points[:, None]).exp() * 0.05**2
    assert masses.sum() == pytest.approx(1, abs=0.01)
    samples = prior.sample((40000,))[:, 0]
    torch.testing.assert_close(samples.mean(0), (masses * points).sum(0), atol=0.05, rtol=0)
    torch.testing.assert_close(samples.T @ samples / len(samples), (masses * points).T @ points, atol=0.1, rtol=0.03)


def test_symmetry_features_reflect_and_extrapolate_the_known_half():
    solid = make_asymmetric_solid()
    side = len(solid)
    known = (torch.arange(side) >= side // 2)[:, None, None].expand_as(solid)
    features = scatter_blocks(compute_symmetry_features(u3d.Voxels(solid[None], known[None])))[0]
    assert features.shape == (side, side, side, SYMMETRY_FEATURE_COUNT)
    assert not features[known].any()
    assert torch.equal(features[~known][:, 1] > 0, solid.flip(0)[~known])
    assert torch.equal(features[0, ..., -1] > 0, solid[side // 2])


def test_the_refiner_finds_the_normal_of_a_rotated_plate():
    rotation = torch.from_numpy(Rotation.from_euler("xyz", [20, 35, 70], degrees=True).as_matrix()).float()
    centre = torch.tensor([0.1, -0.15, 0.05])
    inside = ((get_cell_centres(30).T - centre) @ rotation).abs() < torch.tensor([0.6, 0.45, 0.13])
    frame = VoxelRefiner(30).compute_frame(inside.all(1).float()[None])
    torch.testing.assert_close(frame.centre[0, 0], centre, atol=0.01, rtol=0)
    torch.testing.assert_close(frame.minor_projector[0], rotation[:, 2:] * rotation[:, 2], atol=0.02, rtol=0)


def test_the_closed_forms_agree_with_torchs_solvers_even_for_rods_discs_and_balls():
    rotations = torch.from_numpy(Rotation.random(200, rng=0).as_matrix())
    variances = torch.tensor([1e-4, 1e-3, 0.3], dtype=torch.float64)[torch.randint(3, (200, 1, 3))]
    matrices = torch.cat([rotations * variances @ rotations.mT, torch.eye(3)[None]])
    eigenvalues, inverse = compute_eigenvalues_and_inverse(matrices)
    torch.testing.assert_close(eigenvalues[:, 0], torch.linalg.eigvalsh(matrices), rtol=1e-4, atol=0)
    torch.testing.assert_close(inverse, matrices.inverse(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("logit", [-1e4, -20.0, 0.0, 1e4])
def test_the_refiner_is_finite_on_an_empty_or_a_full_canvas(logit):
    assert VoxelRefiner(8)(torch.full((1, 8, 8, 8, 1), logit)).isfinite().all()


def test_stopping_early_samples_only_the_first_latents():
    run, batch = create_untrained_run(writes=4), u3d.Batch(observed=u3d.Voxels(torch.rand(1, 16, 16, 16) < 0.2))
    with run.model.core.limit_steps(2):
        assert list(u3d.infer(run, batch).latents) == ["z_1", "z_2"]
    assert list(u3d.infer(run, batch).latents) == ["z_1", "z_2", "z_3", "z_4"]


def test_the_loss_is_the_negative_elbo_once_the_warm_up_is_over():
    run, batch = (
        create_untrained_run(steps=100, kl_warm_up=0.2),
        u3d.Batch(observed=u3d.Voxels(torch.rand(2, 16, 16, 16) < 0.2)),
    )

    def compute_loss(steps):
        torch.manual_seed(0)
        return TrainingModule(replace(run, progress=Progress(steps))).compute_loss(batch).item()

    torch.manual_seed(0)
    negative_elbo = u3d.AnalyticELBO().differentiable_loss(run.model, run.guide, batch).item()
    assert compute_loss(20) == compute_loss(90) == pytest.approx(negative_elbo)
    assert (negative_elbo - compute_loss(10)) / (negative_elbo - compute_loss(0)) == pytest.approx(0.9 / 0.99, rel=1e-3)
