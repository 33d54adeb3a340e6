"""Generate volumes of one randomly posed cube, sphere, pyramid, cylinder, capsule or ellipsoid each."""

from collections.abc import Callable

import numpy as np

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.options import MAX_RESOLUTION
from u3d_pyro.data.synthetic.generate import Volume, generate_dataset, sample_posed_grid
from u3d_pyro.utils import PathLike, require

# Each primitive's longest side spans -1 to 1. `a` and `b` are its relative extents along the other axes.
INDICATOR_FUNCTIONS: dict[str, Callable[..., Volume]] = {
    "cube": lambda x, y, z, a, b: (abs(x) <= 1) & (abs(y) <= 1) & (abs(z) <= 1),
    "sphere": lambda x, y, z, a, b: x**2 + y**2 + z**2 <= 1,
    "pyramid": lambda x, y, z, a, b: (np.maximum(abs(x), abs(y)) <= (1 - z) / 2) & (z >= -1),
    "cylinder": lambda x, y, z, a, b: (x**2 + y**2 <= a**2) & (abs(z) <= 1),
    "capsule": lambda x, y, z, a, b: x**2 + y**2 + np.maximum(abs(z) - 1 + a, 0) ** 2 <= a**2,
    "ellipsoid": lambda x, y, z, a, b: (x / a) ** 2 + (y / b) ** 2 + z**2 <= 1,
}


def make_primitives(
    out: PathLike,
    *,
    objects: int = 4000,
    resolution: int = 30,
    sides: tuple[float, float] = (10, 18),
    shift: float = 5,
    seed: int = 0,
) -> Dataset:
    """Generate a dataset of randomly posed primitives, labelled by type.

    Args:
        out: The dataset file to create.
        objects: Number of objects. The last 10% are the test split.
        resolution: Voxels along each side of a volume.
        sides: Range from which a primitive's longest side is sampled uniformly, in voxels.
        shift: Maximum translation along each axis, in voxels.
        seed: Random seed for the primitives and the validation split.

    Returns:
        The new dataset.

    Raises:
        InputError: If `out` exists, or an argument is out of range.
    """
    require(8 <= resolution <= MAX_RESOLUTION, f"resolution must be 8 to {MAX_RESOLUTION}, not {resolution}")
    require(0 < sides[0] <= sides[1] and shift >= 0, f"sides {sides} must be a range and shift {shift} at least 0")

    def sample_primitive(generator: np.random.Generator) -> tuple[str, Volume]:
        label = str(generator.choice(list(INDICATOR_FUNCTIONS)))
        coordinates = sample_posed_grid(resolution, shift, generator) * (2 / float(generator.uniform(*sides)))
        return label, INDICATOR_FUNCTIONS[label](*coordinates, *generator.uniform(0.4, 0.7, 2).tolist())

    return generate_dataset(out, sample_primitive, objects, seed)
