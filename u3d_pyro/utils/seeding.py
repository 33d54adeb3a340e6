"""Reproducible random number generation that does not change the caller's RNG state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from u3d_pyro.utils.errors import require

# Torch's generators and Pyro's handler stack belong to the process, so threads run a model one at a time.
GLOBAL_STATE_LOCK = threading.RLock()


def _create_seed_sequence(keys: tuple[int, ...]) -> np.random.SeedSequence:
    require(min(keys) >= 0, f"seed must be zero or more, not {min(keys)}")
    return np.random.SeedSequence(keys)


def create_generator(*keys: int) -> np.random.Generator:
    return np.random.default_rng(_create_seed_sequence(keys))


@contextmanager
def fork_seeded_rng(*keys: int) -> Iterator[None]:
    """Seed torch's generators from `keys` inside the block, and restore their state afterwards."""
    seed = int(_create_seed_sequence(keys).generate_state(1)[0])
    # Work on the CPU must not start CUDA, whose driver may be unusable. A CUDA graph is seeded when it is replayed.
    uses_cuda = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
    with GLOBAL_STATE_LOCK, torch.random.fork_rng(devices=range(torch.cuda.device_count() if uses_cuda else 0)):
        torch.default_generator.manual_seed(seed)
        if uses_cuda:
            torch.cuda.manual_seed_all(seed)
        yield
