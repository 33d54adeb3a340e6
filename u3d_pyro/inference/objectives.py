"""Training objectives: Pyro's ELBOs with their terms recorded, and an importance-weighted bound.

Each works with stock `SVI`, and keeps each site's term of its last negative ELBO in `terms`.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pyro
import torch
from jaxtyping import Float
from pyro import poutine
from pyro.distributions import constraints
from pyro.distributions.util import scale_and_mask
from pyro.infer import Trace_ELBO
from pyro.poutine.messenger import Messenger
from pyro.poutine.trace_struct import Trace
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from u3d_pyro.presets.settings import ObjectiveSettings
from u3d_pyro.programs.cache import ForwardCache
from u3d_pyro.programs.sites import Program, Site, get_latent_sites, get_random_sites
from u3d_pyro.utils import require

Terms = dict[str, Float[Tensor, "*particles objects"]]


def compute_log_probs(trace: Trace) -> Terms:
    """Each site's log-probability. It is unscaled, so that neither subsampling nor a loss weight changes a bound."""
    trace.compute_log_prob()
    sites = get_random_sites(trace)
    return {name: scale_and_mask(site["unscaled_log_prob"], mask=site["mask"]) for name, site in sites.items()}


def compute_loss_terms(model_trace: Trace, guide_trace: Trace) -> Terms:
    """The terms whose sum is the negative log-weight of each particle."""
    log_p, log_q = compute_log_probs(model_trace), compute_log_probs(guide_trace)
    terms = {f"kl_{name}": log_q[name] - log_p.get(name, 0) for name in log_q}
    return terms | {f"nll_{name}": -log_p[name] for name in log_p if name not in log_q}


def log_mean_exp(log_p: Float[Tensor, "particles *rest"]) -> Float[Tensor, "*rest"]:
    return log_p.logsumexp(0) - math.log(len(log_p))


