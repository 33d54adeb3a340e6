"""Posterior predictive draws of one object's held-out views."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from pyro import poutine
from torch import Tensor

from u3d_pyro.evaluation.image_statistics import DEFAULT_STATISTICS, Statistics, compute_statistics
from u3d_pyro.evaluation.metrics import MIN_DRAW_COUNT
from u3d_pyro.evaluation.predictive_statistics import compute_p_value, is_covered
from u3d_pyro.evaluation.replicates import render_replicates
from u3d_pyro.inference.draws import Draws, infer_in_chunks, inference_context
from u3d_pyro.inference.objectives import compute_loss_terms
from u3d_pyro.inference.posterior import convert_canvases, extract_canvases
from u3d_pyro.interfaces import Sensor
from u3d_pyro.likelihoods.scoring import compute_log_likelihood
from u3d_pyro.nn.camera_noise import CAMERA_SITE
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Batch, Camera, Views
from u3d_pyro.utils import fork_seeded_rng

INPUT_VIEW_COUNT = 3
MAX_CHUNK_RAYS = 2**19  # Bounds the memory of the rendered images, for any number of views.


def prepare_views(run: Run, views: Views, source: str) -> Views:
    """Validate one object's `[views]` against the run, and convert them to its modalities and device."""
    prepared = run.admit(Batch(views[None]), source).context
    assert prepared
    return prepared[0]


def get_encoded_view_count(run: Run) -> int:
    """Return how many input views the run uses. A guide that infers the pose encodes only the first."""
    return INPUT_VIEW_COUNT if run.domain.posed else 1


def build_input_batch(run: Run, views: Views, view_count: int) -> Batch:
    """Give the first `view_count` views to the run as `reconstruct` does, or all three with two of them observed."""
    if view_count == INPUT_VIEW_COUNT and run.domain.posed and run.model.core.latents:
        return Batch(views[None, :1], views[None, 1:view_count])
    return run.create_inference_batch(views[None, : min(view_count, get_encoded_view_count(run))])


@dataclass(frozen=True, eq=False)
class PredictiveSamples:
    latents: dict[str, Float[Tensor, "draws *event"]]
    loss_terms: dict[str, Float[Tensor, " draws"]]
    statistics: dict[str, Float[Tensor, "draws views"]]
    mask_probability: Float[Tensor, "views height width"]
    images: dict[str, Float[Tensor, "kept_draws views height width"]]


class HeldOutAccumulator:
    """Scores held-out views under the likelihood, by chunks of draws. It owns their pixels, so no `Batch` has them."""

    def __init__(self, held_out: Views, kinds: tuple[str, ...]) -> None:
        self.held_out, self.kinds = held_out, kinds
        # Both are indexed by view, and end in a list of chunks. The replicates are of foreground pixels.
        self.log_likelihoods: list[list[Tensor]] = [[] for _ in held_out.mask]
        self.replicates: list[dict[str, list[Tensor]]] = [defaultdict(list) for _ in held_out.mask]

    def update(self, likelihood: Sensor, projected: Any, view_slice: slice) -> None:
        """Add a chunk of draws, projected to the views in `view_slice`."""
        views, chunks_by_view = self.held_out[None, view_slice], self.log_likelihoods[view_slice]
        draw_count = sum(map(len, chunks_by_view[0]))
        if draw_count < MIN_DRAW_COUNT:  # These draws give exact p-values, and coverage averages over many pixels.
            with fork_seeded_rng(view_slice.start, draw_count):  # Held-out pixels must not affect later draws.
                self._sample_replicates(likelihood, projected, view_slice)
        log_likelihood = compute_log_likelihood(likelihood, self.kinds, projected, views)
        for chunks, values in zip(chunks_by_view, log_likelihood[:, 0].T, strict=True):
            chunks.append(values)

    def get_log_likelihood(self) -> Float[Tensor, "draws views"]:
        return torch.stack([torch.cat(chunks) for chunks in self.log_likelihoods], -1)

    def compute_coverage(self, kind: str) -> Float[Tensor, ""]:
        """Return the fraction of foreground pixels that lie in their predictive intervals."""
        replicates = torch.cat([torch.cat(view[kind]) for view in self.replicates], 1)
        observed = self.held_out.pixels(kind)[_get_foreground(self.held_out, kind)]
        return is_covered(compute_p_value(replicates, observed)).float().mean()

    def _sample_replicates(self, likelihood: Sensor, projected: Any, view_slice: slice) -> None:
        views = self.held_out[view_slice]
        images = {kind: views.pixels(kind) for kind in self.kinds}
        for kind in self.kinds[1:]:
            samples = likelihood(kind, projected, images, None).sample()[:, 0].unbind(1)
            for view, sample, mask in zip(
                self.replicates[view_slice], samples, _get_foreground(views, kind), strict=True
            ):
                view[kind].append(sample[:, mask])


