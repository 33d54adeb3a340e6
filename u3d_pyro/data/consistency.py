"""Measure whether one object's masks, cameras and depth maps agree with each other."""

import math
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt8
from numpy import ndarray

from u3d_pyro.data.frame_fitting import MIN_PARALLAX, get_pixel_rays
from u3d_pyro.geometry.sampling import sample_images
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Views
from u3d_pyro.utils import subsample_evenly

MAX_REFERENCE_COUNT = 12  # views against which each ray is tested
STEP_COUNT = 32  # points along each ray
RADIUS_IN_PIXELS = 20  # Masks are pooled to about this radius, so that one pixel of dilation spans half a step.
FOREGROUND, BACKGROUND = 1, 17  # Summed over the references, the low four bits count views, and the high ones misses.
MAX_DEPTH_EXTENT = 1.25  # A depth reading further from the cube's centre, in half sides, is not on the object.
DEPTH_SAMPLE_SIZE = 1000


def compute_mask_agreement(
    views: Views, ray_count: int = 64, miss_fraction: float = 0
) -> Float[ndarray, " views"] | None:
    """Return the fraction of each view's foreground rays that have a point inside the other views' masks.

    Args:
        views: One object's `[views]`, in any coordinates.
        ray_count: Rays sampled from each view.
        miss_fraction: The fraction of the other masks that may exclude the point.

    Returns:
        The fractions, which are NaN for empty masks; or None if the views have too little parallax to disagree.
    """
    foreground = views.pixels("mask").numpy() >= FOREGROUND_THRESHOLD
    counts = np.count_nonzero(foreground.reshape(len(foreground), -1), 1)
    agreement, present = np.full(len(counts), np.nan), np.flatnonzero(counts)
    if len(present) < 2:
        return None
    quantiles = (np.arange(ray_count) + 0.5) / ray_count
    samples = (counts.cumsum() - counts)[present, None] + counts[present, None] * quantiles
    pixels = np.flatnonzero(foreground)[samples.astype(int)]
    origins, rays = (np.moveaxis(array, 0, -1) for array in get_pixel_rays(views, pixels))
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    origins, mean_rays = origins[:, 0], rays.mean(1)
    mean_rays /= np.linalg.norm(mean_rays, axis=-1, keepdims=True)
    projectors = np.eye(3) - mean_rays[:, :, None] * mean_rays[:, None]
    if np.linalg.eigvalsh(projectors.mean(0))[0] < MIN_PARALLAX:
        return None
    centre = np.linalg.solve(projectors.sum(0), (projectors @ origins[..., None]).sum(0))[:, 0]
    distances = np.linalg.norm(centre - origins, axis=1)
    pixel_angles = 1 / views.cameras.intrinsics.numpy()[present, 0]
    angles = np.arccos((rays @ mean_rays[..., None]).min((1, 2)).clip(0.1, 1)) + pixel_angles
    radius = np.sort(distances * np.tan(angles))[int(0.9 * len(present))]
    steps = distances[:, None] + radius * np.linspace(-1.4, 1.4, STEP_COUNT)
    # Relative to `centre`, so that float32 suffices.
    starts, rays, steps = (array.astype(np.float32) for array in ((origins - centre).T, rays.transpose(2, 0, 1), steps))
    points = starts[..., None, None] + rays[..., None] * steps.clip(0)[:, None]
    stride = max(1, round(radius / max(np.median(distances * pixel_angles), 1e-30) / RADIUS_IN_PIXELS))
    references = subsample_evenly(present, MAX_REFERENCE_COUNT)
    visible_counts, miss_counts = _count_misses(views, foreground, references, centre, points, stride)
    is_inside = (miss_counts <= miss_fraction * visible_counts) & (visible_counts >= max(2, len(references) / 2))
    agreement[present] = is_inside.any(-1).mean(-1)
    return agreement


def remove_depth_outliers(views: Views) -> tuple[Views, float]:
    """Clear the depth readings far outside the cube. Return the views, and the fraction of readings cleared."""
    depth, cameras = views.pixels("depth"), views.cameras
    points = cameras.directions().mul_(depth[:, None]).add_(cameras.position[..., None, None])
    is_outlier = (points.abs_().amax(1) > MAX_DEPTH_EXTENT) & (depth > 0)
    fraction = is_outlier.count_nonzero() / depth.count_nonzero().clamp(min=1)
    return replace(views, depth=depth.masked_fill(is_outlier, 0)), fraction.item()


