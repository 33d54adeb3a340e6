"""The `volumes` preset on ModelNet10: its bound, and whether its samples are like real shapes without being copies."""

import torch
import tyro
from commands import WORK_DIRECTORY
from volume_bounds import format_neg_elbo
from volume_runs import CLASS_NAMES, format_mean, load_dataset, load_run

import u3d_pyro as u3d
from u3d_pyro.evaluation.sample_quality import compute_iou_distances
from u3d_pyro.visualization.tiles import TARGET_COLOUR, compose_grid, create_orbit_cameras, render_shape_tiles


def main(split: str = "test") -> None:
    torch.manual_seed(0)
    run, data = load_run("furniture"), load_dataset("modelnet30")
    train_indices, indices = data.split("train"), data.split(split)
    training, real = data.volumes(train_indices), data.volumes(indices)
    print(f"{len(real)} objects, no context: {format_neg_elbo(run, data, indices)}")

    samples = u3d.sample(run, len(real)).samples
    for name, shapes in ("samples", samples), ("training shapes", training[torch.randperm(len(training))[: len(real)]]):
        accuracy, coverage = u3d.nearest_neighbour_accuracy(shapes, real), u3d.coverage(shapes, real)
        print(f"{name}: 1-NNA {accuracy:.3f}, coverage {coverage:.3f}")
    for name, shapes in ("samples", samples), ("held-out shapes", real):
        nearest_iou = 1 - compute_iou_distances(shapes, training).amin(1)
        print(
            f"{name}: IoU with the nearest training shape {format_mean(nearest_iou)}, "
            f"over 0.95 for {(nearest_iou > 0.95).sum()}"
        )

    camera, same_class = create_orbit_cameras(None, [190.0]), []
    rows = [[("no context", [render_shape_tiles(shape, camera)[0] for shape in samples[:10]])]]
    nearest = training[compute_iou_distances(samples[:10], training).argmin(1)]
    rows.append(
        [("the nearest training shapes", [render_shape_tiles(shape, camera, TARGET_COLOUR)[0] for shape in nearest])]
    )
    groups = []
    for label, name in enumerate(CLASS_NAMES):
        shapes = u3d.sample(run, 40, seed=label, label=str(label)).samples
        nearest = compute_iou_distances(shapes, training).argmin(1)
        same_class.append(torch.from_numpy(data.labels[train_indices[nearest]] == str(label)).float())
        pairs = [
            render_shape_tiles(shapes[k], camera) + render_shape_tiles(training[nearest[k]], camera, TARGET_COLOUR)
            for k in (0, 1)
        ]
        groups += [(name, pair) for pair in pairs]
    held_out = data.labels[train_indices[compute_iou_distances(real, training).argmin(1)]] == data.labels[indices]
    print(
        f"nearest training shape is of the class: samples {format_mean(same_class)}, "
        f"held-out shapes {held_out.mean():.3f}"
    )
    rows += [groups[start::2][half * 5 : half * 5 + 5] for half in (0, 1) for start in (0, 1)]
    compose_grid(rows).save(WORK_DIRECTORY / "samples.png")


if __name__ == "__main__":
    tyro.cli(main)
