"""Score a run on a split of a dataset."""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.samplers.volumes import load_volume_batch
from u3d_pyro.evaluation.baselines import compute_mean_shape, compute_visual_hull, find_nearest_training_objects
from u3d_pyro.evaluation.calibration import score_solids, summarise_spread_ratio
from u3d_pyro.evaluation.context_views import ContextChoice, select_context_views
from u3d_pyro.evaluation.metrics import MIN_DRAW_COUNT, compute_mean_and_error
from u3d_pyro.evaluation.novel_views import score_novel_views
from u3d_pyro.evaluation.object_loop import score_objects
from u3d_pyro.evaluation.scores import compute_shape_scores, compute_view_scores, compute_volume_scores
from u3d_pyro.evaluation.selection import OVERLAP_KEYS, select_objects
from u3d_pyro.evaluation.solid_scores import compute_best_sphere_ious, compute_rotation_error, compute_solid_iou
from u3d_pyro.evaluation.surface_scores import compute_surface_scores
from u3d_pyro.inference.bounds import bounds
from u3d_pyro.inference.centring import centre_cameras
from u3d_pyro.inference.draws import inference_context
from u3d_pyro.inference.posterior import sample_shapes
from u3d_pyro.representations.meshes import MeshShapes
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch, Views
from u3d_pyro.utils import (
    Displayable,
    PathLike,
    create_generator,
    escape_file_name,
    require,
    stage_output,
)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Displayable):
    """The per-object scores that `evaluate` returns.

    Attributes:
        names: The names of the scored objects.
        scores: Each score's values, `[objects]`, in the order of `names`. NaN where a score is undefined.
        repeats: The number of objects skipped as duplicates of an object in an earlier split.
        views: The number of input views per object.
        overlap: The other counts of objects that `evaluate` lists.
        contexts: The indices of each object's input views.
    """

    names: list[str]
    scores: dict[str, Float[Tensor, " objects"]]
    repeats: int
    views: int
    overlap: dict[str, int] = field(default_factory=dict)
    contexts: Int[np.ndarray, "objects views"] | None = None

    def __repr__(self) -> str:
        return f"<Evaluation of {len(self.names)} objects, with {len(self.scores)} scores each>"

    def summary(self) -> dict[str, float | None]:
        """Aggregate the scores over objects.

        Returns:
            The counts `objects`, `repeats_left_out` and `overlap`, each score's mean, and its standard error as
            `<score>_se`. A value is None if too few objects have that score.
        """
        summary: dict[str, float | None] = {"objects": len(self.names), "repeats_left_out": self.repeats}
        summary |= self.overlap
        for name, values in self.scores.items():
            summary |= compute_mean_and_error(name, values)
        if "rotation_error" in self.scores:
            summary["median_rotation_error"] = self.scores["rotation_error"].quantile(0.5).item()
        return summary | (summarise_spread_ratio(self.scores) if "energy_score" in self.scores else {})


