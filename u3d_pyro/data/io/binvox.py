"""Read and write binvox files: run-length encoded voxels in x, z, y order, with a translation and a scale."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Bool
from torch import Tensor
from trimesh.exchange.binvox import parse_binvox
from trimesh.voxel.runlength import dense_to_rle

from u3d_pyro.data.io.source import ReadRequest, ReadResult, Source
from u3d_pyro.data.io.volumes import orient_volume, reject_cube_options, require_resolution_limit
from u3d_pyro.geometry.frame import CORNERS, Frame, fit_frame, get_half_side, reposition_frame, transform_points
from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.utils import require, translate_read_errors

EXTENSION = ".binvox"


def read_binvox(source: Source, request: ReadRequest) -> Iterator[ReadResult]:
    path, rotation = source.path, request.get_rotation()
    reject_cube_options(source, request)
    with translate_read_errors(path, "a binvox file", IndexError), path.open("rb") as file:
        runs, dimensions, corner, side = parse_binvox(file)
        shape = tuple(dimensions.tolist())
        require(len(shape) == 3 and len(set(shape)) == 1 and shape[0] > 0, f"{path}: dim {shape} is not a cube")
        require_resolution_limit(shape, path)
        require(0 < side < math.inf and np.isfinite(corner).all(), f"{path}: has an invalid scale or translation")
        values, counts = runs[: len(runs) // 2 * 2].reshape(-1, 2).T
        require(counts.sum() == math.prod(shape), f"{path}: has {counts.sum()} voxels, but its header says {shape}")
        frame = reposition_frame(rotation, corner + side / 2, side / 2)
    volume = np.repeat(values > 0, counts).reshape(shape).swapaxes(1, 2)
    yield source.create_item(volume=orient_volume(volume, rotation), to_user=frame)


def write_binvox(volume: Bool[Tensor, "x y z"], to_user: Frame, path: Path) -> None:
    """Write `volume`. binvox stores no rotation, so it is resampled in its bounding cube at the same voxel size."""
    bounding_frame = fit_frame(np.eye(4), transform_points(to_user, CORNERS))
    side = round(len(volume) * get_half_side(bounding_frame) / get_half_side(to_user))
    points = transform_points(np.linalg.inv(to_user) @ bounding_frame, get_cell_centres(side).T.numpy())
    cells = np.floor((points + 1) * (len(volume) / 2)).astype(int).clip(-1, len(volume))
    values = np.pad(volume.numpy(), (0, 1))[tuple(cells.T)].reshape(side, side, side)
    runs = dense_to_rle(values.swapaxes(1, 2).ravel().astype(np.uint8), np.uint8).astype(np.uint8)
    corner, length = transform_points(bounding_frame, CORNERS[0]).tolist(), 2 * get_half_side(bounding_frame)
    header = "#binvox 1\ndim {0} {0} {0}\ntranslate {2} {3} {4}\nscale {1}\ndata\n".format(side, length, *corner)
    path.write_bytes(header.encode() + runs.tobytes())
