"""New guides for the shaded ModelNet10 model, each trained for the same time with that model frozen."""

from pathlib import Path

import torch
import tyro
from commands import WORK_DIRECTORY
from modelnet import ensure_dataset, ensure_run, train_run

import u3d_pyro as u3d
from u3d_pyro.data.samplers.views import iterate_scoring_batches
from u3d_pyro.evaluation.metrics import compute_mean_and_error
from u3d_pyro.utils.indices import subsample_evenly

GUIDES = Path(__file__).parents[1] / "guides"
CASES = [(None, "elbo"), (None, "analytic"), (None, "iwae")]
CASES += [(GUIDES / f"{name}.py", "elbo") for name in ("mean_field", "flow", "canvas_error")]


def compute_bounds(run: u3d.Run, split: str, objects: int, particles: int, steps: int) -> torch.Tensor:
    """Return each object's ELBO, IWAE bound and amortization gap (the ELBO gained by per-object SVI)."""
    data, rows = u3d.Dataset(ensure_dataset("shaded")), []
    torch.manual_seed(0)
    for _, batch in iterate_scoring_batches(
        data, subsample_evenly(data.split(split), objects), data.kinds, batch_size=6
    ):
        amortized = u3d.bounds(run, batch, particles)
        refined = u3d.bounds(run, batch, 16, u3d.refine(run, batch, steps))["neg_elbo"]
        rows.append(torch.stack([-amortized["neg_elbo"], -amortized["neg_iwae"], amortized["neg_elbo"] - refined]))
    return torch.cat(rows, 1)


def main(minutes: float = 1.5, split: str = "test", objects: int = 24, particles: int = 100, steps: int = 50) -> None:
    def format_cell(values: torch.Tensor, sign: str = "") -> str:
        mean, error = compute_mean_and_error("", values).values()
        return f"{mean:{sign},.0f} ± {error:.0f}"

    print("| Guide | Objective | Steps | ELBO | IWAE bound | Gap to per-object SVI |\n|---|---|---|---|---|---|")
    joint_run = u3d.load(ensure_run("shaded"))
    baseline_scores = compute_bounds(joint_run, split, objects, particles, steps)
    print(
        f"| trained with the model | elbo | {joint_run.progress.steps} | "
        f"{' | '.join(map(format_cell, baseline_scores))} |",
        flush=True,
    )
    for guide, objective in CASES:
        name = guide.stem if guide else "recurrent"
        path, guide_flags = WORK_DIRECTORY / f"{name}-{objective}-{minutes:g}", ["--guide", guide] if guide else []
        train_run(
            path, "shaded", "--frozen", joint_run.path, "--minutes", minutes, "--objective", objective, *guide_flags
        )
        run = u3d.load(path, guide=guide)
        scores = compute_bounds(run, split, objects, particles, steps)
        # Objects differ far more than guides do, so bounds are given as differences from the first row.
        cells = [format_cell(gain, "+") for gain in (scores - baseline_scores)[:2]] + [format_cell(scores[2])]
        print(f"| {name} | {objective} | {run.progress.steps} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
