"""Read the NMR renderings of ShapeNet (Kato et al. 2018), as Niemeyer et al. 2020 publish them. y is up."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from u3d_pyro.data.io.arrays import open_arrays
from u3d_pyro.data.io.images import PathResolver, ViewFiles, list_images
from u3d_pyro.data.io.poses import validate_pose
from u3d_pyro.data.io.scenes import ViewSpec, read_scene
from u3d_pyro.data.io.source import ReadRequest, ReadResult, Source
from u3d_pyro.data.splits import SPLITS
from u3d_pyro.geometry.frame import reposition_frame
from u3d_pyro.utils import require, translate_read_errors

CAMERAS_FILE = "cameras.npz"
HALF_SIDE = 0.52  # The longest side of an object is 1, and its rendered outline is slightly wider.


def is_nmr_object(directory: Path) -> bool:
    return (directory / CAMERAS_FILE).is_file() and (directory / "image").is_dir()


def read_nmr(source: Source, request: ReadRequest) -> Iterator[ReadResult]:
    directory, resolver, specs = source.path, PathResolver(), []
    category = directory.absolute().parent
    lists = {split: file for split in SPLITS if (file := category / f"softras_{split}.lst").is_file()}
    if lists:
        splits = [
            split
            for split, file in lists.items()
            if directory.absolute().name in _read_names(file, file.stat().st_mtime_ns)
        ]
        require(splits, f"{directory}: is in none of the files softras_*.lst beside it")
        source = replace(source, split=splits[-1])
    images, file = list_images(directory / "image"), directory / CAMERAS_FILE
    with open_arrays(file) as arrays:
        camera_count = sum(key.removeprefix("world_mat_").isdigit() for key in arrays)
        require(camera_count == len(images), f"{file}: has {camera_count} cameras for {len(images)} images")
        for index, image in enumerate(images):
            pose = validate_pose(arrays[f"world_mat_{index}"].read().astype(float), f"world_mat_{index}", file)
            # It maps the image to [-1, 1]².
            (fx, skew, cx), (_, fy, cy) = arrays[f"camera_mat_{index}"].read()[:2, :3]
            require(
                min(fx, fy) > 0 and not skew, f"{file}: camera_mat_{index} needs positive focal lengths and no skew"
            )
            files = ViewFiles(image, resolver.find_mask(directory, image.name))
            specs.append(ViewSpec(files, pose, np.array([fx, fy, cx + 1, cy + 1], float) / 2))
    frame = reposition_frame(request.get_rotation("y"), None, HALF_SIDE)
    yield from read_scene(source, request, specs, [], frame, is_up_stated=True)


@functools.lru_cache(len(SPLITS))
def _read_names(file: Path, modification_time: int) -> frozenset[str]:
    """Every object of a category reads its lists. `modification_time` invalidates the cache if the file changes."""
    with translate_read_errors(file, "a list of objects"):
        return frozenset(file.read_text("utf-8-sig").split())
