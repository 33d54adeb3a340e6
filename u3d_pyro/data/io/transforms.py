"""Read transforms.json from Blender, instant-ngp or nerfstudio. Poses are camera to world, with OpenGL axes."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from u3d_pyro.data.dataset import SPLITS
from u3d_pyro.data.io.images import PathResolver, ViewFiles
from u3d_pyro.data.io.poses import OPENGL_AXES, invert_pose
from u3d_pyro.data.io.scenes import ViewSpec, read_scene
from u3d_pyro.data.io.source import ReadRequest, ReadResult, Source
from u3d_pyro.data.options import Placement
from u3d_pyro.data.resampling import Distortion, distort_fisheye, distort_opencv
from u3d_pyro.data.splits import SPLIT_ALIASES
from u3d_pyro.geometry.frame import create_upright_frame
from u3d_pyro.utils import InputError, require, translate_read_errors

FILE_NAME_PATTERN = re.compile(rf"transforms(?:_({'|'.join(SPLIT_ALIASES)}))?\.json", re.IGNORECASE)
CAMERA_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL", "OPENCV_FISHEYE")
FOCAL_KEYS = [{f"{axis}_fov", f"fl_{axis}", f"camera_angle_{axis}"} for axis in "xy"]
# Other projections and axis conventions.
UNSUPPORTED_KEYS = {"orthographic", "latlong", "equirectangular", "ftheta_p0", "fisheye_crop_radius"}
UNSUPPORTED_KEYS |= {"from_mitsuba", "normal_mts_args"}
IGNORED_KEYS = ("n_frames", "sharpness_discard_threshold", "sharpen")  # instant-ngp's options for its own training
TRANSPARENT_VALUES = {"black_transparent": 0, "white_transparent": 255}
IMAGES_PREFIX = re.compile(r"^(.*[/\\])?images(_\d+)?[/\\]", re.IGNORECASE)
JsonObject = Mapping[str, Any]


def read_transforms(source: Source, request: ReadRequest) -> Iterator[ReadResult]:
    """Read one JSON file, or a directory with transforms.json or one file for each split."""
    files: dict[Path, str | None] = {source.path: None}
    if source.path.is_dir():
        paths = sorted(source.path.iterdir())
        aliases = {file: match[1] for file in paths if (match := FILE_NAME_PATTERN.fullmatch(file.name))}
        files = {file: SPLIT_ALIASES[alias.lower()] for file, alias in aliases.items() if alias}
        if "train" not in files.values():  # transforms.json is read last, so it adds only frames that no split has.
            files |= {file: None for file, alias in aliases.items() if not alias}
        yield from (f"Skipped {file}: the training views have their own file" for file in aliases if file not in files)
    resolver, specs, errors = PathResolver(), list[ViewSpec](), []
    stated_up = None
    for path, split in files.items():
        earlier_images = {spec.files.image for spec in specs}
        with translate_read_errors(path, "a transforms file", TypeError, AttributeError):
            scene = json.loads(path.read_bytes())
            listed_splits = {
                PureWindowsPath(name): key for key in SPLITS[::-1] for name in scene.get(f"{key}_filenames", ())
            }
            yield from (f"{path}: ignored {key}" for key in IGNORED_KEYS if scene.get(key))
            if "up" in scene or scene.get("orientation_override") == "none":
                stated_up = Placement(scene.get("up", "z")).up
            for frame in scene["frames"]:
                file_path = frame.get("file_path", "with no file_path")
                location = f"{path}, frame {file_path}"
                try:
                    with translate_read_errors(location, "a frame", TypeError, AttributeError):
                        keys = _merge_keys(scene, frame)
                        view_files, factor = _find_files(
                            keys, path.parent, resolver, request.options.depth_scale, location
                        )
                        spec = _parse_frame(keys, view_files, factor, location)
                    has_split = "train_filenames" not in scene or PureWindowsPath(file_path) in listed_splits
                    require(has_split, f"{location}: is not in train_filenames, val_filenames or test_filenames")
                except InputError as error:
                    errors.append(str(error))
                    continue
                if split or spec.files.image not in earlier_images:
                    specs.append(
                        spec._replace(
                            split=split or (listed_splits.get(PureWindowsPath(file_path)) if listed_splits else None)
                        )
                    )
    default_frame = create_upright_frame(request.options.up or stated_up or "z")
    yield from read_scene(source, request, specs, errors, default_frame, is_up_stated=bool(stated_up))


def _merge_keys(scene: JsonObject, frame: JsonObject) -> JsonObject:
    """A frame's keys override the scene's. As in instant-ngp, its focal length replaces all forms, on both axes."""
    if any(keys & frame.keys() and keys & scene.keys() for keys in FOCAL_KEYS):
        scene = {key: value for key, value in scene.items() if not any(key in keys for keys in FOCAL_KEYS)}
    return {**scene, **frame}


def _find_files(
    frame: JsonObject, directory: Path, resolver: PathResolver, depth_scale: float | None, source: str
) -> tuple[ViewFiles, int]:
    """Return a frame's files, and the factor by which its image is a downscaled copy."""

    def resolve_file(prefix: str, *keys: str) -> tuple[Path | None, int]:
        reference = next((frame[key] for key in keys if frame.get(key)), None)
        if not reference or (path := resolver.find(directory, reference)):
            return path if reference else None, 1
        path, factor = resolver.find_downscaled(directory, prefix, PureWindowsPath(reference).name)
        require(path, f"{source}: no such file: {reference}")
        return path, factor

    image, factor = resolve_file("images", "file_path")
    require(image, f"{source}: file_path is missing or empty")
    assert image
    # instant-ngp reads these files from the image's directory.
    names = (f"{image.stem}.alpha", f"{image.name}.alpha", f"dynamic_mask_{image.stem}", f"rays_{image.stem}.dat")
    *alphas, ignore_mask, rays = resolver.find_siblings(image, names)
    require(not (rays and frame.get("enable_ray_loading", True)), f"{source}: per-pixel rays are not supported: {rays}")
    mask = resolve_file("masks", "mask_path")[0] or next(filter(None, alphas), None)
    mask = mask or resolver.find_mask(directory, IMAGES_PREFIX.sub("", frame["file_path"]))
    has_depth = frame.get("enable_depth_loading", True)
    depth = resolve_file("depths", "depth_file_path", "depth_path")[0] if has_depth else None
    default_scale = 1 if depth and depth.suffix.lower() == ".npy" else 1e-3
    scale = float(depth_scale or frame.get("depth_unit_scale_factor", frame.get("integer_depth_scale", default_scale)))
    require(not depth or 0 < scale < math.inf, f"{source}: the depth scale must be positive and finite, not {scale}")
    transparent_values = tuple(value for key, value in TRANSPARENT_VALUES.items() if frame.get(key))
    return ViewFiles(image, mask, depth, scale, ignore_mask, transparent_values), factor


