"""Completion and denoising of a volume."""

from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from u3d_pyro.inference.draws import get_chunk_size, infer, inference_context
from u3d_pyro.inference.posterior import require_sample_count, sample_canvases
from u3d_pyro.likelihoods.voxels import compute_clean_posterior
from u3d_pyro.nn.level_field import sample_levels
from u3d_pyro.presets.base import VolumePreset
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.representations.voxels import OccupancyGrid
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch, Voxels
from u3d_pyro.utils import InputError, fork_seeded_rng, require

Method = Literal["condition", "chain"]
INITIAL_FLIP_PROBABILITY, EM_ITERATIONS = 0.1, 8


@torch.no_grad()
def complete(
    run: Run,
    solid: Bool[Tensor, "x y z"],
    known: Bool[Tensor, "x y z"],
    samples: int = 8,
    seed: int = 0,
    source: object = "the volume",
    *,
    method: Method = "condition",
    rounds: int = 100,
) -> Shapes:
    """Sample complete shapes that keep the known voxels.

    Args:
        run: A run that learned from volumes.
        solid: The volume. Its values outside `known` have no effect.
        known: False where a voxel is missing.
        samples: The number of shapes.
        seed: The random seed.
        source: How an error names the volume.
        method: `condition` gives the known voxels to the model as its context. `chain` is the paper's Markov chain.
        rounds: Iterations of that chain.

    Returns:
        The samples, on the CPU.
    """
    require(method in ("condition", "chain"), f"method must be condition or chain, not {method!r}")
    config = _require_independent_voxels(run, "complete")
    batch = run.admit(Batch(context=Voxels(solid[None], known[None])), source)
    with fork_seeded_rng(seed):
        if method == "chain":
            require(rounds >= 1, f"rounds must be at least 1, not {rounds}")
            require_sample_count(samples)
            assert batch.context
            chunks = torch.zeros(samples, dtype=torch.long).split(get_chunk_size(run, 1))
            occupancy = torch.cat([_run_markov_chain(run, batch.context[chunk], rounds) for chunk in chunks]).cpu()
            levels = sample_levels(samples, run.resolution)
        else:
            require(config.incomplete, f"{run.name}: was trained with --incomplete 0, so only the chain can complete")
            occupancy, levels = _sample_occupancy(run, batch, samples)
        return _cut_solids(occupancy.where(~known, solid.float()), levels)


def _run_markov_chain(run: Run, partial: Voxels, rounds: int) -> Float[Tensor, "chains x y z"]:
    """Sample z given the current volume, then a volume given z, and keep only its missing voxels.

    The fine latents would only copy the current volume. So if the model was trained with early stops, most iterations
    take only its first write, and the others are added one by one towards the end.
    """
    x, core = Voxels(partial.solid & ~partial.missing), run.model.core
    write_count = len(core.steps)
    for remaining in reversed(range(rounds)):
        omitted_count = 3 * write_count * remaining // rounds if run.config.early_stops else 0
        with inference_context(run), core.limit_steps(max(1, write_count - omitted_count)):
            occupancy = infer(run, Batch(observed=x)).occupancy[0]
        x = Voxels(occupancy.bernoulli().bool().where(partial.missing, partial.solid))
    return occupancy


@torch.no_grad()
def denoise(
    run: Run,
    noisy: Bool[Tensor, "x y z"],
    samples: int = 8,
    seed: int = 0,
    source: object = "the volume",
    *,
    flip: float | None = None,
) -> Shapes:
    """Sample the shape as it was before noise inverted some voxels.

    Args:
        run: A run that learned from volumes, with `noisy` above zero.
        noisy: The volume.
        samples: The number of shapes.
        seed: The random seed.
        source: How an error names the volume.
        flip: The probability that a voxel was inverted. By default it is estimated by expectation maximisation.

    Returns:
        The samples, on the CPU.
    """
    config = _require_independent_voxels(run, "denoise")
    require(config.noisy, f"{run.name}: was trained with --noisy 0, so it cannot denoise")
    require(flip is None or 0 < flip < 0.5, f"flip must lie between 0 and 0.5, not {flip}")
    probability = flip or INITIAL_FLIP_PROBABILITY
    batch = run.admit(Batch(observed=Voxels(noisy[None], flip=probability)), source)
    with fork_seeded_rng(seed):
        occupancy, levels = _sample_occupancy(run, batch, samples)
        for _ in range(0 if flip else EM_ITERATIONS):
            probability = (compute_clean_posterior(occupancy, noisy, probability) - noisy.float()).abs().mean().item()
        return _cut_solids(compute_clean_posterior(occupancy, noisy, probability), levels)


def _sample_occupancy(
    run: Run, batch: Batch, samples: int
) -> tuple[Float[Tensor, "samples x y z"], Float[Tensor, "samples x y z"]]:
    """Each sample's occupancy and level field, on the CPU."""
    canvases, levels = sample_canvases(run, batch, samples)
    assert levels is not None
    with inference_context(run):
        return run.model.representation.to_shapes(canvases).voxels[..., 0], levels.cpu()


def _cut_solids(occupancy: Float[Tensor, "samples x y z"], levels: Float[Tensor, "samples x y z"]) -> Shapes:
    return OccupancyGrid("none").to_level_sets(occupancy[..., None], levels)


def _require_independent_voxels(run: Run, operation: str) -> VolumePreset:
    if isinstance(run.config, VolumePreset) and run.config.has_independent_voxels:
        return run.config
    raise InputError(
        f"{run.name}: is a run of {run.config.name}, and {operation} needs one of volumes or paper-volumes"
    )
