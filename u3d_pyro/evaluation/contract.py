"""The contract that the commands rely on in a model and its guide, tested at a tiny size."""

import math
from collections.abc import Iterator
from dataclasses import replace

import pyro
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import Tensor, nn

from u3d_pyro.guide import Guide
from u3d_pyro.inference.objectives import IWAE, compute_log_probs, compute_loss_terms
from u3d_pyro.likelihoods.scoring import compute_log_likelihood
from u3d_pyro.model import Model
from u3d_pyro.nn.camera_noise import CAMERA_SITE
from u3d_pyro.presets.base import ImagePreset, Preset
from u3d_pyro.presets.build import build_programs, extend_config
from u3d_pyro.presets.hyperparameters import get_default_config_class
from u3d_pyro.presets.registry import PRESETS
from u3d_pyro.presets.variants import VariantArgument, describe_variants, read_variants
from u3d_pyro.programs.parameters import bypass_param_store
from u3d_pyro.programs.sites import get_latent_sites, is_factor
from u3d_pyro.renderers.cast import cast
from u3d_pyro.runs.validation import check_model_guide_match, check_representation
from u3d_pyro.structures import Batch, Camera, Modalities, Views, Voxels
from u3d_pyro.utils import InputError, fork_seeded_rng, require


@bypass_param_store()
def verify(
    *,
    model: VariantArgument = None,
    guide: VariantArgument = None,
    preset: str = "images",
    config: Preset | None = None,
    modalities: Modalities | None = None,
) -> None:
    """Test a model and a guide against the contract.

    `train` and `create_run` test the first four clauses on the data:

    - The guide samples exactly the model's latent sites, with the same event shapes.
    - Every site lies in the plate `objects`, at dimension -1, and its other dimensions are its event.
    - Weights are `nn.Parameter` objects of the module. A `pyro.param` would be neither trained nor saved.
    - `to_occupancy` gives a cubic grid within 0 to 1, which is the grid that the projection ray-marches, if it does.
    - Tensors may have a particle dimension before the objects. A sample scores the same alone and in a batch.
    - With nothing observed, the guide is the prior.
    - The canvas depends on the context and the latents alone, and the observed sites are scored by `sensor()`.
    - The deterministic sites `canvas`, `canvas_t` and `query_*` exist, and every weight gets a finite gradient.

    Args:
        model: A model file or class; by default the preset's.
        guide: A guide file or class; by default the preset's.
        preset: The name of the preset that they are for.
        config: The config to test with, in place of `preset` at a tiny size.
        modalities: The data to test with; by default every kind of image that the preset can read.

    Raises:
        InputError: It names the clause that they violate. Their own exceptions pass through.
    """
    require(preset in PRESETS, f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    variants = read_variants(model, guide)
    config = (
        extend_config(config, variants) if config else get_default_config_class(PRESETS[preset], variants).create_tiny()
    )
    resolution = 0 if isinstance(config, ImagePreset) else 8
    modalities = modalities or Modalities(True, int(config.colour), resolution, posed=not config.infers_poses(True))
    programs, source = build_programs(config, modalities, variants), describe_variants(variants)
    with fork_seeded_rng(0):
        batch = _create_box_batch(modalities)
        batch = batch if any(config.context_views[1:]) and modalities.posed else replace(batch, context=None)
        check_representation(programs[0], batch, source)
        check_model_guide_match(*programs, batch, source)
        _perturb_parameters(*programs, scale=0.02)  # Zero-initialised layers would hide violations.
        clauses = _check_sites, _check_particles, _check_prior_fallback, _check_observation, _check_gradients
        for clause in clauses:
            for violation in clause(*programs, batch):
                raise InputError(f"{source}: {violation}")
        _perturb_parameters(*programs, scale=0.1)  # An untrained canvas covers only a small part of its range.
        check_representation(programs[0], batch, source)


@torch.no_grad()
def _perturb_parameters(*modules: nn.Module, scale: float) -> None:
    for parameter in nn.ModuleList(modules).parameters():
        parameter.add_(torch.randn_like(parameter), alpha=scale)


@torch.no_grad()
def _check_sites(model: Model, guide: Guide, batch: Batch) -> Iterator[str]:
    expected = ["canvas", *[f"canvas_{t}" for t in model.core.steps]]
    if isinstance(batch.observed, Views):
        batch = replace(batch, query=batch.observed.cameras)
        expected += [f"query_{kind}" for kind in model.likelihood.kinds]
    trace = poutine.trace(model).get_trace(batch, every_step=True)
    if missing := [name for name in expected if name not in trace]:
        yield f"the model lacks the deterministic sites {', '.join(missing)}"


@torch.no_grad()
def _check_particles(model: Model, guide: Guide, batch: Batch) -> Iterator[str]:
    for objects, particles, has_context in ((1, 1, True), (1, 3, False), (3, 1, False), (3, 3, True)):
        subset = _select_objects(batch if has_context else replace(batch, context=None), slice(objects))
        with pyro.plate("particles", particles, dim=-2):
            guide_trace = poutine.trace(guide).get_trace(subset)
            model_trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace(subset)
        batched = compute_loss_terms(model_trace, guide_trace)
        latents = {name: site["value"][-1, -1:] for name, site in get_latent_sites(guide_trace).items()}
        last = _select_objects(subset, slice(-1, None))
        traces = [poutine.trace(poutine.condition(program, latents)).get_trace(last) for program in (model, guide)]
        single = compute_loss_terms(*traces)
        if differing := [name for name in batched if not _is_close(batched[name][-1, -1], single[name][0])]:
            yield f"{', '.join(differing)} differs, scored alone and among {particles} particles of {objects} objects"


@torch.no_grad()
def _check_prior_fallback(model: Model, guide: Guide, batch: Batch) -> Iterator[str]:
    without_factors = poutine.block(model, hide_fn=lambda site: site["type"] == "sample" and is_factor(site))
    if abs(Trace_ELBO().loss(without_factors, guide, replace(batch, observed=None))) > 1e-3:
        yield "with nothing observed, the guide is not the model's prior"


@torch.no_grad()
def _check_observation(model: Model, guide: Guide, batch: Batch) -> Iterator[str]:
    views, observed_trace = batch.observed, poutine.trace(model).get_trace(batch)
    unobserved_trace = poutine.trace(poutine.replay(model, observed_trace)).get_trace(replace(batch, observed=None))
    canvas = unobserved_trace.nodes["canvas"]["value"]
    assert canvas is not None
    if not _is_close(canvas, observed_trace.nodes["canvas"]["value"]):
        yield "the canvas depends on more than the context and the latents; only the guide may read batch.observed"
    if not isinstance(views, Views):
        return
    cameras = views.cameras
    if model.camera_noise:
        cameras = model.camera_noise(cameras, observed_trace.nodes[CAMERA_SITE]["value"])
    likelihood, projected = poutine.replay(model.sensor, unobserved_trace)(), model.projection(canvas, cameras)
    expected = compute_log_likelihood(likelihood, model.likelihood.kinds, projected, views).sum()
    log_probs, sites = compute_log_probs(observed_trace), observed_trace.nodes
    observed = [log_probs[name] for name in log_probs if sites[name]["is_observed"] and not is_factor(sites[name])]
    if not _is_close(expected, sum((log_prob.sum() for log_prob in observed), torch.zeros(()))):
        yield "the observed sites are not what model.sensor() and model.projection give, which score new views"


def _check_gradients(model: Model, guide: Guide, batch: Batch) -> Iterator[str]:
    networks = nn.ModuleDict({"model": model, "guide": guide})
    weights = {name: weight for name, weight in networks.named_parameters() if weight.requires_grad}
    batches = [batch, replace(batch, context=None)]  # Some weights serve only one kind of context.
    if batch.context and isinstance(x := batch.observed, Voxels):
        batches.append(replace(batch, context=Voxels(x.solid, torch.rand(x.solid.shape) < 0.5)))
    if batch.context and model.representation.is_smooth and isinstance(batch.observed, Views):
        batches.append(replace(batch, context=batch.observed))  # One view needs no draft.
    for objective in (Trace_ELBO(), IWAE(2)):
        loss = torch.stack([objective.differentiable_loss(model, guide, each) for each in batches]).sum()
        gradients = zip(weights, torch.autograd.grad(loss, list(weights.values()), allow_unused=True), strict=True)
        if invalid := [name for name, gradient in gradients if gradient is None or not math.isfinite(gradient.sum())]:
            yield f"{type(objective).__name__} gives no finite gradient for {', '.join(invalid)}"


def _create_box_batch(modalities: Modalities) -> Batch:
    """Three different boxes: one view of each as context, and as observed two more views or the volumes."""
    solids = torch.zeros(3, *[modalities.resolution or 8] * 3, dtype=torch.bool)
    for index, solid in enumerate(solids):
        solid[1 : 4 + index, 2:7, 1 + index : 6] = True
    views = Views.join([cast(solid, Camera.orbit(360 * torch.rand(3), 20, (14, 18)))[None] for solid in solids])
    assert views.colour is not None
    colour = views.colour * torch.linspace(1, 0.5, modalities.colours) if modalities.colours else None
    views = replace(views, depth=views.depth if modalities.depth else None, colour=colour)
    return Batch(views[:, :1], Voxels(solids) if modalities.resolution else views[:, 1:])


def _select_objects(batch: Batch, objects: slice) -> Batch:
    return batch.map(lambda tensor: tensor[objects])


def _is_close(first: Tensor, second: object) -> bool:
    return torch.allclose(first, torch.as_tensor(second), rtol=2e-3, atol=2e-3)