def _parse_frame(frame: JsonObject, files: ViewFiles, downscale_factor: int, source: str) -> ViewSpec:
    for key in sorted(UNSUPPORTED_KEYS & frame.keys()):
        require(frame[key] is False, f"{source}: {key} is not supported")
    declared_size = (float(frame["h"]), float(frame["w"])) if "h" in frame and "w" in frame else None
    require(declared_size is None or min(declared_size) > 0, f"{source}: w and h must be positive")
    focal_lengths, in_pixels = zip(*(_parse_focal_length(frame, axis, source) for axis in "xy"), strict=True)
    require(not all(map(math.isnan, focal_lengths)), f"{source}: has neither fl_x nor camera_angle_x")
    intrinsics = np.array([*focal_lengths, frame.get("cx", 0.5), frame.get("cy", 0.5)], float)
    require(math.isfinite(intrinsics[2] + intrinsics[3]), f"{source}: cx and cy must be finite")
    is_pixels = np.array([*in_pixels, "cx" in frame, "cy" in frame])
    if downscale_factor > 1 and not declared_size:
        intrinsics[is_pixels] /= downscale_factor
    matrix = frame.get("transform_matrix_start") or frame["transform_matrix"]
    is_moving = frame.get("transform_matrix_end", matrix) != matrix
    require(not is_moving, f"{source}: a camera that moves to a transform_matrix_end is not supported")
    pose, remark = invert_pose(np.array(matrix, float), "transform_matrix", source, OPENGL_AXES)
    return ViewSpec(files, pose, intrinsics, declared_size, is_pixels, _parse_distortion(frame, source), remark=remark)


def _parse_focal_length(frame: JsonObject, axis: str, source: str) -> tuple[float, bool]:
    """Return the focal length or NaN, and whether it is in pixels. Otherwise it is a fraction of the image side."""
    key = next((key for key in (f"{axis}_fov", f"fl_{axis}", f"camera_angle_{axis}") if key in frame), None)
    if key is None:
        return math.nan, False
    value = float(frame[key])
    if key.startswith("fl"):
        require(0 < value < math.inf, f"{source}: {key} must be positive and finite, not {value}")
        return value, True
    angle, limit = (math.radians(value), "180 degrees") if key.endswith("fov") else (value, "π radians")
    require(0 < angle < math.pi, f"{source}: {key} must be between 0 and {limit}, not {value}")
    return 0.5 / math.tan(angle / 2), False


def _parse_distortion(frame: JsonObject, source: str) -> Distortion | None:
    model = frame.get("camera_model", "OPENCV")
    require(model in CAMERA_MODELS, f"{source}: camera_model must be one of {', '.join(CAMERA_MODELS)}, not {model}")
    values = frame.get("distortion_params") or [frame.get(name, 0) for name in ("k1", "k2", "k3", "k4", "p1", "p2")]
    k1, k2, k3, k4, p1, p2 = coefficients = list(map(float, values))
    require(math.isfinite(sum(coefficients)), f"{source}: its distortion coefficients contain NaN or infinity")
    if model == "OPENCV_FISHEYE" or (frame.get("is_fisheye") and any(coefficients)):
        return partial(distort_fisheye, k1, k2, k3, k4)
    require(not (frame.get("k5") or frame.get("k6")), f"{source}: k5 and k6 are not supported")
    require(not k4, f"{source}: has k4, which tools interpret differently unless the lens is a fisheye")
    return partial(distort_opencv, k1, k2, k3, p1, p2) if any(coefficients) else None
