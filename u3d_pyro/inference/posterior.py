"""Shapes and views sampled from a trained run."""

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from pyro import poutine
from torch import Tensor

from u3d_pyro.data.frame_fitting import require_in_cube
from u3d_pyro.inference import refinement
from u3d_pyro.inference.centring import centre_cameras
from u3d_pyro.inference.draws import Draws, get_chunk_size, infer, infer_in_chunks, inference_context, sample_sensor
from u3d_pyro.inference.level_rejection import resample_contradicting_levels
from u3d_pyro.inference.photos import align_canvases, describe_misfit, estimate_camera, sample_poses
from u3d_pyro.likelihoods.prediction import average_views
from u3d_pyro.model import Model
from u3d_pyro.nn.level_field import sample_levels
from u3d_pyro.programs.sites import Program, Site
from u3d_pyro.renderers.march import Rendering
from u3d_pyro.representations.base import LevelSets
from u3d_pyro.representations.detail import ViewDetail
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.representations.voxels import OccupancyGrid
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Batch, Camera, Photo, Views
from u3d_pyro.utils import console, fork_seeded_rng, require, subsample_evenly

MAX_SAMPLE_COUNT = 1024
MAX_DETAIL_VIEW_COUNT, DETAIL_SAMPLE_COUNT = 12, 8
MAX_FRACTION_OUTSIDE_CUBE = 1 / 3  # of the pixels; large, because the pose may be rough


def reconstruct(
    run: Run, views: Views, samples: int = 8, seed: int = 0, source: object = "the views", *, refine: int = 0
) -> Shapes:
    """Sample shapes of one object, given its views.

    Args:
        run: The run.
        views: The object's `[views]`. For a `Photo`, each sample has a camera of its own, unless it is refined.
        samples: The number of shapes.
        seed: The random seed.
        source: How an error names the views.
        refine: Steps of SVI that first fit the latents to the views.

    Returns:
        The samples, on the CPU.
    """
    require(len(views.cameras.shape) == 1, f"reconstruct takes the [views] of one object, not {views.cameras.shape}")
    require(
        run.domain.posed or refine or len(views.mask) == 1,
        f"{source}: this run infers the pose from one view, and only refining can use {len(views.mask)}",
    )
    photo, views = views, estimate_camera(run, views, source)
    batch = create_batch(run, views, source)
    advice = "It must be posed, or one image framed, as the training objects were"
    require_in_cube(views, source, MAX_FRACTION_OUTSIDE_CUBE, advice)
    with fork_seeded_rng(seed):
        guide = None
        if refine:
            run.require_images("refining on views")
            if run.model.level_step and batch.context:
                guide = refinement.recentre_prior(run, batch, refine)
            else:
                batch = replace(batch, observed=batch.context or batch.observed)
                guide = refinement.refine(run, batch, refine)
        shapes = sample_shapes(run, batch, samples, guide)
        if isinstance(photo, Photo) and not refine:
            shapes = _add_pose_uncertainty(run, shapes, batch, photo, source)
    if isinstance(photo, Photo) and (cause := describe_misfit(run, shapes.canvases[0], views)):
        console.print(f"{source}: is unlike the training data, so distrust its shape: {cause}")
    takes_colours = run.domain.smooth and not run.domain.one_object
    return _add_detail(run, shapes, batch.context[0]) if takes_colours and batch.context else shapes


@torch.no_grad()
def _add_pose_uncertainty(run: Run, modal: Shapes, batch: Batch, photo: Photo, source: object) -> Shapes:
    """Replace the samples of `modal`, which share one camera, by ones that have a camera each, in the same frame."""
    if not (isinstance(modal, LevelSets) and isinstance(run.model.representation, OccupancyGrid)):
        return modal
    samples = len(modal.canvases)
    poses, canvases = sample_poses(run, photo, samples, source), []
    for chunk in torch.arange(samples).split(get_chunk_size(run, 1)):
        images = {name: image.expand(len(chunk), *image.shape) for name, image in photo.images.items()}
        with inference_context(run):
            draws = infer(run, run.admit(Batch(Views(poses.cameras[chunk, None], **images)), source))
        canvases.append(draws.canvas[0])
    aligned = align_canvases(torch.cat(canvases), poses)
    levels = resample_contradicting_levels(run, batch, aligned, modal.levels.to(run.device))
    return replace(convert_canvases(run, aligned, levels), modal=modal.uncut)  # type: ignore[call-arg]


def _add_detail(run: Run, shapes: Shapes, views: Views) -> Shapes:
    """Attach what the colours of some of the input `views` differ by from their prediction."""
    if views.colour is None:
        return shapes
    views = views[subsample_evenly(np.arange(len(views.mask)), MAX_DETAIL_VIEW_COUNT)].map(Tensor.cpu)
    predicted = expected_views(run, Shapes(shapes.canvases[:DETAIL_SAMPLE_COUNT]), views.cameras, exact_cameras=True)
    is_shared = (views.pixels("mask") >= FOREGROUND_THRESHOLD) & (predicted.mask > 0)
    residuals = (views.images["colour"] - predicted.images["colour"]) * is_shared[..., None]
    return replace(shapes, detail=ViewDetail(views.cameras, residuals.movedim(-1, 1)))


