"""Summaries for the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from u3d_pyro.data.consistency import compute_mask_agreement
from u3d_pyro.data.dataset import SPLITS, Dataset
from u3d_pyro.evaluation.calibration import SOLID_STATISTICS
from u3d_pyro.evaluation.metrics import VIEW_COUNT_SUFFIXES
from u3d_pyro.geometry.frame import get_half_side
from u3d_pyro.utils import subsample_evenly

AGREEMENT_OBJECT_COUNT, AGREEMENT_VIEW_COUNT = 12, 24
METHOD_LABELS = {
    "": "this run",
    "mean_shape_": "mean shape",
    "retrieval_": "retrieval",
    "visual_hull_": "visual hull",
    "sphere_": "best sphere",
}
SCORE_LABELS = {
    "{data}": {
        "neg_elbo": "negative ELBO, nats per object",
        "neg_iwae": "negative IWAE bound",
        "log_score": "log score, nats per view",
        "foreground_log_score": "  on the foreground",
        "mask_iou": "mask IoU",
        "psnr": "PSNR, dB",
        "white_psnr": "  composited over white",
        "foreground_psnr": "  on the foreground",
        "view_psnr": "PSNR on white, mean of views",
        "ssim": "SSIM on white",
        "foreground_depth_error": "depth error on the foreground",
    },
    "Surface": {"chamfer_distance": "Chamfer distance", "surface_f_score": "F-score of points within 0.05"},
    "Uncertainty": {
        "energy_score": "energy score, lower is better",
        "spread_ratio": "spread ratio, ideally 1",
        "seen_disagreement": "disagreement on visible surface",
        "hidden_disagreement": "disagreement on hidden surface",
        "hidden_brier": "Brier score of hidden cells",
        "hidden_solid_brier": "  of the occupied ones",
    },
}
SELECTION_NOTES = {
    "repeats_left_out": "{} more were skipped as duplicates of an earlier split.",
    "trained_left_out": "{} more were skipped because the run was trained on them.",
    "out_of_range": "{} more were skipped because their cameras are unlike those of training.",
    "without_held_out_views": "{} of them have no view beyond the input, and so no scores of views.",
    "trained_scored": "The run was trained on {} of them, so these scores do not measure generalisation.",
    "new_views_scored": "These scores are on new views of training objects, and say nothing about new objects.",
    "overlap_unknown": "The run has no complete record of its training objects, so the overlap with them is unknown.",
}
DATA_TITLES = {
    "trained_scored": "Training data",
    "new_views_scored": "New views of training objects",
    "overlap_unknown": "Data that may include training objects",
}


def describe_selection(summary: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each kind of object that was skipped, or scored although it is not held out."""
    return [note.format(summary[key]) for key, note in SELECTION_NOTES.items() if summary.get(key)]


def _get_data_title(summary: Mapping[str, Any]) -> str:
    return next((title for key, title in DATA_TITLES.items() if summary.get(key)), "Held-out data")


def _format_object_count(count: object) -> str:
    return "1 object" if count == 1 else f"{count} objects"


