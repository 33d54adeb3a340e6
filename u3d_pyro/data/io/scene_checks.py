"""The checks that follow every reader of posed views. Each yields its remarks and returns the corrected views."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Int
from numpy import ndarray

from u3d_pyro.data.consistency import (
    compute_depth_agreement,
    compute_mask_agreement,
    fit_depth_factor,
    measure_agreement,
    remove_depth_outliers,
)
from u3d_pyro.data.frame_fitting import POSE_HINT
from u3d_pyro.data.io.images import DecodedImage, ViewFiles, format_size
from u3d_pyro.data.io.masks import MAX_BORDER_COVERAGE, get_border
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Views
from u3d_pyro.utils import require

MASKS_HINT = "If the masks are silhouettes, pass --masks white or --masks black, whichever the object is"
MISS_FRACTION = 0.17  # of the views, whose masks may be wrong without lowering the others' agreement
# Of `compute_mask_agreement`. Renders and well-posed photos reach 0.98, and photos with guessed poses 0.83.
GOOD_AGREEMENT, MIN_AGREEMENT, MIN_VIEW_AGREEMENT = 0.95, 0.8, 0.5
MIN_STALE_SCALE = 0.8  # A mask this close to its image's size was made before undistortion or cropping, not resized.
MIN_DEPTH_AGREEMENT, MAX_DEPTH_OUTLIER_FRACTION = 0.6, 0.9
DEPTH_UNITS = np.array([1, 1e-3])  # the poses' units, and nerfstudio's default


def require_matching_masks(views: Views, files: Sequence[ViewFiles], images: Sequence[DecodedImage]) -> None:
    """Refuse mask files that were not made from their own images."""
    is_shared = len(files) > 2 and files[0].mask and len({view.mask for view in files}) == 1
    require(
        not (is_shared and (views.mask == views.mask[0]).all()),
        f"{files[0].mask}: is the mask of every frame, so it marks pixels to ignore, and the images have no "
        f"silhouettes: provide a transparent background. {MASKS_HINT}",
    )
    for view, image in zip(files, images, strict=True):
        if sizes := image.size_mismatch:
            smaller, larger = sorted(map(max, sizes))
            require(
                not MIN_STALE_SCALE * larger < smaller < larger - 1,
                f"{view.mask}: is {format_size(sizes[0])}, but its image is {format_size(sizes[1])}, as if that was "
                "undistorted or cropped later. Make the masks again, or pass --masks white to stretch them",
            )


def find_inverted_masks(
    views: Views, files: Sequence[ViewFiles], read_inverted: Callable[[Bool[ndarray, " views"]], Views], source: object
) -> Bool[ndarray, " views"]:
    """Return the views whose masks cover the image's border, if inverting them makes them agree with the others."""
    foreground = views.mask.numpy() >= FOREGROUND_THRESHOLD
    border_fractions = get_border(foreground).mean(-1)
    is_majority = np.median(border_fractions) > 0.5
    candidates = border_fractions > (0.5 if is_majority else MAX_BORDER_COVERAGE)
    if not candidates.any():
        return candidates
    # A close-up covers the interior more than the border. So may a file that marks pixels to ignore.
    is_close_up = np.median(foreground[candidates].mean((1, 2)) - border_fractions[candidates]) > 0
    is_enclosed = np.median(border_fractions[candidates]) > MAX_BORDER_COVERAGE
    if not any(view.mask for view in files) and (is_close_up or not is_enclosed):  # Alpha is seldom inverted.
        return np.zeros_like(candidates)
    agreement = None if is_close_up else compute_mask_agreement(read_inverted(candidates), miss_fraction=MISS_FRACTION)
    is_inverted = agreement is not None and agreement[candidates].mean() >= 0.9
    require(
        is_inverted or not is_majority,
        f"{source}: {candidates.sum()} of its {len(candidates)} masks cover most of the image's border, so they are "
        f"inverted, or close-ups, or mark pixels to ignore. {MASKS_HINT}",
    )
    return candidates & is_inverted


def select_consistent_views(
    views: Views, files: Sequence[ViewFiles], source: object
) -> Generator[str, None, Int[ndarray, " kept"]]:
    """Return the indices of all views but those that contradict a consistent majority. Refuse if there is none."""
    indices, sample = np.arange(len(files)), compute_mask_agreement(views, ray_count=8)
    if sample is None or (sample.mean() > 0.9 and sample.min() > MIN_VIEW_AGREEMENT):
        return indices
    agreement = compute_mask_agreement(views, miss_fraction=MISS_FRACTION)
    if agreement is not None and np.nanmedian(agreement) > GOOD_AGREEMENT:
        is_outlier = agreement < MIN_VIEW_AGREEMENT
        for index in indices[is_outlier]:
            yield f"Skipped a frame: {files[index].image}: its mask or pose contradicts the other views"
        indices = indices[~is_outlier]
        views = views[indices]
    if (fraction := measure_agreement(views)) < MIN_AGREEMENT:
        offsets = views.cameras.intrinsics[:, 2:].numpy() / views.cameras.size[::-1] - 0.5
        hint = "The principal point is far from the centre: if the images were resized, state the original w and h"
        message = f"{source}: only {fraction:.0%} of the object's pixels agree with the other views' masks. "
        message += hint if np.median(abs(offsets), 0).min() > 0.2 else POSE_HINT
        is_usable = measure_agreement(views, miss_fraction=MISS_FRACTION) >= MIN_AGREEMENT
        require(is_usable, f"{message}, and that each mask is its image's silhouette. --masks white skips this check")
        yield message
    return indices


def check_depth(views: Views, scale: float, may_rescale: bool, source: object) -> Generator[str, None, Views]:
    """Keep the depth readings that lie in the cube. `views` are in its coordinates, and were read with `scale`."""
    depth = views.pixels("depth")
    if not depth.any():
        return views
    for unit in (scale, *DEPTH_UNITS) if may_rescale else (scale,):
        result, outlier_fraction = remove_depth_outliers(replace(views, depth=depth * (unit / scale)))
        is_in_cube = outlier_fraction < MAX_DEPTH_OUTLIER_FRACTION
        if is_in_cube and compute_depth_agreement(result) >= MIN_DEPTH_AGREEMENT:
            if unit != scale:
                yield f"{source}: scaled its depth by {unit:g}, because with {scale:g} it misses the object"
            if outlier_fraction:
                yield f"{source}: dropped {100 * outlier_fraction:.2g}% of its depth readings, far outside the cube"
            return result
    factor = fit_depth_factor(views)
    advice = f"--depth-scale {factor * scale:.2g} would fit" if factor else "no --depth-scale would fit"
    yield f"{source}: dropped its depth, which misses the object when scaled by {scale:g}; {advice}"
    return replace(views, depth=None)
