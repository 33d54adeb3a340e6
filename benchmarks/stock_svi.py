"""`examples/bare_svi.py` beside `u3d train`, at equal steps on ModelNet10's shaded track."""

import subprocess
import sys
from pathlib import Path

import torch
import tyro
from commands import WORK_DIRECTORY
from modelnet import ensure_dataset, train_run
from real_objects import print_means

import u3d_pyro as u3d
from u3d_pyro.evaluation.metrics import compute_iou
from u3d_pyro.utils import stage_output

EXAMPLE_PATH = Path(__file__).parents[1] / "examples/bare_svi.py"


def main(steps: int = 1000, split: str = "test") -> None:
    """
    Args:
        steps: The budget of both runs.
        split: The objects' split.
    """
    stock_path, command_path = (WORK_DIRECTORY / f"shaded-{name}-{steps}" for name in ("stock", "command"))
    if not stock_path.exists():
        with stage_output(stock_path) as staged_path:  # The example also saves its untrained run.
            arguments = ensure_dataset("shaded"), "--steps", str(steps), "--out", staged_path
            subprocess.run([sys.executable, EXAMPLE_PATH, *arguments], check=True)
    train_run(command_path, "shaded", "--steps", steps)
    runs, truth, rows = (u3d.load(stock_path), u3d.load(command_path)), u3d.Dataset(ensure_dataset("truth")), []
    for item in map(truth.item, truth.split(split)):
        stock, command = (compute_iou(u3d.reconstruct(run, item.views[:1]).best, item.volume).item() for run in runs)
        rows.append({"stock SVI": stock, "u3d train": command, "difference": stock - command})
    print_means(rows)


if __name__ == "__main__":
    with torch.no_grad():
        tyro.cli(main)
