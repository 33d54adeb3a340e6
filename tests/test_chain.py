from dataclasses import replace

import pytest
import torch
from helpers import TINY

import u3d_pyro as u3d
from u3d_pyro.inference.posterior import sample_shapes


def test_each_round_reads_the_view_of_the_previous_solid(trained):
    run, contexts = u3d.load(trained), []
    run.domain = replace(run.domain, extents=(0, 1))
    encode = run.model.reader.encode
    run.model.reader.encode = lambda views, objects: contexts.append(views) or encode(views, objects)
    prior = u3d.sample(run, 5, rounds=0)
    chained = u3d.sample(run, 5, rounds=2)
    first, second = [views for views in contexts if views]
    assert first.cameras.shape == second.cameras.shape == (5, 1)
    run.admit(u3d.Batch(first), "the rendered views")
    expected = torch.stack([u3d.cast(solid, first.cameras[k]).mask for k, solid in enumerate(prior.samples)])
    assert expected.any()
    assert (first.mask != expected).float().mean() < 1e-3  # Rays through a cell's edge may be rounded either way.
    assert not torch.equal(chained.samples, prior.samples)


def test_solids_that_look_smaller_than_the_training_objects_are_sampled_again(trained):
    run, volumes = u3d.load(trained), []
    for least_extent in 0, sum(run.domain.extents) / 2:
        run.domain = replace(run.domain, extents=(least_extent, 1))
        volumes.append(u3d.sample(run, 30, rounds=1).samples.sum((1, 2, 3)).float())
    assert volumes[1].quantile(0.2) > volumes[0].quantile(0.2)


def test_zero_rounds_sample_the_prior_and_the_default_is_three(trained):
    run = u3d.load(trained)
    assert torch.equal(u3d.sample(run, 3).samples, u3d.sample(run, 3, rounds=3).samples)
    prior = u3d.sample(run, 40, rounds=0)
    assert torch.allclose(prior.occupancy.mean(), sample_shapes(run, u3d.Batch(), 200).occupancy.mean(), rtol=0.2)


@pytest.mark.parametrize("settings", [{"architecture": "slabs"}, {"context_views": (1,)}])
def test_a_run_that_infers_no_solid_from_one_view_samples_its_prior(settings, data):
    run = u3d.create_run(data, u3d.Config(**TINY | settings))
    assert torch.equal(u3d.sample(run, 2).canvases, u3d.sample(run, 2, rounds=0).canvases)
    with pytest.raises(u3d.InputError, match="rounds must be 0"):
        u3d.sample(run, 2, rounds=1)
