"""Batches of images. Volumes and labels are never read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Int
from numpy import ndarray

from u3d_pyro.data.dataset import Dataset, to_float_views
from u3d_pyro.data.orientation import has_shared_orientation
from u3d_pyro.data.samplers.augmentation import mirror_views, rotate_views
from u3d_pyro.data.samplers.base import BatchSampler
from u3d_pyro.presets.base import ImagePreset
from u3d_pyro.structures import Batch, Views
from u3d_pyro.utils import copy_to_device, split_into_chunks

MAX_AUGMENTED_OBJECTS = 2000  # A larger set has less need of it.


class ViewSampler(BatchSampler):
    """For given poses: some views as context, and more as the observation."""

    config: ImagePreset

    @property
    def augments(self) -> bool:
        if self.config.augment == "auto":
            is_smooth = self.config.has_smooth_surface(self.dataset.voxelised)
            return is_smooth and len(self.objects) <= MAX_AUGMENTED_OBJECTS
        return self.config.augment == "on"

    @cached_property
    def rotates(self) -> bool:
        """Whether augmentation includes rotation, which would discard an orientation that the objects share."""
        return self.config.augment == "on" or not has_shared_orientation(self.dataset, self.objects)

    def sample_batch(self, objects: Int[ndarray, " objects"], rng: np.random.Generator) -> Batch:
        config, view_count = self.config, self.dataset.view_counts[objects].max()
        frequencies = np.array(config.context_views)
        # At least one view stays out of the context, or there is nothing hidden to learn about.
        context_count = min(rng.choice(len(frequencies), p=frequencies / frequencies.sum()), max(view_count - 1, 1))
        unscored_count = context_count if config.fixed_context and view_count > 1 else 0
        # Only the views outside the context show the model how much it still does not know.
        least_count = context_count + max(1, context_count // 2) - unscored_count
        scored_count = max(rng.integers(*config.observed_views, endpoint=True), least_count)
        order = self.shuffle_views(objects, rng, unscored_count)
        views = self.dataset.read_stored_views(objects, order[:, : unscored_count + scored_count], self.kinds)
        if self.augments:
            views = mirror_views(views) if rng.random() < 0.5 else views
            views = rotate_views(views, rng) if self.rotates else views
        stride = config.get_pixel_stride(self.dataset.size)
        observed = to_float_views(views[:, unscored_count:].strided(stride, *rng.integers(stride, size=2).tolist()))
        context = to_float_views(views[:, :context_count]) if context_count else None
        if context and rng.random() < config.occlusion:
            context = _occlude(context, rng)
        return Batch(context=context, observed=observed)

    def create_validation_batches(self, objects: Int[ndarray, " objects"]) -> list[Batch]:
        context_count, batch_size = self.config.scoring_views, self.config.batch_size
        objects = objects[self.dataset.view_counts[objects] > context_count]
        return [
            batch for _, batch in iterate_scoring_batches(self.dataset, objects, self.kinds, batch_size, context_count)
        ]


class UnposedImageSampler(BatchSampler):
    """For latent poses: one whole image of each object, and no context."""

    config: ImagePreset

    def sample_batch(self, objects: Int[ndarray, " objects"], rng: np.random.Generator) -> Batch:
        views = self.dataset.views(objects, self.shuffle_views(objects, rng)[:, :1], self.kinds)
        return Batch(observed=_occlude(views, rng) if rng.random() < self.config.occlusion else views)

    def create_validation_batches(self, objects: Int[ndarray, " objects"]) -> list[Batch]:
        chunks, first_view = split_into_chunks(objects, self.config.batch_size), np.zeros((1, 1), int)
        return [Batch(observed=self.dataset.views(chunk, first_view, self.kinds)) for chunk in chunks]


def _occlude(views: Views, rng: np.random.Generator) -> Views:
    """Mark as unknown one side of a random line near the centre of each image."""
    device = views.mask.device
    rows, columns = (torch.linspace(-1, 1, count, device=device) for count in views.cameras.size)
    lines = rng.uniform((0, -0.2), (2 * np.pi, 0.4), (*views.cameras.shape, 1, 1, 2))
    angle, offset = copy_to_device(torch.from_numpy(lines).float(), device).unbind(-1)
    known = angle.cos() * rows[:, None] + angle.sin() * columns < offset
    return replace(views, known=known if views.known is None else known & views.known)


def iterate_scoring_batches(
    dataset: Dataset,
    objects: Int[ndarray, " objects"],
    kinds: Sequence[str],
    batch_size: int,
    context_count: int = 1,
    scored_count: int = 3,
) -> Iterator[tuple[Int[ndarray, " batch_size"], Batch]]:
    """Each object's first `context_count` views as context, and the next `scored_count`, unstrided, as observed."""
    for chunk in split_into_chunks(objects, batch_size):
        views = dataset.views(chunk, np.arange(context_count + scored_count)[None], kinds)
        yield (
            chunk,
            Batch(context=views[:, :context_count] if context_count else None, observed=views[:, context_count:]),
        )
