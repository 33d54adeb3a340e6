"""A training step: its data and Pyro overhead, and its cost on more data, at 64³ and in two processes."""

import json
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyro
import torch
import tyro
from commands import WORK_DIRECTORY, run_command
from modelnet import ensure_dataset, train_run
from timing import measure_milliseconds

import u3d_pyro as u3d
from u3d_pyro.data.domain import Domain
from u3d_pyro.data.samplers.factory import create_sampler
from u3d_pyro.training.module import TrainingModule
from u3d_pyro.utils.seeding import fork_seeded_rng


def compute_untraced_loss(run: u3d.Run, batch: u3d.Batch) -> torch.Tensor:
    """Compute the training loss without Pyro's handlers, sites or traces."""
    model, guide = run.model, run.guide
    state, loss = model.start(batch), 0
    x = guide.encode(batch, state)
    for t in model.core.steps:
        z = (q := guide.posterior(t, x, state)).rsample()
        loss, state = loss + (q.log_prob(z) - model.prior(t, state).log_prob(z)).sum(), model.step(t, state, z)
    rendering, images = model.projection(model.develop(state), batch.observed.cameras), {}
    for kind in model.likelihood.kinds:
        images[kind] = batch.observed.pixels(kind)
        loss = loss - model.likelihood(kind, rendering, images, batch.observed.known).log_prob(images[kind]).sum()
    return loss


def measure_overhead(steps: int = 40) -> None:
    """Measure Pyro's overhead as the forward time beyond `compute_untraced_loss`, with the guide in every step."""
    data, config = u3d.Dataset(ensure_dataset("shaded")), u3d.Config()
    run = u3d.Run.initialise(config, Domain.from_dataset(data, config), {})
    module, sampler, times = TrainingModule(run), create_sampler(data, "train", config, run.domain), []
    for step in range(steps):
        start = time.perf_counter()
        batch = sampler[step]
        load_end = time.perf_counter()
        module.train_step(batch)
        step_end = time.perf_counter()
        # Pyro's overhead is independent of the batch size, and one object minimises the networks' timing noise.
        single_object_batch = batch.map(lambda tensor: tensor[:1])
        with pyro.validation_enabled(False):
            calls = (
                partial(module.compute_loss, single_object_batch),
                partial(compute_untraced_loss, run, single_object_batch),
            )
            torch.testing.assert_close(*(fork_seeded_rng(step)(call)() for call in calls), rtol=1e-3, atol=1)
            times.append(
                [
                    1000 * (load_end - start),
                    1000 * (step_end - load_end),
                    *(measure_milliseconds(call, 3) for call in calls),
                ]
            )
    loading_ms, training_ms, traced_ms, untraced_ms = np.array(times[5:]).mean(0)
    overhead_fraction = (loading_ms + traced_ms - untraced_ms) / (loading_ms + training_ms)
    print(
        f"A step of {loading_ms + training_ms:.0f} ms: data {loading_ms:.1f} ms "
        f"and Pyro {traced_ms - untraced_ms:.1f} ms, {overhead_fraction:.1%}"
    )


def ensure_tenfold_dataset() -> Path:
    """Return a file with ten copies of the shaded dataset, written chunk by chunk."""
    if not (path := WORK_DIRECTORY / "tenfold.h5").exists():
        with h5py.File(shutil.copy(ensure_dataset("shaded"), path.with_suffix(".partial")), "r+") as file:
            for key in set(file) - {"views"}:
                rows, dtype = file[key][:], file[key].dtype
                del file[key]
                file.create_dataset(key, data=np.concatenate([rows] * 10), dtype=dtype)
            for array in file["views"].values():
                count = len(array)
                array.resize(10 * count, 0)
                if array.chunks[0] > 1 or array.ndim < 3 or array.shape[1] == 3:
                    array[count:] = np.concatenate([array[:count]] * 9)
                    continue
                for row in range(count):
                    _, chunk = array.id.read_direct_chunk((row, *[0] * (array.ndim - 1)))
                    for copy in range(1, 10):
                        array.id.write_direct_chunk((copy * count + row, *[0] * (array.ndim - 1)), chunk)
        path.with_suffix(".partial").rename(path)
    return path


def measure_scaling(steps: int = 150) -> None:
    shaded = ensure_dataset("shaded")
    for name, data, count, flags in [
        ("ModelNet10", shaded, steps, []),
        ("ten times over", ensure_tenfold_dataset(), steps, []),
        ("two processes of 4 objects", shaded, steps, ["--devices", 2, "--batch-size", 4]),
        ("64³", shaded, steps // 5, ["--resolution", 64]),
    ]:
        with tempfile.TemporaryDirectory() as output_directory:
            peak_gb = run_command(
                "train", "images", "--data", data, "--out", output_directory, "--steps", count, *flags
            )
            last_row = json.loads(Path(output_directory, "metrics.jsonl").read_text().splitlines()[-1])
        print(
            f"{name}: {1000 * last_row['seconds'] / count:.0f} ms a step, with validation; {peak_gb:.2f} GB", flush=True
        )


def train_at_high_resolution(minutes: float = 10, objects: int = 200) -> None:
    """Train at 64³ on the shaded track, and score against the 32³ ground truth."""
    peak_gb = train_run(path := WORK_DIRECTORY / "shaded-fine", "shaded", "--resolution", 64, "--minutes", minutes)
    run = u3d.load(path)
    print(f"{run.progress.steps} steps; {peak_gb:.2f} GB")
    print(
        u3d.describe_scores(
            u3d.evaluate(run, ensure_dataset("truth"), samples=8, particles=1, objects=objects).summary()
        )
    )


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {"overhead": measure_overhead, "sizes": measure_scaling, "fine": train_at_high_resolution}
    )
