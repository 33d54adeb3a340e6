"""A Gibbs chain between shapes and their views, which samples shapes with no context.

Most training steps have a context, so p(shape | view) is learned far better than p(shape). If that conditional were
exact, a chain that alternates it with rendering would converge to the distribution of the training shapes.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.data.domain import Domain, measure_extents
from u3d_pyro.inference.draws import get_chunk_size, infer, inference_context, sample_sensor
from u3d_pyro.likelihoods.prediction import compute_mean
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch, Camera, Views
from u3d_pyro.utils import require

MAX_ATTEMPT_COUNT = 4


def supports_chain(run: Run) -> bool:
    """Whether the run was trained to infer a definite solid from one posed view."""
    return bool(run.model.level_step and run.domain.posed and any(run.config.context_views[1:2]))


@torch.no_grad()
def sample_by_chain(run: Run, sample_count: int, round_count: int) -> Shapes:
    """Sample the prior; then `round_count` times, render each solid from a random camera and sample given that view."""
    require(supports_chain(run), f"{run.name}: rounds must be 0, since it does not infer solids from one posed view")
    canvases, levels = [], []
    for chunk in torch.arange(sample_count).split(get_chunk_size(run, 1)):
        views = None
        for _ in range(round_count + 1):
            canvas, level, views = _sample_plausible_solids(run, views, len(chunk), MAX_ATTEMPT_COUNT)
        canvases.append(canvas)
        levels.append(level)
    return run.model.representation.to_level_sets(torch.cat(canvases), torch.cat(levels))


def _sample_plausible_solids(
    run: Run, context: Views | None, count: int, attempt_count: int
) -> tuple[Float[Tensor, "count ..."], Float[Tensor, "count x y z"], Views]:
    """Return canvases, their levels and a view of each.

    A solid that looks smaller than any training object is sampled again, since the chain would never leave it.
    """
    with inference_context(run):
        draws = infer(run, Batch(context), 1 if context else count)
        assert draws.level is not None
        canvas, level = draws.canvas.flatten(0, 1).clone(), draws.level.flatten(0, 1).clone()
        views = _render_random_views(run, canvas, level)
    rejected = (measure_extents(views.mask[:, 0], run.domain.size) < run.domain.extents[0]).nonzero()[:, 0]
    if len(rejected) and attempt_count > 1:
        retried = _sample_plausible_solids(run, context and context[rejected], len(rejected), attempt_count - 1)
        canvas[rejected], level[rejected], retried_views = retried
        rows = torch.arange(count, device=rejected.device)
        rows[rejected] = count + rows[: len(rejected)]
        views = Views.join([views, retried_views])[rows]
    return canvas, level, views


def _render_random_views(
    run: Run, canvases: Float[Tensor, "samples ..."], levels: Float[Tensor, "samples x y z"]
) -> Views:
    """Return one noise-free view of each solid, `[samples, 1]`."""
    cameras = _sample_cameras(run.domain, len(canvases)).map(lambda tensor: tensor.to(canvases))
    likelihood, projected = sample_sensor(run.model, len(canvases)), run.model.project_solid(canvases, levels, cameras)
    images: dict[str, Tensor] = {}
    for kind in run.model.likelihood.kinds:
        images[kind] = compute_mean(likelihood(kind, projected, images, None))
    return Views(cameras, **images)


def _sample_cameras(domain: Domain, count: int) -> Camera:
    """Return `[count, 1]` cameras within the range of the training cameras."""
    azimuth = torch.tensor(domain.azimuths)[torch.randint(len(domain.azimuths), (count, 1))]
    elevation = torch.empty(count, 1).uniform_(*domain.elevations)
    return Camera.orbit(azimuth, elevation, domain.size, domain.distance, domain.field_of_view)
