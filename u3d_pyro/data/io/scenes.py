"""Build objects from the views that a posed-image format lists."""

import re
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, UInt8
from numpy import ndarray

from u3d_pyro.data.consistency import measure_agreement
from u3d_pyro.data.dataset import SPLITS
from u3d_pyro.data.digests import Digests, hash_files
from u3d_pyro.data.frame_fitting import estimate_frame, transform_views
from u3d_pyro.data.io.images import DecodedImage, Size, ViewFiles, format_size, has_same_aspect, limit_size, read_image
from u3d_pyro.data.io.mask_estimation import DOUBTFUL_MASK
from u3d_pyro.data.io.scene_checks import (
    GOOD_AGREEMENT,
    check_depth,
    find_inverted_masks,
    require_matching_masks,
    select_consistent_views,
)
from u3d_pyro.data.io.source import ReadRequest, ReadResult, Source
from u3d_pyro.data.resampling import Distortion, resize_views, undistort_view
from u3d_pyro.data.up_estimation import estimate_up
from u3d_pyro.geometry.frame import Frame, create_upright_frame, reposition_frame
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Camera, Views
from u3d_pyro.utils import InputError, require

MIN_THREADED_FILE_BYTES = 30_000  # Smaller images decode faster without threads.


class ViewSpec(NamedTuple):
    """The files and camera of one view, before its images are read."""

    files: ViewFiles
    pose: Float[ndarray, "3 4"]  # from user to camera coordinates
    # fx, fy, cx, cy as fractions of the width or height. A NaN focal length equals the other one in pixels.
    intrinsics: Float[ndarray, " 4"]
    declared_size: tuple[float, float] | None = None  # the image size that `intrinsics` refer to; by default the file's
    in_pixels: Bool[ndarray, " 4"] | bool = False  # True where `intrinsics` are in pixels instead
    distortion: Distortion | None = None
    split: str | None = None
    remark: str | None = None  # what the reader corrected


DecodedViews = list[tuple[ViewSpec, DecodedImage]]


def read_scene(
    source: Source,
    request: ReadRequest,
    specs: Sequence[ViewSpec],
    parse_errors: Sequence[str],
    default_frame: Frame | None,
    *,
    is_up_stated: bool = False,
) -> Iterator[ReadResult]:
    """Check the views, and yield one object for each split in `specs`, all in one cube.

    Args:
        source: The scene.
        request: The options.
        specs: The views.
        parse_errors: Why other views have no spec.
        default_frame: The format's usual cube, or None if its coordinates are arbitrary.
        is_up_stated: Keep the up axis of `default_frame`, whatever the cameras suggest.
    """
    training_images = {spec.files.image for spec in specs if spec.split == "train"}
    if leaked_count := sum(spec.split != "train" and spec.files.image in training_images for spec in specs):
        yield f"{source.path}: skipped {leaked_count} held-out frames whose images are also training frames"
        specs = [spec for spec in specs if spec.split == "train" or spec.files.image not in training_images]
    options, training_frame, prefer_default = request.options, request.training_frame, default_frame is not None
    decoded, views = yield from _read_views(specs, parse_errors, request, source.path)
    if default_frame is None or not (options.up or is_up_stated):
        default_up = None if default_frame is None else default_frame[:3, 2]
        orientations = np.array([image.orientation for _, image in decoded])
        up = options.up or estimate_up(views.cameras.pose.numpy(), orientations, default_up)
        if not options.up and default_up is not None and up is not default_up:
            vector = " ".join(f"{x + 0:g}" for x in np.array(up).round(3))
            yield f"{source.path}: up is {vector}, judging by its cameras and EXIF tags; --up overrides that"
        default_frame = create_upright_frame(up)
    splits = np.array([source.split or spec.split or "train" for spec, _ in decoded], object)
    if interval := options.hold_out:
        splits[np.flatnonzero(splits == "train")[interval - 1 :: interval]] = "test"
    split_indices = {split: np.flatnonzero(splits == split) for split in SPLITS if split in splits}
    has_several_splits = len(split_indices) > 1
    if training_frame is not None and _has_same_rotation(training_frame, default_frame):
        default_frame = training_frame
    if request.force_training_frame:
        assert training_frame is not None
        frame = training_frame
    else:
        first_views = views[next(iter(split_indices.values()))] if has_several_splits else views
        frame = estimate_frame(first_views, default_frame, options, source.path, prefer_default, request.min_distance)
    views = transform_views(views, frame)
    if views.depth is not None:
        scale = next(spec.files.depth_scale for spec in specs if spec.files.depth)
        views = yield from check_depth(views, scale, options.depth_scale is None, source.path)
    origin = hash_files(spec.files.image for spec, _ in decoded)
    for split, indices in split_indices.items():
        part = views[indices] if has_several_splits else views
        content = (
            hash_files(decoded[index][0].files.image for index in split_indices[split])
            if has_several_splits
            else origin
        )
        name = f"{source.name}_{split}" if has_several_splits else source.name
        item = source.create_item(name=name, split=split, views=part, to_user=frame, digests=Digests(origin, content))
        yield replace(item, has_estimated_masks=any(decoded[index][1].is_mask_estimated for index in indices))


