"""Generate Necker cubes: randomly rotated wireframes at the centre of the grid."""

import numpy as np

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.synthetic.generate import Volume, generate_dataset, sample_rotation
from u3d_pyro.geometry import frame
from u3d_pyro.utils import PathLike

RESOLUTION, CUBE_SIDE = 40, 10
CORNERS = CUBE_SIDE / 2 * frame.CORNERS


def make_necker(out: PathLike, *, objects: int = 4000, seed: int = 0) -> Dataset:
    """Generate a dataset of randomly rotated wireframe cubes with a side of 10 voxels, at 40³.

    Args:
        out: The dataset file to create.
        objects: Number of objects. The last 10% are the test split.
        seed: Random seed for the rotations and the validation split.

    Returns:
        The new dataset.

    Raises:
        InputError: If `out` exists, or `objects` is less than 1.
    """

    def sample_cube(generator: np.random.Generator) -> tuple[str, Volume]:
        return "", voxelise_wireframe(CORNERS @ sample_rotation(generator))

    return generate_dataset(out, sample_cube, objects, seed)


def voxelise_wireframe(corners: np.ndarray) -> Volume:
    """Voxelise the edges between 8 `corners`, with one voxel per slice along each edge's dominant axis."""
    volume = np.zeros((RESOLUTION,) * 3, bool)
    for start, end in corners[np.array(frame.EDGES)] + (RESOLUTION - 1) / 2:
        axis = np.abs(end - start).argmax()
        low, high = sorted([round(start[axis]), round(end[axis])])
        fractions = ((np.arange(low, high + 1) - start[axis]) / (end - start)[axis]).clip(0, 1)
        volume[tuple((start + fractions[:, None] * (end - start)).round().astype(int).T)] = True
    return volume
