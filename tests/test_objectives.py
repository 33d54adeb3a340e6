"""Objectives, tested on linear-Gaussian models whose evidence and gradients have closed forms."""

import itertools
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import build_tiny_pair, make_random_views
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO

import u3d_pyro as u3d
from u3d_pyro.data.domain import Domain
from u3d_pyro.inference import draws
from u3d_pyro.inference.objectives import RecordingELBO, WeightedKL


def log_mean_exp(log_weights):
    return log_weights.logsumexp(0) - math.log(len(log_weights))


class GaussianChain:
    """z_1 ~ N(0, 1), z_2 ~ N(a z_1, 1), x ~ N(z_2, 1). The guide is recurrent, and shares `a`."""

    def __init__(self, dataset_size=None):
        self.weights, self.dataset_size = torch.tensor([0.8, 0.1, 0.3, 1.0, 0.9], requires_grad=True), dataset_size

    def make_plate(self, x):
        return pyro.plate("objects", self.dataset_size or len(x), subsample=torch.arange(len(x)), dim=-1)

    def model(self, x):
        with self.make_plate(x):
            z_1 = pyro.sample("z_1", dist.Normal(0, 1))
            z_2 = pyro.sample("z_2", dist.Normal(self.weights[0] * z_1, 1))
            pyro.sample("x", dist.Normal(z_2, 1), obs=x)
        pyro.deterministic("outside", z_2.sum())

    def guide(self, x):
        a, gain_1, gain_2, *scales = self.weights
        with self.make_plate(x):
            z_1 = pyro.sample("z_1", dist.Normal(gain_1 * x, scales[0]))
            pyro.sample("z_2", dist.Normal(0.9 * a * z_1 + gain_2 * x, scales[1]))

    def compute_log_evidence(self, x):
        return dist.Normal(0, (self.weights[0] ** 2 + 2).sqrt()).log_prob(x).sum().item()

    def compute_reference_iwae(self, x, particles):
        a, gain_1, gain_2, *scales = self.weights
        q_1 = dist.Normal(gain_1 * x, scales[0])
        z_1 = q_1.rsample((particles,))
        q_2 = dist.Normal(0.9 * a * z_1 + gain_2 * x, scales[1])
        z_2 = q_2.rsample()
        log_p = (
            dist.Normal(0, 1).log_prob(z_1) + dist.Normal(a * z_1, 1).log_prob(z_2) + dist.Normal(z_2, 1).log_prob(x)
        )
        return -log_mean_exp(log_p - q_1.log_prob(z_1) - q_2.log_prob(z_2)).sum()

    def compute_gradient(self, loss):
        return torch.autograd.grad(loss, self.weights)[0]


@pytest.mark.parametrize(("object_count", "dataset_size"), [(1, None), (7, None), (1, 50), (7, 1000)])
def test_iwae_converges_to_the_evidence_for_any_batch_and_dataset_size(object_count, dataset_size):
    chain, x = GaussianChain(dataset_size), torch.linspace(-2, 1, object_count)
    per_object = -u3d.IWAE(40000).loss(chain.model, chain.guide, x) / (dataset_size or object_count)
    assert per_object == pytest.approx(chain.compute_log_evidence(x) / object_count, abs=0.02)


def test_per_object_iwae_tightens_from_the_elbo_to_the_evidence():
    chain, x = GaussianChain(), torch.full((20000,), 1.5)
    bounds = [-u3d.IWAE(particles).loss(chain.model, chain.guide, x) / len(x) for particles in (1, 4, 64)]
    assert bounds[0] == pytest.approx(-Trace_ELBO().loss(chain.model, chain.guide, x) / len(x), abs=0.05)
    assert bounds[0] + 0.2 < bounds[1] < bounds[2] == pytest.approx(chain.compute_log_evidence(x[:1]), abs=0.02)


