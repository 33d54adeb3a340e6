"""Resample views: resize them, or remove lens distortion so that every stored camera is a pinhole."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from numpy import ndarray
from torch import Tensor

from u3d_pyro.structures import Camera, Views

ImagePoints = Float[ndarray, "points 2"]  # normalised image coordinates: focal length 1, principal point at the origin
Distortion = Callable[[ImagePoints], ImagePoints]  # from undistorted to distorted
Images = Float[Tensor, "views channels height width"]


def distort_opencv(k1: float, k2: float, k3: float, p1: float, p2: float, points: ImagePoints) -> ImagePoints:
    """Apply OpenCV's radial (`k1` to `k3`) and tangential (`p1`, `p2`) distortion."""
    x, y = points.T
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    return np.column_stack(
        [x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)]
    )


def distort_fisheye(k1: float, k2: float, k3: float, k4: float, points: ImagePoints) -> ImagePoints:
    """Apply OpenCV's equidistant fisheye model."""
    radius = np.linalg.norm(points, axis=1, keepdims=True).clip(1e-9)
    angle = np.arctan(radius)
    return points * angle * np.polyval([k4, k3, k2, k1, 1], angle**2) / radius


def undistort_view(view: Views, distortion: Distortion) -> Views:
    """Resample one view, with batch shape `[1]`, to a pinhole camera with the same intrinsics."""
    (height, width), (focal, centre) = view.cameras.size, view.cameras.intrinsics[0].numpy().reshape(2, 2)
    pixels = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).reshape(-1, 2) + 0.5
    distorted = (distortion((pixels - centre) / focal) * focal + centre) * 2 / [width, height] - 1
    grid = torch.from_numpy(distorted).float().view(1, height, width, 2)

    def resample(images: Images, smooth: bool) -> Images:
        # Border padding, because an object that touches the image's edge may continue past it.
        return F.grid_sample(images, grid, "bilinear" if smooth else "nearest", "border", align_corners=False)

    return _resample_views(view, view.cameras, resample)


def resize_views(views: Views, size: tuple[int, int]) -> Views:
    """Resize views with batch shape `[views]` to any `size`. The intrinsics are scaled too, so no ray changes."""

    def resample(images: Images, smooth: bool) -> Images:
        return F.interpolate(images, size, mode="area" if smooth else "nearest-exact")

    return views if views.cameras.size == size else _resample_views(views, views.cameras.resized(size), resample)


def _resample_views(views: Views, cameras: Camera, resample: Callable[[Images, bool], Images]) -> Views:
    """Resample colour premultiplied by the mask, and depth by nearest neighbour so that edges are not averaged."""
    coverage = views.mask[:, None]
    mask, depth, colour, known = resample(coverage, True), None, None, None
    if views.colour is not None:
        premultiplied = resample(views.colour.movedim(-1, 1) * coverage, True)
        colour = (premultiplied / mask.clamp(min=1e-6)).clamp(0, 1).movedim(1, -1)
    if views.depth is not None:
        depth = resample(views.pixels("depth")[:, None], False)[:, 0]
    if views.known is not None:  # A pixel is known only if all of its sources are.
        known = resample(views.known[:, None].float(), True)[:, 0] > 0.999
    return Views(cameras, mask[:, 0].clamp(0, 1), depth, colour, known)
