from dataclasses import replace

import pyro.distributions as dist
import pytest
import torch
from helpers import TINY, build_tiny_pair, make_irregular_cameras, make_random_views
from pyro import poutine

import u3d_pyro as u3d
from u3d_pyro.evaluation.metrics import compute_iou
from u3d_pyro.inference.level_rejection import resample_contradicting_levels
from u3d_pyro.inference.refinement import recentre_prior


@pytest.mark.parametrize("latent_count", [2, 12, 36, 96])
def test_the_level_is_uniform_at_every_cell_and_smooth(latent_count):
    field = u3d.LevelField(16, latent_count)
    # The level is the normal CDF of a linear map, whose rows give the Gaussian field's exact covariance.
    rows = torch.special.ndtri(field(torch.eye(latent_count)))
    z = 0.5 * torch.randn(latent_count)
    torch.testing.assert_close(field(z), torch.special.ndtr(torch.tensordot(z, rows, 1)), atol=1e-4, rtol=0)
    torch.testing.assert_close(rows.square().sum(0), torch.ones(16, 16, 16), atol=1e-4, rtol=0)
    neighbours, corners = (rows[:, 0, 0, 0] @ rows[:, k, k, k] for k in (1, 15))
    assert neighbours > 0.95
    assert corners > 0.3
    assert (corners < 0.6) == (latent_count > 2)


def test_a_region_is_solid_with_its_occupancy_as_the_probability():
    occupancy = torch.tensor([0.05, 0.8, 0.3]).repeat_interleave(6)[:, None, None].expand(18, 18, 18)
    canvases = torch.stack([occupancy, torch.full_like(occupancy, 0.7)], -1).expand(1000, -1, -1, -1, -1)
    shapes = u3d.OccupancyGrid("none").to_level_sets(canvases, u3d.LevelField(18, 36)(torch.randn(1000, 36)))
    centres = slice(3, None, 6), 9, 9
    torch.testing.assert_close(shapes.samples.float().mean(0)[centres], occupancy[centres], atol=0.04, rtol=0)
    torch.testing.assert_close(shapes.occupancy, occupancy)
    assert shapes.voxels[..., 0].unique().tolist() == [0, 1]
    assert (shapes.voxels[..., 1] == 0.7).all()
    torch.testing.assert_close(shapes.resample(8).occupancy, u3d.Shapes(canvases[:1]).resample(8).occupancy)


def test_cutting_removes_uncertain_specks_and_keeps_thin_parts():
    occupancy = torch.zeros(9, 9, 9)
    occupancy[1, :, :] = occupancy[4, 2, :] = 0.6  # a plate and a rod
    occupancy[7, 7, 2] = 0.99
    expected = occupancy > 0.5
    occupancy[6, 5, 6] = occupancy[2, 6, 3] = 0.6  # a speck, and a bump on the plate
    solid = u3d.OccupancyGrid().cut(occupancy[..., None], torch.full((9, 9, 9), 0.5))[..., 0] > 0
    assert torch.equal(solid[:, 2:-2, 2:-2], expected[:, 2:-2, 2:-2])
    assert solid[7, 7, 2]


@pytest.mark.parametrize("level", [0.0, 1.0])
def test_no_level_changes_a_certain_cell(level):
    solid = torch.rand(6, 6, 6, 1).round()
    assert torch.equal(u3d.OccupancyGrid().cut(solid, torch.full((6, 6, 6), level)), solid)


def test_query_views_are_the_exact_silhouettes_of_the_samples(trained, data):
    run, cameras = u3d.load(trained), make_irregular_cameras(3)
    batch = u3d.Batch(u3d.Dataset(data).item(0).views[None, :1], query=cameras[None])
    draws = u3d.infer(run, batch, 6)
    expected = torch.stack([u3d.cast(solid, cameras).mask for solid in draws.to_shapes().samples])
    masks = draws.model_trace.nodes["query_mask"]["value"][:, 0]
    assert masks.unique().tolist() == [0, 1]
    assert (masks != expected).float().mean() < 1e-3  # Rays through a cell's edge may be rounded either way.
    assert (masks != masks[0]).float().mean() > 1e-2