def describe_dataset(dataset: Dataset) -> str:
    """Format a summary of a dataset, as `u3d data` prints it.

    Args:
        dataset: The dataset.

    Returns:
        Lines that give its splits, kinds of data, agreement of the masks, coordinate frame, labels and duplicates.
    """
    counts = Counter(dataset.splits)
    splits = ", ".join(f"{counts[split]} {split}" for split in SPLITS if counts[split])
    lines = [f"{dataset.path}: {_format_object_count(len(dataset))} ({splits})"]
    if dataset.resolution:
        lines.append(f"  volumes  {dataset.resolution}³")
    if mesh_count := dataset.mesh_counts.all(1).sum():
        lines.append(f"  meshes   {mesh_count}, with up to {dataset.mesh_counts[:, 1].max():,} faces")
    if dataset.kinds:
        count = " to ".join(map(str, sorted({dataset.view_counts.min(), dataset.view_counts.max()})))
        kinds = ", ".join("grey" if kind == "colour" and dataset.colours == 1 else kind for kind in dataset.kinds)
        lines.append(f"  views    {count} per object, {dataset.size[1]} × {dataset.size[0]}: {kinds}")
        lines[-1] += ", some pixels missing" * dataset.has_missing_pixels
        lines += _describe_mask_agreement(dataset) if dataset.posed else []
    if not dataset.posed:
        lines.append("  poses    unknown")
    if not (dataset.to_user == np.eye(4)).all():
        frame, is_shared = dataset.to_user[0], (dataset.to_user == dataset.to_user[0]).all()
        centre, up = (
            " ".join(f"{x + 0:.4g}" for x in v) for v in (frame[:3, 3], (frame[:3, 2] / get_half_side(frame)).round(2))
        )
        prefix = "" if is_shared else f"one for each object; {dataset.names[0]} has "
        lines.append(f"  cube     {prefix}centre {centre}, half side {get_half_side(frame):.4g}, up {up}")
    if labels := set(dataset.labels) - {""}:
        lines.append(f"  labels   {len(labels)}")
    if duplicate_count := len(dataset) - len(set(dataset.original)):
        lines.append(
            f"  repeats  {duplicate_count}, of which {dataset.leaked.sum()} cross from one split to a later one"
        )
    return "\n".join(lines)


def _describe_mask_agreement(dataset: Dataset) -> list[str]:
    scores = {}
    for index in subsample_evenly(np.arange(len(dataset)), AGREEMENT_OBJECT_COUNT):
        view_indices = subsample_evenly(np.arange(dataset.view_counts[index]), AGREEMENT_VIEW_COUNT)
        agreement = compute_mask_agreement(dataset.views(np.array([index]), view_indices[None], ["mask"])[0])
        if agreement is not None:
            scores[dataset.names[index]] = np.nanmean(agreement)
    if not scores:
        return []
    worst = min(scores, key=scores.__getitem__)
    detail = f"; the lowest of {len(scores)} objects is {worst}, with {scores[worst]:.0%}" * (len(scores) > 1)
    return [f"  masks    agree across views on {np.mean(list(scores.values())):.0%} of the foreground{detail}"]


def describe_folders(folders: Sequence[Path]) -> str:
    """Format the message that follows writing one directory per object.

    Args:
        folders: The output directories, as `write_reconstructions` returns them. There must be at least one.

    Returns:
        One line with their count and the path of the first summary image.
    """
    return f"Objects written: {len(folders)}. See {folders[0] / 'summary.png'}"


def format_estimate(summary: Mapping[str, Any], key: str, format_spec: str = "") -> str:
    """Format `summary[key]` as "mean ± standard error"."""
    mean, error = summary[key], summary[f"{key}_se"]
    format_spec = format_spec or (".0f" if abs(mean) >= 100 else ".3f")
    return f"{mean:{format_spec}}" + ("" if error is None else f" ± {error:{format_spec}}")


def describe_scores(summary: Mapping[str, float | None]) -> str:
    """Format scores, as `u3d evaluate` prints them.

    Args:
        summary: The result of `Evaluation.summary`.

    Returns:
        A table of means and standard errors, with the baselines.
    """
    format_score = partial(format_estimate, summary)
    lines = [f"{_format_object_count(summary['objects'])}; ± is the standard error."]
    lines += describe_selection(summary)
    if "iou" in summary:
        lines += ["", f"{'Shape':<16}{'IoU':<17}{'F-score' * ('f_score' in summary)}".rstrip()]
        for prefix, name in METHOD_LABELS.items():
            if f"{prefix}iou" in summary:
                f_score = format_score(f"{prefix}f_score") if "f_score" in summary else ""
                lines.append(f"  {name:<14}{format_score(prefix + 'iou'):<17}{f_score}".rstrip())
    if "rotation_error" in summary:
        median = summary["median_rotation_error"]
        lines += ["", f"Rotation error: median {median:.1f}°, mean {format_score('rotation_error', '.1f')}°"]
    for title, names in SCORE_LABELS.items():
        if rows := [f"  {name:<33}{format_score(key)}" for key, name in names.items() if summary.get(key) is not None]:
            lines += ["", title.format(data=_get_data_title(summary)), *rows]
    if "volume_coverage" in summary:
        lines += ["", f"{'Sampled solids':<20}{'90% intervals cover':<22}mean rank of the truth, ideally 0.5"]
        for name in SOLID_STATISTICS:
            coverage, rank = format_score(f"{name}_coverage", ".1%"), format_score(f"{name}_rank", ".2f")
            lines.append(f"  {name.replace('_', ' '):<18}{coverage:<22}{rank}")
    return "\n".join(lines)


