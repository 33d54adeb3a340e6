"""Generate unposed images of painted primitives by exact ray casting, independently of the mesh renderers."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.item import Item
from u3d_pyro.data.splits import VALIDATION_FRACTION
from u3d_pyro.data.synthetic.generate import TEST_FRACTION, sample_rotation
from u3d_pyro.data.writing import write_dataset
from u3d_pyro.geometry.solids import KINDS, Solid
from u3d_pyro.renderers.cast import cast_solid
from u3d_pyro.renderers.painted import STUDIO_LIGHTS, compute_painted_albedo
from u3d_pyro.structures import Camera
from u3d_pyro.utils import PathLike, create_generator, require, require_image_size, track

EXTENT_RANGE = (0.3, 0.8)
AZIMUTHS, ELEVATIONS = (0, 90, 180, 270, 45, 225), (0, 30, 0, -30, -45, 45)  # Training uses only the first view.


def make_painted(out: PathLike, *, objects: int = 20_000, size: int = 64, seed: int = 0) -> Dataset:
    """Generate a dataset of unposed images of painted boxes, cylinders and ellipsoids.

    Training objects have one image, and held-out objects five more from other directions. The masks add no
    information: they are the non-black pixels.

    Each is centred and uniformly rotated, with half-extents uniform in 0.3 to 0.8. Six colours lie on it as on the
    faces of its bounding box, and three lamps light it. The true solids serve only for scoring.

    Args:
        out: The dataset file to create.
        objects: Number of objects. The last 10% are the test split, and the 5% before them the validation split.
        size: Image height and width in pixels.
        seed: Random seed for the shapes and their rotations.

    Returns:
        The new dataset.

    Raises:
        InputError: If `out` exists, or an argument is out of range.
    """
    require(objects >= 1, f"objects must be at least 1, not {objects}")
    require_image_size(size)
    cameras = Camera.orbit(torch.tensor(AZIMUTHS), torch.tensor(ELEVATIONS), (size, size))

    def iterate_items() -> Iterator[Item]:
        for index in track(range(objects), "Generating"):
            generator, remaining = create_generator(seed, index), 1 - index / objects
            kind, extents = str(generator.choice(list(KINDS))), torch.tensor(generator.uniform(*EXTENT_RANGE, 3))
            solid = Solid(kind, extents.float(), torch.tensor(sample_rotation(generator)).float())
            is_held_out = remaining <= TEST_FRACTION + VALIDATION_FRACTION
            split = "test" if remaining <= TEST_FRACTION else "val" if is_held_out else "train"
            views = cast_solid(solid, cameras if is_held_out else cameras[:1], STUDIO_LIGHTS, compute_painted_albedo)
            views = replace(views, depth=None)
            yield Item(f"painted_{index:05d}", split, kind, views=views, solid=solid, posed=False, painted=True)

    return write_dataset(out, iterate_items(), seed=seed, split_by_index=True)