@torch.no_grad()
def evaluate(
    run: Run,
    data: PathLike,
    split: str = "test",
    *,
    views: int | None = None,
    labelled: bool = False,
    samples: int = MIN_DRAW_COUNT,
    particles: int = 16,
    objects: int | None = None,
    context: ContextChoice | None = None,
    all_views: bool = False,
    save_views: PathLike | None = None,
    seed: int = 0,
    workers: int | None = 1,
) -> Evaluation:
    """Score each object's held-out views or, for a run trained on volumes, its volume.

    Where the dataset has ground-truth shapes, the inferred shapes and the baselines are scored against them too.

    Scores on the next three views, or for the preset `object` on all. A run on volumes has only the bounds:

    - `neg_elbo`, its terms `kl_z_t` and `nll_x_*`, and `neg_iwae`, in nats per object. Only these show the guide those
      views.
    - `log_score`, `foreground_log_score`: the log of the samples' mean likelihood of a view, or of its foreground.
    - `mask_iou`, `psnr`, `foreground_psnr`, `white_psnr`, `foreground_depth_error`: of the samples' mean rendering,
      pooled over views. `psnr` takes the background as black.
    - `view_psnr`, `ssim`: means over views, composited on white. SSIM is scikit-image's.

    Scores against true volumes:

    - `iou` and `f_score` of `occupancy > 0.5`, the latter of surface cells within one cell of each other.
    - The same with the prefix `mean_shape_` (the mean training volume at its best threshold), `retrieval_` (the
      training object with the nearest 16 × 16 image) and `visual_hull_`.
    - `chamfer_distance`, `surface_f_score`: of 10,000 points on each surface, the mean distance to the other's nearest
      point, and the F-score at 0.05. The cube's side is 2, and the points' spacing adds about 0.01.
    - `seen_disagreement`, `hidden_disagreement`: how often two samples disagree about a true surface cell in which an
      input ray ends, and about the others.
    - `hidden_brier`, `hidden_solid_brier`: the occupancy's squared error over the cells that no input ray reaches, and
      over the solid ones among them.
    - Those of `score_solids`.

    Scores of meshes against the solids of `make_painted`: `iou`, on 64³ cells that span ±1.5; `sphere_iou`, of the best
    fixed sphere; and `rotation_error` in degrees, with no allowance for symmetry.

    The summary also counts objects: `repeats_left_out`, duplicates of an earlier split; `trained_left_out`, training
    objects and new views of them; `trained_scored`; `new_views_scored`, held-out views of training objects;
    `overlap_unknown`, 1 if the run's record is incomplete, as in format 5 until it is resumed; `out_of_range`, skipped
    for a camera unlike those of training; and `without_held_out_views`, which have no view beyond the input.

    Args:
        run: The trained run.
        data: A dataset file.
        split: "train", "val" or "test". Duplicates of objects in an earlier split are skipped, and so are the run's
            training objects, except in "train".
        views: How many of each object's first views are the input. The default is the config's `scoring_views`.
        labelled: Condition a run trained on volumes on each object's class label. It excludes `views`.
        samples: Shapes sampled per object. The energy score needs at least 2, and the coverages at least 19.
        particles: Guide samples per object for the ELBO and the IWAE bound.
        objects: The maximum number of objects, evenly spaced over the split. The default is all.
        context: The indices of the input views, in place of `views`; or a file with a row for each object, of its
            category, its name and those indices.
        all_views: Compute `view_psnr` and `ssim` on all other views, and not only on the next three.
        save_views: A new directory for those views as PNG files, in `<object>/predicted` and `<object>/true`.
        seed: The random seed. The global random state is left unchanged.
        workers: The processes that score objects on a CPU; None for one per thread of torch, up to 8. Each has a copy
            of the run, and none of the caller's Pyro handlers.

    Returns:
        Every object's scores.

    Raises:
        InputError: If the run cannot take the requested context, or the data does not match the run.
    """
    on_images = run.observes_images
    require(not (labelled and on_images), f"{run.name}: was trained on images, and takes no label")
    require(context is None or views is None, "give the input views by their number as views, or as context")
    if context is not None or all_views or save_views:
        run.require_images("choosing or saving views")
    views = run.config.scoring_views if views is None else views
    require(views >= on_images, f"views must be at least {on_images:d}, not {views}")
    require(
        not (labelled and views), f"the context is a label or views, not both: labelled is set and views is {views}"
    )
    dataset = Dataset(data)
    run.domain.require_poses(dataset.posed, data)
    if views:
        dataset.require_views()
    indices, counts = select_objects(run, dataset, split, objects)
    first_views = np.tile(np.arange(views), (len(indices), 1))
    contexts = first_views if context is None else select_context_views(dataset, indices, context)
    views = contexts.shape[1]
    require(views == 1 or run.domain.posed, f"{run.name}: infers poses from one view, so views must be 1, not {views}")
    contexts_by_index = dict(zip(indices.tolist(), contexts, strict=True))

    def score_object(index: int) -> dict[str, Tensor]:
        if not on_images:
            return _score_volume(run, dataset, index, views, labelled, samples, particles)
        directory = views_directory and views_directory / escape_file_name(dataset.names[index])
        return _score_views(run, dataset, index, contexts_by_index[index], samples, particles, all_views, directory)

    with stage_output(save_views) if save_views else nullcontext() as views_directory:
        rows = score_objects(run, score_object, indices, seed, workers)
        if views_directory:
            views_directory.mkdir(exist_ok=True)
    is_scored, scores = np.isin(indices, list(rows)), defaultdict(list)
    indices, contexts = indices[is_scored], contexts[is_scored]
    for row in rows.values():
        for name, value in row.items():
            scores[name].append(value.item())
    if "iou" in scores and dataset.has_solids:
        scores["sphere_iou"] = compute_best_sphere_ious(list(map(dataset.solid, indices))).tolist()
    elif "iou" in scores and split != "train" and "train" in dataset.splits:
        mean_shape = compute_mean_shape(dataset)
        nearest = find_nearest_training_objects(dataset, indices, contexts, run.domain.modalities.kinds)
        for target, retrieved in map(dataset.volumes, zip(indices, nearest, strict=True)):
            for prefix, predicted in (("mean_shape_", mean_shape), ("retrieval_", retrieved)):
                for name, value in compute_shape_scores(predicted, target, prefix).items():
                    scores[name].append(value.item())
    columns = {name: torch.tensor(values) for name, values in scores.items()}
    overlap = {key: counts[key] for key in OVERLAP_KEYS}
    overlap["out_of_range"] = int((~is_scored).sum())
    overlap["without_held_out_views"] = int(columns["view_psnr"].isnan().sum()) if on_images else 0
    return Evaluation(list(dataset.names[indices]), columns, counts["repeats_left_out"], views, overlap, contexts)