class RecordingELBO(Trace_ELBO):
    """`Trace_ELBO` over one plate of objects, with one `ForwardCache` for each evaluation."""

    terms: Terms

    def __init__(self, particles: int = 1) -> None:
        super().__init__(particles, max_plate_nesting=1, vectorize_particles=True)

    def _get_trace(self, model: Program, guide: Program, args: Any, kwargs: Any) -> tuple[Trace, Trace]:
        with ForwardCache():
            traces = super()._get_trace(model, guide, args, kwargs)
        self.terms = {name: term.detach() for name, term in compute_loss_terms(*traces).items()}
        return traces

    @torch.no_grad()
    def loss(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        return self.differentiable_loss(model, guide, *args, **kwargs).item()

    def loss_and_grads(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        if loss.requires_grad:
            loss.backward()
        return loss.item()

    def differentiable_loss(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> Tensor:
        """Unlike stock Pyro's, it does not copy each site's term to the host, which would stall a GPU."""
        ((model_trace, guide_trace),) = self._get_traces(model, guide, args, kwargs)
        if all(site["fn"].has_rsample for site in get_latent_sites(guide_trace).values()):
            return self._compute_pathwise_loss(model_trace, guide_trace) / self.num_particles
        loss, surrogate = Trace_ELBO._differentiable_loss_particle(self, model_trace, guide_trace)
        return (loss + (surrogate - surrogate.detach())) / self.num_particles

    def _compute_pathwise_loss(self, model_trace: Trace, guide_trace: Trace) -> Tensor:
        log_p, log_q = (_sum_log_probs(get_random_sites(trace).values()) for trace in (model_trace, guide_trace))
        return log_q - log_p


def _sum_log_probs(sites: Iterable[Site]) -> Tensor:
    return sum((site["log_prob_sum"] for site in sites), torch.zeros(()))


class AnalyticELBO(RecordingELBO):
    """The ELBO with each KL term in closed form, where torch has one.

    That is valid only if the guide samples its sites in the model's order, all by `rsample`. Otherwise this is
    `Trace_ELBO`.

    Args:
        particles: Samples of the latents for each object.
    """

    def _compute_pathwise_loss(self, model_trace: Trace, guide_trace: Trace) -> Tensor:
        p, q = get_random_sites(model_trace), get_random_sites(guide_trace)
        analytic_kl = torch.zeros(())
        for name in list(q) if list(q) == list(get_latent_sites(model_trace)) else ():
            with suppress(NotImplementedError):
                divergence = torch.distributions.kl_divergence(q[name]["fn"], p[name]["fn"])
                analytic_kl = analytic_kl + scale_and_mask(divergence, q[name]["scale"], q[name]["mask"]).sum()
                del p[name], q[name]
        return analytic_kl + _sum_log_probs(q.values()) - _sum_log_probs(p.values())


class IWAE(RecordingELBO):
    """The importance-weighted bound of each object (Burda et al. 2016), summed over objects.

    The gradient is doubly reparameterised (Tucker et al. 2019). If a site has no `rsample`, it is the standard
    gradient, with a score-function term whose baseline is the bound of the other particles.

    Unlike Pyro's `RenyiELBO`, it keeps subsampling out of the log-weights. It runs the guide twice in each step, which
    keeps the gradient unbiased for recurrent guides and for weights shared with the model.

    Args:
        particles: Importance samples for each object.
    """

    def __init__(self, particles: int = 4) -> None:
        super().__init__(particles)
        self.max_plate_nesting = 2

    def differentiable_loss(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> Tensor:
        model, guide = (pyro.plate("particles", self.num_particles, dim=-2)(program) for program in (model, guide))
        sampling_trace = poutine.trace(guide).get_trace(*args, **kwargs)
        sites = get_latent_sites(sampling_trace)
        discrete = [name for name, site in sites.items() if not site["fn"].has_rsample]
        # A recurrent guide's density depends on earlier latents both as values and through their reparameterisation.
        # Scoring clones separates the two paths, whichever weights the guide shares with the model.
        for site in sites.values():
            site["value"] = site["value"].clone()
        model_trace, guide_trace = self._get_trace(model, poutine.replay(guide, sampling_trace), args, kwargs)
        scale = _get_common_scale(model_trace, guide_trace)
        log_qs = compute_log_probs(guide_trace)
        log_ps = [site["log_prob"] / scale for site in get_random_sites(model_trace).values()]
        log_p, log_q = (sum(terms, torch.zeros(())) for terms in (log_ps, log_qs.values()))
        bound = log_mean_exp(log_p - log_q)
        if discrete:
            advantage = (bound - _compute_leave_one_out_bounds(log_p - log_q)).detach()
            surrogate = bound.sum() + sum((advantage * log_qs[name]).sum() for name in discrete)
        else:
            surrogate = _compute_dreg_surrogate(log_p, log_q, [site["value"] for site in sites.values()])
        return -scale * (bound.sum().detach() + (surrogate - surrogate.detach()))


def _compute_dreg_surrogate(
    log_p: Float[Tensor, "particles objects"], log_q: Float[Tensor, "particles objects"], latents: list[Tensor]
) -> Float[Tensor, ""]:
    """Its gradient weights log p by w directly, log p - log q by w² through the latents, and log q not at all."""
    weights = (log_p - log_q).detach().softmax(0)
    surrogate = (weights * log_p).sum()
    latents = [z for z in latents if z.requires_grad]
    if latents:
        gradients = torch.autograd.grad((weights * log_q).sum(), latents, retain_graph=True, materialize_grads=True)
        for z, gradient in zip(latents, gradients, strict=True):
            surrogate = surrogate - (gradient * z).sum()
            z.register_hook(weights.view(*weights.shape, *[1] * (z.dim() - 2)).mul)
    return surrogate


def _compute_leave_one_out_bounds(log_w: Float[Tensor, "particles objects"]) -> Float[Tensor, "particles objects"]:
    count = len(log_w)
    if count == 1:
        return torch.zeros_like(log_w)
    diagonal = torch.eye(count, dtype=torch.bool, device=log_w.device)[..., None]
    return log_w[:, None].where(~diagonal, -torch.inf).logsumexp(0) - math.log(count - 1)


def _get_common_scale(*traces: Trace) -> float:
    """Subsampling scales an object's whole bound, and must stay out of its log-weights. Tempering must not."""
    sites = [site for trace in traces for site in get_random_sites(trace).values()]
    invalid = sorted({site["name"] for site in sites if sorted(f.dim for f in site["cond_indep_stack"]) != [-2, -1]})
    require(not invalid, f"IWAE needs every site in one plate of objects at dim -1, unlike {', '.join(invalid)}")
    scales = {site["name"]: float(site["scale"]) for site in sites}
    scale = max((scales[site["name"]] for site in sites if site["is_observed"]), default=sites[0]["scale"])
    is_common = all(site["is_observed"] or site["scale"] == scale for site in sites)
    require(is_common, f"IWAE needs one scale for the latent sites and the largest observed one, not {scales}")
    return scale


class WeightedKL(Messenger):
    """Scales the terms of the latent sites."""

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def _pyro_sample(self, msg: Site) -> None:
        if not msg["is_observed"]:
            msg["scale"] = self.weight * msg["scale"]


class LatentsAtPriorMean(Messenger):
    """Hides the latents from the objective. An unconstrained one takes its prior mean; any other is sampled."""

    def _pyro_sample(self, msg: Site) -> None:
        if not (msg["is_observed"] or site_is_subsample(msg)):
            msg["stop"] = True
            with suppress(NotImplementedError):
                support = msg["fn"].support
                while isinstance(support, constraints.independent):
                    support = support.base_constraint
                if support is constraints.real:
                    msg["value"] = msg["fn"].mean.nan_to_num(0, 0, 0)  # A heavy-tailed prior may have no mean.


def build_objective(config: ObjectiveSettings) -> RecordingELBO:
    objective_class = {"elbo": RecordingELBO, "analytic": AnalyticELBO, "iwae": IWAE}[config.objective]
    return objective_class(config.particles) if config.particles else objective_class()
