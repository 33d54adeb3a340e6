"""Completion of half-missing shapes against mirroring and retrieval, and denoising against a median filter."""

from typing import Literal

import numpy as np
import torch
import tyro
from commands import WORK_DIRECTORY
from scipy.ndimage import median_filter
from volume_runs import format_mean, load_dataset, load_run

import u3d_pyro as u3d
from u3d_pyro.evaluation.calibration import SOLID_STATISTICS
from u3d_pyro.evaluation.metrics import compute_f_score, compute_iou
from u3d_pyro.evaluation.sample_quality import Solids, compute_iou_distances
from u3d_pyro.utils.indices import subsample_evenly
from u3d_pyro.visualization.tiles import (
    SHAPE_COLOUR,
    TARGET_COLOUR,
    TileGroup,
    compose_grid,
    create_orbit_cameras,
    render_shape_tiles,
)

FLIP_PROBABILITY = 0.1


def print_calibration(run: u3d.Run, solids: Solids, half: str) -> None:
    known, rng = ~u3d.read_missing(half, run.domain), np.random.default_rng(0)
    rows = [u3d.score_solids(u3d.complete(run, x, known, 19, seed).samples, x, rng) for seed, x in enumerate(solids)]
    summary = u3d.summarise_solid_scores(rows)
    coverages = ", ".join(f"{100 * summary[f'{statistic}_coverage']:.0f}" for statistic in SOLID_STATISTICS)
    print(f"{half}, {len(solids)} objects: energy score {summary['energy_score']:.3f}, coverage {coverages}")


def complete_volumes(run: u3d.Run, solids: Solids, missing: torch.Tensor, samples: int, method: str) -> Solids:
    completions = (
        u3d.complete(run, solid, ~missing, samples, seed, method=method) for seed, solid in enumerate(solids)
    )
    return torch.stack([completion.occupancy > 0.5 for completion in completions])


def make_figure_row(
    conditioning_run: u3d.Run, chain_run: u3d.Run, solid: torch.Tensor, half: str, noise: bool
) -> list[TileGroup]:
    known, camera = ~u3d.read_missing(half, chain_run.domain), create_orbit_cameras(None, [190.0])
    groups = [
        ("truth", [solid], TARGET_COLOUR),
        ("given", [solid & known], TARGET_COLOUR),
        ("by conditioning", u3d.complete(conditioning_run, solid, known, 3).samples, SHAPE_COLOUR),
        ("by the chain", u3d.complete(chain_run, solid, known, 2, method="chain").samples, SHAPE_COLOUR),
    ]
    if noise:
        noisy = solid ^ (torch.rand(solid.shape) < FLIP_PROBABILITY)
        groups += [
            ("10% flipped", [noisy], TARGET_COLOUR),
            ("denoised", [u3d.denoise(conditioning_run, noisy).occupancy > 0.5], SHAPE_COLOUR),
        ]
    return [
        (name, [render_shape_tiles(shape, camera, colour)[0] for shape in shapes]) for name, shapes, colour in groups
    ]


def main(name: Literal["furniture", "necker"], /, split: str = "test", chains: int = 24) -> None:
    """The chain takes 100 passes, so it completes only `chains` objects; conditioning is scored on those too."""
    torch.manual_seed(0)
    is_furniture = name == "furniture"
    run, chain_run = map(load_run, ["furniture", "furniture"] if is_furniture else ["necker", "necker-paper"])
    data = load_dataset("modelnet30" if is_furniture else "necker")
    training, solids = data.volumes(data.split("train")), data.volumes(data.fresh(split)[0])
    chain_indices = subsample_evenly(torch.arange(len(solids)).numpy(), chains)
    for axis, half in enumerate(["low-x", "low-y", "low-z"] if is_furniture else ["low-x"], 1):
        missing = u3d.read_missing(half, run.domain)
        predictions = {
            "conditioning": (conditioned := complete_volumes(run, solids, missing, 16, "condition"), solids),
            "mirror": (solids.flip(axis), solids),
            "retrieval": (training[compute_iou_distances(solids & ~missing, training & ~missing).argmin(1)], solids),
            f"chain, {chains} objects": (
                complete_volumes(chain_run, solids[chain_indices], missing, 4, "chain"),
                solids[chain_indices],
            ),
            f"conditioning, {chains} objects": (conditioned[chain_indices], solids[chain_indices]),
        }
        print_calibration(run, solids[::8], half)
        for method, (prediction, truth) in predictions.items():
            scores = (
                format_mean(score(prediction & missing, truth & missing)) for score in (compute_iou, compute_f_score)
            )
            print("{} {}: IoU {}, F-score {}".format(half, method, *scores), flush=True)
    if is_furniture:
        noisy = solids ^ (torch.rand(solids.shape) < FLIP_PROBABILITY)
        denoised = torch.stack([u3d.denoise(run, volume).occupancy > 0.5 for volume in noisy])
        median = torch.from_numpy(median_filter(noisy.numpy(), (1, 3, 3, 3)))
        print(
            f"denoised: IoU {format_mean(compute_iou(denoised, solids))}; "
            f"median filter {format_mean(compute_iou(median, solids))}"
        )
    halves = ["low-x", "low-y", "low-z", "low-z"] if is_furniture else ["low-x", "low-z"]
    rows = [
        make_figure_row(run, chain_run, solids[index], half, is_furniture)
        for index, half in zip(chain_indices[2::4], halves, strict=False)
    ]
    compose_grid(rows).save(WORK_DIRECTORY / f"{name}-repair.png")


if __name__ == "__main__":
    tyro.cli(main)
