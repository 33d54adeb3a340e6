"""Measurements of silhouettes."""

import torch
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.structures import Camera, Views


def compute_mask_iou(hit: Float[Tensor, "*batch views height width"], views: Views) -> Float[Tensor, "*batch"]:
    """The soft IoU of `hit` with the masks of `[views]`, over all their known pixels; 0 if both are empty."""
    hit, mask, dims = hit if views.known is None else hit * views.known, views.pixels("mask"), (-3, -2, -1)
    return hit.minimum(mask).sum(dims) / hit.maximum(mask).sum(dims).clamp(min=1)


def measure_box_offsets(masks: Float[Tensor, "*views height width"], cameras: Camera) -> Float[Tensor, "*views 2"]:
    """The x and y of the centre of each soft mask's bounding box, in pixels from the principal point."""
    centres = []
    for profile in (masks.amax(-2), masks.amax(-1)):
        to_far_edge, from_near_edge = (x.cummax(-1).values.sum(-1) for x in (profile.flip(-1), profile))
        centres.append((profile.shape[-1] + to_far_edge - from_near_edge) / 2)
    return torch.stack(centres, -1) - cameras.intrinsics[..., 2:]
