"""Generate the demo's objects: random furniture built from boxes, at 32³."""

from collections.abc import Callable

import numpy as np

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.synthetic.generate import Volume, generate_dataset
from u3d_pyro.utils import PathLike

RESOLUTION = 32
RandomInt = Callable[[int, int], int]  # samples a size in voxels from an inclusive range


def _build_slab_on_legs(width: int, depth: int, height: int, top: int, thickness: int, leg: int) -> Volume:
    """Return a slab with its upper face at z = `top`, on four legs that are `leg` voxels wide."""
    volume = np.zeros((width, depth, height), bool)
    volume[:leg, :leg, :top] = volume[:leg, -leg:, :top] = volume[-leg:, :leg, :top] = volume[-leg:, -leg:, :top] = True
    volume[:, :, top - thickness : top] = True
    return volume


def _build_chair(randint: RandomInt) -> Volume:
    seat = randint(11, 15)
    volume = _build_slab_on_legs(2 * randint(7, 10), 2 * randint(7, 9), 2 * randint(12, 15), seat, randint(3, 4), 3)
    volume[:, -3:, seat:] = True
    return volume


def _build_table(randint: RandomInt) -> Volume:
    height = 2 * randint(7, 10)
    return _build_slab_on_legs(2 * randint(11, 15), 2 * randint(8, 12), height, height, randint(3, 4), randint(3, 4))


def _build_sofa(randint: RandomInt) -> Volume:
    volume = np.ones((2 * randint(11, 15), 2 * randint(7, 9), 2 * randint(7, 9)), bool)
    arm, back, seat = randint(3, 4), randint(4, 5), randint(5, 7)
    volume[arm:-arm, :-back, seat:] = volume[:, :-back, seat + randint(4, 6) :] = False
    return volume


def _build_bed(randint: RandomInt) -> Volume:
    volume = _build_slab_on_legs(
        2 * randint(8, 11), 2 * randint(13, 15), 2 * randint(7, 9), randint(8, 9), randint(4, 5), 3
    )
    volume[:, -3:, 4:] = True
    return volume


def _build_screen(randint: RandomInt) -> Volume:
    volume = np.zeros((2 * randint(10, 15), 12, 2 * randint(11, 14)), bool)
    middle, foot = len(volume) // 2, randint(5, 8)
    volume[:, 4:8, randint(7, 10) :] = True
    volume[middle - 2 : middle + 2, 4:8] = True
    volume[middle - foot : middle + foot, :, :3] = True
    return volume


def _build_stairs(randint: RandomInt) -> Volume:
    steps, tread, rise = randint(3, 4), 6, 2 * randint(2, 3)
    _, y, z = np.indices((2 * randint(6, 14), steps * tread + 2 * randint(0, 3), steps * rise))
    return z // rise <= y // tread


def _build_cabinet(randint: RandomInt) -> Volume:
    """Return a closed box, or one with an open front and up to two shelves. From behind, they look the same."""
    volume = np.ones((2 * randint(8, 13), 2 * randint(6, 8), 2 * randint(11, 15)), bool)
    compartment_count, height = randint(0, 3), volume.shape[2]
    if compartment_count:
        volume[3:-3, :-3, 3:-3] = False
        for shelf in range(1, compartment_count):
            volume[:, :, shelf * (height - 3) // compartment_count :][:, :, :3] = True
    return volume


def _build_desk(randint: RandomInt) -> Volume:
    """Return a desk with a back panel, which hides whether each side has a block of drawers."""
    volume = np.ones((2 * randint(12, 15), 2 * randint(7, 9), 2 * randint(8, 10)), bool)
    left, right = (3 + 7 * randint(0, 1) for _ in range(2))
    volume[left:-right, :-3, :-3] = False
    return volume


FURNITURE_BUILDERS = {
    "chair": _build_chair,
    "table": _build_table,
    "sofa": _build_sofa,
    "bed": _build_bed,
    "screen": _build_screen,
    "stairs": _build_stairs,
    "cabinet": _build_cabinet,
    "desk": _build_desk,
}


def make_furniture(out: PathLike, objects: int, seed: int = 0) -> Dataset:
    """Write a dataset of `objects` labelled volumes to `out`."""

    def sample_furniture(generator: np.random.Generator) -> tuple[str, Volume]:
        label = str(generator.choice(list(FURNITURE_BUILDERS)))
        volume = FURNITURE_BUILDERS[label](lambda low, high: int(generator.integers(low, high, endpoint=True)))
        return label, np.pad(volume, [[(RESOLUTION - extent) // 2] * 2 for extent in volume.shape])

    return generate_dataset(out, sample_furniture, objects, seed)
