"""Read the sequences of Common Objects in 3D (Reizenstein et al. 2021), whose cameras are PyTorch3D's."""

import functools
import gzip
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from u3d_pyro.data.io.images import ViewFiles
from u3d_pyro.data.io.poses import validate_pose
from u3d_pyro.data.io.scenes import ViewSpec, read_scene
from u3d_pyro.data.io.source import ReadRequest, ReadResult, Source
from u3d_pyro.data.splits import get_latest_split, parse_split
from u3d_pyro.utils import InputError, require, translate_read_errors

ANNOTATIONS_FILE = "frame_annotations.jgz"
SPLIT_FILE_PATTERNS = "set_lists.json", "set_lists/set_lists_fewview_*.json"  # of versions 1 and 2
INTRINSICS_FORMATS = "ndc_norm_image_bounds", "ndc_isotropic"
Annotation = Mapping[str, Any]


def is_co3d_sequence(directory: Path) -> bool:
    return (directory.absolute().parent / ANNOTATIONS_FILE).is_file() and (directory / "images").is_dir()


def read_co3d(source: Source, request: ReadRequest) -> Iterator[ReadResult]:
    directory, specs, errors = source.path, [], []
    name, file = directory.absolute().name, directory.absolute().parent / ANNOTATIONS_FILE
    frames, splits = _read_category(file, file.stat().st_mtime_ns)
    require(name in frames, f"{directory}: has no frames in {file}")
    for frame in sorted(frames[name], key=lambda frame: frame["frame_number"]):
        location = f"{file}, frame {frame['frame_number']} of {name}"
        try:
            with translate_read_errors(location, "a frame", TypeError):
                specs.append(_parse_frame(frame, directory, location))
        except InputError as error:
            errors.append(str(error))
    split = get_latest_split(source.split, splits.get(name))
    yield from read_scene(
        replace(source, split=split if split != "train" else source.split), request, specs, errors, None
    )


@functools.lru_cache(1)
def _read_category(file: Path, modification_time: int) -> tuple[dict[str, list[Annotation]], dict[str, str]]:
    """Each sequence's frames and split. All sequences share this large file, so it is cached until it changes."""
    frames, splits = defaultdict(list), dict[str, str]()
    with translate_read_errors(file, "CO3D's annotations", TypeError, zlib.error), gzip.open(file) as stream:
        for frame in json.load(stream):
            frames[frame["sequence_name"]].append(frame)
    for split_file in (path for pattern in SPLIT_FILE_PATTERNS for path in file.parent.glob(pattern)):
        with translate_read_errors(split_file, "CO3D's splits", TypeError, AttributeError):
            for key, rows in json.loads(split_file.read_bytes()).items():
                # The known frames of a held-out sequence are listed for training too.
                for name in {name for name, *_ in rows}:
                    splits[name] = get_latest_split(splits.get(name), parse_split(key))
    return frames, splits


def _parse_frame(frame: Annotation, directory: Path, source: str) -> ViewSpec:
    require(frame.get("viewpoint") and frame.get("mask"), f"{source}: has no camera or no mask")
    viewpoint, (height, width) = frame["viewpoint"], frame["image"]["size"]
    intrinsics_format = viewpoint.get("intrinsics_format", INTRINSICS_FORMATS[0])
    require(intrinsics_format in INTRINSICS_FORMATS, f"{source}: has the unknown intrinsics_format {intrinsics_format}")
    centre = np.array([width, height]) / 2
    unit = centre.min() if intrinsics_format == "ndc_isotropic" else centre
    intrinsics = np.concatenate(
        [unit * np.array(viewpoint["focal_length"]), centre - unit * np.array(viewpoint["principal_point"])]
    )
    require(np.isfinite(intrinsics).all() and intrinsics[:2].min() > 0, f"{source}: has invalid intrinsics")
    # PyTorch3D multiplies row vectors, and its cameras have x to the left and y up.
    pose = np.column_stack([np.transpose(viewpoint["R"]), viewpoint["T"]]) * [[-1.0], [-1.0], [1.0]]
    # The paths start at the dataset's root, whose name and the category's may have changed.
    image, mask = (directory.joinpath(*PurePosixPath(frame[key]["path"]).parts[-2:]) for key in ("image", "mask"))
    require(image.is_file(), f"{image}: no such file")
    return ViewSpec(ViewFiles(image, mask), validate_pose(pose, "R", source), intrinsics, (height, width), True)
