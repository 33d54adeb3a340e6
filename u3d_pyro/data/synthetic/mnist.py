"""Generate MNIST3D: handwritten digits that are extruded, rotated and translated."""

import gzip
import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool
from numpy import ndarray
from torch import Tensor

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.item import Item
from u3d_pyro.data.synthetic.generate import sample_posed_grid
from u3d_pyro.data.writing import write_dataset
from u3d_pyro.utils import PathLike, create_generator, require, subsample_evenly, track, translate_read_errors

RESOLUTION, THICKNESS, MAX_SHIFT = 30, 4, 4
FILE_PREFIXES = {"train": "train", "test": "t10k"}


def make_mnist3d(mnist: PathLike, out: PathLike, *, objects: int | None = None, seed: int = 0) -> Dataset:
    """Generate a dataset of extruded MNIST digits in random poses, at 30³.

    A digit is thresholded at half intensity, 4 voxels deep, and centred within 4 voxels of the middle. The file keeps
    the flat digits, and training poses them afresh in every step.

    Args:
        mnist: A directory with the four IDX files, optionally gzipped.
        out: The dataset file to create.
        objects: Number of digits, evenly subsampled from both splits; by default all.
        seed: Random seed for the poses and the validation split.

    Returns:
        The new dataset.

    Raises:
        InputError: If `out` exists, or an IDX file is missing or corrupt.
    """
    digits = []
    for split, prefix in FILE_PREFIXES.items():
        images, labels = _read_idx(Path(mnist), f"{prefix}-images", 3), _read_idx(Path(mnist), f"{prefix}-labels", 1)
        require(len(images) == len(labels), f"{mnist}: {len(images)} {prefix} images, but {len(labels)} labels")
        digits += [(split, *pair) for pair in zip(images, labels, strict=True)]
    require(digits, f"{mnist}: contains no digits")

    def iterate_items() -> Iterator[Item]:
        for index in track(subsample_evenly(np.arange(len(digits)), objects), "Generating"):
            split, image, label = digits[index]
            stencil = torch.from_numpy(image > 127)
            volume = extrude_stencil(stencil, RESOLUTION, create_generator(seed, index))
            yield Item(f"digit_{index:05d}", split, str(label), volume, stencil=stencil)

    return write_dataset(out, iterate_items(), seed=seed, split_by_index=True)


def extrude_stencil(
    stencil: Bool[Tensor, "rows columns"], resolution: int, generator: np.random.Generator
) -> Bool[Tensor, "x y z"]:
    """Extrude `stencil` in a random pose, at one voxel per pixel. Parts outside the grid are clipped."""
    coordinates, (rows, columns) = sample_posed_grid(resolution, MAX_SHIFT, generator), stencil.shape
    volume = np.abs(coordinates[2]) < THICKNESS / 2
    row = (coordinates[0][volume] + rows / 2 + 1).clip(0, rows + 1).astype(int)
    column = (coordinates[1][volume] + columns / 2 + 1).clip(0, columns + 1).astype(int)
    volume[volume] = np.pad(stencil.numpy(), 1)[row, column]
    return torch.from_numpy(volume)


def _read_idx(directory: Path, stem: str, dimensions: int) -> ndarray:
    name = f"{stem}-idx{dimensions}-ubyte"
    files = sorted(file for file in directory.glob(f"{stem}[-.]idx{dimensions}-ubyte*") if file.is_file())
    require(files, f"{directory}: contains no {name} or {name}.gz")
    with translate_read_errors(files[0], "an IDX file", zlib.error):
        content = gzip.decompress(files[0].read_bytes()) if files[0].suffix == ".gz" else files[0].read_bytes()
        require(content[:4] == bytes([0, 0, 8, dimensions]), f"{files[0]}: not an IDX file of {dimensions}D bytes")
        shape = np.frombuffer(content, ">u4", dimensions, 4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
    require(len(values) == math.prod(shape), f"{files[0]}: has {len(values)} bytes, but its header says {shape}")
    return values.reshape(shape)
