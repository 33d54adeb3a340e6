"""The paper's readers, which attend to a window that the state selects."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.nn.core import Core, GaussianHead, State
from u3d_pyro.nn.lift import reframe
from u3d_pyro.nn.step_linear import StepLinear
from u3d_pyro.nn.transformer import warp_separable
from u3d_pyro.presets.images.view_reader import stack_image_channels
from u3d_pyro.presets.paper.config import PaperCameraConfig, PaperImagesConfig, PaperVolumesConfig
from u3d_pyro.presets.paper.window import decode_window
from u3d_pyro.structures import Batch, Context, Labels, Modalities, Views, Voxels

AnyPaperConfig = PaperVolumesConfig | PaperImagesConfig | PaperCameraConfig
READ_SIZE, IMAGE_SIZE = 256, 48
VOLUME_CHANNELS, IMAGE_CHANNELS = 4, 16


class Glimpse(nn.Module):
    """Embeds the window of a 2D or 3D feature map that the state selects."""

    def __init__(self, config: AnyPaperConfig, axis_count: int, channels: int) -> None:
        super().__init__()
        self.patch_size = config.patch
        self.window_head = nn.Linear(config.state, 2 * axis_count)
        self.patch_embedding = StepLinear(self.patch_size**axis_count * channels, READ_SIZE)

    def forward(
        self, features: Float[Tensor, "objects views 1 ... size channels"], hidden: Float[Tensor, "*batch state"]
    ) -> Float[Tensor, "*batch views read"]:
        raw_window = self.window_head(hidden)[..., None, None, :]
        half_extent, centre = decode_window(raw_window.expand(*hidden.shape[:-1], features.shape[1], 1, -1))
        patch = warp_separable(features, half_extent, centre, self.patch_size)
        return self.patch_embedding(patch.flatten(-centre.shape[-1] - 1))


class VolumeRead(nn.Module):
    """Reads one glimpse of a volume."""

    def __init__(self, config: AnyPaperConfig) -> None:
        super().__init__()
        self.conv, self.glimpse = nn.Conv3d(2, VOLUME_CHANNELS, 4, 2, 1), Glimpse(config, 3, VOLUME_CHANNELS)

    def encode(self, voxels: Voxels) -> Float[Tensor, "objects 1 1 x y z channels"]:
        volume = torch.stack([voxels.values, voxels.uncertainty], -1)
        return self.conv(4 * volume.movedim(-1, 1)).movedim(1, -1).relu().contiguous()[:, None, None]

    def forward(self, features: Tensor, hidden: Float[Tensor, "*batch state"]) -> Float[Tensor, "*batch read"]:
        return self.glimpse(features, hidden).relu().squeeze(-2)


class ImageRead(nn.Module):
    """Averages one glimpse of each view, modulated by the direction of its camera."""

    def __init__(self, config: AnyPaperConfig, modalities: Modalities) -> None:
        super().__init__()
        self.modalities, in_channels, width = modalities, 2 + modalities.depth + modalities.colours, IMAGE_CHANNELS
        self.conv = nn.Sequential(
            nn.Conv2d(in_channels, width, 4, 2, 1), nn.ReLU(True), nn.Conv2d(width, width, 4, 2, 1)
        )
        self.glimpse, self.camera_modulation = Glimpse(config, 2, width), nn.Linear(3, 2 * READ_SIZE)

    def encode(self, views: Views) -> tuple[Float[Tensor, "objects views 1 height width channels"], Tensor, Tensor]:
        images, cameras = reframe(2 * stack_image_channels(views, self.modalities), views.cameras, IMAGE_SIZE)
        features = self.conv(images.flatten(0, 1)).relu().movedim(1, -1).unflatten(0, (*cameras.shape, 1))
        gain, bias = self.camera_modulation(2 * F.normalize(cameras.position, dim=-1)).chunk(2, -1)
        view_weights = views.view_weights[..., None]
        return features, (1 + gain) * view_weights, bias * view_weights

    def forward(self, encoded: tuple[Tensor, Tensor, Tensor], hidden: Tensor) -> Float[Tensor, "*batch read"]:
        features, gain, bias = encoded
        return torch.addcmul(bias, self.glimpse(features, hidden), gain).relu_().sum(-2)


class AttentiveEncoding(NamedTuple):
    summary: Callable[[Tensor], Tensor]  # maps s_{t-1} to e_t
    voxels: Voxels | None  # the context, if it is a partial volume


class AttentiveContextReader(nn.Module):
    """Reads a context that is None, class labels, views or partial volumes."""

    size = READ_SIZE

    def __init__(self, config: AnyPaperConfig, modalities: Modalities) -> None:
        super().__init__()
        self.class_embedding = nn.Embedding(1 + modalities.classes, READ_SIZE)
        self.image_read = ImageRead(config, modalities)
        if modalities.resolution:
            self.volume_read = VolumeRead(config)

    def encode(self, context: Context | None, objects: int) -> AttentiveEncoding:
        if isinstance(context, Views):
            return AttentiveEncoding(_cache_read(self.image_read, self.image_read.encode(context)), None)
        if isinstance(context, Voxels):
            return AttentiveEncoding(_cache_read(self.volume_read, self.volume_read.encode(context)), context)
        table = self.class_embedding
        embedding = table(1 + context.index) if isinstance(context, Labels) else table.weight[0]
        return AttentiveEncoding(lambda hidden: 0.3 * embedding, None)

    def forward(self, summary: Callable[[Tensor], Tensor], hidden: Tensor) -> Float[Tensor, "*#batch read"]:
        return summary(hidden)


def _cache_read(read: nn.Module, encoded: object) -> Callable[[Tensor], Tensor]:
    """Cache the last read, since the guide and then the model's step read the context with the same state tensor."""
    return lru_cache(1)(partial(read, encoded))


class AttentiveObservationReader(nn.Module):
    """The guide's reader, which predicts a Gaussian from a glimpse of x, the model's read of c, and the state."""

    def __init__(self, core: Core, config: AnyPaperConfig, modalities: Modalities) -> None:
        super().__init__()
        self.read = VolumeRead(config) if modalities.resolution else ImageRead(config, modalities)
        self.head = GaussianHead(2 * READ_SIZE + core.size, core.latents, READ_SIZE)

    def encode(self, batch: Batch, context: AttentiveEncoding) -> object:
        return self.read.encode(batch.observed)  # type: ignore[arg-type]

    def forward(self, t: int, x: object, state: State) -> tuple[Tensor, Tensor]:
        return self.head(self.read(x, state.hidden), state.context.summary(state.hidden), state.hidden)
