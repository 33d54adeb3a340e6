"""Checks of a model and a guide before training. Pyro would only warn of these faults, or not notice them."""

import pyro
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.poutine.trace_struct import Trace
from torch import Tensor

from u3d_pyro.guide import Guide
from u3d_pyro.model import Model
from u3d_pyro.nn.camera_noise import CAMERA_SITE
from u3d_pyro.programs.parameters import bypass_param_store
from u3d_pyro.programs.sites import Site, get_latent_sites, get_random_sites
from u3d_pyro.renderers.march import Rendering
from u3d_pyro.representations.shapes import OCCUPANCY_THRESHOLD
from u3d_pyro.representations.voxels import OccupancyGrid
from u3d_pyro.structures import Batch, Views
from u3d_pyro.utils import InputError, fork_seeded_rng, require

MAX_MISMATCHED_CELLS = 0.02  # fraction of the grid
MIN_CORRELATION = 0.6


@torch.no_grad()
@bypass_param_store()
@fork_seeded_rng(0)
def check_model_guide_match(model: Model, guide: Guide, batch: Batch, source: str) -> None:
    """Refuse a guide that does not sample exactly the model's latents. Errors name `source`."""
    model_trace = poutine.trace(model).get_trace(batch)
    model_sites = get_latent_sites(model_trace)
    # A recurrent guide would fail on a value of the wrong shape before its trace could name the site.
    with _EventShapeCheck(model_sites, source):
        guide_trace = poutine.trace(guide).get_trace(batch)
    guide_sites = [
        name for name, site in get_random_sites(guide_trace).items() if not site["infer"].get("is_auxiliary")
    ]
    traces = model_trace, guide_trace
    violations = {
        "the guide does not sample the model's": [name for name in model_sites if name not in guide_sites],
        "the model has no latent site": [name for name in guide_sites if name not in model_sites],
        "not in the plate objects alone, with other dimensions as the event": [
            name for trace in traces for name in _find_sites_outside_plate(trace, batch.size)
        ],
        "a run would neither train nor save pyro.param, so use an nn.Parameter for": [
            name for trace in traces for name in trace.param_nodes
        ],
    }
    messages = [f"{violation} {', '.join(dict.fromkeys(names))}" for violation, names in violations.items() if names]
    if (CAMERA_SITE in model_sites) != (CAMERA_SITE in guide_sites):
        messages.append("a guide's own forward must call sample_cameras, or else train with --no-latent-cameras")
    require(not messages, f"{source}: the model and guide do not match: {'; '.join(messages)}")


@torch.no_grad()
@bypass_param_store()
@fork_seeded_rng(0)
def check_representation(model: Model, batch: Batch, source: str) -> None:
    """Refuse a canvas that is not what `model.representation` says. Errors name `source`."""
    representation, name = model.representation, type(model.representation).__name__
    # A context would be read through the representation, before it is checked.
    trace = poutine.trace(model).get_trace(Batch(size=batch.size))
    require("canvas" in trace, f"{source}: the model lacks the deterministic site canvas")
    require(
        "level" not in trace or trace.nodes["level"]["value"].isfinite().all(),  # type: ignore[union-attr]
        f"{source}: z_{model.level_step} gives the level field, so its prior needs a finite mean and variance",
    )
    site: Site = trace.nodes["canvas"]
    try:
        representation.check_canvas(site["value"])
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    if not representation.is_differentiable:
        return
    with torch.enable_grad():
        canvas = site["value"].clone().requires_grad_()
        occupancy, likelihood = representation.to_occupancy(canvas)[..., 0], poutine.replay(model.sensor, trace)()
        if isinstance(batch.observed, Views):
            projected = model.projection(canvas, batch.observed.cameras)
            distribution = likelihood("mask", projected, {}, None)
        else:
            projected = model.projection(canvas)
            distribution = likelihood(projected, None, 0.0)
        # If the two agree, more occupancy makes a completely filled observation more likely.
        objectives = occupancy.sum(), distribution.log_prob(canvas.new_ones(distribution.shape())).sum()
        gradients = [torch.autograd.grad(x, canvas, materialize_grads=True)[0] for x in objectives if x.requires_grad]
    require(
        len(gradients) < 2 or not (gradients[0] * gradients[1]).sum() < 0,
        f"{source}: the representation {name} is inverted: where its occupancy rises, the projection shows less",
    )
    if isinstance(projected, Rendering) and projected.canvas.shape[:-1] == occupancy.shape:
        require(
            _is_same_occupancy(projected.canvas[..., 0], occupancy, exactly=type(representation) is not OccupancyGrid),
            f"{source}: the representation {name} gives another occupancy than the projection ray-marches; "
            "the projection `representation.render` always agrees",
        )


@bypass_param_store()
@fork_seeded_rng(0)
def check_backward_pass(model: Model, guide: Guide, batch: Batch) -> None:
    """Raise any error of a guided step now, since `train` takes the first only after `guide_delay`."""
    with torch.enable_grad(), pyro.validation_enabled(False):
        loss = Trace_ELBO().differentiable_loss(model, guide, batch)
        parameters = [x for program in (model, guide) for x in program.parameters() if x.requires_grad]
        if torch.is_tensor(loss) and loss.requires_grad:
            torch.autograd.grad(loss, parameters, allow_unused=True)


def _is_same_occupancy(marched: Tensor, declared: Tensor, exactly: bool) -> bool:
    """Unless `exactly`, a projection may sharpen or soften the occupancy, if the same cells are solid."""
    if (is_close := torch.allclose(marched, declared, atol=1e-3)) or exactly:
        return is_close
    mismatched = (marched > OCCUPANCY_THRESHOLD) != (declared > OCCUPANCY_THRESHOLD)
    correlation = torch.corrcoef(torch.stack([marched.flatten(), declared.flatten()]))[0, 1]
    return bool(mismatched.float().mean() <= MAX_MISMATCHED_CELLS and not correlation < MIN_CORRELATION)


def _find_sites_outside_plate(trace: Trace, object_count: int) -> list[str]:
    return [
        name
        for name, site in get_random_sites(trace).items()
        if [(frame.name, frame.dim) for frame in site["cond_indep_stack"]] != [("objects", -1)]
        or site["fn"].batch_shape != (object_count,)
    ]


class _EventShapeCheck(poutine.messenger.Messenger):
    def __init__(self, model_sites: dict[str, Site], source: str) -> None:
        super().__init__()
        self.model_sites, self.source = model_sites, source

    def _pyro_post_sample(self, msg: Site) -> None:
        if model_site := self.model_sites.get(msg["name"]):
            expected, actual = (tuple(site["fn"].event_shape) for site in (model_site, msg))
            require(
                actual == expected,
                f"{self.source}: the model and guide do not match: "
                f"{msg['name']} has event shape {expected} in the model, and {actual} in the guide",
            )
