"""The model's reader of context views."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from u3d_pyro.geometry.grid import resample_volumes
from u3d_pyro.interfaces import Draft
from u3d_pyro.nn.layers import Downsample, Mixer, Upsample, VolumeSummary, concatenate_mirrors, gather_blocks, normalise
from u3d_pyro.nn.lift import carve, lift, reframe
from u3d_pyro.nn.precision import allow_bfloat16
from u3d_pyro.presets.images.colours import LiftedColours, lift_colours
from u3d_pyro.presets.images.config import Config
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Camera, Modalities, Views
from u3d_pyro.utils import create_constant

# The 13 axes through opposite faces, edges and corners of a cube.
COVERAGE_AXES = [axis for axis in itertools.product((-1.0, 0.0, 1.0), repeat=3) if axis > (0, 0, 0)]


class ViewEncoding(NamedTuple):
    """A summary vector of the context, features at a quarter and half of the canvas resolution, and any colours."""

    summary: Float[Tensor, "objects state"]
    coarse: Float[Tensor, "objects quarter quarter quarter width"]
    fine: Float[Tensor, "objects half half half fine_width"]
    colours: LiftedColours | None = None


def compute_view_coverage(views: Views) -> Float[Tensor, "objects axes"]:
    """Return the best alignment of a camera with each axis. With low coverage, the hull overestimates the object."""
    position = views.cameras.position
    alignment = (F.normalize(position, dim=-1) @ F.normalize(create_constant(COVERAGE_AXES, position), dim=-1).T) ** 4
    if views.known is not None:
        alignment = alignment * views.known.to(alignment).mean((2, 3))[..., None]
    return alignment.amax(1)


def plan_drafts(modalities: Modalities) -> list[Draft]:
    """Several views leave more to correct than one. A smooth canvas copies its colours, so it compares only shape."""
    if modalities.smooth:
        return [Draft(("mask", "depth")[: 1 + modalities.depth], min_view_count=2)]
    return [Draft(modalities.kinds, min_view_count=1), Draft(modalities.kinds, min_view_count=2)]


def create_down_block(in_channels: int, out_channels: int) -> nn.Module:
    down, conv = nn.Conv2d(in_channels, out_channels, 4, 2, 1), nn.Conv2d(out_channels, out_channels, 3, padding=1)
    return nn.Sequential(down, nn.GroupNorm(1, out_channels), nn.ReLU(), conv, nn.ReLU())


class ImageEncoder(nn.Module):
    """A small U-Net, with outputs at a quarter and half of the image size."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        half_width, double_width = width // 2, 2 * width
        widths = half_width, width, double_width
        self.down = nn.ModuleList(map(create_down_block, (in_channels, *widths), widths))
        self.global_conv = nn.Conv2d(double_width, double_width, 1)
        self.up_quarter = nn.Conv2d(double_width, width, 3, padding=1)
        self.quarter_conv = nn.Conv2d(width, width, 3, padding=1)
        self.up_half = nn.Conv2d(width, half_width, 1)
        self.half_conv = nn.Conv2d(half_width, half_width, 3, padding=1)

    @allow_bfloat16
    def forward(self, images: Float[Tensor, "images channels size size"]) -> tuple[Tensor, Tensor]:
        half = self.down[0](images.contiguous(memory_format=torch.channels_last))
        quarter = self.down[1](half)
        eighth = self.down[2](quarter)
        eighth = eighth + self.global_conv(eighth.mean((2, 3), keepdim=True))
        quarter = self.quarter_conv(F.relu(quarter + F.interpolate(self.up_quarter(eighth), scale_factor=2)))
        return quarter, self.half_conv(F.relu(half + F.interpolate(self.up_half(quarter), scale_factor=2)))


