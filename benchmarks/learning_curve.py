"""Validation IoU against training time, and the scores of each finished run on test objects and on aircraft."""

from pathlib import Path

import numpy as np
import torch
import tyro
from matplotlib.figure import Figure
from modelnet import ensure_dataset, ensure_ood_dataset, ensure_run

import u3d_pyro as u3d
from u3d_pyro.evaluation.baselines import compute_visual_hull
from u3d_pyro.evaluation.metrics import compute_iou, compute_mean_and_error


def compute_ious(run: u3d.Run, data: u3d.Dataset, split: str, samples: int) -> torch.Tensor:
    """Return the IoUs of the run and of the visual hull from each object's first view, as `[2, objects]`."""
    rows = []
    for index in data.fresh(split)[0]:
        view, truth = data.views(np.array([index]), np.zeros((1, 1), int)), data.volumes([index])[0]
        predictions = u3d.reconstruct(run, view[0], samples, seed=index).best, compute_visual_hull(view, len(truth))[0]
        rows.append(compute_iou(torch.stack(predictions), truth))
    return torch.stack(rows).T


def main(
    runs: tuple[str, ...] = ("shaded", "shaded-second", "depth", "depth-second"), out: Path = Path("docs/curve.png")
) -> None:
    truth = u3d.Dataset(ensure_dataset("truth"))
    jets = u3d.Dataset(ensure_ood_dataset("jets"))
    figure = Figure((5.5, 3.2), 110)
    axes = figure.subplots()
    for name in runs:
        final_path = ensure_run(name)
        checkpoints = [
            u3d.load(path) for path in (*sorted(final_path.with_name(f"{name}.history").iterdir())[:-1:2], final_path)
        ]
        curve = [compute_ious(run, truth, "val", 4)[0].mean().item() for run in checkpoints]
        axes.plot([run.progress.seconds / 60 for run in checkpoints], curve, marker="o", label=name)
        print(f"{name}: {checkpoints[-1].progress.steps} steps; validation {np.round(curve, 3)}")
        for title, data in [("jets", jets)] + [("test", truth)] * name.endswith("second"):  # See also single_view.py.
            model_iou, hull_iou = (
                "{:.3f} ± {:.3f}".format(*compute_mean_and_error("", row).values())
                for row in compute_ious(checkpoints[-1], data, "test", 16)
            )
            print(f"  {title}: IoU {model_iou}; visual hull {hull_iou}", flush=True)
    axes.set(xlabel="minutes of training", ylabel="validation IoU from one view", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    figure.savefig(out, bbox_inches="tight")


if __name__ == "__main__":
    tyro.cli(main)
