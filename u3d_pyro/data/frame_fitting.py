"""Fit the model's cube to an object, given its masks and cameras."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from scipy.ndimage import maximum_filter
from torch import Tensor

from u3d_pyro.data.io.masks import get_border
from u3d_pyro.data.options import Placement
from u3d_pyro.geometry.frame import CORNERS, Frame, fit_frame, get_half_side, reposition_frame, transform_points
from u3d_pyro.geometry.grid import find_surface_cells, get_cell_centres
from u3d_pyro.geometry.sampling import sample_images
from u3d_pyro.renderers.march import march
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Camera, Views
from u3d_pyro.utils import require, subsample_evenly

MAX_OUTSIDE_FRACTION = 0.05  # of foreground pixels whose rays miss the cube; more is an error
MAX_DEFAULT_OUTSIDE_FRACTION = 0.002  # the same limit, for keeping the default cube
OUTSIDE_SAMPLE_SIZE = 10_000  # foreground pixels on which those fractions are estimated
MIN_RELATIVE_EXTENT = 0.2  # An object smaller than this fraction of the default cube's side gets a fitted cube.
MIN_PARALLAX = 0.01  # Viewing directions must spread by about 6°.
MIN_HULL_COVERAGE = 0.7  # fraction of the foreground pixels that the visual hull must cover
COVERAGE_SAMPLE_SIZE = 3000  # the fewest foreground pixels on which that fraction is estimated
MAX_MASK_ERROR_FRACTION = 0.1  # of the views, whose masks may wrongly exclude a cell
HULL_RESOLUTION, MAX_VIEW_COUNT, MARGIN_FACTOR = 40, 40, 1.03
POSE_HINT = "Check the poses' convention (transforms.json is camera to world, with OpenGL axes) and the focal length"


def transform_views(views: Views, frame: Frame) -> Views:
    """Convert views from user coordinates, where poses may be float64, to float32 in the coordinates of `frame`."""
    scale, cameras = get_half_side(frame), views.cameras
    pose = (cameras.pose.double() @ torch.from_numpy(frame) / scale).float()
    depth = None if views.depth is None else views.depth / scale
    return replace(views, cameras=Camera(cameras.intrinsics.float(), pose, cameras.size), depth=depth)


def get_pixel_rays(
    views: Views, pixels: Int[ndarray, "*pixels"]
) -> tuple[Float[ndarray, "3 *pixels"], Float[ndarray, "3 *pixels"]]:
    """Return the origins and unit-depth directions of flat indices into the images of `[views]`."""
    indices, rows, columns = np.unravel_index(pixels, views.mask.shape)
    fx, fy, cx, cy = views.cameras.intrinsics.numpy(force=True).T.take(indices, -1)
    right, down, forward = views.cameras.pose.numpy(force=True)[..., :3].transpose(1, 2, 0).take(indices, -1)
    directions = right * ((columns + 0.5 - cx) / fx) + down * ((rows + 0.5 - cy) / fy) + forward
    return views.cameras.position.numpy(force=True).T.take(indices, -1), directions


def require_in_cube(views: Views, source: object, max_outside_fraction: float, hint: str) -> None:
    """Raise `InputError` if all masks are empty, or more than `max_outside_fraction` of their rays miss the cube."""
    require(views.pixels("mask").max() >= FOREGROUND_THRESHOLD, f"{source}: every mask is empty")
    fraction = _compute_outside_fraction(views)
    require(fraction <= max_outside_fraction, f"{source}: {fraction:.0%} of the object's pixels miss the cube. {hint}")


def estimate_frame(
    views: Views, default_frame: Frame, placement: Placement, source: object, prefer_default: bool, min_distance: float
) -> Frame:
    """Return the cube that `placement` specifies, or `default_frame` if preferred and suitable, or a fitted cube."""
    views = Views(views.cameras, views.mask, known=views.known)  # Selecting views would copy the other images.
    if len(views.mask) > MAX_VIEW_COUNT:
        views = views[subsample_evenly(np.arange(len(views.mask)), MAX_VIEW_COUNT)]
    frame = reposition_frame(default_frame, placement.centre, placement.half_side)
    is_specified = placement.centre is not None and placement.half_side is not None
    if not is_specified and prefer_default and _fits_cube(transform_views(views, frame), min_distance):
        return frame
    if not is_specified and (points := _compute_hull_points(views, source)) is not None:
        frame = reposition_frame(fit_frame(default_frame, points), placement.centre)
        extent = np.abs(transform_points(np.linalg.inv(frame), points)).max()
        frame = reposition_frame(frame, None, placement.half_side or MARGIN_FACTOR * extent * get_half_side(frame))
    else:
        message = f"{source}: its views have too little parallax to locate the object; pass --centre and --half-side"
        require(is_specified or (prefer_default and _are_outside_cube(transform_views(views, frame).cameras)), message)
    hint = f"{POSE_HINT}, or pass a --centre and --half-side that enclose the object"
    require_in_cube(transform_views(views, frame), source, MAX_OUTSIDE_FRACTION, hint)
    return frame


def _compute_outside_fraction(views: Views, threshold: float = FOREGROUND_THRESHOLD) -> float:
    """Return the fraction of pixels with a mask value of at least `threshold` whose rays miss the cube."""
    foreground = np.flatnonzero(views.pixels("mask").numpy(force=True) >= threshold)
    origins, directions = get_pixel_rays(views, subsample_evenly(foreground, OUTSIDE_SAMPLE_SIZE))
    with np.errstate(divide="ignore", invalid="ignore"):  # A ray may be parallel to a face.
        low, high = (-1 - origins) / directions, (1 - origins) / directions  # The depths of the cube's six planes.
    return float(np.mean(np.minimum(low, high).max(0, initial=0) >= np.maximum(low, high).min(0)))


def _are_outside_cube(cameras: Camera) -> bool:
    return bool(cameras.position.abs().amax(1).min() > 1)


def _fits_cube(views: Views, min_distance: float) -> bool:
    """Return whether the cameras are outside the cube and `min_distance`, and the object is in it and not too small."""
    cameras, foreground = views.cameras, views.mask.numpy() >= FOREGROUND_THRESHOLD
    pixel_counts = np.stack([foreground.any(axis).sum(1) for axis in (1, 2)], 1)
    extents = torch.from_numpy(pixel_counts) / cameras.intrinsics[:, :2]
    return bool(
        _are_outside_cube(cameras)
        and cameras.position.norm(dim=1).min() >= min_distance
        and (extents * cameras.pose[:, 2:, 3]).max() >= 2 * MIN_RELATIVE_EXTENT
        and _compute_outside_fraction(views, views.mask.max().item()) <= MAX_DEFAULT_OUTSIDE_FRACTION
    )


def _compute_hull_points(views: Views, source: object) -> Float[ndarray, "points 3"] | None:
    """Return the cell corners of the visual hull in user coordinates, or None if the views lack parallax."""
    cameras, weights = views.cameras, views.mask.double()
    rays, origins = cameras.unit_directions().double(), cameras.position.double()
    mean_rays = F.normalize((rays * weights[:, None]).sum((2, 3)), dim=1)
    projectors = torch.eye(3) - mean_rays[:, :, None] * mean_rays[:, None]
    if torch.linalg.eigvalsh(projectors.mean(0))[0] < MIN_PARALLAX:
        return None
    centre = torch.linalg.solve(projectors.sum(0), (projectors @ origins[..., None]).sum(0))[:, 0]
    distances = ((centre - origins) * mean_rays).sum(1)
    message = f"{source}: its views are not consistent with one object at one position. {POSE_HINT}"
    require(distances.median() > 1e-3 * (origins - centre).norm(dim=1).max().clamp(min=1e-6), message)
    cosines = (rays * mean_rays[..., None, None]).sum(1).where(weights >= FOREGROUND_THRESHOLD, 1).amin((1, 2))
    radii = distances * (cosines.clamp(max=1).acos() + 1 / cameras.intrinsics[:, 0]).tan()
    frame = reposition_frame(np.eye(4), centre.numpy(), 1.4 * radii.quantile(0.9).item())
    for _ in range(2):  # The second pass carves a tighter grid.
        local_views = transform_views(views, frame)
        hull = _carve_hull(local_views)
        require(hull.any(), message)
        cells = get_cell_centres(HULL_RESOLUTION).T[find_surface_cells(hull).flatten()].double().numpy()
        points = transform_points(frame, (cells[:, None] + CORNERS / HULL_RESOLUTION).reshape(-1, 3))
        frame = fit_frame(frame, points)
        frame = reposition_frame(frame, None, 1.15 * get_half_side(frame))
    foreground_count = int((local_views.mask >= FOREGROUND_THRESHOLD).count_nonzero())
    strided = local_views.strided(max(1, math.isqrt(foreground_count // COVERAGE_SAMPLE_SIZE)), 0, 0)
    coverage = march(hull[..., None].float(), strided.cameras).hit[strided.mask >= FOREGROUND_THRESHOLD].mean()
    require(coverage >= MIN_HULL_COVERAGE, message)
    return points


def _carve_hull(views: Views) -> Bool[Tensor, "x y z"]:
    """Return the cells that are visible in at least half of the views and excluded by few masks."""
    cameras, cells = views.cameras, get_cell_centres(HULL_RESOLUTION)
    # Masks are dilated by one cell, which preserves thin parts.
    radius = (cameras.intrinsics[:, 0] / cameras.pose[:, 2, 3].abs()).median().div(HULL_RESOLUTION).ceil().clamp(1, 16)
    foreground = maximum_filter(views.mask.numpy() > 0.1, 2 * int(radius) + 1, axes=(1, 2))
    dilated = torch.from_numpy(foreground)[:, None].float()
    # 0 is unknown, 1 is background, and 2 is foreground.
    codes = 1 + dilated if views.known is None else (1 + dilated) * views.known[:, None]
    # If a view shows the whole object, then the space outside its image is background, and else unknown.
    is_whole = torch.from_numpy((get_border(codes.numpy()) == 1).all(-1)).float()
    shifted = codes - is_whole[..., None, None]
    samples = sample_images(shifted[None], cameras.project(cells)[0][None], "nearest")[0, :, 0] + is_whole
    visible_count, excluded_count = (samples > 0).sum(0), (samples == 1).sum(0)
    hull = (visible_count >= max(2, len(samples) / 2)) & (excluded_count <= MAX_MASK_ERROR_FRACTION * visible_count)
    return hull.view((HULL_RESOLUTION,) * 3)