@pytest.mark.parametrize("chunk_size", [3000, 10**6])
def test_reported_bounds_match_the_closed_forms_for_any_chunk_size(chunk_size, monkeypatch):
    chain, x = GaussianChain(), torch.tensor([-1.0, 2.0])

    def model(_):
        chain.model(x)

    run = u3d.Run(u3d.Config(), Domain([], ""), *build_tiny_pair())
    monkeypatch.setattr(type(run.model), "forward", staticmethod(model))
    monkeypatch.setattr(draws, "MAX_CHUNK_CELLS", chunk_size * 2 * 32**3)
    actual = u3d.bounds(run, u3d.Batch(size=2), 40000, guide=lambda _: chain.guide(x))
    assert actual["neg_iwae"].tolist() == pytest.approx([-chain.compute_log_evidence(value) for value in x], abs=0.02)
    # Each term is the mean of a Gaussian's log density under a Gaussian.
    mean_1, mean_2, variance_2 = 0.1 * x, 0.072 * x + 0.3 * x, 0.72**2 + 0.81
    squares = (mean_1**2 + 1) + ((mean_2 - 0.8 * mean_1) ** 2 + 0.08**2 + 0.81) + ((x - mean_2) ** 2 + variance_2)
    expected = squares / 2 + math.log(2 * math.pi) / 2 - 1 - math.log(0.9)
    torch.testing.assert_close(actual["neg_elbo"], expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("particles", [1, 5])
def test_doubly_reparameterised_gradient_is_unbiased(particles):
    chain, x = GaussianChain(), torch.full((300000,), 1.5)
    actual = chain.compute_gradient(u3d.IWAE(particles).differentiable_loss(chain.model, chain.guide, x)) / len(x)
    expected = chain.compute_gradient(chain.compute_reference_iwae(x, particles)) / len(x)
    assert expected.abs().min() > 0.02
    torch.testing.assert_close(actual, expected, atol=0.012, rtol=0)


def test_doubly_reparameterised_guide_gradient_has_lower_variance():
    chain, x = GaussianChain(), torch.tensor([1.5])
    gradients = torch.stack(
        [chain.compute_gradient(u3d.IWAE(32).differentiable_loss(chain.model, chain.guide, x)) for _ in range(60)]
    )
    reference_gradients = torch.stack([chain.compute_gradient(chain.compute_reference_iwae(x, 32)) for _ in range(60)])
    assert (gradients.std(0)[1:] < 0.3 * reference_gradients.std(0)[1:]).all()


@pytest.mark.parametrize("particles", [1, 3])
def test_gradient_of_a_site_without_rsample_is_unbiased(particles):
    weights, x = torch.tensor([0.4, -0.6, 1.2], requires_grad=True), torch.full((200000,), 1.0)

    def model(x):
        with pyro.plate("objects", len(x), dim=-1):
            pyro.sample("x", dist.Normal(weights[2] * pyro.sample("z", dist.Bernoulli(logits=weights[0])), 1), obs=x)

    def guide(x):
        with pyro.plate("objects", len(x), dim=-1):
            pyro.sample("z", dist.Bernoulli(logits=weights[1]))

    z = torch.tensor(list(itertools.product([0.0, 1.0], repeat=particles))).T
    log_q = dist.Bernoulli(logits=weights[1]).log_prob(z)
    log_p = dist.Bernoulli(logits=weights[0]).log_prob(z) + dist.Normal(weights[2] * z, 1).log_prob(x[0])
    exact = -(log_q.sum(0).exp() * log_mean_exp(log_p - log_q)).sum()
    estimate = u3d.IWAE(particles).differentiable_loss(model, guide, x) / len(x)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, weights)[0] for loss in (estimate, exact)), atol=0.008, rtol=0
    )


def test_iwae_rejects_global_latents_and_unequal_scales():
    chain, x = GaussianChain(), torch.zeros(3)

    def add_global_latent(program):
        return lambda x: (pyro.sample("shared", dist.Normal(0, 1)), program(x))

    with pytest.raises(u3d.InputError, match="unlike shared"):
        u3d.IWAE().loss(add_global_latent(chain.model), add_global_latent(chain.guide), x)
    with pytest.raises(u3d.InputError, match="one scale"), WeightedKL(2):
        u3d.IWAE().loss(chain.model, chain.guide, x)


def test_masked_sites_are_excluded_from_the_bound():
    chain, x = GaussianChain(), torch.tensor([0.5, 100.0])
    model, guide = (poutine.mask(program, torch.tensor([True, False])) for program in (chain.model, chain.guide))
    assert -u3d.IWAE(20000).loss(model, guide, x) == pytest.approx(chain.compute_log_evidence(x[:1]), abs=0.02)


def test_analytic_elbo_matches_the_sampled_elbo_in_mean_and_gradient():
    chain, x = GaussianChain(), torch.full((200000,), 1.5)
    analytic, sampled = (
        objective().differentiable_loss(chain.model, chain.guide, x) for objective in (u3d.AnalyticELBO, RecordingELBO)
    )
    assert analytic.item() / len(x) == pytest.approx(sampled.item() / len(x), abs=0.02)
    torch.testing.assert_close(
        chain.compute_gradient(analytic) / len(x), chain.compute_gradient(sampled) / len(x), atol=0.02, rtol=0
    )


def test_analytic_kl_matches_the_closed_form_with_one_sample():
    def model(_):
        pyro.sample("z", dist.Normal(0, 1))

    assert u3d.AnalyticELBO().loss(model, lambda _: pyro.sample("z", dist.Normal(2, 1)), None) == pytest.approx(2)


def test_analytic_kl_is_not_used_when_the_guide_samples_in_another_order():
    chain, x = GaussianChain(), torch.ones(5)

    def reversed_guide(x):
        with chain.make_plate(x):
            pyro.sample("z_1", dist.Normal(pyro.sample("z_2", dist.Normal(chain.weights[1] * x, 1)), 0.3))

    losses = []
    for objective in (u3d.AnalyticELBO(), Trace_ELBO()):
        torch.manual_seed(0)
        losses.append(objective.differentiable_loss(chain.model, reversed_guide, x))
    assert losses[0].item() == pytest.approx(losses[1].item())


def test_one_particle_iwae_matches_the_elbo_gradient_of_decoder_parameters():
    """With one particle the estimators differ only by the guide's score term, which is zero for these parameters."""
    (model, guide), views = build_tiny_pair(), make_random_views(2, 3)
    results = []
    for objective in (u3d.IWAE(1), Trace_ELBO()):
        torch.manual_seed(0)
        loss = objective.differentiable_loss(model, guide, u3d.Batch(views[:, :1], views[:, 1:]))
        parameters = [model.writer.out.weight, model.likelihood.raw_noise_scale]
        results.append([loss.detach(), *torch.autograd.grad(loss, parameters)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("objective", [u3d.IWAE, u3d.AnalyticELBO])
def test_stock_svi_trains_with_each_objective(objective):
    (model, guide), views = build_tiny_pair(), make_random_views(2, 3)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 3e-3}), objective(2))
    losses = [svi.step(u3d.Batch(views[:, :1], views[:, 1:])) for _ in range(12)]
    assert losses[-1] < 0.9 * losses[0]
