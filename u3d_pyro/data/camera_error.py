"""The error of a dataset's cameras, measured from its masks alone.

The two planes through a pair of camera centres that touch an object are tangent to its silhouette in both views. So
with exact cameras, both silhouettes span the same angles about the line between the centres, whatever the shape.
"""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numpy import ndarray
from torch import Tensor

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.geometry.silhouettes import measure_box_offsets
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Views
from u3d_pyro.utils import subsample_evenly

OBJECT_COUNT, VIEW_COUNT = 16, 6
MIN_BASELINE_DISTANCE = 1.5  # from the origin. A line that passes through the object has no such planes.
MIN_ERROR = 0.5  # in pixels. Rasterisation and thin parts alone give up to half of it.
CENTRED_FRACTION, MAX_CENTRED_OFFSET = 0.9, 1.0  # of the images, and in pixels
MEDIAN_ABSOLUTE_DIFFERENCE = 0.954  # of two standard normal variables


def estimate_camera_errors(dataset: Dataset, objects: Int[ndarray, " objects"]) -> tuple[float, ...]:
    """The deviations of a silhouette's centre and half width in world units; none if both are too small to measure."""
    differences, pixel_sizes = [], []
    for index in subsample_evenly(objects, OBJECT_COUNT):
        view_indices = subsample_evenly(np.arange(dataset.view_counts[index]), VIEW_COUNT)
        views = dataset.views(np.array([index]), np.array([view_indices]), ["mask"])[0]
        differences.append(_compare_tangent_planes(views))
        pixel_sizes.append(views.cameras.position.norm(dim=-1) / views.cameras.intrinsics[:, 0])
    first, second = torch.cat(differences).T
    errors = torch.stack([first + second, first - second]).abs().nanmedian(1).values / (2 * MEDIAN_ABSOLUTE_DIFFERENCE)
    threshold = MIN_ERROR * torch.cat(pixel_sizes).median()
    return tuple(errors.clamp(min=threshold / 10).tolist()) if errors.max() > threshold else ()


def has_centred_silhouettes(dataset: Dataset, objects: Int[ndarray, " objects"]) -> bool:
    """Whether nearly every image was cropped so that its silhouette's bounding box is centred."""
    views = dataset.views(subsample_evenly(objects, OBJECT_COUNT), np.arange(VIEW_COUNT)[None], ["mask"])
    offsets = measure_box_offsets((views.pixels("mask") >= FOREGROUND_THRESHOLD).float(), views.cameras)
    return bool(offsets.abs().quantile(CENTRED_FRACTION) <= MAX_CENTRED_OFFSET)


def _compare_tangent_planes(views: Views) -> Float[Tensor, "pairs 2"]:
    """The distance at the origin between the planes that each pair of views gives; NaN for a pair that gives none."""
    foreground, position = views.pixels("mask") >= FOREGROUND_THRESHOLD, views.cameras.position
    baseline = F.normalize(position - position[:, None], dim=-1)  # `[first, second, 3]`
    normal = torch.linalg.cross(baseline, position[:, None])
    distance = normal.norm(dim=-1)
    axes = F.normalize(torch.stack([normal, torch.linalg.cross(baseline, normal)], -2), dim=-1)
    spans = torch.full((*distance.shape, 2), torch.nan)
    is_known = torch.ones_like(foreground) if views.known is None else views.known
    is_near_unknown = F.max_pool2d(F.pad(~is_known, [1] * 4, value=True).float(), 3, 1).bool()
    for view, mask in enumerate(foreground):
        if mask.any() and not (mask & is_near_unknown[view]).any():  # A truncated silhouette has no true tangent.
            angles = torch.atan2(*(axes[view] @ views.cameras[view].directions()[:, mask]).unbind(-2))
            spans[view] = torch.stack(angles.aminmax(dim=-1), -1)
    # The second view measures its angles in the opposite sense.
    differences = (spans + spans.transpose(0, 1).flip(-1)) * distance[..., None]
    return differences.where(distance[..., None] > MIN_BASELINE_DISTANCE, torch.nan).flatten(0, 1)
