"""Read 3D-R2N2's renderings of ShapeNet (Choy et al. 2016), in which y is up.

A row of the metadata is azimuth, elevation, roll and a distance d. The camera stands at 1.75 d (cos el cos az, sin el,
cos el sin az).
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from u3d_pyro.data.io.images import PathResolver, ViewFiles
from u3d_pyro.data.io.scenes import ViewSpec, read_scene
from u3d_pyro.data.io.source import ReadRequest, ReadResult, Source
from u3d_pyro.geometry.frame import create_upright_frame, reposition_frame
from u3d_pyro.structures import Camera
from u3d_pyro.utils import require, translate_read_errors

METADATA_FILE, IMAGE_LIST_FILES = "rendering_metadata.txt", ("renderings.txt", "rendering.txt")
DISTANCE_SCALE = 1.75  # multiplies the distances in the metadata
FOCAL_LENGTH = 35 / 32  # as a fraction of the image width
HALF_SIDE = 0.5  # ShapeNet's objects have a bounding box diagonal of 1.


def find_metadata(directory: Path) -> Path | None:
    files = (directory / METADATA_FILE, directory / "rendering" / METADATA_FILE)
    return next((file for file in files if file.is_file()), None)


def read_r2n2(source: Source, request: ReadRequest) -> Iterator[ReadResult]:
    file, resolver = find_metadata(source.path) if source.path.is_dir() else source.path, PathResolver()
    assert file
    with translate_read_errors(file, "rows of azimuth, elevation, roll and distance"):
        rows = np.loadtxt(file, encoding="utf-8-sig", ndmin=2, usecols=range(4))
        names = [f"{index:02d}" for index in range(len(rows))]
        if image_list := next(filter(None, (resolver.find(file.parent, name) for name in IMAGE_LIST_FILES)), None):
            names = list(filter(None, map(str.strip, image_list.read_text("utf-8-sig").splitlines())))
    require(len(names) == len(rows), f"{file}: has {len(rows)} rows for {len(names)} images")
    require(np.isfinite(rows).all() and (rows[:, 3] > 0).all(), f"{file}: contains NaN or a non-positive distance")
    require(not rows[:, 2].any(), f"{file}: has a non-zero roll, whose sign this format does not define")
    azimuth, elevation, _, distance = torch.from_numpy(rows).T
    poses = Camera.orbit(-azimuth, elevation, distance=1).pose.double().numpy()
    poses[..., 3] *= DISTANCE_SCALE * distance[:, None].numpy()
    specs, errors = [], []
    for name, pose in zip(names, poses @ create_upright_frame("y").T, strict=True):
        if image := resolver.find(file.parent, name):
            specs.append(ViewSpec(ViewFiles(image), pose, np.array([FOCAL_LENGTH, np.nan, 0.5, 0.5])))
        else:
            errors.append(f"{file.parent / name}: no such file")
    frame = reposition_frame(request.get_rotation("y"), None, HALF_SIDE)
    yield from read_scene(source, request, specs, errors, frame, is_up_stated=True)
