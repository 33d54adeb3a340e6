"""Read text or binary COLMAP models with pycolmap. Poses are world to camera, with OpenCV axes."""

import codecs
import re
import struct
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote_from_bytes, unquote

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from u3d_pyro.data.io.images import DOWNSCALE_FACTORS, PathResolver, ViewFiles
from u3d_pyro.data.io.scenes import ViewSpec, read_scene
from u3d_pyro.data.io.source import ReadRequest, ReadResult, Source
from u3d_pyro.data.resampling import ImagePoints
from u3d_pyro.utils import InputError, require, translate_read_errors

MODEL_DIRECTORIES = ("", "sparse", "colmap/sparse", "colmap_text")
IMAGE_DIRECTORIES = ("images", *(f"images_{factor}" for factor in DOWNSCALE_FACTORS))
MODEL_FILE_STEMS = ("cameras", "images", "points3D", "rigs", "frames")


def find_models(directory: Path) -> list[Path]:
    """Return the cameras files in a project or model directory: one model's, or those of `sparse/0`, `sparse/1`, ..."""
    for parent in (directory / name for name in MODEL_DIRECTORIES):
        numbered = sorted(parent.glob("[0-9]*")) if parent.name == "sparse" else []
        for group in ([parent], numbered):
            if files := list(filter(None, map(_find_cameras_file, group))):
                return files
    return []


def _find_cameras_file(directory: Path) -> Path | None:
    files = (directory / f"cameras{extension}" for extension in (".bin", ".txt"))
    return next((file for file in files if file.is_file() and file.with_stem("images").is_file()), None)


def find_project_directory(path: Path) -> Path:
    """Return the directory at or above the model `path` that contains `images`."""
    start = path.absolute() if path.is_dir() else path.absolute().parent
    parents = (
        (parent, PathResolver().find(parent, name))
        for parent in (start, *start.parents[:3])
        for name in IMAGE_DIRECTORIES
    )
    return next((parent for parent, images in parents if images), start)


def read_colmap(source: Source, request: ReadRequest) -> Iterator[ReadResult]:
    model_files = find_models(source.path) if source.path.is_dir() else [source.path]
    models = {file: _load_model(file.parent, file.suffix) for file in model_files}
    file, model = max(models.items(), key=lambda entry: entry[1].num_reg_images())  # COLMAP numbers them as it goes.
    for other in model_files:
        if other != file:
            yield f"Skipped the additional model {other.parent}: {file.parent} has at least as many images"
    project, resolver = find_project_directory(source.path), PathResolver()
    specs, errors = [], []
    for image in sorted(model.images.values(), key=lambda image: image.name):
        name, camera = unquote(image.name) if file.suffix == ".txt" else image.name, image.camera
        image_path = next(
            filter(None, (resolver.find(project, f"{parent}/{name}") for parent in (*IMAGE_DIRECTORIES, "."))), None
        )
        if not (image_path and image.has_pose):
            errors.append(f"{project / 'images' / name}: " + ("has no pose" if image_path else "no such file"))
            continue
        is_panorama = re.search("SPHER|EQUIRECT", camera.model.name)
        require(not is_panorama, f"{file}: the camera model {camera.model.name} is not supported")
        intrinsics = camera.calibration_matrix()[[0, 1, 0, 1], [0, 1, 2, 2]]
        distortion = None if camera.model.name.endswith("PINHOLE") else partial(_distort_points, camera, intrinsics)
        files, pose = ViewFiles(image_path, resolver.find_mask(project, name)), image.cam_from_world().matrix()
        require(np.isfinite([*pose.flat, *camera.params]).all(), f"{file.parent}: contains NaN or infinity")
        size = camera.height, camera.width
        specs.append(ViewSpec(files, pose, intrinsics, size, in_pixels=True, distortion=distortion))
    require(specs or errors, f"{file.parent}: contains no posed images")
    posed_paths = {spec.files.image for spec in specs}
    extensions = {path.suffix for path in posed_paths}
    for directory in sorted({path.parent for path in posed_paths}):
        for path in sorted(directory.iterdir()):
            if path.suffix in extensions and path not in posed_paths and not path.name.startswith("."):
                yield f"Skipped a frame: {path}: the model has no pose for it"
    yield from read_scene(source, request, specs, errors, None)


def _load_model(directory: Path, extension: str) -> Any:
    """Return the `pycolmap.Reconstruction`, loaded from sanitised temporary copies of its files."""
    try:
        import pycolmap
    except ImportError:
        raise InputError(f"{directory}: a COLMAP model needs pycolmap: pip install 'u3d-pyro[colmap]'") from None
    model, is_binary = pycolmap.Reconstruction(), extension == ".bin"
    with (
        translate_read_errors(directory, "a COLMAP model", RuntimeError, IndexError, struct.error),
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        # The points are not needed, and models with known poses often have none.
        Path(temporary_directory, f"points3D{extension}").write_bytes(bytes(8) if is_binary else b"")
        sanitise = _require_complete_binary if is_binary else _normalise_text
        for stem in MODEL_FILE_STEMS:
            if stem != "points3D" and (file := directory / f"{stem}{extension}").exists():
                Path(temporary_directory, file.name).write_bytes(sanitise(file.read_bytes(), file))
        (model.read_binary if is_binary else model.read_text)(temporary_directory)
    return model


def _require_complete_binary(content: bytes, file: Path) -> bytes:
    """Return `content` unless it is truncated: pycolmap would read past its end and use garbage as counts."""
    import pycolmap

    offset = 8
    for _ in range(struct.unpack_from("<Q", content)[0] if file.stem in ("cameras", "images") else 0):
        if file.stem == "cameras":
            model = pycolmap.CameraModelId(struct.unpack_from("<i", content, offset + 4)[0])
            offset += 24 + 8 * len(pycolmap.Camera.create_from_model_id(1, model, 1.0, 1, 1).params)
        else:
            offset = content.index(b"\0", offset + 64) + 1  # skips the pose and the name
            offset += 8 + 24 * struct.unpack_from("<Q", content, offset)[0]
    require(offset <= len(content), f"{file}: is truncated")
    return content


def _normalise_text(content: bytes, file: Path) -> bytes:
    """Remove the byte-order mark, and percent-encode image names, which pycolmap would truncate at a space."""
    content = b"\n".join([*content.removeprefix(codecs.BOM_UTF8).splitlines(), b"", b""])
    if file.stem != "images":
        return content
    image_line = re.compile(rb"(?m)^(\d+(?: [-+.\deE]+){7} \d+ )(?![-+.\deE ]*\r?$)(.*?) *\r?$")
    return image_line.sub(lambda match: match[1] + quote_from_bytes(match[2]).encode(), content)


def _distort_points(camera: Any, intrinsics: Float[ndarray, " 4"], points: ImagePoints) -> ImagePoints:
    return (camera.img_from_cam(np.column_stack([points, np.ones(len(points))])) - intrinsics[2:]) / intrinsics[:2]