class ViewReader(nn.Module):
    """The model's reader of a context of zero or more posed views, in any order.

    Image features are lifted to the cells that project onto them, averaged over views, and added to an embedding of
    the space that the masks and depths carve.

    Args:
        config: Sets the canvas `resolution`, the feature `width`, and `state`, which is the `size` of a read.
        modalities: The image kinds to read.
    """

    def __init__(self, config: Config, modalities: Modalities) -> None:
        super().__init__()
        self.size, self.resolution, self.modalities = config.state, config.resolution, modalities
        width, fine_width, coarse_side = config.width, config.width // 2, config.resolution // 4
        self.image_encoder = ImageEncoder(count_input_channels(modalities), width)
        self.carving_embedding = nn.Linear(3 * 8 * (1 + modalities.depth), fine_width)
        self.down = Downsample(fine_width, width)
        self.position_embedding = nn.Parameter(0.1 * torch.randn(coarse_side, coarse_side, coarse_side, width))
        self.bottleneck = nn.Sequential(Downsample(width, 2 * width), nn.LayerNorm(2 * width))
        self.is_multiscale = config.is_multiscale
        if self.is_multiscale:
            self.residual_embedding, self.residual_down = nn.Linear(2 * 8, fine_width), Downsample(fine_width, width)
            self.coverage_embedding = nn.Linear(len(COVERAGE_AXES) + 1, width)
        else:  # A multiscale writer has these layers in a write.
            self.mixer, self.up = Mixer(2 * width), Upsample(2 * width, width)
        self.summary_head = VolumeSummary(coarse_side // 2, 2 * width, config.state)
        self.gate = nn.Linear(config.state, config.state)
        self.drafts = plan_drafts(modalities) if self.is_multiscale else []

    def forward(
        self, summary: Float[Tensor, "objects size"], hidden: Float[Tensor, "*batch objects size"]
    ) -> Float[Tensor, "*batch objects size"]:
        """Read the context at one step.

        Args:
            summary: The `summary` of the output of `encode`.
            hidden: The LSTM state s_{t-1}.

        Returns:
            e_t: the summary, gated by the state.
        """
        return 2 * summary * self.gate(hidden).sigmoid()

    def encode(self, views: Views | None, objects: int) -> ViewEncoding:
        """Encode the context, once for all steps.

        Args:
            views: `[objects, views]` posed images, or None for no context.
            objects: The batch size.

        Returns:
            A `summary` vector for each object, and `coarse` and `fine` feature volumes at a quarter and half of the
            canvas resolution.
        """
        colours = None
        if views:
            images, cameras = create_input_images(views, self.modalities, self.resolution * 3 // 2)
            coarse, fine = self._lift_views(views, images, cameras)
            if self.modalities.smooth and self.modalities.colours:
                mask, centred = images[:, :, :1], images[:, :, 2 + self.modalities.depth : -3]
                colour, weights = centred / (4 * mask.clamp(min=0.1)) + 0.5, views.view_weights[..., None, None, None]
                colours = lift_colours(colour, mask * weights, cameras, self.resolution)
        else:
            coarse = self.position_embedding.new_zeros(objects, *self.position_embedding.shape)
            fine = coarse.new_zeros(objects, *[self.resolution // 2] * 3, self.carving_embedding.out_features)
        return ViewEncoding(*self._summarise(coarse + self.position_embedding, fine), colours)

    def add_residual(
        self,
        context: ViewEncoding,
        occupancy: Float[Tensor, "objects x y z"],
        residual: Float[Tensor, "objects x y z"],
        is_corrected: Bool[Tensor, " objects"],
    ) -> ViewEncoding:
        """Correct an encoding by the error that its draft canvas has in the context's views.

        Args:
            context: The output of `encode`.
            occupancy: What the writer makes of it with every z_t at zero.
            residual: The gradient of the views' log-likelihood by each cell's log-odds, compressed by asinh.
            is_corrected: False for the objects whose encoding must not change.

        Returns:
            The encoding from which the samples are written.
        """
        cells = resample_volumes(torch.stack([residual, occupancy], -1), self.resolution)
        fine, weights = self.residual_embedding(gather_blocks(cells)), is_corrected.to(cells).view(-1, 1, 1, 1, 1)
        coarse = context.coarse.addcmul(weights, self.residual_down(F.relu(fine)))
        summary, coarse, fine = self._summarise(coarse, context.fine.addcmul(weights, fine))
        return context._replace(summary=summary, coarse=coarse, fine=fine)

    def _summarise(self, coarse: Tensor, fine: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        bottleneck = self.bottleneck(F.relu(coarse))
        if not self.is_multiscale:
            bottleneck = normalise(bottleneck + self.mixer(bottleneck))
            coarse = coarse + self.up(bottleneck)
        return self.summary_head(bottleneck), coarse, fine

    def _lift_views(self, views: Views, images: Tensor, cameras: Camera) -> tuple[Tensor, Tensor]:
        view_weights = views.view_weights[..., None, None, None]
        coarse, fine = (
            lift(features.unflatten(0, cameras.shape) * view_weights, cameras, self.resolution // stride)
            for features, stride in zip(self.image_encoder(images.flatten(0, 1)), (4, 2), strict=True)
        )
        carving = concatenate_mirrors(carve(views, self.resolution, self.modalities.depth))
        fine = self.carving_embedding(gather_blocks(carving)) + fine
        if self.is_multiscale:
            distinct_count = views.distinct_weights.sum(1, keepdim=True).clamp(min=1)
            coverage = torch.cat([compute_view_coverage(views), 1 - 1 / distinct_count], -1)
            coarse = coarse + self.coverage_embedding(4 * coverage - 2)[:, None, None, None]
        return self.down(F.relu(fine)) + coarse, fine


def count_input_channels(modalities: Modalities) -> int:
    """The number of channels that `create_input_images` gives."""
    return 5 + modalities.depth + modalities.colours


def create_input_images(
    views: Views, modalities: Modalities, size: int
) -> tuple[Float[Tensor, "objects views channels size size"], Camera]:
    """Return the reframed image channels with each ray's direction appended, and their cameras."""
    cameras = views.cameras
    factor = max(1, min(cameras.size) // size) if modalities.smooth else 1  # Reframing would alias a larger image.
    images = stack_image_channels(views, modalities, factor)
    cameras = Camera(cameras.intrinsics / factor, cameras.pose, (images.shape[-2], images.shape[-1]))
    images, cameras = reframe(images, cameras, size)
    return torch.cat([images, cameras.unit_directions()], 2), cameras


def stack_image_channels(
    views: Views, modalities: Modalities, factor: int = 1
) -> Float[Tensor, "objects views channels height width"]:
    """A network's input, downscaled by `factor`: the mask, a missing-pixel flag, and centred depth and colour."""
    mask = views.pixels("mask")
    channels = [_downscale(mask, factor)]
    channels.append(
        torch.zeros_like(channels[0]) if views.known is None else _downscale((~views.known).to(mask), factor)
    )
    if modalities.depth:
        depth, distance = views.pixels("depth"), views.cameras.position.norm(dim=-1)
        channels.append(_downscale(2 * (distance[..., None, None] - depth) * (depth > 0), factor))
    if modalities.colours:
        offset = 0.5 * _downscale((mask >= FOREGROUND_THRESHOLD).to(mask), factor)
        channels += [4 * (channel - offset) for channel in _downscale(views.pixels("colour"), factor).unbind(-1)]
    return torch.stack(channels, 2)


def _downscale(images: Float[Tensor, "objects views height width *channels"], factor: int) -> Tensor:
    """The mean of each block. On a CPU, adding slices is several times faster than `avg_pool2d`."""
    if factor == 1:
        return images
    for dim in (2, 3):
        count = images.shape[dim] // factor
        slices = images.narrow(dim, 0, count * factor).unflatten(dim, (count, factor)).unbind(dim + 1)
        images = sum(slices[1:], slices[0])
    return images / factor**2
