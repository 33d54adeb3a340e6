"""Rejection of level fields whose solids contradict the context, which their prior does not depend on."""

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from u3d_pyro.geometry.level_sets import compute_margin
from u3d_pyro.geometry.silhouettes import compute_mask_iou
from u3d_pyro.renderers.march import march
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch, Views
from u3d_pyro.utils import subsample_evenly

# A solid's mask IoU, over that of the first canvas at a level of 0.5. A stricter limit makes the samples too alike.
MIN_RELATIVE_IOU = 1 / 3
MAX_ATTEMPT_COUNT = 3
MAX_VIEW_COUNT, MIN_IMAGE_SIZE = 3, 32


def resample_contradicting_levels(
    run: Run, batch: Batch, canvases: Float[Tensor, "samples ..."], levels: Float[Tensor, "samples x y z"]
) -> Float[Tensor, "samples x y z"]:
    """Return `levels`, with new ones for the solids that lose or outgrow most of one object's context masks."""
    model, views = run.model, batch.context
    if not (isinstance(views, Views) and model.level_field and model.representation.is_differentiable):
        return levels
    views = views[0][subsample_evenly(np.arange(views.cameras.shape[1]), MAX_VIEW_COUNT)]
    views = views.strided(max(1, min(views.cameras.size) // MIN_IMAGE_SIZE), 0, 0)
    voxels, levels = model.representation.to_occupancy(canvases)[..., :1], levels.clone()
    min_iou = MIN_RELATIVE_IOU * _compute_silhouette_iou(voxels[:1, ..., 0] > 0.5, views)
    rejected = torch.arange(len(levels), device=levels.device)
    for _ in range(MAX_ATTEMPT_COUNT):
        solids = compute_margin(voxels[rejected], levels[rejected]) > 0
        rejected = rejected[_compute_silhouette_iou(solids, views) < min_iou]
        if not len(rejected):
            break
        levels[rejected] = model.level_field(torch.randn(len(rejected), model.core.latents).to(levels))
    return levels


def _compute_silhouette_iou(solids: Bool[Tensor, "samples x y z"], views: Views) -> Float[Tensor, " samples"]:
    hit = march(solids[..., None].to(views.mask), views.cameras).hit
    return compute_mask_iou(hit, views)
