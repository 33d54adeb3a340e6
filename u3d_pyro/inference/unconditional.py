"""Shapes sampled with no input but a label."""

import torch

from u3d_pyro.geometry.grid import measure_largest_component
from u3d_pyro.inference.chain import sample_by_chain, supports_chain
from u3d_pyro.inference.posterior import (
    convert_canvases,
    create_batch,
    require_sample_count,
    sample_canvases,
    sample_shapes,
)
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch
from u3d_pyro.utils import fork_seeded_rng, require

DEFAULT_ROUND_COUNT = 3


def sample(run: Run, samples: int = 8, seed: int = 0, *, label: str | None = None, rounds: int | None = None) -> Shapes:
    """Sample shapes with no input.

    Args:
        run: The run.
        samples: The number of shapes.
        seed: The random seed.
        label: A class to condition on, for a run on labelled volumes.
        rounds: For a run that infers solids from one view, iterations of a Gibbs chain, each of which renders a sample
            and samples again given that view. For a run on volumes, each round replaces the samples that are more
            fragmented than its training shapes. The default is 3 for these runs. With 0, samples are the prior's.

    Returns:
        The samples, on the CPU.
    """
    run.require_shapes()
    require_sample_count(samples)
    batch, is_volume_run = create_batch(run, label), run.config.has_independent_voxels
    rounds = DEFAULT_ROUND_COUNT * (is_volume_run or supports_chain(run)) if rounds is None else rounds
    require(rounds >= 0, f"rounds must be zero or more, not {rounds}")
    with fork_seeded_rng(seed):
        if not rounds:
            return sample_shapes(run, batch, samples)
        if is_volume_run:
            return _sample_by_rejection(run, batch, samples, rounds)
        return sample_by_chain(run, samples, rounds)


def _sample_by_rejection(run: Run, batch: Batch, sample_count: int, round_count: int) -> Shapes:
    """Sample the prior, truncated to solids whose largest component is as dominant as in the training shapes."""
    (canvases, levels), rejected = sample_canvases(run, batch, sample_count), torch.arange(sample_count)
    assert levels is not None
    for _ in range(round_count):
        solids = convert_canvases(run, canvases[rejected], levels[rejected]).samples
        rejected = rejected[measure_largest_component(solids) < run.domain.min_component_fraction]
        if not len(rejected):
            break
        canvases[rejected], levels[rejected] = sample_canvases(run, batch, len(rejected))  # type: ignore[assignment]
    return convert_canvases(run, canvases, levels)
