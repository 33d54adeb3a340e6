"""Bounds on volumes given 0 to 3 views, against the convnet; and the paper's architecture at three values of T."""

from typing import Literal

import torch
import tyro
from commands import WORK_DIRECTORY
from volume_runs import SWEEP_WRITE_COUNTS, format_mean, load_dataset, load_run

import u3d_pyro as u3d
from u3d_pyro.data.samplers.volumes import load_volume_batch
from u3d_pyro.evaluation.metrics import compute_iou
from u3d_pyro.utils.indices import split_into_chunks, subsample_evenly
from u3d_pyro.visualization.tiles import (
    TARGET_COLOUR,
    compose_grid,
    create_orbit_cameras,
    render_shape_tiles,
    render_view_tiles,
)


def format_neg_elbo(run: u3d.Run, data: u3d.Dataset, objects: list[int], views: int = 0) -> str:
    batches = (run.admit(load_volume_batch(data, group, views), data.path) for group in split_into_chunks(objects, 8))
    return format_mean([u3d.bounds(run, batch, particles=2)["neg_elbo"] for batch in batches], 0) + " nats"


def format_reconstruction_iou(run: u3d.Run, items: list[u3d.Item], views: int) -> str:
    return format_mean(
        [compute_iou(u3d.reconstruct(run, item.views[:views]).occupancy > 0.5, item.volume) for item in items]
    )


def make_figure_rows(run: u3d.Run, items: list[u3d.Item]) -> list[list]:
    camera, rows = create_orbit_cameras(None, [20.0]), []
    for item in items:
        rows.append([("truth", render_shape_tiles(item.volume, camera, TARGET_COLOUR))])
        for views in (1, 3):
            samples = u3d.reconstruct(run, item.views[:views], 3).samples
            rows[-1] += [("given", render_view_tiles(item.views[:views]))]
            rows[-1] += [("samples", [render_shape_tiles(sample, camera)[0] for sample in samples])]
    return rows[:1] + [[("", tiles) for _, tiles in row] for row in rows[1:]]


def main(name: Literal["primitives", "mnist3d", "sweep"], /, split: str = "test", objects: int = 1000) -> None:
    torch.manual_seed(0)
    data = load_dataset("mnist3d" if name == "sweep" else f"{name}-views")
    indices = subsample_evenly(data.fresh(split)[0], objects)
    if name == "sweep":
        for writes in SWEEP_WRITE_COUNTS:
            run = load_run(f"paper-{writes}")
            print(f"T = {writes}: {format_neg_elbo(run, data, indices)}, after {run.progress.seconds / 60:.1f} minutes")
        return
    run = load_run(name)
    convnet = load_run(f"{name}-convnet")
    items = [data.item(k) for k in subsample_evenly(indices, 200)]
    print(f"{len(indices)} objects; no context: {format_neg_elbo(run, data, indices)}")
    for views in (1, 2, 3):
        print(
            f"{views} views: {format_neg_elbo(run, data, indices, views)}, "
            f"IoU {format_reconstruction_iou(run, items, views)}"
        )
    print(
        f"convnet, 3 views: {format_neg_elbo(convnet, data, indices, 3)}, "
        f"IoU {format_reconstruction_iou(convnet, items, 3)}"
    )
    compose_grid(make_figure_rows(run, items[:3])).save(WORK_DIRECTORY / f"{name}.png")


if __name__ == "__main__":
    tyro.cli(main)
