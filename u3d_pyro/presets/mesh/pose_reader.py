"""The guide's reader for latent poses, which predicts pose and shape hypotheses from one image."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.geometry.icosphere import Icosphere
from u3d_pyro.geometry.sampling import sample_images
from u3d_pyro.nn.core import Core, State, concatenate_broadcast, create_standard_gaussian, to_posterior_scale
from u3d_pyro.nn.lift import reframe
from u3d_pyro.presets.images.view_reader import stack_image_channels
from u3d_pyro.presets.mesh.config import MeshConfig
from u3d_pyro.presets.mesh.writers import INITIAL_RADIUS, POSE_LATENT_COUNT
from u3d_pyro.structures import Batch, Camera, Modalities

IMAGE_SIZE = 48  # in pixels, after reframing
GLIMPSE_CHANNELS = 8
RAW_SCALE_OFFSET = -1  # Makes the initial posteriors narrower.


class ImageEncoding(NamedTuple):
    summary: Float[Tensor, "objects size"]
    features: Float[Tensor, "objects 1 channels height width"]
    cameras: Camera  # [objects, 1], at the size of `features`


class _ResidualStage(nn.Module):
    """A stride-2 convolution, followed by residual blocks."""

    def __init__(self, in_channels: int, width: int, block_count: int) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(in_channels, width, 4, 2, 1), nn.GroupNorm(1, width), nn.SiLU())
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, 3, 1, 1), nn.GroupNorm(1, width), nn.SiLU(), nn.Conv2d(width, width, 3, 1, 1)
            )
            for _ in range(block_count)
        )

    def forward(self, images: Float[Tensor, "images channels height width"]) -> Tensor:
        features = self.down(images)
        for block in self.blocks:
            features = features + block(features)
        return features


class PoseReader(nn.Module):
    """Reads the first observed view. After step 1, it samples features at points of a sphere in the sampled pose."""

    def __init__(self, core: Core, config: MeshConfig, modalities: Modalities) -> None:
        super().__init__()
        self.modalities, self.latents, self.hypothesis_count = modalities, core.latents, config.hypotheses
        has_level_step = config.has_level_field and core.step_count > 1
        self.last_latent_count = core.latents_at(core.step_count)
        in_channels, width, size = 2 + modalities.depth + modalities.colours, config.width, 2 * config.state
        self.shallow_encoder = nn.Sequential(
            _ResidualStage(in_channels, width // 2, block_count=0), _ResidualStage(width // 2, width, block_count=1)
        )
        self.deep_encoder = nn.Sequential(
            _ResidualStage(width, 2 * width, block_count=1), nn.Conv2d(2 * width, width, 1), nn.Flatten()
        )
        self.summary_head = nn.Sequential(
            nn.Linear(width * (IMAGE_SIZE // 8) ** 2, size),
            nn.LayerNorm(size),
            nn.SiLU(),
            nn.Linear(size, size),
            nn.SiLU(),
        )
        self.hypothesis_head = nn.Linear(size, self.hypothesis_count * (2 * core.latents + POSE_LATENT_COUNT + 2))
        self.points = nn.Buffer(INITIAL_RADIUS * Icosphere(1).directions.T, persistent=False)
        self.glimpse_conv = (
            nn.Conv2d(width, GLIMPSE_CHANNELS, 1) if config.writes > 1 + has_level_step else nn.Identity()
        )
        inputs = size + core.size + 9 + GLIMPSE_CHANNELS * self.points.shape[1]
        self.step_heads = nn.ModuleList(
            nn.Sequential(
                nn.Linear(inputs, size), nn.SiLU(), nn.Linear(size, size), nn.SiLU(), nn.Linear(size, 2 * core.latents)
            )
            for _ in core.steps[1 : core.step_count - has_level_step]
        )

    def encode(self, batch: Batch, context: object) -> ImageEncoding:
        view = batch.observed[:, :1]  # type: ignore[index]
        images, cameras = reframe(stack_image_channels(view, self.modalities), view.cameras, IMAGE_SIZE)
        features = self.shallow_encoder(images[:, 0].contiguous(memory_format=torch.channels_last))
        summary = self.summary_head(self.deep_encoder(features))
        return ImageEncoding(summary, self.glimpse_conv(features)[:, None], cameras.resized(features.shape[-2:]))

    def predict_hypotheses(
        self, x: ImageEncoding
    ) -> tuple[Float[Tensor, "objects hypotheses latents"], Float[Tensor, "objects hypotheses latents"]]:
        """Return the location and the scale of each mixture component of z_1."""
        outputs = self.hypothesis_head(x.summary).unflatten(-1, (self.hypothesis_count, -1))
        shape, pose, shape_scale, pose_scale = outputs.split([self.latents, POSE_LATENT_COUNT, self.latents, 2], -1)
        # The pose is two vectors in the camera's frame. Each is isotropic, so rotating its location is exact.
        pose = (pose.unflatten(-1, (2, 3)) @ x.cameras.pose[..., :3]).flatten(-2)
        raw_scale = torch.cat([shape_scale, pose_scale.repeat_interleave(3, -1)], -1)
        return torch.cat([shape, 2 * pose], -1), to_posterior_scale(raw_scale + RAW_SCALE_OFFSET)

    def forward(
        self, t: int, x: ImageEncoding, state: State
    ) -> tuple[Float[Tensor, "*batch latents"], Float[Tensor, "*batch latents"]]:
        """Return the location and the scale of z_t. For z_1, they are those of the first hypothesis."""
        if t == 1:
            loc, scale = self.predict_hypotheses(x)
            return loc[:, 0], scale[:, 0]
        if t - 1 > len(self.step_heads):
            return create_standard_gaussian(state, self.last_latent_count)
        rotation = state.canvas.rotation
        pixels, _ = x.cameras[:, 0].project(rotation @ self.points)
        features = x.features.expand(*pixels.shape[:-2], *x.features.shape[1:]).flatten(0, -5)
        glimpses = sample_images(features, pixels.flatten(0, -3)[:, None]).reshape(*pixels.shape[:-2], -1)
        object_to_camera = (x.cameras.pose[:, 0, :, :3] @ rotation).flatten(-2)
        inputs = concatenate_broadcast(x.summary, state.hidden, 2 * object_to_camera, glimpses)
        loc, raw_scale = self.step_heads[t - 2](inputs).chunk(2, -1)
        return loc, to_posterior_scale(raw_scale + RAW_SCALE_OFFSET)