def create_views(
    cameras: Camera,
    pixels: UInt8[ndarray, "views height width 4"],
    known: Bool[ndarray, "*views height width"] | None = None,
) -> Views:
    """Convert 8-bit RGBA images to views, with alpha as the mask."""
    *rgb, alpha = np.moveaxis(pixels, -1, 0)  # Restacking the channels is twice as fast as dividing a strided slice.
    mask, colour = (torch.from_numpy(channels / np.float32(255)) for channels in (alpha, np.stack(rgb, -1)))
    if known is None:
        return Views(cameras, mask, colour=colour)
    is_known = torch.from_numpy(known).view_as(mask)
    return Views(cameras, mask * is_known, colour=colour, known=is_known)


def _has_same_rotation(first: Frame, second: Frame) -> bool:
    return np.allclose(reposition_frame(first, (0, 0, 0), 1), reposition_frame(second, (0, 0, 0), 1))


def _read_views(
    specs: Sequence[ViewSpec], parse_errors: Sequence[str], request: ReadRequest, source: Path
) -> Generator[str, None, tuple[DecodedViews, Views]]:
    """Decode the usable views, in the interpretation under which their masks agree."""
    options = request.options
    settings: dict[str, Any] = {"max_side": options.size, "mask_directory": request.mask_directory}
    inverted = np.full(len(specs), options.masks == "black")
    decoded, errors = _decode_views(specs, inverted, **settings)
    errors = [*parse_errors, *errors]
    require(decoded, f"{source}: none of its {len(errors)} frames can be used{_describe_main_cause(errors)}")
    yield from (f"Skipped a frame: {error}" for error in errors)
    specs, inverted = [spec for spec, _ in decoded], inverted[: len(decoded)]
    files = [spec.files for spec in specs]

    def decode_again(inverted: Bool[ndarray, " views"], **changes: Any) -> tuple[DecodedViews, Views]:
        decoded, _ = _decode_views(specs, inverted, validate=False, **settings | changes)
        return decoded, _assemble_views(decoded, options.size)

    views = _assemble_views(decoded, options.size)
    if len(bit_depths := {image.bit_depth or 0 for _, image in decoded} - {0}) > 1:  # Dark frames use fewer bits.
        settings["min_bit_depth"] = max(bit_depths)
        decoded, views = decode_again(inverted)
    if options.masks == "auto":
        require_matching_masks(views, files, [image for _, image in decoded])
        inverted = find_inverted_masks(views, files, lambda candidates: decode_again(candidates)[1], source)
        if inverted.any():
            yield f"{source}: inverted {inverted.sum()} masks, which were black on the object"
            decoded, views = decode_again(inverted)
    if any(image.orientation != 1 for _, image in decoded) and (agreement := measure_agreement(views)) < GOOD_AGREEMENT:
        upright = decode_again(inverted, apply_exif=True)
        if 1 - measure_agreement(upright[1]) < (1 - agreement) / 3:
            yield f"{source}: applied the EXIF orientation, because its poses fit only the rotated images"
            decoded, views = upright
    if options.masks == "auto" and len(kept := (yield from select_consistent_views(views, files, source))) < len(specs):
        decoded, views = [decoded[index] for index in kept], views[kept]
    yield from (f"{source}: {summary}" for summary in _summarise_remarks(decoded))
    return decoded, views


def _summarise_remarks(decoded: DecodedViews) -> Iterator[str]:
    """Yield each distinct remark once. A doubtful mask is for the user to inspect, so its files are named."""
    file_names = defaultdict(list)
    for spec, image in decoded:
        for remark in _list_remarks(spec, image):
            file_names[remark].append(spec.files.image.name)
    for remark, names in file_names.items():
        listing = f" ({', '.join(names)})" * remark.startswith(DOUBTFUL_MASK)
        yield f"in {len(names)} of {len(decoded)} frames{listing}, {remark}"


def _list_remarks(spec: ViewSpec, image: DecodedImage) -> Iterator[str]:
    yield from filter(None, (spec.remark, *image.remarks))
    if image.size_mismatch:
        yield "resized the mask from {} to its image's {}".format(*map(format_size, image.size_mismatch))
    if spec.declared_size not in (None, image.original_size):
        assert spec.declared_size
        yield f"scaled the intrinsics from {format_size(spec.declared_size)} to {format_size(image.original_size)}"