def describe_check(summary: Mapping[str, Any]) -> str:
    """Format a check, as `u3d check` prints it.

    Args:
        summary: The result of `summarise_check`.

    Returns:
        Tables of coverage and bias by the number of input views, followed by the scores and flags.
    """
    format_score, suffixes = partial(format_estimate, summary), VIEW_COUNT_SUFFIXES.values()
    lines = [f"{_format_object_count(summary['objects'])}, {summary['draws']} draws each; ± is the standard error."]
    lines += [*describe_sampling(summary), *describe_selection(summary), ""]
    rows = []
    for header, key in (
        (["90% intervals cover, given", "1 view", "2 views", "3 views"], "coverage"),
        (["Draws above the truth, ideally 50%"], "p_value"),
    ):
        rows.append(header)
        rows += [
            [f"  {name}", *(format_score(f"{name}_{key}{s}", ".1%") for s in suffixes)]
            for name in summary["statistics"]
        ]
    rows.append(["SD of area, pixels", *(f"{summary[f'area_spread{suffix}']:.1f}" for suffix in suffixes)])
    width = max(len(row[0]) for row in rows) + 2
    lines += [(row[0].ljust(width) + "".join(cell.ljust(16) for cell in row[1:])).rstrip() for row in rows]
    lines += ["", f"Silhouette IoU: {format_score('mask_iou')}, a skill of {format_score('skill', '.2f')}"]
    lines.append(f"Held-out log score: {format_score('log_score')} nats per view")
    if summary["sites"]:
        lines.append(f"KL of the latents: {format_score('total_kl', '.1f')} nats per object")
    if summary.get("diversity") is not None:
        lines.append(f"Diversity given 1 view, ideally 1: {format_score('diversity', '.2f')}")
    lines += ["", *(f"FLAGGED: {flag}" for flag in summary["flags"])]
    lines += [] if summary["flagged"] else ["Nothing is flagged."]
    if summary["inconclusive"]:
        lines += ["", f"Past a limit, but inconclusive with {_format_object_count(summary['objects'])}:"]
        lines += [f"  {finding}" for finding in summary["inconclusive"]]
    return "\n".join(lines)


def describe_sampling(summary: Mapping[str, Any]) -> list[str]:
    """Return sentences on how a check's draws were made for each number of input views."""
    if summary["views_read"] == 1:
        return ["This run infers poses and reads only the first view, so view counts differ only by sampling noise."]
    if summary["version"] == 1:
        return ["This check has format 1, whose statistics include the likelihood's pixel noise."]
    note = "Given 1 or 2 views, shapes are sampled as by reconstruct. Given 3, the guide reads the last two."
    return [note] if summary["sites"] else []


def describe_comparison(comparison: Mapping[str, Any], first: object, second: object) -> str:
    """Format a comparison of two checks, as `u3d compare` prints it.

    Args:
        comparison: The result of `compare`.
        first: The name to print for the first check.
        second: The name to print for the second check.

    Returns:
        Lines with both log scores, their paired difference, and the better check if the difference is significant.
    """
    conclusions = {"first": f"{first} is better.", "second": f"{second} is better.", None: "That is not significant."}
    return (
        f"Held-out log score of {_format_object_count(comparison['objects'])}, nats per view:\n"
        f"  {format_estimate(comparison, 'first')}  {first}\n"
        f"  {format_estimate(comparison, 'second')}  {second}\n"
        f"First minus second, paired by object: {format_estimate(comparison, 'difference', '.2f')}. "
        f"{conclusions[comparison['better']]}"
    )
