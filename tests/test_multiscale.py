from dataclasses import replace

import pytest
import torch
from helpers import TINY, build_tiny_pair, make_asymmetric_solid, make_random_views
from pyro import poutine

import u3d_pyro as u3d
from u3d_pyro.likelihoods.scoring import compute_residual
from u3d_pyro.training.module import TrainingModule


def test_every_default_step_minimises_the_elbo_over_standard_normal_latents(data):
    config = u3d.Config(steps=8, resolution=16, width=8, state=16, batch_size=2)
    run = u3d.create_run(data, config)
    module = TrainingModule(run)
    for _, batch in zip(range(8), u3d.training_batches(data, config), strict=False):
        loss = module.compute_loss(batch)
        assert loss.item() == pytest.approx(sum(module.objective.terms.values()).sum().item(), rel=1e-4)
        assert {"kl_z_1", "kl_z_2", "kl_z_3", "kl_z_4"} < module.train_step(batch).terms.keys()
    sites = poutine.trace(run.model).get_trace(batch).nodes
    assert all((sites[f"z_{t}"]["fn"].mean == 0).all() and (sites[f"z_{t}"]["fn"].stddev == 1).all() for t in (1, 4))


@pytest.mark.parametrize("writes", [1, 3, 5])
def test_any_number_of_writes_keeps_the_contract(writes):
    u3d.verify(config=u3d.Config(**TINY | {"writes": writes}))


@pytest.mark.parametrize(("architecture", "reads_colour"), [("multiscale", True), ("slabs", False)])
def test_the_guide_reads_the_colours_of_the_observed_pixels(architecture, reads_colour):
    (_, guide), views = build_tiny_pair(architecture=architecture), make_random_views(2, 2)
    first, second = (
        poutine.trace(guide).get_trace(u3d.Batch(observed=each)).nodes["z_1"]["fn"].mean
        for each in (views, replace(views, colour=1 - views.colour))
    )
    assert torch.equal(first, second) != reads_colour


def test_the_residual_adds_missing_parts_and_removes_surplus_ones():
    solid, likelihood = make_asymmetric_solid(), u3d.PixelLikelihood(u3d.Modalities(False, 0), 0)
    views = u3d.cast(solid, u3d.Camera.orbit(torch.tensor([0.0, 90, 200]), 10, (32, 32)))[None]
    missing, surplus = (slice(10, 13), slice(4, 7), slice(9, 15)), (slice(2, 5), slice(11, 14), slice(11, 14))
    occupancy = 0.01 + 0.89 * solid
    occupancy[missing], occupancy[surplus] = 0.1, 0.9
    residual = compute_residual(likelihood, ("mask",), u3d.march, occupancy[None, ..., None], views)[0]
    assert residual[missing].sum() > 10
    assert residual[surplus].sum() < -10


def test_a_second_draft_of_several_views_is_written_from_the_corrected_encoding():
    (model, _), drafts = build_tiny_pair(), []
    add_residual = model.reader.add_residual
    model.reader.add_residual = lambda *arguments: drafts.append(arguments[1]) or add_residual(*arguments)
    for view_count in (1, 3):
        model.start(u3d.Batch(make_random_views(2, view_count)))
    _, first, second = drafts
    assert not torch.equal(first, second)


def test_views_from_one_direction_share_a_weight():
    cameras = u3d.Camera.orbit(torch.tensor([0.0, 0, 1, 120, 240]), 10, (4, 4))
    known = torch.tensor([True, True, True, True, False])[:, None, None].expand(5, 4, 4)
    weights = u3d.Views(cameras, torch.ones(5, 4, 4), known=known).distinct_weights
    torch.testing.assert_close(weights, torch.tensor([1 / 3, 1 / 3, 1 / 3, 1, 0]), atol=0.01, rtol=0)


def test_reconstruction_works_in_inference_mode(trained, data):
    run, dataset = u3d.load(trained), u3d.Dataset(data)
    expected = u3d.reconstruct(run, dataset.item(0).views[:2], 2)
    with torch.inference_mode():
        assert torch.equal(u3d.reconstruct(run, dataset.item(0).views[:2], 2).samples, expected.samples)


def test_the_guide_still_responds_to_its_views_after_a_short_run(trained, data):
    run, dataset = u3d.load(trained), u3d.Dataset(data)
    views = u3d.Views.join([dataset.item(index).views[None] for index in range(8)])
    loc = u3d.infer(run, run.admit(u3d.Batch(observed=views), data)).guide_trace.nodes["z_1"]["fn"].mean
    assert loc[0].std(0).max() > 0.01  # With dead ReLUs it is zero.
