"""Physics from one view, against the true ModelNet10 shapes."""

from typing import Literal

import numpy as np
import tyro
from modelnet import ensure_dataset, ensure_run

import u3d_pyro as u3d
from u3d_pyro.utils.indices import subsample_evenly


def compute_true_physics(data: u3d.Dataset, objects: np.ndarray) -> u3d.Physics:
    return u3d.physics(u3d.Shapes(data.volumes(objects).float()[..., None]))


def main(track: Literal["shaded", "depth"], /, split: str = "test", objects: int = 300, samples: int = 16) -> None:
    """The constant baselines come from the true shapes of 300 training objects."""
    run, data = u3d.load(ensure_run(track)), u3d.Dataset(ensure_dataset("truth"))
    indices = subsample_evenly(data.split(split), objects)
    truth = compute_true_physics(data, indices)
    training_physics = compute_true_physics(data, subsample_evenly(data.split("train"), 300))
    summaries = [u3d.physics(u3d.reconstruct(run, data.item(k).views[:1], samples, k)).summary() for k in indices]
    for name in ("volume", "centre_of_mass", "inertia"):
        expected = getattr(truth, name).reshape(len(indices), -1)
        mean, low, high = (
            np.array(
                [
                    np.broadcast_to(np.array(summary[name][key], float).ravel(), expected.shape[1])
                    for summary in summaries
                ]
            )
            for key in ("mean", "low", "high")
        )
        unit = 2 / data.resolution if name == "centre_of_mass" else np.linalg.norm(expected, axis=1)
        predictions = mean, np.median(getattr(training_physics, name), 0).ravel()
        model_error, baseline_error = (
            np.median(np.nan_to_num(np.linalg.norm(prediction - expected, axis=1) / unit, nan=np.inf))
            for prediction in predictions
        )
        coverage = ((low <= expected) & (expected <= high)).mean()
        print(
            f"{name}: median error {model_error:.3f}, "
            f"of a constant {baseline_error:.3f}; 90% intervals cover {coverage:.1%}"
        )
    probability = np.array([summary["stands"]["probability"] for summary in summaries])
    model_error, baseline_error = (
        np.mean((prediction - truth.stands) ** 2) for prediction in (probability, training_physics.stands.mean())
    )
    print(
        f"stands: {truth.stands.mean():.1%} are stable; "
        f"Brier score {model_error:.3f}, of a constant {baseline_error:.3f}"
    )
    for low, high in ((0, 0.5), (0.5, 0.9), (0.9, 1.01)):
        if (in_bin := (low <= probability) & (probability < high)).any():
            print(
                f"  {in_bin.sum()} objects: predicted {probability[in_bin].mean():.2f}, "
                f"observed {truth.stands[in_bin].mean():.2f}"
            )


if __name__ == "__main__":
    tyro.cli(main)