def _get_foreground(views: Views, kind: str) -> Bool[Tensor, "views height width"]:
    return views.pixels("depth") != 0 if kind == "depth" else views.pixels("mask") >= FOREGROUND_THRESHOLD


@torch.no_grad()
def sample_predictive(
    run: Run,
    batch: Batch,
    cameras: Camera,
    draw_count: int,
    accumulator: HeldOutAccumulator | None = None,
    known: Bool[Tensor, "views height width"] | None = None,
    statistics: Statistics = DEFAULT_STATISTICS,
    has_depth: bool = True,
    kept_count: int = 0,
) -> PredictiveSamples:
    """Sample shapes of a batch's single object, and compute the statistics of their images from `[views]` cameras.

    The images have only `known` pixels, and depth only if `has_depth`. Those of `kept_count` draws are returned.
    """
    latents, loss_terms, values, images = [], [], [], []
    foreground_count = torch.zeros(*cameras.shape, *cameras.size)
    with inference_context(run):
        # A chunk ends after the draws that the accumulator samples pixels of, which is costly.
        counts = min(draw_count, MIN_DRAW_COUNT), draw_count - MIN_DRAW_COUNT
        for chunk in (chunk for count in counts for chunk in infer_in_chunks(run, batch, count)):
            shapes = _extract_solids(run, batch, chunk)
            likelihood, slice_values, slice_images = poutine.replay(run.model.sensor, chunk.model_trace)(), [], []
            for view_slice in _iterate_view_slices(cameras, len(chunk.canvas)):
                slice_known = None if known is None else known[view_slice]
                slice_cameras = _sample_true_cameras(run, cameras[view_slice], len(chunk.canvas))
                replicates = render_replicates(run.model, shapes, slice_cameras, slice_known)
                replicates = replicates if has_depth else replace(replicates, depth=None)
                foreground_count[view_slice] += replicates.mask.sum(0)
                slice_images.append({kind: image[:kept_count].clone() for kind, image in replicates.images.items()})
                slice_values.append(compute_statistics(statistics, replicates))
                if accumulator:
                    object_cameras = slice_cameras[:, None] if run.model.camera_noise else slice_cameras[None]
                    projected = run.model.projection(chunk.canvas, object_cameras)
                    accumulator.update(likelihood, projected, view_slice)
            kept_count = max(kept_count - len(chunk.canvas), 0)
            latents.append({name: z[:, 0] for name, z in chunk.latents.items() if name != CAMERA_SITE})
            terms = compute_loss_terms(chunk.model_trace, chunk.guide_trace)
            loss_terms.append({name: term[:, 0] for name, term in terms.items()})
            values.append(_concatenate(slice_values, 1))
            images.append(_concatenate(slice_images, 1))
    return PredictiveSamples(
        _concatenate(latents),
        _concatenate(loss_terms),
        _concatenate(values),
        foreground_count / draw_count,
        _concatenate(images),
    )


def _extract_solids(run: Run, batch: Batch, draws: Draws) -> Shapes:
    """The shapes of `reconstruct`. Where it can, it skips postprocessing the uncut canvases, which only means need."""
    (canvases, levels), representation = extract_canvases(run, batch, draws), run.model.representation
    if levels is not None and representation.cuts_to_canvas:
        return representation.to_shapes(representation.cut(canvases, levels))
    return convert_canvases(run, canvases, levels)


def _sample_true_cameras(run: Run, cameras: Camera, draw_count: int) -> Camera:
    """The stated `[views]` cameras; or if they are rough, `[draws, views]` with corrections from the prior."""
    noise = run.model.camera_noise
    return noise(cameras, noise.prior(cameras.shape[0]).sample([draw_count])) if noise else cameras


def _iterate_view_slices(cameras: Camera, draw_count: int) -> Iterator[slice]:
    view_count = max(1, MAX_CHUNK_RAYS // (draw_count * cameras.size[0] * cameras.size[1]))
    return (slice(start, start + view_count) for start in range(0, cameras.shape[0], view_count))


def _concatenate(parts: list[dict[str, Tensor]], dim: int = 0) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts], dim) for name in parts[0]}
