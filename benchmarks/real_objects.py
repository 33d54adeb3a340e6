"""The GSO and ETH-80 files and runs that the benchmarks share. Each is built on first use, by the u3d command.

Run this file to rebuild the pretrained run.
"""

import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from commands import WORK_DIRECTORY, get_source_path, run_command

import u3d_pyro as u3d
from u3d_pyro.runs.description import PRETRAINED_DIRECTORY

STEP_BUDGETS = {"gso": 6000, "eth80": 4400}
FINE_TUNING_FLAGS = "--steps", 5000, "--seed", 1, "--learning-rate", 2e-3, "--guide-delay", 0.7


def ensure_dataset(name: str) -> Path:
    if not (path := WORK_DIRECTORY / f"{name}.h5").exists():
        with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(get_source_path(f"{name}.zip")) as archive:
            archive.extractall(directory)
            run_command("data", "import", Path(directory, name), "--out", path, "--size", 128)
    return path


def ensure_run(name: str) -> Path | str:
    """Train `gso` or `eth80` if needed. Any other name is a run of its own, such as `pretrained`."""
    if name not in STEP_BUDGETS:
        return name
    return _train(name, "--data", ensure_dataset(name), "--steps", STEP_BUDGETS[name])


def _train(name: str, *options: object) -> Path:
    path = WORK_DIRECTORY / name
    if not (path.exists() and u3d.load(path).budget_fraction >= 1):
        run_command("train", "images", "--out", path, *options, *["--resume"] * path.exists())
    return path


def build_pretrained() -> None:
    """Fine-tune `gso`, and replace the run that ships with the package by the result."""
    path = _train("gso-long", "--data", ensure_dataset("gso"), "--init-from", ensure_run("gso"), *FINE_TUNING_FLAGS)
    with tempfile.TemporaryDirectory() as directory:
        u3d.load(path).save(Path(directory, "run"))  # This leaves out the optimiser's state.
        shutil.copytree(Path(directory, "run"), PRETRAINED_DIRECTORY, dirs_exist_ok=True)


def load_true_solids() -> dict[str, torch.Tensor]:
    """GSO's solids at 64³, by name."""
    archive = np.load(get_source_path("gso_truth.npz"))
    return dict(zip(archive["names"], torch.from_numpy(archive["solids"]), strict=True))


def print_means(rows: list[dict[str, float]]) -> None:
    for name in rows[0]:
        values = np.array([row[name] for row in rows])
        print(f"{name}: {values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}", flush=True)


if __name__ == "__main__":
    build_pretrained()
