"""The datasets and runs of the volume experiments. Each is built on first use, by the u3d command.

Run this file with the names of runs to train them without scoring.
"""

import sys
from pathlib import Path

import modelnet
import torch
from commands import WORK_DIRECTORY, get_source_path, import_modelnet, run_command
from jaxtyping import Float
from torch import Tensor

import u3d_pyro as u3d
from u3d_pyro.evaluation.metrics import compute_mean_and_error

CLASS_NAMES = ["bathtub", "bed", "chair", "desk", "dresser", "monitor", "night stand", "sofa", "table", "toilet"]
CONVNET_PATH = Path(__file__).parents[1] / "models" / "convnet.py"
THREE_VIEW_FLAGS = "--context-views 0 0 0 1"
LEARNED_CAMERA_FLAGS = "--observed-views 10 10 --fixed-context --no-colour --occlusion 0 --batch-size 4"
UNCONDITIONAL_FLAGS = "--context-views 1 --labelled 0 --incomplete 0 --noisy 0"
SWEEP_WRITE_COUNTS = (2, 6, 12)
# Each run's dataset, and its preset with any options.
RUNS = {
    "furniture": ("modelnet30", "volumes --steps 9500"),
    "codec": ("modelnet30", "volumes-codec --minutes 10"),
    "codec-brief": ("modelnet30", "volumes-codec --steps 1000"),
    "codec-twin": ("modelnet30", "volumes-codec --steps 1000 --latents 0"),
    "necker": ("necker", "volumes --steps 1200 --completion-kl-factor 8"),
    "necker-paper": ("necker", f"paper-volumes --steps 1500 --writes 4 --batch-size 16 {UNCONDITIONAL_FLAGS}"),
    "camera": ("fixed-views", "learned-camera --minutes 10"),
    "marcher": (
        "fixed-views",
        f"images --minutes 10 --architecture slabs --guide-delay 0 {THREE_VIEW_FLAGS} {LEARNED_CAMERA_FLAGS}",
    ),
    **{name: (f"{name}-views", "volumes-views --minutes 10") for name in ("primitives", "mnist3d")},
    **{
        f"{name}-convnet": (f"{name}-views", f"volumes-views --minutes 10 {THREE_VIEW_FLAGS}")
        for name in ("primitives", "mnist3d")
    },
    **{
        f"paper-{t}": ("mnist3d", f"paper-volumes --steps 1500 --writes {t} {UNCONDITIONAL_FLAGS}")
        for t in SWEEP_WRITE_COUNTS
    },
}


def load_dataset(name: str) -> u3d.Dataset:
    path = WORK_DIRECTORY / f"{name}.h5"
    if not path.exists():
        match name.split("-"):
            case ["modelnet30"]:
                import_modelnet(30, path)
            case ["necker"]:
                run_command("data", "make", "necker", "--out", path)
            case ["primitives"]:
                run_command("data", "make", "primitives", "--out", path, "--objects", 10000)
            case ["mnist3d"]:
                run_command(
                    "data", "make", "mnist3d", "--mnist", get_source_path("mnist"), "--out", path, "--objects", 20000
                )
            case ["fixed", "views"]:
                volumes = modelnet.ensure_dataset("volumes")
                run_command("data", "render", volumes, "--out", path, "--views", 13, "--fixed", 3, "--no-volumes")
            case [volumes, "views"]:
                volumes = load_dataset(volumes).path
                run_command("data", "render", volumes, "--out", path, "--views", 3, "--fixed", 3, "--no-depth")
    return u3d.Dataset(path)


def load_run(name: str) -> u3d.Run:
    (data, options), path, model = RUNS[name], WORK_DIRECTORY / name, CONVNET_PATH if name.endswith("convnet") else None
    if not (path / "trained").exists():
        extra_flags = ["--model", model] * bool(model) + ["--resume"] * path.exists()
        run_command("train", *options.split(), "--data", load_dataset(data).path, "--out", path, *extra_flags)
        (path / "trained").touch()
    return u3d.load(path, model=model)


def format_mean(values: Float[Tensor, " objects"] | list[Tensor], digits: int = 3) -> str:
    """Format the mean of `values` and its standard error."""
    mean, error = compute_mean_and_error("", torch.hstack(list(values))).values()
    return f"{mean:.{digits}f} ± {error:.{digits}f}"


if __name__ == "__main__":
    for run in sys.argv[1:]:
        load_run(run)
