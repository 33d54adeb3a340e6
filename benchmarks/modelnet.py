"""The ModelNet10 files and runs that the benchmarks share. Each is built on first use, by the u3d command.

Run this file with the names of runs to train them without scoring.
"""

import json
import shutil
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from commands import WORK_DIRECTORY, get_source_path, import_modelnet, run_command

STEP_BUDGET = 7600  # What two cores take in 20 minutes.
VARIANT_FLAGS = {"": [], "twin": ["--latents", 0], "second": ["--seed", 1], "long": ["--steps", 3 * STEP_BUDGET]}
RENDER_FLAGS = {"truth": [], "depth": ["--no-volumes"], "shaded": ["--no-volumes", "--no-depth"]}


def ensure_dataset(name: str) -> Path:
    """`shaded` and `depth` hold only images. `truth` holds the same views with volumes, for scoring."""
    path = WORK_DIRECTORY / f"{name}.h5"
    if path.exists():
        return path
    if name == "volumes":
        import_modelnet(32, path)
    else:
        run_command("data", "render", ensure_dataset("volumes"), "--out", path, *RENDER_FLAGS[name])
    return path


def ensure_ood_dataset(name: str) -> Path:
    """Return out-of-distribution test views: `solids` are randomly rotated primitives, and `jets` are aircraft."""
    import u3d_pyro as u3d

    volumes, views = WORK_DIRECTORY / f"{name}.h5", WORK_DIRECTORY / f"{name}-views.h5"
    if not views.exists():
        if name == "solids":
            u3d.make_primitives(volumes, objects=600, resolution=32, sides=(16, 26), shift=2)
        else:
            jets = u3d.import_data(get_source_path("meshes/jets"), WORK_DIRECTORY / "jets-meshes.h5", up="y")
            u3d.write_dataset(volumes, (replace(jets.item(index), split="test") for index in range(len(jets))))
        u3d.render_dataset(volumes, views, meshes=False)
    return views


def train_run(path: Path, track: str, *options: object) -> float:
    """Start or resume a run, and return its peak memory in GB."""
    return run_command(
        "train", "images", "--data", ensure_dataset(track), "--out", path, *options, *["--resume"] * path.exists()
    )


def ensure_run(name: str) -> Path:
    """Train `shaded`, `depth` or a variant such as `shaded-second` if needed; return its directory."""
    track, _, variant = name.partition("-")
    path, done = WORK_DIRECTORY / name, threading.Event()
    if not (path / "cost.json").exists():
        threading.Thread(target=_archive_checkpoints, args=(path, done), daemon=True).start()
        peak_gb = train_run(path, track, "--steps", STEP_BUDGET, *VARIANT_FLAGS[variant])
        done.set()
        (path / "cost.json").write_text(json.dumps({"peak_gb": peak_gb}))
    return path


def _archive_checkpoints(path: Path, done: threading.Event) -> None:
    """Copy the checkpoint every two minutes, for `learning_curve.py`."""
    while not done.wait(120):
        archive_directory = path.with_name(f"{path.name}.history") / str(time.time_ns())
        archive_directory.mkdir(parents=True)
        for file in ("run.json", "checkpoint.safetensors", "training_objects.safetensors"):
            shutil.copy(path / file, archive_directory)


def load_scores(name: str, split: str) -> dict[str, Any]:
    """Return the `scores.json` of `u3d evaluate`, running the command if needed."""
    output_directory = ensure_run(name) / f"scores-{split}"
    if not output_directory.exists():
        run_command(
            "evaluate",
            ensure_run(name),
            "--data",
            ensure_dataset("truth"),
            "--split",
            split,
            "--particles",
            2,
            "--out",
            output_directory,
        )
    return json.loads((output_directory / "scores.json").read_text())


if __name__ == "__main__":
    for run in sys.argv[1:]:
        ensure_run(run)
