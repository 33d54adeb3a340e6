"""New views for data whose photos were each cropped around the object."""

from dataclasses import replace

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.geometry.silhouettes import measure_box_offsets
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Camera

# A ray with this probability extends the bounding box. A thin part may surely exist, yet lie on any of several rays.
BOX_HIT_THRESHOLD = 0.3
MAX_CANVAS_COUNT = 4


def centre_cameras(run: Run, canvases: Float[Tensor, "samples ..."], cameras: Camera) -> Camera:
    """If the training images are centred on their silhouettes, shift `[views]` cameras to centre the samples' too."""
    if not (run.domain.centred and run.model.camera_noise):
        return cameras
    hit = run.model.representation.render(canvases[:MAX_CANVAS_COUNT], cameras).hit.mean(0)
    masks = (hit / BOX_HIT_THRESHOLD).clamp(max=1)
    is_whole = (masks == 1).sum((-2, -1)) == (masks[..., 1:-1, 1:-1] == 1).sum((-2, -1))
    offsets = measure_box_offsets(masks, cameras) * is_whole[..., None]  # A truncated silhouette has no known centre.
    return replace(cameras, intrinsics=cameras.intrinsics - F.pad(offsets, (2, 0)))