@torch.no_grad()
def canvas_by_step(run: Run, context: Views | str | None, seed: int = 0) -> Float[Tensor, "steps ..."]:
    """Take one sample, and develop its canvas after each write.

    Args:
        run: The run.
        context: One object's `[views]`, a label, or None.
        seed: The random seed.

    Returns:
        The T canvases, on the CPU.
    """
    with fork_seeded_rng(seed), inference_context(run):
        batch, model = create_batch(run, context), run.model
        guide_trace = poutine.trace(run.guide).get_trace(batch) if batch.observed else poutine.Trace()
        nodes: dict[str, Site] = (
            poutine.trace(poutine.replay(model, guide_trace)).get_trace(batch, every_step=True).nodes
        )
        names = [f"canvas_{t}" for t in model.core.steps] or ["canvas"]
        return _sample_if_required(model, torch.cat([nodes[name]["value"] for name in names])).cpu()


@torch.no_grad()
def expected_views(run: Run, shapes: Shapes, cameras: Camera, seed: int = 0, *, exact_cameras: bool = False) -> Views:
    """Predict new views: the mean of the model's `sensor`, averaged over the samples.

    Args:
        run: A run that learned from images.
        shapes: Samples from that run.
        cameras: `[views]` cameras.
        seed: The random seed of the sensor's latents, if it has any.
        exact_cameras: Never shift the cameras. By default, a run whose training photos were each cropped around the
            object centres its views in the same way.

    Returns:
        The `[views]` with the cameras that were used, on the CPU.
    """
    run.require_images("rendering new views")
    model, canvases = run.model, shapes.canvases.to(run.device)
    cameras = cameras.map(lambda tensor: tensor.to(canvases))
    with fork_seeded_rng(seed), inference_context(run):
        cameras = cameras if exact_cameras else centre_cameras(run, canvases, cameras)
        likelihood, projected = sample_sensor(model, len(canvases)), model.projection(canvases, cameras)
        views = average_views(likelihood, model.likelihood.kinds, projected, cameras)
        if shapes.detail and isinstance(projected, Rendering):
            detail = shapes.detail.to(run.device).render(projected)
            views = replace(views, colour=(views.images["colour"] + detail).clamp(0, 1))
        return views.map(Tensor.cpu)


@torch.no_grad()
def sample_shapes(run: Run, batch: Batch, samples: int, guide: Program | None = None) -> Shapes:
    """Shapes of the one object in a batch."""
    return convert_canvases(run, *sample_canvases(run, batch, samples, guide))


@torch.no_grad()
def convert_canvases(
    run: Run, canvases: Float[Tensor, "samples ..."], levels: Float[Tensor, "samples x y z"] | None
) -> Shapes:
    """The `Shapes` of one object's canvases, cut at any `levels`."""
    representation = run.model.representation
    with inference_context(run):
        return representation.to_shapes(canvases) if levels is None else representation.to_level_sets(canvases, levels)


@torch.no_grad()
def sample_canvases(
    run: Run, batch: Batch, samples: int, guide: Program | None = None
) -> tuple[Float[Tensor, "samples ..."], Float[Tensor, "samples x y z"] | None]:
    """Canvases of the one object in a batch, and their level fields if the model has that site or voxel noise."""
    require_sample_count(samples)
    with inference_context(run):
        chunks = [extract_canvases(run, batch, draws) for draws in infer_in_chunks(run, batch, samples, guide)]
    canvases, levels = torch.cat([chunk[0] for chunk in chunks]), [x for _, x in chunks if x is not None]
    if not levels and run.config.has_independent_voxels:
        levels = [sample_levels(samples, run.resolution).to(canvases)]
    return canvases, torch.cat(levels) if levels else None


def extract_canvases(
    run: Run, batch: Batch, draws: Draws
) -> tuple[Float[Tensor, "samples ..."], Float[Tensor, "samples x y z"] | None]:
    """The canvases of the one object in `draws`, and any level fields, resampled if they contradict the context."""
    canvases = _sample_if_required(run.model, draws.canvas[:, 0])
    if draws.level is None:
        return canvases, None
    return canvases, resample_contradicting_levels(run, batch, canvases, draws.level[:, 0])


def require_sample_count(samples: int) -> None:
    require(1 <= samples <= MAX_SAMPLE_COUNT, f"samples must be 1 to {MAX_SAMPLE_COUNT}, not {samples}")


def _sample_if_required(model: Model, canvases: Float[Tensor, "samples ..."]) -> Float[Tensor, "samples ..."]:
    if not model.representation.requires_sampling:
        return canvases
    return sample_sensor(model, len(canvases))(model.projection(canvases), None, 0).sample()[..., None]


def create_batch(run: Run, context: Views | str | None, source: object = "the views") -> Batch:
    """The validated batch of one object, given its `[views]`, a label or nothing."""
    if isinstance(context, str):
        return run.admit(Batch(run.domain.encode_labels([context], run.name)), source)
    require(
        context or run.has_unconditional_prior,
        f"{run.name}: was never trained without context, so it cannot sample unconditionally",
    )
    return run.admit(run.create_inference_batch(estimate_camera(run, context)[None]) if context else Batch(), source)
