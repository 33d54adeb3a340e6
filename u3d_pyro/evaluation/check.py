"""Posterior predictive checks on held-out views, as ArviZ data."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.item import Item
from u3d_pyro.evaluation.baselines import compute_visual_hull
from u3d_pyro.evaluation.check_format import FORMAT_NAME, FORMAT_VERSION, Check, ObjectArrays, stack_objects
from u3d_pyro.evaluation.example_images import render_example_images
from u3d_pyro.evaluation.image_statistics import DEFAULT_STATISTICS, Statistics, compute_statistics, resolve_statistics
from u3d_pyro.evaluation.metrics import MIN_DRAW_COUNT, compute_masked_mean
from u3d_pyro.evaluation.object_loop import score_objects
from u3d_pyro.evaluation.posterior_predictive import (
    INPUT_VIEW_COUNT,
    HeldOutAccumulator,
    build_input_batch,
    get_encoded_view_count,
    prepare_views,
    sample_predictive,
)
from u3d_pyro.evaluation.predictive_statistics import (
    compute_calibration_bins,
    compute_disagreements,
    compute_mask_scores,
    compute_nanstd,
    compute_p_value,
)
from u3d_pyro.evaluation.selection import select_objects
from u3d_pyro.evaluation.site_effects import compute_site_effects
from u3d_pyro.inference.draws import inference_context
from u3d_pyro.inference.objectives import log_mean_exp
from u3d_pyro.renderers.march import march
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Views
from u3d_pyro.utils import PathLike, console, fork_seeded_rng, require, subsample_evenly

MAX_DRAW_COUNT = 4000


@torch.no_grad()
def check(
    run: Run,
    data: PathLike,
    split: str = "test",
    *,
    objects: int = 100,
    draws: int = 39,
    held_out_views: int = 12,
    statistics: Statistics | PathLike | None = None,
    replicates: int = 0,
    seed: int = 0,
    workers: int | None = 1,
) -> xr.DataTree:
    """Sample each object's shape given its first three views, and compare noise-free images of it with the others.

    The first view is the context, and the guide reads the next two. Shapes are also sampled as `reconstruct` does from
    one view, which gives the `prior` groups, and from two, each with a fifth of the draws and at least 19.

    Args:
        run: A run trained on images.
        data: A dataset file. Objects with fewer than four views, and duplicates of an earlier split, are skipped.
        split: "train", "val" or "test". The run's training objects are skipped, except in "train".
        objects: The maximum number of objects, evenly spaced over the split.
        draws: Posterior draws per object, from 19 to 4000.
        held_out_views: The maximum number of each object's other views to score, evenly spaced.
        statistics: More test statistics by name, or a Python file that defines them as `STATISTICS`. Each maps `Views`
            of shape `[images]`, with binary masks and any depth, to one number per image.
        replicates: The number of posterior draws whose images are stored, in the group `replicates`.
        seed: The random seed. The global random state is left unchanged.
        workers: As for `evaluate`.

    Returns:
        A tree of ArviZ groups, which `open_check` lists. `posterior` and `prior` have one variable per latent site.
        A site name that NetCDF forbids, or that is a dimension's, is escaped with underscores (`a/b` as `a_b`, `draw`
        as `draw_`) and kept in the variable's `long_name` attribute.

    Raises:
        InputError: If `draws` or `replicates` is out of range, a statistic is invalid, no object has four views, or
            the data does not match the run.
    """
    run.require_images("check")
    require(
        MIN_DRAW_COUNT <= draws <= MAX_DRAW_COUNT, f"draws must be {MIN_DRAW_COUNT} to {MAX_DRAW_COUNT}, not {draws}"
    )
    require(0 <= replicates <= draws, f"replicates must be 0 to draws, which is {draws}, not {replicates}")
    require(held_out_views >= 1, f"held_out_views must be at least 1, not {held_out_views}")
    all_statistics = resolve_statistics(statistics)
    dataset = Dataset(data)
    dataset.require_views()
    run.domain.require_poses(dataset.posed, data)
    indices, counts = select_objects(run, dataset, split, objects, INPUT_VIEW_COUNT + 1)
    read_item = partial(_read_item, dataset, held_out_views)

    def check_object(index: int) -> ObjectArrays:
        with inference_context(run):  # The samples and the site effects share the encoding of the first view.
            return _check_object(run, read_item(index), draws, all_statistics, replicates)

    arrays = score_objects(run, check_object, indices, seed, workers)
    counts["out_of_range"], indices = len(indices) - len(arrays), np.array(list(arrays))
    groups = stack_objects(list(arrays.values()), dataset.names[indices])
    for name in all_statistics.keys() - DEFAULT_STATISTICS.keys():
        if groups["observed_data"][name].isnull().all():
            console.print(f"The statistic {name} is NaN for every true image, so it is not judged.")
    with fork_seeded_rng(seed):
        groups["pictures"] = render_example_images(run, read_item, indices, groups["scores"]["mask_iou"].to_numpy())
    attrs = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "run": run.name, "data": str(data), "split": split}
    attrs |= {"fingerprint": dataset.fingerprint, "kinds": " ".join(run.model.likelihood.kinds)}
    attrs |= {"colours": run.domain.colours, "views_read": get_encoded_view_count(run)} | counts
    return Check.from_dict({"/": xr.Dataset(attrs=attrs)} | groups)


def _read_item(dataset: Dataset, held_out_count: int, index: int) -> Item:
    item = dataset.item(index)
    assert item.views
    inputs, others = np.split(np.arange(len(item.views.mask)), [INPUT_VIEW_COUNT])
    return replace(item, views=item.views[np.concatenate([inputs, subsample_evenly(others, held_out_count)])])


def _check_object(run: Run, item: Item, draw_count: int, statistics: Statistics, replicate_count: int) -> ObjectArrays:
    assert item.views
    views = prepare_views(run, item.views, item.source)
    held_out = views[INPUT_VIEW_COUNT:]
    observed_views = _binarise_views(item.views[INPUT_VIEW_COUNT:])  # Depth is checked even if the run has none.
    accumulator = HeldOutAccumulator(held_out, run.model.likelihood.kinds)
    *partial_batches, full_batch = (build_input_batch(run, views, count + 1) for count in range(INPUT_VIEW_COUNT))
    reduced_draw_count, has_depth = max(draw_count // 5, MIN_DRAW_COUNT), observed_views.depth is not None
    sample = partial(sample_predictive, run, known=held_out.known, statistics=statistics, has_depth=has_depth)
    predictives = [sample(batch, held_out.cameras, reduced_draw_count) for batch in partial_batches]
    predictives.append(sample(full_batch, held_out.cameras, draw_count, accumulator, kept_count=replicate_count))
    prior, _, posterior = predictives
    arrays: ObjectArrays = {}
    for group, samples in (("prior", prior), ("posterior", posterior)):
        arrays |= {(group, name): (("draw",), z) for name, z in samples.latents.items()}
        arrays |= {(f"{group}_predictive", name): (("draw", "view"), x) for name, x in samples.statistics.items()}
    for name, observed in compute_statistics(statistics, observed_views).items():
        replicates = [samples.statistics[name] for samples in predictives]
        arrays["observed_data", name] = ("view",), observed
        arrays["p_value", name] = ("given", "view"), torch.stack([compute_p_value(x, observed) for x in replicates])
        arrays["spread", name] = ("given", "view"), torch.stack([compute_nanstd(x) for x in replicates])
    for kind, images in posterior.images.items() if replicate_count else ():
        dtype = torch.bool if kind == "mask" else torch.float32
        arrays["replicates", kind] = ("draw", "view", "row", "column"), images.to(dtype)
        arrays["replicates", f"observed_{kind}"] = ("view", "row", "column"), observed_views.images[kind].to(dtype)
    latents = {name: z for name, z in prior.latents.items() if f"kl_{name}" in prior.loss_terms and z.numel()}
    effects = compute_site_effects(run, partial_batches[0], latents, held_out.cameras[:1])
    arrays |= {("site_effects", name): ((), effect) for name, effect in effects.items()}

    log_likelihood = accumulator.get_log_likelihood()
    log_weights = -torch.stack(list(posterior.loss_terms.values())).sum(0)
    arrays["log_likelihood", "image"] = ("draw", "view"), log_likelihood
    arrays["sample_stats", "log_weight"] = ("draw",), log_weights
    arrays |= {("sample_stats", name): (("draw",), term) for name, term in posterior.loss_terms.items()}
    mask = observed_views.mask > 0
    for name, sums in compute_calibration_bins(posterior.mask_probability, mask).items():
        arrays["calibration", name] = ("region", "bin"), sums
    scores = compute_mask_scores(posterior.mask_probability, mask)
    scores |= compute_disagreements(prior.mask_probability, mask, reduced_draw_count)
    scores |= {f"foreground_{kind}_coverage": accumulator.compute_coverage(kind) for kind in accumulator.kinds[1:]}
    scores["log_score"] = log_mean_exp(log_likelihood).mean()
    scores["pareto_k"] = torch.tensor(estimate_pareto_k(log_weights))
    scores["hull_mask_iou"] = _compute_hull_mask_iou(views[: get_encoded_view_count(run)], held_out, run.resolution)
    return arrays | {("scores", name): ((), value) for name, value in scores.items()}


def _binarise_views(views: Views) -> Views:
    """Convert real views to the form of replicates: a binary mask and any depth, both 0 at missing pixels."""
    mask = (views.pixels("mask") >= FOREGROUND_THRESHOLD).float()
    return Views(views.cameras, mask, None if views.depth is None else views.pixels("depth"))


def _compute_hull_mask_iou(input_views: Views, held_out: Views, resolution: int) -> Float[Tensor, ""]:
    """Return the IoU of the held-out masks with projections of the input views' visual hull."""
    hull = compute_visual_hull(input_views[None], resolution)[0, ..., None].float()
    predicted, target = march(hull, held_out.cameras).hit > 0.5, held_out.pixels("mask") >= FOREGROUND_THRESHOLD
    predicted = predicted if held_out.known is None else predicted & held_out.known
    return compute_masked_mean(predicted & target, predicted | target)


def estimate_pareto_k(log_weights: Float[Tensor, " draws"]) -> float:
    """Fit the shape parameter of the importance weights' upper tail, as Pareto-smoothed importance sampling does."""
    draw_count = len(log_weights)
    tail = log_weights.double().cpu().topk(math.ceil(min(draw_count / 5, 3 * draw_count**0.5)) + 1).values
    if tail[0] == tail[-1]:
        return math.nan  # Equal weights, as in a model without latents, have no tail.
    weights = (tail - tail[0]).exp()
    try:
        k = fit_generalized_pareto(weights[:-1] - weights[-1])[0]
    except ZeroDivisionError:  # All weights but the largest underflow to zero.
        return math.inf
    return k if math.isfinite(k) else math.inf
