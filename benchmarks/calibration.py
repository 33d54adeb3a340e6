"""Sampled solids against ModelNet10's true ones: IoU, energy score and interval coverage, by the number of views."""

import time

import numpy as np
import torch
import tyro
from modelnet import ensure_dataset, ensure_run

import u3d_pyro as u3d
from u3d_pyro.evaluation.calibration import SOLID_STATISTICS
from u3d_pyro.nn.level_field import sample_levels

SAMPLE_COUNT = 39


def get_views(item: u3d.Item, view_count: int, rng: np.random.Generator) -> u3d.Views:
    """The object's first views, and beyond its twelve, further ones from the same distribution of cameras."""
    if (extra_count := view_count - len(item.views.mask)) <= 0:
        return item.views[:view_count]
    azimuth, elevation = torch.tensor(rng.uniform((0, -20), (360, 50), (extra_count, 2))).float().T
    return u3d.Views.join([item.views, u3d.cast(item.volume, u3d.Camera.orbit(azimuth, elevation))])


def sample_solids(run: u3d.Run, views: u3d.Views, seed: int, refine: int) -> torch.Tensor:
    """As `reconstruct` gives them. A deterministic twin has no level field, so it is given one."""
    shapes = u3d.reconstruct(run, views, SAMPLE_COUNT, seed, refine=refine)
    if run.config.latents:
        return shapes.samples
    return run.model.representation.to_level_sets(shapes.canvases, sample_levels(SAMPLE_COUNT, run.resolution)).samples


def main(
    name: str = "shaded",
    /,
    split: str = "test",
    views: tuple[int, ...] = (1, 3, 12, 100),
    refine: int = 0,
    every: int = 4,
) -> None:
    """
    Args:
        name: The run, such as shaded, shaded-twin or depth.
        split: The objects' split.
        views: The numbers of input views.
        refine: Steps of per-object SVI.
        every: Score every n-th object.
    """
    run, truth = u3d.load(ensure_run(name)), u3d.Dataset(ensure_dataset("truth"))
    u3d.reconstruct(run, truth.item(0).views)  # Loads the kernels.
    print("| Views | IoU | Energy score | Coverage, % | Mean rank, % | Seconds |\n|---|---|---|---|---|---|")
    for view_count in views:
        torch.manual_seed(0)
        rng, rows, seconds = np.random.default_rng(0), [], 0.0
        for index in truth.split(split)[::every].tolist():
            item = truth.item(index)
            input_views, start = get_views(item, view_count, rng), time.perf_counter()
            solids = sample_solids(run, input_views, index, refine)
            seconds += time.perf_counter() - start
            rows.append(u3d.score_solids(solids, item.volume, rng))
        summary = u3d.summarise_solid_scores(rows)
        cells = [f"{summary[score]:.3f} ± {summary[f'{score}_se']:.3f}" for score in ("majority_iou", "energy_score")]
        for score in ("coverage", "rank"):
            cells.append(", ".join(f"{100 * summary[f'{statistic}_{score}']:.0f}" for statistic in SOLID_STATISTICS))
        print(f"| {view_count} | {' | '.join(cells)} | {seconds / len(rows):.2f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
