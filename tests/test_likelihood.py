"""The image distributions, and the averaging of their means."""

from dataclasses import replace
from functools import partial

import pyro.distributions as dist
import pytest
import torch
from helpers import make_irregular_cameras, make_random_meshes

import u3d_pyro as u3d
from u3d_pyro.distributions.silhouette import Silhouette
from u3d_pyro.likelihoods.prediction import average_views
from u3d_pyro.ops.log_normaliser import compute_log_normalisers
from u3d_pyro.presets.learned_camera.likelihood import LearnedCameraLikelihood
from u3d_pyro.presets.learned_camera.projection import LearnedRendering
from u3d_pyro.presets.mesh.likelihood import MeshLikelihood
from u3d_pyro.presets.mesh.projection import MeshRendering

pytestmark = pytest.mark.usefixtures("two_threads")


def create_pixel_distribution(kind, colours=1):
    """Return the distribution of one foreground pixel of a semi-transparent canvas."""
    canvas = torch.rand(6, 6, 6, 1 + colours)
    canvas[..., 0] *= torch.linspace(0.1, 1, 6)[:, None, None].flip(0)
    rendering = u3d.march(canvas, u3d.Camera.orbit(torch.tensor([25.0]), 20, (1, 1)))
    likelihood = u3d.PixelLikelihood(u3d.Modalities(True, colours)).requires_grad_(False)
    return likelihood(kind, rendering, {"mask": torch.ones(1, 1, 1)})


@pytest.mark.parametrize(("kind", "low", "high"), [("depth", -10.0, 20.0), ("colour", -3.0, 4.0)])
def test_density_integrates_to_one_and_samples_follow_it(kind, low, high):
    distribution, grid = create_pixel_distribution(kind), torch.linspace(low, high, 6000)
    density = distribution.log_prob(grid.view(-1, *[1] * len(distribution.shape()))).exp().flatten()
    cumulative = density.cumsum(0) * (grid[1] - grid[0])
    assert cumulative[-1] == pytest.approx(1, abs=2e-3)
    samples = distribution.sample((20000,)).flatten().sort().values
    assert (torch.searchsorted(samples, grid) / len(samples) - cumulative).abs().max() < 0.02
    assert distribution.mean.item() == pytest.approx(samples.mean().item(), abs=0.03)


def test_rgb_density_integrates_to_one():
    grid = torch.linspace(-1.2, 2.2, 90)
    colours = torch.cartesian_prod(grid, grid, grid).view(-1, 1, 1, 1, 3)
    density = create_pixel_distribution("colour", 3).log_prob(colours).exp()
    assert density.sum() * (grid[1] - grid[0]) ** 3 == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("hit", [0.0, 0.3, 1.0])
def test_soft_masks_have_a_proper_likelihood(hit):
    silhouette = Silhouette(torch.tensor([[hit]]), torch.tensor(1.5), torch.tensor(-1.0))
    grid = (torch.arange(1000) + 0.5) / 1000
    atoms, density = (silhouette.log_prob(value.view(-1, 1, 1)).exp() for value in (torch.tensor([0.0, 1.0]), grid))
    assert atoms.sum() + density.mean() == pytest.approx(1, abs=1e-4)
    samples = silhouette.sample((50000,))
    assert (samples == 1).float().mean() == pytest.approx(atoms[1].item(), abs=0.01)
    assert samples.mean() == pytest.approx((atoms[1] + (grid * density).mean()).item(), abs=0.01)
    assert (samples >= 0.5).float().mean() == pytest.approx(hit, abs=0.1 if 0 < hit < 1 else 0.002)


def test_silhouettes_are_normalised_match_their_samples_and_have_correlated_pixels():
    hit = torch.tensor([[0.2, 0.5], [0.6, 0.9]])
    masks = torch.cartesian_prod(*[torch.tensor([0.0, 1])] * 4).view(-1, 2, 2)
    parameters = torch.tensor(2.0), torch.tensor(-30.0)
    silhouette = Silhouette(hit, *parameters)
    probabilities, samples = silhouette.log_prob(masks).exp(), silhouette.sample((50000,))
    assert probabilities.sum() == pytest.approx(1, abs=1e-4)
    frequencies = (samples[:, None] == masks).all(-1).all(-1).float().mean(0)
    torch.testing.assert_close(frequencies, probabilities, atol=0.006, rtol=0)
    assert torch.corrcoef(samples.flatten(1).T).min() > 0.2
    # A missing pixel is marginalised.
    marginal = Silhouette(hit, *parameters, known=torch.tensor([[True, True], [True, False]]))
    torch.testing.assert_close(marginal.log_prob(masks[::2]).exp(), probabilities.view(-1, 2).sum(1))


