"""The end-to-end demo: generate shapes, train on images of them, and score against the ground-truth volumes."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.item import Item
from u3d_pyro.data.synthetic.furniture import make_furniture
from u3d_pyro.data.synthetic.render import render_dataset
from u3d_pyro.evaluation.evaluate import Evaluation, evaluate
from u3d_pyro.presets.images.config import Config
from u3d_pyro.renderers.cast import cast
from u3d_pyro.structures import Camera
from u3d_pyro.training.train import train
from u3d_pyro.utils import PathLike, console, require_writable_output
from u3d_pyro.visualization.figures import render_comparison_figure

DEFAULT_STEP_COUNT = 1500
EXAMPLE_LABELS = "cabinet", "desk", "sofa", "chair", "bed", "screen"


def run_demo(
    out: PathLike,
    minutes: float | None = None,
    objects: int = 1000,
    steps: int | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
) -> Evaluation:
    """Train the preset `images` on rendered procedural furniture, and evaluate it.

    Args:
        out: The output directory, which must be new or empty. It receives the run, `demo.png`, the training set
            `images.h5`, and `truth.h5`, which also has the volumes.
        minutes: A budget in time, instead of steps.
        objects: The number of objects to generate, over all splits.
        steps: The budget in training steps; by default 1,500.
        device: Where to train. auto takes a CUDA device if there is one.

    Returns:
        The scores on the test split.
    """
    steps = DEFAULT_STEP_COUNT if steps is None and minutes is None else steps
    out, config = Path(out), Config(minutes=minutes, steps=steps, device=device)
    require_writable_output(out)
    with tempfile.TemporaryDirectory() as directory:
        solids_file, images_file, truth_file = (Path(directory, f"{name}.h5") for name in ("solids", "images", "truth"))
        console.print(f"Rendering 12 views each of {objects} random pieces of furniture.")
        make_furniture(solids_file, objects)
        render_dataset(solids_file, images_file, depth=False, volumes=False)
        dataset = render_dataset(solids_file, truth_file, depth=False)
        budget = f"{steps} steps" if steps else f"{minutes:g} minutes"
        console.print(f"Training for {budget} on grey images and masks, without 3D supervision.")
        run = train(images_file, out, config)
        evaluation = evaluate(run, truth_file)
        render_comparison_figure(run, _create_examples(dataset)).save(out / "demo.png")
        for file in (images_file, truth_file):
            shutil.move(file, out)
    return evaluation


def _create_examples(dataset: Dataset) -> Iterator[Item]:
    """Yield the first test object of each class, seen from behind, which hides its shape, and then from the front."""
    indices, cameras = dataset.fresh("test")[0], Camera.orbit(torch.tensor([110.0, 240.0]), torch.tensor([8.0, 25.0]))
    first_indices = [index for label in EXAMPLE_LABELS for index in indices[dataset.labels[indices] == label][:1]]
    for item in map(dataset.item, first_indices or indices[:1]):
        assert item.volume is not None
        yield replace(item, views=cast(item.volume, cameras))