def _describe_main_cause(errors: Sequence[str]) -> str:
    """Return an example of the most frequent kind of error. Errors are of one kind if only names and numbers differ."""
    causes = [re.sub(r"\S*[\d./\\]\S*", "", "".join(error.split(": ")[1:2])) for error in errors]
    most_common = Counter(causes).most_common(1)
    return "".join(f"; {count} fail like {errors[causes.index(cause)]}" for cause, count in most_common)


def _decode_views(
    specs: Sequence[ViewSpec],
    inverted: Bool[ndarray, " views"],
    max_side: int,
    mask_directory: Path | None,
    validate: bool = True,
    apply_exif: bool = False,  # nerfstudio, instant-ngp and COLMAP all pose the stored pixels.
    min_bit_depth: int = 8,
) -> tuple[DecodedViews, list[str]]:
    """Return the usable views, and the errors of the others."""

    def decode_view(spec: ViewSpec, invert_mask: bool) -> DecodedImage | str:
        try:
            image = read_image(
                spec.files,
                max_side * (2 if spec.distortion else 1),  # Undistortion blurs, so it runs at twice the final size.
                declared_size=spec.declared_size,
                apply_exif=apply_exif,
                invert_mask=invert_mask,
                min_bit_depth=min_bit_depth,
                mask_directory=mask_directory,
            )
            if validate:
                _validate_image(spec, image)
        except InputError as error:
            return str(error)
        return image

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        use_threads = specs and specs[0].files.image.stat().st_size > MIN_THREADED_FILE_BYTES
        results = list(pool.map(decode_view, specs, inverted) if use_threads else map(decode_view, specs, inverted))
    decoded = [(spec, image) for spec, image in zip(specs, results, strict=True) if not isinstance(image, str)]
    return decoded, [result for result in results if isinstance(result, str)]


def _validate_image(spec: ViewSpec, image: DecodedImage) -> None:
    path, mask = spec.files.image, image.pixels[..., 3].ravel() if image.known is None else image.pixels[image.known, 3]
    require(mask.max(initial=0) >= 255 * FOREGROUND_THRESHOLD, f"{path}: its mask is empty")
    require(mask.min() < 255, f"{path}: its mask covers the entire image")
    size, declared = image.original_size, spec.declared_size or image.original_size
    message = f"{path}: {format_size(size)} is not proportional to the declared {format_size(declared)}"
    require(has_same_aspect(size, declared), message)


def _assemble_views(decoded: Sequence[tuple[ViewSpec, DecodedImage]], max_side: int) -> Views:
    """Undistort and stack the views at their most frequent size. If only some have depth, the others get zeros."""
    size, _ = Counter(limit_size(image.original_size, max_side) for _, image in decoded).most_common(1)[0]
    has_depth = any(image.depth is not None for _, image in decoded)
    has_missing_pixels = any(image.known is not None for _, image in decoded)

    def stack_views(group: Sequence[tuple[ViewSpec, DecodedImage]]) -> Views:
        pixels = np.stack([image.pixels for _, image in group])
        shape: Size = pixels.shape[1:3]
        intrinsics = np.stack([_normalise_intrinsics(spec, image.original_size) for spec, image in group])
        poses = torch.from_numpy(np.stack([spec.pose for spec, _ in group]))
        known = None
        if has_missing_pixels:
            known = np.stack([np.ones(shape, bool) if image.known is None else image.known for _, image in group])
        views = create_views(Camera(torch.from_numpy(intrinsics * (shape[::-1] * 2)), poses, shape), pixels, known)
        if not has_depth:
            return views
        depth = [np.zeros(shape, np.float32) if image.depth is None else image.depth for _, image in group]
        return replace(views, depth=torch.from_numpy(np.stack(depth)))

    if all(image.pixels.shape[:2] == size and not spec.distortion for spec, image in decoded):
        return stack_views(decoded)
    single_views = ((stack_views([(spec, image)]), spec.distortion) for spec, image in decoded)
    undistorted = (undistort_view(view, distortion) if distortion else view for view, distortion in single_views)
    return Views.join([resize_views(view, size) for view in undistorted])


def _normalise_intrinsics(spec: ViewSpec, original_size: Size) -> Float[ndarray, " 4"]:
    """Return fx, fy, cx and cy as fractions of the image's width or height."""
    sides = np.array((spec.declared_size or original_size)[::-1] * 2)
    intrinsics = np.where(spec.in_pixels, spec.intrinsics, spec.intrinsics * sides)
    intrinsics[:2] = np.where(np.isnan(intrinsics[:2]), intrinsics[1::-1], intrinsics[:2])
    return intrinsics / sides
