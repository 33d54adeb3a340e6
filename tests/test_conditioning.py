from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import build_tiny_pair, flatten_weights

import u3d_pyro as u3d
from u3d_pyro.data.domain import Domain


@pytest.fixture
def run(trained):
    return u3d.load(trained)


@pytest.fixture
def views(data):
    dataset = u3d.Dataset(data)
    return u3d.Views.join([dataset.item(index).views[None] for index in dataset.split("test")[:2]])


@pytest.fixture
def conjugate_run(monkeypatch):
    """z ~ N(0, 1) and x ~ N(z, 0.5²) with x = 2, so the posterior is N(1.6, 0.2). The guide is the prior."""

    def guide(batch):
        with pyro.plate("objects", batch.size, dim=-1):
            return pyro.sample("z_1", dist.Normal(torch.zeros(1), 1).to_event(1))

    def model(batch):
        with pyro.plate("objects", batch.size, dim=-1):
            z = pyro.deterministic(
                "canvas", pyro.sample("z_1", dist.Normal(torch.zeros(1), 1).to_event(1)), event_dim=1
            )
            pyro.sample("x", dist.Normal(z, 0.5).to_event(1), obs=torch.tensor([2.0]))

    monkeypatch.setattr(u3d.Model, "forward", staticmethod(model))
    monkeypatch.setattr(u3d.Guide, "forward", staticmethod(guide))
    return u3d.Run(u3d.Config(), Domain([], ""), *build_tiny_pair())


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize(("site", "other_site"), [("z_1", "z_2"), ("z_2", "z_1")])
def test_a_fixed_site_keeps_its_value_while_other_sites_vary(run, views, site, other_site, observed):
    batch, value = u3d.Batch(views[:, :1], views[:, 1:] if observed else None), torch.randn(2, run.model.core.latents)
    draws = u3d.infer(run, batch, 3, fixed={site: value})
    assert torch.equal(draws.latents[site], value.expand(3, 2, -1))
    assert not torch.equal(*draws.latents[other_site][:2])
    conditioned_canvas = pyro.poutine.condition(run.model, {name: z[1] for name, z in draws.latents.items()})(batch)
    torch.testing.assert_close(conditioned_canvas, draws.canvas[1], atol=1e-4, rtol=0)


def test_unknown_sites_and_wrong_shapes_are_rejected(run):
    with pytest.raises(u3d.InputError, match="no latent site z1; the sites are z_1, z_2"):
        u3d.infer(run, u3d.Batch(), fixed={"z1": torch.zeros(3)})
    with pytest.raises(u3d.InputError, match=r"z_1 takes a value of shape .* not \(3,\)"):
        u3d.infer(run, u3d.Batch(), fixed={"z_1": torch.zeros(3)})


def test_infer_is_differentiable_in_the_pixels_and_the_weights(run, views):
    context = replace(views[:, :1], colour=views.colour[:, :1].clone().requires_grad_())
    draws = u3d.infer(run, u3d.Batch(context, views[:, 1:]))
    for output in (draws.occupancy, draws.latents["z_1"]):
        gradients = torch.autograd.grad(
            output.sum(), [context.colour, run.guide.reader.carving_embedding.weight], retain_graph=True
        )
        assert all(gradient.abs().sum() > 0 for gradient in gradients)


def test_interpolation_starts_and_ends_at_the_two_objects(run, views):
    pair = u3d.Batch(observed=views)
    torch.manual_seed(1)
    endpoints = u3d.infer(run, pair).canvas[0]
    torch.manual_seed(1)
    canvases = u3d.interpolate(run, pair, 5)
    torch.testing.assert_close(canvases[[0, -1]], endpoints, atol=1e-4, rtol=0)
    distances = (canvases - canvases[0]).flatten(1).norm(dim=1)
    assert (distances.diff() > 0).all()


def test_reconstruction_uses_all_24_views_and_is_invariant_to_duplicates(run, views):
    def reconstruct_canvases(view_indices):
        return u3d.reconstruct(run, views[0, view_indices], 2).canvases

    torch.testing.assert_close(reconstruct_canvases([0, 1] * 12), reconstruct_canvases([0, 1]), atol=1e-3, rtol=0)
    assert (reconstruct_canvases([0] * 23 + [1]) - reconstruct_canvases([0])).abs().max() > 0.1


@pytest.mark.parametrize("refine", [0, 3])
def test_reconstruction_ignores_unknown_pixels(run, views, refine):
    known = (torch.arange(24) < 13).expand(2, 24, 24)
    masked = replace(views[0, :2], known=known)
    altered = replace(masked, mask=masked.mask.where(known, 1), colour=masked.colour.where(known[..., None], 0.3))
    masked_result, altered_result, unmasked_result = (
        u3d.reconstruct(run, inputs, 2, refine=refine).canvases for inputs in (masked, altered, views[0, :2])
    )
    assert torch.equal(masked_result, altered_result)
    assert not torch.equal(masked_result, unmasked_result)


def test_refinement_starts_at_the_guide_and_improves_the_bound_with_fixed_weights(run, views):
    with torch.no_grad():  # Perturb the guide, which may already be near-optimal for such a small model.
        for weight in run.guide.reader.reads.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.2)
    batch, initial_weights = u3d.Batch(views[:, :1], views[:, 1:]), flatten_weights(run.networks)
    bounds = []
    for guide in (None, u3d.refine(run, batch, 0), u3d.refine(run, batch, 60)):
        torch.manual_seed(0)
        bounds.append(u3d.bounds(run, batch, 20, guide)["neg_elbo"])
    torch.testing.assert_close(bounds[0], bounds[1])
    assert bounds[2].sum() < bounds[0].sum() - 20
    assert torch.equal(initial_weights, flatten_weights(run.networks))
    assert all(p.requires_grad and p.grad is None for p in run.networks.parameters())
    assert not pyro.get_param_store().keys()


def test_refinement_recovers_a_conjugate_posterior(conjugate_run, views):
    batch = u3d.Batch(observed=u3d.Views.join([views[:, :1]] * 20))
    z = u3d.infer(conjugate_run, batch, 500, guide=u3d.refine(conjugate_run, batch, 200)).latents["z_1"]
    assert (z.mean().item(), z.std(0).mean().item()) == pytest.approx((1.6, 0.2**0.5), abs=0.07)


def test_nuts_recovers_a_conjugate_posterior(conjugate_run, views):
    z = u3d.nuts(conjugate_run, u3d.Batch(observed=u3d.Views.join([views[:, :1]] * 10)), 60, 40).get_samples()["z_1"]
    assert (z.mean().item(), z.std().item()) == pytest.approx((1.6, 0.2**0.5), abs=0.07)


def test_inference_requires_observations_and_latents(run, views):
    with pytest.raises(u3d.InputError, match="no observed views"):
        u3d.nuts(run, u3d.Batch(views))
    run.model, run.guide = build_tiny_pair(latents=0, depth=False)
    with pytest.raises(u3d.InputError, match="no latents"):
        u3d.reconstruct(run, views[0], refine=1)
