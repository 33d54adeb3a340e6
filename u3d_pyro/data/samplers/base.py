"""The order of training batches."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from jaxtyping import Int
from numpy import ndarray

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.presets.settings import LoopSettings
from u3d_pyro.structures import Batch
from u3d_pyro.utils import create_generator


class BatchSampler(torch.utils.data.Dataset[Batch]):
    """Batch `n` depends only on the seed and `n`, so loader workers and resuming change nothing."""

    is_fork_safe = True

    def __init__(self, dataset: Dataset, split: str, config: LoopSettings, kinds: Sequence[str]) -> None:
        self.dataset, self.objects, self.config, self.kinds = dataset, dataset.split(split), config, kinds
        self._epoch, self._permutation = -1, self.objects
        self._rank, self._shard_count = 0, 1

    def shard(self, rank: int, shard_count: int) -> Self:
        """Take one shard of each step's objects. All shards have the same kind of context."""
        self._rank, self._shard_count = rank, shard_count
        return self

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.objects) // (self.config.batch_size * self._shard_count))

    def __getitem__(self, step: int) -> Batch:
        epoch, index = divmod(step, self.steps_per_epoch)
        if self._epoch != epoch:
            self._epoch, self._permutation = (
                epoch,
                create_generator(self.config.seed, 1, epoch).permutation(self.objects),
            )
        size = self.config.batch_size * self._shard_count
        objects = self._permutation[index * size : (index + 1) * size]
        objects = np.resize(objects, max(len(objects), self._shard_count))[self._rank :: self._shard_count]
        return self.sample_batch(objects, create_generator(self.config.seed, 0, step))

    @abstractmethod
    def sample_batch(self, objects: Int[ndarray, " objects"], rng: np.random.Generator) -> Batch:
        """A training batch of these objects."""

    @abstractmethod
    def create_validation_batches(self, objects: Int[ndarray, " objects"]) -> list[Batch]:
        """Deterministic batches of those of the objects that can be scored."""

    def shuffle_views(
        self, objects: Int[ndarray, " objects"], rng: np.random.Generator, fixed_count: int = 0
    ) -> Int[ndarray, "objects views"]:
        """A permutation of each object's view indices. The first `fixed_count` stay, and missing views come last."""
        counts = self.dataset.view_counts[objects]
        is_missing = np.arange(counts.max()) >= counts[:, None]
        keys = rng.random(is_missing.shape) + is_missing
        keys[:, :fixed_count] = np.arange(-fixed_count, 0)
        return keys.argsort(1)
