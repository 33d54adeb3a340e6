"""Batches of volumes, whose context is nothing, a label, some views or a part of the volume."""

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool, Int
from numpy import ndarray
from torch import Tensor

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.domain import Domain
from u3d_pyro.data.samplers.augmentation import apply_random_symmetry, sample_known_mask
from u3d_pyro.data.samplers.base import BatchSampler
from u3d_pyro.data.synthetic.mnist import extrude_stencil
from u3d_pyro.presets.base import VolumePreset
from u3d_pyro.renderers.cast import cast
from u3d_pyro.structures import Batch, Views, Voxels
from u3d_pyro.utils import require, split_into_chunks

FLIP_PROBABILITY_RANGE = (0.005, 0.2)
Solids = Bool[Tensor, "objects x y z"]


class VolumeSampler(BatchSampler):
    config: VolumePreset
    is_fork_safe = False  # It may cast rays, and Numba's threads do not survive a fork.

    def __init__(self, dataset: Dataset, split: str, config: VolumePreset, domain: Domain) -> None:
        dataset.require_volumes()
        super().__init__(dataset, split, config, [kind for kind in domain.modalities.kinds if kind in dataset.kinds])
        self.domain = domain
        # A task is a number of context views, or a name.
        context_views = config.context_views if domain.size[0] and dataset.kinds else config.context_views[:1]
        self.tasks: dict[int | str, float] = dict(enumerate(context_views))
        self.tasks |= {
            "label": config.labelled if domain.labels else 0,
            "part": config.incomplete,
            "noise": config.noisy,
        }
        require(any(self.tasks.values()), f"{dataset.path}: has no images, and every step asks for views as context")

    def sample_batch(self, objects: Int[ndarray, " objects"], rng: np.random.Generator) -> Batch:
        frequencies = np.array(list(self.tasks.values()))
        task = list(self.tasks)[rng.choice(len(frequencies), p=frequencies / frequencies.sum())]
        solids, labels = self._load_augmented(objects, rng), list(self.dataset.labels[objects])
        match task:
            case "label" if set(labels) <= set(self.domain.labels):
                return Batch(self.domain.encode_labels(labels, self.dataset.path), Voxels(solids))
            case "part":
                known = torch.stack([sample_known_mask(len(solid), rng) for solid in solids])
                return Batch(Voxels(solids, known), Voxels(solids))
            case "noise":
                flip = float(rng.uniform(*FLIP_PROBABILITY_RANGE))
                is_flipped = torch.from_numpy(rng.random(solids.shape, np.float32) < flip)
                return Batch(observed=Voxels(solids ^ is_flipped, flip=flip))
            case int(view_count) if view_count:
                return Batch(self._sample_views(objects, solids, view_count, rng), Voxels(solids))
        return Batch(observed=Voxels(solids))

    def create_validation_batches(self, objects: Int[ndarray, " objects"]) -> list[Batch]:
        context_count = self.config.scoring_views if self.domain.size[0] else 0
        chunks = split_into_chunks(objects, self.config.batch_size)
        return [load_volume_batch(self.dataset, chunk, context_count) for chunk in chunks]

    def _load_augmented(self, objects: Int[ndarray, " objects"], rng: np.random.Generator) -> Solids:
        dataset, config = self.dataset, self.config
        if dataset.has_stencils:
            solids = [extrude_stencil(stencil, dataset.resolution, rng) for stencil in dataset.stencils(objects)]
        else:
            solids = list(dataset.volumes(objects))
        return torch.stack([apply_random_symmetry(solid, config.rotate, config.mirror, rng) for solid in solids])

    def _sample_views(
        self, objects: Int[ndarray, " objects"], solids: Solids, view_count: int, rng: np.random.Generator
    ) -> Views:
        indices = self.shuffle_views(objects, rng)[:, :view_count]
        if not (self.dataset.has_stencils or self.config.mirror or self.config.rotate != "none"):
            return self.dataset.views(objects, indices, self.kinds)
        # The stored images show the volumes before augmentation, so they are rendered again from the same cameras.
        cameras = self.dataset.cameras(objects, indices)
        views = Views.join([cast(solid, cameras[index])[None] for index, solid in enumerate(solids)])
        assert views.colour is not None
        return replace(views, colour=views.colour.expand(*views.mask.shape, max(self.domain.colours, 1)))


def load_volume_batch(dataset: Dataset, objects: Int[ndarray, " objects"], context_count: int = 0) -> Batch:
    """The volumes as they are stored, with their first `context_count` views as context."""
    views = dataset.views(objects, np.arange(context_count)[None]) if context_count else None
    return Batch(views, Voxels(dataset.volumes(objects)))
