"""The mesh runs, with their scores and predictive checks."""

import json
from pathlib import Path
from typing import Literal

import modelnet
import numpy as np
import torch
import tyro
from commands import WORK_DIRECTORY, run_command
from timing import measure_milliseconds

import u3d_pyro as u3d
from u3d_pyro.evaluation.metrics import compute_mean_and_error
from u3d_pyro.geometry.rotation import compute_angle_degrees, rotation_from_6d
from u3d_pyro.geometry.solids import KINDS
from u3d_pyro.visualization.figures import render_mesh_groups
from u3d_pyro.visualization.tiles import (
    TARGET_COLOUR,
    compose_grid,
    create_orbit_cameras,
    render_shape_tiles,
    render_view_tiles,
)

RunName = Literal["painted", "painted-brief", "painted-opengl", "shaded-mesh"]
UNDISPLACED_FLAGS = ["--no-displacement", "--writes", 2]
TRAINING_FLAGS: dict[str, list[object]] = {
    "painted": ["--steps", 15500, *UNDISPLACED_FLAGS],
    "painted-brief": ["--steps", 4000],
    "painted-opengl": ["--steps", 13000, *UNDISPLACED_FLAGS],
    "shaded-mesh": ["--steps", 5400],
}


def ensure_painted_dataset() -> Path:
    path = WORK_DIRECTORY / "painted.h5"
    if not path.exists():
        run_command("data", "make", "painted", "--out", path)
    return path


def save_figure(run: u3d.Run, dataset: u3d.Dataset, split: str, output_path: Path) -> None:
    """Save a figure of the first two objects of each kind."""
    indices, rows = dataset.split(split), []
    for kind in KINDS:
        for item in map(dataset.item, indices[dataset.labels[indices] == kind][:2]):
            view = item.views[:1]
            mesh, rear_camera = u3d.reconstruct(run, view).best, create_orbit_cameras(view.cameras[0], (200.0,))
            row = [("Input", render_view_tiles(view)), *render_mesh_groups(run, mesh, view.cameras[0])]
            row.append(
                (
                    "From behind: inferred, true",
                    render_shape_tiles(mesh, rear_camera) + render_shape_tiles(item.solid, rear_camera, TARGET_COLOUR),
                )
            )
            rows.append([("" if rows else caption, tiles) for caption, tiles in row])
    compose_grid(rows).save(output_path)


@torch.no_grad()
def measure_pose_hypotheses(run: u3d.Run, dataset: u3d.Dataset, split: str) -> tuple[float, float]:
    """Return the fractions of objects whose pose hypotheses are over 45° apart, and all over 45° from the truth."""
    indices, reader = dataset.split(split), run.guide.reader
    batch = u3d.Batch(observed=dataset.views(indices, np.zeros((1, 1), int)))
    poses = rotation_from_6d(reader.predict_hypotheses(reader.encode(batch, None))[0][..., -6:])
    max_separation = compute_angle_degrees(poses[:, None], poses[:, :, None]).amax((1, 2))
    min_error = compute_angle_degrees(
        poses, torch.stack([dataset.solid(index).rotation for index in indices])[:, None]
    ).amin(1)
    return (max_separation > 45).float().mean().item(), (min_error > 45).float().mean().item()


def main(name: RunName, /, split: str = "test") -> None:
    path, posed = WORK_DIRECTORY / name, name == "shaded-mesh"
    training, truth = (
        (modelnet.ensure_dataset("shaded"), modelnet.ensure_dataset("truth"))
        if posed
        else (ensure_painted_dataset(),) * 2
    )
    preset, output_directory = "mesh-opengl" if "opengl" in name else "mesh", path / f"scores-{split}"
    if not output_directory.exists():
        flags = [*TRAINING_FLAGS[name], *["--resume"] * path.exists()]
        run_command("train", preset, "--data", training, "--out", path, *flags)
        flags = ["--split", split, "--objects", 300, "--particles", 1]
        run_command("evaluate", path, "--data", truth, *flags, "--out", output_directory)
    scores = json.loads((output_directory / "scores.json").read_text())
    print(u3d.describe_scores(scores["summary"]))
    run, dataset = u3d.load(path), u3d.Dataset(truth)
    print(u3d.describe_check(u3d.summarise_check(u3d.check(run, truth, split, objects=60))))
    view = dataset.item(dataset.split(split)[0]).views[:1]
    print(
        f"{run.progress.steps} steps; "
        f"reconstruct takes {measure_milliseconds(lambda: u3d.reconstruct(run, view), 21):.0f} ms"
    )
    if not posed:
        kinds = dict(zip(dataset.names, dataset.labels, strict=True))
        for kind in KINDS:
            rows = [row for object_name, row in scores["objects"].items() if kinds[object_name] == kind]
            mean, error = compute_mean_and_error("iou", torch.tensor([row["iou"] for row in rows])).values()
            print(f"{kind}: IoU {mean:.3f} ± {error:.3f}, {np.median([row['rotation_error'] for row in rows]):.1f}°")
        print(
            "Hypotheses over 45° apart: {:.1%}; all over 45° wrong: {:.1%}".format(
                *measure_pose_hypotheses(run, dataset, split)
            )
        )
        save_figure(run, dataset, split, WORK_DIRECTORY / f"{name}.png")


if __name__ == "__main__":
    tyro.cli(main)
