"""Bounds on the log-likelihood of whole observations, for each object."""

import torch
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.inference.draws import infer_in_chunks, inference_context
from u3d_pyro.inference.objectives import compute_loss_terms, log_mean_exp
from u3d_pyro.programs.sites import Program
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch
from u3d_pyro.utils import require


@torch.no_grad()
def bounds(
    run: Run, batch: Batch, particles: int = 1000, guide: Program | None = None
) -> dict[str, Float[Tensor, " objects"]]:
    """Estimate each object's ELBO and IWAE bound, from the same particles.

    Args:
        run: The run.
        batch: The objects, with `observed` set.
        particles: Samples from the guide. They are taken in chunks, so memory does not grow with them.
        guide: A guide in place of the run's, such as one from `refine`.

    Returns:
        In nats: `neg_elbo`, its terms `kl_<site>` and `nll_<site>`, and with two or more particles `neg_iwae`.
    """
    require(particles >= 1, f"particles must be at least 1, not {particles}")
    with inference_context(run):
        all_draws = infer_in_chunks(run, batch, particles, guide)
        chunks = [compute_loss_terms(draws.model_trace, draws.guide_trace) for draws in all_draws]
    terms = {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
    log_weights = -torch.stack(list(terms.values())).sum(0)
    iwae = {"neg_iwae": -log_mean_exp(log_weights)} if particles > 1 else {}
    return {"neg_elbo": -log_weights.mean(0)} | iwae | {name: term.mean(0) for name, term in terms.items()}
