"""Random poses, and the loop that writes a dataset of random volumes."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy import ndarray
from scipy.spatial.transform import Rotation

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.item import Item
from u3d_pyro.data.writing import write_dataset
from u3d_pyro.utils import PathLike, create_generator, require, track

TEST_FRACTION = 0.1
Volume = Bool[ndarray, "x y z"]


def sample_rotation(generator: np.random.Generator) -> Float[ndarray, "3 3"]:
    return Rotation.from_quat(generator.normal(size=4)).as_matrix()


def sample_posed_grid(resolution: int, shift: float, generator: np.random.Generator) -> Float[ndarray, "3 x y z"]:
    """Return the cell centres, in voxels, in a local frame with a random rotation and a translation up to `shift`."""
    rotation = sample_rotation(generator).astype("f4")
    centre = generator.uniform(-shift, shift, (3, 1)).astype("f4")
    x, y, z = np.einsum("ia,ac->aic", rotation, np.arange(resolution, dtype="f4") - (resolution - 1) / 2 - centre)
    return x[:, :, None, None] + y[:, None, :, None] + z[:, None, None, :]


def generate_dataset(
    out: PathLike, sample_object: Callable[[np.random.Generator], tuple[str, Volume]], objects: int, seed: int
) -> Dataset:
    """Write `objects` labelled volumes from `sample_object` to `out`. The last 10% are the test split."""
    require(objects >= 1, f"objects must be at least 1, not {objects}")

    def iterate_items() -> Iterator[Item]:
        for index in track(range(objects), "Generating"):
            label, volume = sample_object(create_generator(seed, index))
            split = "train" if index < objects * (1 - TEST_FRACTION) else "test"
            yield Item(f"solid_{index:05d}", split, label, torch.from_numpy(volume))

    return write_dataset(out, iterate_items(), seed=seed, split_by_index=True)
