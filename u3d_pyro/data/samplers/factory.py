"""The sampler that a config needs."""

import copy
import itertools
from collections.abc import Iterator

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.domain import Domain
from u3d_pyro.data.samplers.base import BatchSampler
from u3d_pyro.data.samplers.views import UnposedImageSampler, ViewSampler
from u3d_pyro.data.samplers.volumes import VolumeSampler
from u3d_pyro.presets.base import Preset, VolumePreset
from u3d_pyro.structures import Batch
from u3d_pyro.utils import PathLike


def create_sampler(dataset: Dataset, split: str, config: Preset, domain: Domain) -> BatchSampler:
    if 0 < dataset.colours < domain.colours:  # The copy reads grey as three equal channels.
        dataset = copy.copy(dataset)
        dataset.colours = domain.colours
    if isinstance(config, VolumePreset):
        return VolumeSampler(dataset, split, config, domain)
    dataset.require_views()
    domain.require_poses(dataset.posed, dataset.path)
    kinds = [kind for kind in domain.modalities.kinds if kind in dataset.kinds]
    return (ViewSampler if domain.posed else UnposedImageSampler)(dataset, split, config, kinds)


def training_batches(data: PathLike | Dataset, config: Preset, domain: Domain | None = None) -> Iterator[Batch]:
    """Iterate over the batches that `train` would take, for a loop of your own.

    Args:
        data: The dataset, or its file.
        config: The preset, with the batch size, the seed and the sampler's settings.
        domain: The run's `domain`, if it reads other kinds of image than a new run would, as after `init_from`.

    Returns:
        An endless iterator of batches on the CPU.
    """
    dataset = Dataset(data)
    sampler = create_sampler(dataset, "train", config, domain or Domain.from_dataset(dataset, config))
    return map(sampler.__getitem__, itertools.count())
