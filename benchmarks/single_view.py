"""IoU on ModelNet10 from one view, and its sensitivity to errors in the given pose."""

from dataclasses import replace

import numpy as np
import torch
import tyro
from modelnet import ensure_dataset, ensure_run, load_scores

import u3d_pyro as u3d
from u3d_pyro.evaluation.metrics import compute_iou, compute_mean_and_error


def perturb_poses(views: u3d.Views, degrees: float, rng: np.random.Generator) -> u3d.Views:
    """Offset the azimuth and the elevation by `degrees` each, with random signs."""
    azimuth_offset, elevation_offset = degrees * rng.choice([-1, 1], 2)
    return replace(
        views,
        cameras=u3d.Camera.orbit(views.cameras.azimuth + azimuth_offset, views.cameras.elevation + elevation_offset),
    )


def main(name: str, /, split: str = "test", pose_errors: tuple[int, ...] = (0,), baselines: bool = False) -> None:
    """
    Args:
        name: The run, such as shaded, shaded-twin or depth.
        split: The objects' split.
        pose_errors: Errors of the given azimuth and elevation, in degrees.
        baselines: Also print all scores of `u3d evaluate`, which is much slower.
    """
    if baselines:
        print(u3d.describe_scores(load_scores(name, split)["summary"]), end="\n\n", flush=True)
    run, truth, rng = u3d.load(ensure_run(name)), u3d.Dataset(ensure_dataset("truth")), np.random.default_rng(0)
    indices = truth.split(split)
    scores = torch.zeros(len(indices), len(pose_errors))
    for row, item in enumerate(map(truth.item, indices)):
        for column, pose_error in enumerate(pose_errors):
            views = perturb_poses(item.views[:1], pose_error, rng) if pose_error else item.views[:1]
            scores[row, column] = compute_iou(u3d.reconstruct(run, views, 16, row).occupancy > 0.5, item.volume)
    for pose_error, column in zip(pose_errors, scores.T, strict=True):
        mean, standard_error = compute_mean_and_error("iou", column).values()
        print(f"{name}, pose off by {pose_error:2}°: IoU {mean:.3f} ± {standard_error:.3f}")


if __name__ == "__main__":
    tyro.cli(main)