def _score_views(
    run: Run,
    dataset: Dataset,
    index: int,
    context_indices: Int[np.ndarray, " views"],
    sample_count: int,
    particle_count: int,
    all_views: bool,
    views_directory: Path | None,
) -> dict[str, Tensor]:
    view_count, source = dataset.view_counts[index], f"{dataset.path}, object {dataset.names[index]}"
    # A single-object run ignores its input and has only views to average over, so all of them are scored.
    others = np.setdiff1d(np.arange(view_count), [] if run.config.single_object else context_indices)
    held_out_count = view_count if run.config.single_object else 3
    held_out = np.append(others, np.arange(held_out_count) + view_count)[:held_out_count]  # The rest is padding.
    context, observed = (dataset.views(np.array([index]), part[None]) for part in (context_indices, held_out))
    prepared = run.admit(Batch(context, observed), source)
    assert prepared.observed
    assert prepared.context
    input_batch = run.create_inference_batch(prepared.context)
    shapes = sample_shapes(run, input_batch, sample_count)
    scores = bounds(run, prepared, particle_count) if run.domain.posed else {}
    with inference_context(run):
        cameras = centre_cameras(run, shapes.canvases.to(run.device), prepared.observed[0].cameras)
        scores |= compute_view_scores(run.model, shapes, replace(prepared.observed[0], cameras=cameras))
    if not len(others):
        scores = dict.fromkeys([*scores, "view_psnr", "ssim"], torch.tensor(np.nan))
    else:
        scored = others if all_views else others[:held_out_count]
        views = run.domain.admit(dataset.views(np.array([index]), scored[None]), source)[0]
        scores |= score_novel_views(run, shapes, views, scored, views_directory)
    if not run.domain.posed:
        scores = bounds(run, input_batch, particle_count) | scores
    if dataset.has_solids and isinstance(shapes, MeshShapes):
        solid = dataset.solid(index)
        scores["iou"] = compute_solid_iou(shapes.best, solid)
        if run.domain.painted:
            scores["rotation_error"] = compute_rotation_error(shapes.best, solid)
    if dataset.resolution and run.has_shapes:
        scores |= _score_reconstruction(shapes, dataset.volumes([index])[0], context)
    return scores


def _score_volume(
    run: Run, dataset: Dataset, index: int, view_count: int, labelled: bool, sample_count: int, particle_count: int
) -> dict[str, Tensor]:
    batch = load_volume_batch(dataset, np.array([index]), view_count)
    source = f"{dataset.path}, object {dataset.names[index]}"
    if labelled:
        batch = replace(batch, context=run.domain.encode_labels([dataset.labels[index]], source))
    prepared = run.admit(batch, source)
    scores = bounds(run, prepared, particle_count)
    if isinstance(batch.context, Views):
        shapes = sample_shapes(run, Batch(context=prepared.context), sample_count)
        scores |= _score_reconstruction(shapes, dataset.volumes([index])[0], batch.context)
    return scores


def _score_reconstruction(shapes: Shapes, target: Bool[Tensor, "x y z"], input_views: Views) -> dict[str, Tensor]:
    """Score the sampled shapes, and the input views' visual hull, against the ground-truth volume."""
    shapes = shapes.resample(len(target))
    scores = compute_volume_scores(shapes, target, input_views.cameras[0]) | compute_surface_scores(shapes.best, target)
    if (sample_count := len(shapes.canvases)) > 1:
        row = score_solids(shapes.samples, target, create_generator(int(torch.randint(2**31, ()))))
        names = [name for name in row if sample_count >= MIN_DRAW_COUNT or not name.endswith("_coverage")]
        scores |= {name: torch.tensor(row[name]) for name in names}
    return scores | compute_shape_scores(compute_visual_hull(input_views, len(target))[0], target, "visual_hull_")
