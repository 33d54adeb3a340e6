"""Score a dataset's objects one by one, each with its own seed, in this process or in several."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

import loky
import torch
from jaxtyping import Int
from numpy import ndarray

from u3d_pyro.data.domain import CameraRangeError
from u3d_pyro.presets.variants import EXECUTED_FILES, execute_files
from u3d_pyro.runs.run import Run
from u3d_pyro.utils import console, fork_seeded_rng, ordered_map, require, track, use_one_thread

Result = TypeVar("Result")
MAX_WORKER_COUNT = 8  # It bounds the memory, since each process loads torch and the run.
MIN_PARALLEL_OBJECTS = 16  # Fewer keep all of torch's threads, since a process takes seconds to start.


def score_objects(
    run: Run, score: Callable[[int], Result], indices: Int[ndarray, " objects"], seed: int, workers: int | None
) -> dict[int, Result]:
    """Call `score` on each object with its own seed. Skip those with a camera out of range, unless all have one."""
    require(workers is None or workers >= 1, f"workers must be at least 1, not {workers}")
    if workers is None and len(indices) >= MIN_PARALLEL_OBJECTS:
        workers = min(torch.get_num_threads(), loky.cpu_count(), MAX_WORKER_COUNT)  # Torch ignores a CPU quota.
    workers = workers if workers and run.device.type == "cpu" else 1
    # The thread count sets the rounding, which must not depend on the process that takes an object.
    with use_one_thread() if workers > 1 else nullcontext():
        initialiser = partial(execute_files, EXECUTED_FILES)
        outcomes = ordered_map(partial(_score_object, score, seed), indices.tolist(), workers, initialiser)
        outcomes_by_index = dict(zip(indices.tolist(), track(outcomes, "Scoring", len(indices)), strict=True))
    errors = [str(outcome) for outcome in outcomes_by_index.values() if isinstance(outcome, CameraRangeError)]
    require(len(errors) < len(indices), "".join(errors[:1]))
    for message in errors:
        console.print(f"Skipped {message}")
    return {index: x for index, x in outcomes_by_index.items() if not isinstance(x, CameraRangeError)}


@torch.no_grad()
def _score_object(score: Callable[[int], Result], seed: int, index: int) -> Result | CameraRangeError:
    try:
        with fork_seeded_rng(seed, index):
            return score(index)
    except CameraRangeError as error:
        return error
