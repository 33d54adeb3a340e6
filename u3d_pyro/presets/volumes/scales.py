"""The three scales of the `volumes` preset's feature pyramid, from coarse to fine."""

import torch.nn.functional as F
from jaxtyping import Float, Shaped
from torch import Tensor

from u3d_pyro.presets.base import Preset

CELL_SIZES = (8, 4, 2)  # in voxels
Pyramid = tuple[Float[Tensor, "*batch side side side width"], ...]


def get_pyramid_widths(config: Preset) -> tuple[int, int, int]:
    return 3 * config.width // 2, config.width, config.width // 3


def get_pyramid_sides(resolution: int) -> list[int]:
    return [(resolution + sum(_get_padding(resolution))) // cell_size for cell_size in CELL_SIZES]


def pad_volume(voxels: Shaped[Tensor, "*batch x y z channels"]) -> Tensor:
    return F.pad(voxels, (0, 0, *_get_padding(voxels.shape[-2]) * 3))


def crop_volume(voxels: Shaped[Tensor, "*batch x y z channels"], resolution: int) -> Tensor:
    start, _ = _get_padding(resolution)
    interior = slice(start, start + resolution)
    return voxels[..., interior, interior, interior, :]


def _get_padding(resolution: int) -> tuple[int, int]:
    """Pad to a multiple of the largest cell size, on both ends so that reflections keep their centre."""
    total = -resolution % CELL_SIZES[0]
    return total // 2, total - total // 2
