"""The validation objects with the lowest single-view IoU under the shaded run, by surface fraction and class."""

import numpy as np
import torch
from modelnet import ensure_dataset, ensure_run
from volume_runs import CLASS_NAMES

import u3d_pyro as u3d
from u3d_pyro.evaluation.metrics import compute_iou, compute_masked_mean
from u3d_pyro.geometry.grid import find_surface_cells


def main() -> None:
    run, truth = u3d.load(ensure_run("shaded")), u3d.Dataset(ensure_dataset("truth"))
    indices = truth.split("val")
    solids = truth.volumes(indices)
    scores = compute_iou(
        torch.stack([u3d.reconstruct(run, truth.item(k).views[:1], seed=k).best for k in indices]), solids
    )
    surface_fraction, order = compute_masked_mean(find_surface_cells(solids), solids), scores.argsort()
    for name, subset in zip(("worst fifth", "the rest"), order.tensor_split([len(order) // 5]), strict=True):
        print(
            f"{name}: IoU {scores[subset].mean():.2f}; "
            f"{surface_fraction[subset].mean():.0%} of cells lie on the surface"
        )
    for label, name in enumerate(CLASS_NAMES):
        subset = np.flatnonzero(truth.labels[indices] == str(label))
        print(f"{name}: IoU {scores[subset].mean():.2f}, of {len(subset)}")


if __name__ == "__main__":
    main()