@pytest.mark.parametrize("fill", [0.0, 1.0])
@pytest.mark.parametrize("mask", [0.0, 0.7, 1.0])
def test_empty_and_full_canvases_give_finite_values_and_gradients(fill, mask):
    canvas, cameras = torch.full((8, 8, 8, 4), fill, requires_grad=True), make_irregular_cameras(2)
    shape = (2, *cameras.size)
    images = {"mask": torch.full(shape, mask), "depth": 3 + torch.rand(shape), "colour": torch.rand(*shape, 3)}
    likelihood, rendering = u3d.PixelLikelihood(u3d.Modalities(True, 3)), u3d.march(canvas, cameras)
    total = sum(likelihood(kind, rendering, images).log_prob(image).sum() for kind, image in images.items())
    total.backward()
    assert total.isfinite()
    assert all(tensor.grad.isfinite().all() for tensor in (canvas, *likelihood.parameters()))
    assert torch.equal(likelihood("mask", rendering, {}).mean, rendering.hit)
    for kind in ("depth", "colour"):
        mean = likelihood(kind, rendering, images).mean
        assert mean.isfinite().all()
        assert mask or not mean.any()


def test_the_log_normaliser_kernel_equals_the_reference():
    probs, gains = torch.rand(2, 3, 77).round(decimals=1).requires_grad_(), torch.linspace(-3, 3, 5).expm1()
    inputs, grad_output = (probs, gains.requires_grad_()), torch.randn(2, 3, 5)
    actual = compute_log_normalisers(*inputs)
    expected = compute_log_normalisers(probs.double(), gains.double()).float()
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(output, inputs, grad_output) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("logit_scale", [1.0, 1e4])
def test_the_learned_camera_likelihood_equals_torch_distributions(logit_scale):
    shape = (2, 3, 5)
    logits = (logit_scale * torch.randn(shape)).requires_grad_()
    rendering = LearnedRendering(logits, 3 + torch.rand(shape), 0.1 + torch.rand(shape))
    mask, known = torch.rand(shape), torch.rand(shape) < 0.8
    depth = (3 + torch.rand(shape)) * (torch.rand(shape) < 0.7)  # 0 is a missing measurement
    likelihood = LearnedCameraLikelihood(u3d.Modalities(depth=True))
    actual = likelihood("mask", rendering, {}, known).log_prob(mask)
    expected = dist.Bernoulli(logits=logits).mask(known).to_event(2).log_prob((mask >= 0.5).float())
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(log_prob.sum(), logits) for log_prob in (actual, expected)))
    laplace = dist.Laplace(rendering.depth_loc, rendering.depth_scale).mask(known & (mask >= 0.5) & (depth > 0))
    actual = likelihood("depth", rendering, {"mask": mask}, known).log_prob(depth)
    torch.testing.assert_close(actual, laplace.to_event(2).log_prob(depth))


def test_average_views_weights_each_sample_by_its_mask():
    cameras, modalities = make_irregular_cameras(2), u3d.Modalities(True, 3)
    views = u3d.rasterise(make_random_meshes(3), cameras)
    views = replace(views, mask=views.mask * (views.depth > 0))
    likelihood, coverage = MeshLikelihood(u3d.MeshConfig(), modalities), views.mask.sum(0).clamp(min=1e-12)
    for kinds in (modalities.kinds, ("mask", "colour")):
        average = average_views(partial(likelihood), kinds, MeshRendering(views), cameras)
        torch.testing.assert_close(average.mask, views.mask.mean(0))
        torch.testing.assert_close(average.depth, (views.mask * views.depth).sum(0) / coverage)
        expected_colour = (views.mask[..., None] * views.colour).sum(0) / coverage[..., None]
        torch.testing.assert_close(average.colour, expected_colour.clamp(0, 1))
    assert average_views(likelihood, ("mask",), MeshRendering(replace(views, depth=None)), cameras).depth is None


def test_average_views_samples_a_distribution_without_a_mean():
    def likelihood(kind, hit, earlier, known):
        return dist.TransformedDistribution(dist.Normal(hit, 1e-7), []).to_event(2)

    cameras = make_irregular_cameras(2)
    hit = torch.rand(3, 2, *cameras.size)
    average = average_views(likelihood, ("mask",), hit, cameras)
    torch.testing.assert_close(average.mask, hit.mean(0))
    assert average.depth is None
