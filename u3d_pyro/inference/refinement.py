"""Inference for particular objects, beyond the guide's single pass. No weight changes."""

from dataclasses import replace

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.transforms import AffineTransform
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_value
from pyro.poutine.messenger import Messenger
from torch.distributions import biject_to

from u3d_pyro.inference.draws import Draws, infer, inference_context
from u3d_pyro.inference.objectives import RecordingELBO
from u3d_pyro.nn.camera_noise import CAMERA_SITE
from u3d_pyro.programs.sites import Program, Site, get_latent_sites
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch, Views
from u3d_pyro.utils import console, require

LEARNING_RATE = 0.4
CAMERA_SCALE = 0.2  # of a refined camera's latents, whose prior has 1


class AffineCorrection(Messenger):
    """Shifts and scales each of a guide's distributions, for each object. It starts as the identity."""

    def __init__(self, draws: Draws, excluded_site: str, fits_scale: bool) -> None:
        super().__init__()
        self.fits_scale = fits_scale
        self.centres = {
            name: biject_to(site["fn"].support).inv(site["value"]).mean(0)
            for name, site in get_latent_sites(draws.guide_trace).items()
            if site["fn"].has_rsample and not isinstance(site["fn"], dist.Delta) and name != excluded_site
        }
        self.parameters = {
            name: centre.new_zeros(2, *centre.shape).requires_grad_() for name, centre in self.centres.items()
        }

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self.parameters:
            centre, (shift, log_scale) = self.centres[msg["name"]], self.parameters[msg["name"]]
            scale, to_support = (self.fits_scale * log_scale).exp(), biject_to(msg["fn"].support)
            affine = AffineTransform(centre * (1 - scale) + shift, scale, centre.dim() - 1)
            msg["fn"] = dist.TransformedDistribution(msg["fn"], [to_support.inv, affine, to_support])


def refine(run: Run, batch: Batch, steps: int = 50) -> Program:
    """Improve the run's guide for one batch, by SVI on a shift and a scale of each latent.

    Args:
        run: The run.
        batch: The objects, with `observed` set.
        steps: Steps of SVI.

    Returns:
        A guide for this batch alone, to give to `infer` or `bounds`.
    """
    return _fit_correction(run, batch, steps, run.guide, fits_scale=True)


def recentre_prior(run: Run, batch: Batch, steps: int) -> Program:
    """Shift the prior of each latent, so that its samples better fit the context of a batch with nothing observed.

    The prior has already read those views. Fitting its scale too would count them twice, and understate the error.
    As in training, only a subgrid of pixels is scored: the errors of adjacent pixels are far from independent.
    """
    assert isinstance(batch.context, Views)
    stride = run.config.get_pixel_stride(batch.context.cameras.size)
    views = batch.context.strided(stride, stride // 2, stride // 2)

    def guide(_: Batch) -> None:
        run.guide(batch)
        if run.model.camera_noise:
            loc = torch.zeros(*views.cameras.shape, 6, device=run.device)
            with pyro.plate("refined_objects", batch.size, dim=-1):  # The guide has used the name objects.
                pyro.sample(CAMERA_SITE, dist.Normal(loc, CAMERA_SCALE).to_event(2))

    return _fit_correction(run, replace(batch, observed=views), steps, guide, fits_scale=False)


@torch.enable_grad()
def _fit_correction(run: Run, batch: Batch, steps: int, base_guide: Program, fits_scale: bool) -> Program:
    require(steps >= 0, f"refine takes zero or more steps, not {steps}")
    with inference_context(run):
        # No image depends on the level field, so a correction of it would only follow the gradient's noise.
        level_site = f"z_{run.model.level_step}"
        correction = AffineCorrection(_sample_initial_draws(run, batch, 4, base_guide), level_site, fits_scale)
        guide, parameters, elbo = correction(base_guide), list(correction.parameters.values()), RecordingELBO()
        require(parameters, f"{run.name}: has no continuous latents to refine")
        optimiser = torch.optim.Adam(parameters, betas=(0.7, 0.95))
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
            optimiser.zero_grad()
            elbo.differentiable_loss(run.model, guide, batch).backward()
            if torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None]).isfinite():
                optimiser.step()
    for parameter in parameters:
        parameter.requires_grad_(False)
    return guide


@torch.enable_grad()
def nuts(run: Run, batch: Batch, samples: int = 100, warmup: int = 100, max_tree_depth: int = 5) -> MCMC:
    """Run Pyro's NUTS on the latents, starting from a sample of the guide.

    The posterior is sharp and has hundreds of dimensions, so read the result's `diagnostics()`.

    Args:
        run: A run whose projection has an exact gradient.
        batch: The objects, with `observed` set.
        samples: Samples to keep.
        warmup: Adaptation steps before them.
        max_tree_depth: NUTS's limit on the doublings of a trajectory.

    Returns:
        The finished `MCMC`. Give its `get_samples()` to `infer` as `fixed`.
    """
    has_exact_gradient = getattr(run.model.projection, "has_exact_gradient", True)
    require(has_exact_gradient, f"{run.name}: a black box has no exact gradient for NUTS")
    with inference_context(run):
        initial = {name: z[0] for name, z in _sample_initial_draws(run, batch, samples=1).latents.items()}
        kernel = NUTS(
            run.model, max_plate_nesting=1, max_tree_depth=max_tree_depth, init_strategy=init_to_value(values=initial)
        )
        chain = MCMC(kernel, samples, warmup, disable_progbar=not console.is_terminal)
        chain.run(batch)
    return chain


@torch.no_grad()
def _sample_initial_draws(run: Run, batch: Batch, samples: int, guide: Program | None = None) -> Draws:
    require(batch.observed, "there is nothing to infer from: the batch has no observed views")
    require(not run.config.single_object, f"{run.name}: has learned one object, and has nothing to infer")
    draws = infer(run, batch, samples, guide=guide)
    require(any(z.numel() for z in draws.latents.values()), f"{run.name}: has no latents to infer")
    return draws
