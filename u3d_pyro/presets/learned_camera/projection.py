"""The paper's learned camera: an affine warp to the camera's frame, then 3D and 2D convolutions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.geometry.sampling import sample_images
from u3d_pyro.nn.layers import Conv3d
from u3d_pyro.nn.transformer import warp_affine
from u3d_pyro.presets.learned_camera.config import LearnedCameraConfig
from u3d_pyro.structures import Camera

WARP_HALF_EXTENT = 1.35  # Half the side of the warped grid, which holds the rotated cube.
LOGIT_SCALE = 4.0
MIN_DEPTH_SCALE = 0.005


class LearnedRendering(NamedTuple):
    """The parameters of each pixel's Bernoulli mask and Laplace depth."""

    hit_logits: Float[Tensor, "*batch views height width"]
    depth_loc: Float[Tensor, "*batch views height width"]
    depth_scale: Float[Tensor, "*batch views height width"]

    @property
    def hit(self) -> Float[Tensor, "*batch views height width"]:
        return self.hit_logits.sigmoid()

    @property
    def depth(self) -> Float[Tensor, "*batch views height width"]:
        """The depth weighted by `hit`, like `Rendering.depth`."""
        return self.hit * self.depth_loc


class LearnedCamera(nn.Module):
    """Renders each view for a canonical camera, upright and facing the origin, and resamples it for the real one."""

    def __init__(self, config: LearnedCameraConfig) -> None:
        super().__init__()
        self.side, features, width = config.resolution // 2, config.features, 2 * config.width
        self.volume_conv = Conv3d(features, features)
        self.ray_projection = nn.Linear(self.side * features + 3, width)
        self.image_decoder = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 3 * 4**2, 1),
            nn.PixelShuffle(4),
        )

    def forward(self, canvas: Float[Tensor, "*batch x y z features"], cameras: Camera) -> LearnedRendering:
        cameras = cameras.expand(*canvas.shape[:-4], cameras.shape[-1])
        position = cameras.position
        distance = position.norm(dim=-1)

        def create_canonical_camera(size: int) -> Camera:
            return Camera.facing_centre(position, size / 2 * distance / WARP_HALF_EXTENT, (size, size))

        canonical = create_canonical_camera(4 * self.side)
        axes = canonical.pose[..., :3].flip(-2).roll(-1, -2)  # along rows, columns and depth
        warped = warp_affine(canvas, F.pad(WARP_HALF_EXTENT * axes.mT, (0, 1)), self.side)
        ray_features = F.relu(self.volume_conv(warped)).flatten(-2)
        # The warp is affine, so the convolutions learn the perspective from each pixel's ray direction.
        directions = torch.einsum("...ca,...ahw->...hwc", axes, create_canonical_camera(self.side).directions())
        pixel_features = self.ray_projection(torch.cat([ray_features, 4 * directions], -1))
        images = self.image_decoder(pixel_features.flatten(0, -4).movedim(-1, 1))
        pixels, _ = canonical.project(position[..., None] + cameras.directions().flatten(-2))
        resampled = sample_images(images[None], pixels.flatten(0, -3)[None]).view(*cameras.shape, 3, *cameras.size)
        raw_logits, depth_offset, raw_scale = resampled.unbind(-3)
        # Convert depth along the canonical camera's axis to depth along the real camera's.
        depth_ratio = torch.einsum("...a,...ahw->...hw", axes[..., 2, :], cameras.directions()).clamp(min=0.1)
        depth = (distance[..., None, None] - depth_offset) / depth_ratio
        hit_logits = LOGIT_SCALE * raw_logits - 2 * LOGIT_SCALE
        return LearnedRendering(hit_logits, depth, MIN_DEPTH_SCALE + F.softplus(raw_scale - 2))
