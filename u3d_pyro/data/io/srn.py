"""Read the ShapeNet renderings of Scene Representation Networks (Sitzmann et al. 2019)."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from u3d_pyro.data.io.images import ViewFiles, list_images
from u3d_pyro.data.io.poses import invert_pose
from u3d_pyro.data.io.scenes import ViewSpec, read_scene
from u3d_pyro.data.io.source import ReadRequest, ReadResult, Source
from u3d_pyro.geometry.frame import reposition_frame
from u3d_pyro.utils import InputError, require, translate_read_errors

HALF_SIDE = 0.5
BACKGROUND_VALUES = (254, 255)  # The images are on white, and have no masks.


def is_srn_object(directory: Path) -> bool:
    return (directory / "intrinsics.txt").is_file() and (directory / "rgb").is_dir()


def read_srn(source: Source, request: ReadRequest) -> Iterator[ReadResult]:
    file, specs, errors = source.path / "intrinsics.txt", [], []
    with translate_read_errors(file, "SRN's intrinsics"):
        values = np.array(file.read_text("utf-8-sig").split(), float)
    # f, cx, cy and 0; the grid's centre; a scale; the height and width; optionally, whether poses are inverted.
    require(len(values) in (10, 11), f"{file}: has {len(values)} numbers, and SRN's intrinsics have 10 or 11")
    require(np.isfinite(values).all() and values[[0, 8, 9]].min() > 0, f"{file}: f, height and width must be positive")
    require(not values[3] and not values[10:].any(), f"{file}: its fourth and any eleventh number must be 0")
    for image in list_images(source.path / "rgb"):
        pose_file = source.path / "pose" / f"{image.stem}.txt"
        try:
            with translate_read_errors(pose_file, "a 4 × 4 matrix"):
                matrix = np.array(pose_file.read_text("utf-8-sig").split(), float).reshape(4, 4)
            pose, remark = invert_pose(matrix, "the pose", pose_file)
        except InputError as error:
            errors.append(str(error))
            continue
        files = ViewFiles(image, transparent_values=BACKGROUND_VALUES)
        specs.append(ViewSpec(files, pose, values[[0, 0, 1, 2]], (values[8], values[9]), True, remark=remark))
    frame = reposition_frame(request.get_rotation(), None, HALF_SIDE)
    yield from read_scene(source, request, specs, errors, frame, is_up_stated=True)