def test_only_levels_whose_solids_contradict_the_context_are_resampled(data):
    run, item = u3d.create_run(data, u3d.Config(**TINY)), u3d.Dataset(data).item(0)
    canvases = (0.02 + 0.96 * item.volume)[..., None].expand(3, -1, -1, -1, 1)
    levels = torch.tensor([0.001, 0.9, 0.999]).view(3, 1, 1, 1).expand(3, 16, 16, 16)  # a full cube, the solid, nothing
    resampled = resample_contradicting_levels(run, u3d.Batch(item.views[None, :2]), canvases, levels)
    assert (resampled == levels).flatten(1).all(1).tolist() == [False, True, False]
    assert (compute_iou(canvases[..., 0] > resampled, item.volume) > 0.5).all()
    assert torch.equal(resample_contradicting_levels(run, u3d.Batch(), canvases, levels), levels)


def test_the_last_latent_changes_the_solid_but_no_bound(trained, data):
    run, views = u3d.load(trained), u3d.Dataset(data).item(0).views[None]
    batch = run.admit(u3d.Batch(views[:, :1], views[:, 1:]), data)
    draws = u3d.infer(run, batch, 8, fixed={"z_1": torch.ones(36)}, guide=u3d.refine(run, batch, 5))
    torch.testing.assert_close(draws.canvas, draws.canvas[:1].expand_as(draws.canvas))
    assert len(draws.to_shapes().samples.unique(dim=0)) == 8
    assert (u3d.bounds(run, batch, 4)["kl_z_2"] == 0).all()
    posterior, prior = (trace.nodes["z_2"]["fn"] for trace in (draws.guide_trace, draws.model_trace))
    torch.testing.assert_close(posterior.log_prob(draws.latents["z_2"]), prior.log_prob(draws.latents["z_2"]))


@pytest.mark.parametrize("settings", [{"latents": 0}, {"writes": 1}, {"architecture": "slabs"}])
def test_some_settings_have_no_level_field(settings):
    model, guide = build_tiny_pair(**settings)
    views = make_random_views(2, 3)
    batch = u3d.Batch(views[:, :1], views[:, 1:])
    guide(batch)
    assert "level" not in poutine.trace(model).get_trace(replace(batch, query=views.cameras))


def test_refining_a_reconstruction_moves_the_prior_and_keeps_its_scale(trained, data):
    run = u3d.load(trained)
    batch = run.admit(u3d.Batch(u3d.Dataset(data).item(0).views[None, :2]), data)
    latents = []
    for guide in (None, recentre_prior(run, batch, 5)):
        torch.manual_seed(0)
        latents.append(u3d.infer(run, batch, 4, guide=guide).latents["z_1"])
    shift = latents[1] - latents[0]
    assert shift.abs().max() > 0.1
    torch.testing.assert_close(shift, shift[:1].expand_as(shift))


@pytest.mark.parametrize(
    "create_prior",
    [
        lambda zero: dist.Normal(zero + 1, 0.1),
        lambda zero: dist.Bernoulli(zero + 0.5),
        lambda zero: dist.TransformedDistribution(dist.Normal(zero, 1), [dist.transforms.SigmoidTransform()]),
    ],
)
def test_the_level_is_uniform_under_any_prior(create_prior):
    model, _ = build_tiny_pair()
    model.prior = lambda t, state: create_prior(torch.zeros(model.core.latents)).to_event(1)
    with torch.no_grad():
        level = poutine.trace(model).get_trace(u3d.Batch(size=200)).nodes["level"]["value"]
    quantiles = torch.tensor([0.1, 0.5, 0.9])
    torch.testing.assert_close(level[:, ::4, ::4, ::4].quantile(quantiles), quantiles, atol=0.08, rtol=0)


def test_a_prior_with_no_variance_is_refused_for_the_level(data):
    class Model(u3d.Model):
        def __init__(self, config, modalities):
            super().__init__(**u3d.default_parts(config, modalities))

        def prior(self, t, state):
            return dist.Cauchy(torch.zeros(self.core.latents), 1).to_event(1)

    with pytest.raises(u3d.InputError, match="z_2 gives the level field"):
        u3d.create_run(data, u3d.Config(**TINY), model=Model)