def compute_depth_agreement(views: Views) -> float:
    """Return the fraction of depth readings that lie inside nearly all masks."""
    foreground, references = views.mask.numpy() > 0, subsample_evenly(np.arange(len(views.mask)), MAX_REFERENCE_COUNT)
    stride = max(1, round(math.sqrt(np.count_nonzero(foreground) / len(foreground) / math.pi) / RADIUS_IN_PIXELS))
    _, miss_counts = _count_misses(views, foreground, references, np.zeros(3), _sample_depth_points(views, 1), stride)
    return float(np.mean(miss_counts <= len(references) / 8))


def fit_depth_factor(views: Views) -> float | None:
    """Return the factor with which the views' depth maps describe one surface, or None if there is none."""
    views = views[subsample_evenly(np.arange(len(views.mask)), 2 * MAX_REFERENCE_COUNT)]
    depth = views.pixels("depth")

    def count_matches(factor: float) -> int:
        pixels, point_depth = views.cameras.project(torch.from_numpy(_sample_depth_points(views, factor)).float())
        measured = factor * sample_images(depth[None, :, None], pixels[None], "nearest")[0, :, 0]
        return int(((measured - point_depth).abs() < 0.02).count_nonzero())

    if len(depth) < 2 or not depth.any():
        return None
    guess = (views.cameras.position.norm(dim=-1).median() / depth[depth > 0].median()).item()
    factor = float(max(guess * np.geomspace(0.4, 1.2, 220), key=count_matches))
    return factor if compute_depth_agreement(replace(views, depth=factor * depth)) > 0.8 else None


def _sample_depth_points(views: Views, factor: float) -> Float[ndarray, "3 points"]:
    depth = views.pixels("depth").numpy()
    pixels = subsample_evenly(np.flatnonzero(depth), DEPTH_SAMPLE_SIZE)
    origins, rays = get_pixel_rays(views, pixels)
    return origins + rays * (factor * depth.flat[pixels])


def measure_agreement(views: Views, miss_fraction: float = 0) -> float:
    """Return the mean of `compute_mask_agreement`, or 1 if the views cannot disagree."""
    agreement = compute_mask_agreement(views, miss_fraction=miss_fraction)
    return 1 if agreement is None else float(np.nanmean(agreement))


def _count_misses(
    views: Views,
    foreground: Bool[ndarray, "views height width"],
    references: Int[ndarray, " references"],
    centre: Float[ndarray, " 3"],
    points: Float[ndarray, "3 *points"],
    stride: int,
) -> tuple[UInt8[ndarray, "*points"], UInt8[ndarray, "*points"]]:
    """Count the reference views that see each point, relative to `centre`, and those whose dilated mask excludes it."""

    def pool(images: ndarray) -> ndarray:
        for _ in range(2):  # Each pass pools the rows and transposes, since only whole rows are vectorised.
            rows = images[:, ::stride].copy()
            for offset in range(1, stride):
                rows[:, : len(images[0, offset::stride])] |= images[:, offset::stride]
            images = rows.swapaxes(1, 2).copy()
        return images

    masks = pool(foreground[references])
    for dilated in (masks, masks.swapaxes(1, 2)):
        dilated[:, 1:] |= dilated[:, :-1]
        dilated[:, :-1] |= dilated[:, 1:]
    count, height, width = masks.shape
    codes = np.zeros((count, height + 2, width + 2), np.uint8)  # The zero border stands for all that is out of view.
    codes[:, 1:-1, 1:-1] = BACKGROUND - masks * np.uint8(BACKGROUND - FOREGROUND)
    if views.known is not None:
        codes[:, 1:-1, 1:-1] *= ~pool(~views.known.numpy()[references])
    projections = views.cameras.projection.numpy()[references].astype(float)
    projections[..., 3] += projections[..., :3] @ centre
    projections[:, :2] = projections[:, :2] / stride + projections[:, 2:]
    homogeneous = np.vstack([points.reshape(3, -1), np.ones((1, points[0].size), points.dtype)])
    total = np.zeros(points[0].size, np.uint8)
    for projection, image in zip(projections.astype(points.dtype), codes, strict=True):
        projected = projection @ homogeneous
        pixels = projected[:2] / np.where(projected[2] > 0, projected[2], np.inf)
        columns, rows = pixels.clip(0, np.array([[width + 1], [height + 1]], points.dtype)).astype(np.int32)
        total += image.take(rows * (width + 2) + columns)
    return (total & 15).reshape(points.shape[1:]), (total >> 4).reshape(points.shape[1:])
