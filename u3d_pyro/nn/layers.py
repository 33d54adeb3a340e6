"""Layers for channels-last volumes, which is the fastest memory layout on a CPU.

A slab is a slice of a volume, one cell thick. Slab tensors list the slabs of the x, y and z axes in that order.
"""

import functools
import math

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from u3d_pyro.nn.precision import allow_bfloat16

MIN_STRIDED_COPY_SIZE = 16


class Conv3d(nn.Conv3d):
    """A 3³ convolution with same padding."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1)

    def forward(self, volume: Float[Tensor, "*batch x y z inputs"]) -> Float[Tensor, "*batch x y z outputs"]:
        output = super().forward(volume.flatten(0, -5).movedim(-1, 1)).movedim(1, -1)
        return output.unflatten(0, volume.shape[:-4])


def gather_blocks(volume: Float[Tensor, "*batch x y z channels"], size: int = 2) -> Tensor:
    """Space to depth: move each block of `size`³ cells into the channels."""
    side, channels = volume.shape[-2] // size, volume.shape[-1]
    blocks = _permute(volume, (side, size, side, size, side, size * channels), (0, 2, 4, 1, 3, 5))
    return blocks.reshape(*volume.shape[:-4], side, side, side, size**3 * channels)


def scatter_blocks(volume: Float[Tensor, "*batch x y z channels"]) -> Tensor:
    """Depth to space: the inverse of `gather_blocks` with `size` 2."""
    side, channels = volume.shape[-2], volume.shape[-1] // 8
    blocks = _permute(volume, (side, side, side, 2, 2, 2 * channels), (0, 3, 1, 4, 2, 5))
    return blocks.reshape(*volume.shape[:-4], 2 * side, 2 * side, 2 * side, channels)


def _permute(volume: Tensor, shape: tuple[int, ...], dims: tuple[int, ...]) -> Tensor:
    """View each volume as `shape`, and permute that. With a short last dimension, indexing is many times faster."""
    if shape[-1] >= MIN_STRIDED_COPY_SIZE:
        return volume.reshape(-1, *shape).permute(0, *[dim + 1 for dim in dims])
    return volume.reshape(-1, math.prod(shape)).index_select(1, _get_permutation(shape, dims, volume.device))


@functools.cache  # A CUDA graph keeps reading the address that it captured.
@torch.inference_mode(False)
def _get_permutation(shape: tuple[int, ...], dims: tuple[int, ...], device: torch.device) -> Int[Tensor, " elements"]:
    return torch.arange(math.prod(shape), device=device).view(shape).permute(dims).flatten()


class Downsample(nn.Linear):
    """A 2³ convolution with stride 2."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(8 * in_channels, out_channels)

    def forward(self, volume: Tensor) -> Tensor:
        return super().forward(gather_blocks(volume))


class Upsample(nn.Linear):
    """A transposed 2³ convolution with stride 2."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, 8 * out_channels)

    def forward(self, volume: Tensor) -> Tensor:
        return scatter_blocks(super().forward(volume))


def concatenate_mirrors(volume: Float[Tensor, "*batch x y z channels"]) -> Tensor:
    """Append the x and y reflections as channels, since manufactured objects are often upright and symmetric."""
    return torch.cat([volume, volume.flip(-4), volume.flip(-3)], -1)


def normalise(features: Tensor) -> Tensor:
    """Apply layer normalisation over the channels, without affine parameters."""
    return F.layer_norm(features, features.shape[-1:])


def compute_slab_means(volume: Float[Tensor, "*batch side side side width"]) -> Float[Tensor, "*batch 3*side width"]:
    columns = volume.mean(-2)
    return torch.cat([columns.mean(-2), columns.mean(-3), volume.mean((-4, -3))], -2)


def broadcast_slabs(slabs: Float[Tensor, "*batch 3*side width"]) -> Float[Tensor, "*batch side side side width"]:
    """Return, for each cell, the sum of the three slabs that contain it."""
    x, y, z = slabs.chunk(3, -2)
    return x[..., :, None, None, :] + y[..., None, :, None, :] + z[..., None, None, :, :]


class SlabLinear(nn.Module):
    """One linear map for each axis, shared by the slabs of that axis."""

    def __init__(self, in_channels: int, out_channels: int, gain: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(gain * torch.randn(3 * in_channels, out_channels) / max(in_channels, 1) ** 0.5)

    def forward(self, slabs: Float[Tensor, "*batch 3*side inputs"]) -> Float[Tensor, "*batch 3*side outputs"]:
        return (slabs.unflatten(-2, (3, slabs.shape[-2] // 3)) @ torch.stack(self.weight.chunk(3))).flatten(-3, -2)


class DenseSlabLinear(nn.Linear):
    """One linear map from all slabs to all slabs."""

    def __init__(self, slab_count: int, in_channels: int, out_channels: int, gain: float) -> None:
        super().__init__(slab_count * in_channels, slab_count * out_channels, bias=False)
        nn.init.normal_(self.weight, std=gain / max(self.in_features, 1) ** 0.5)

    def reset_parameters(self) -> None:
        if self.weight.numel():  # Torch warns about the empty weight of a model without latents.
            super().reset_parameters()

    def forward(self, slabs: Float[Tensor, "*batch 3*side inputs"]) -> Float[Tensor, "*batch 3*side outputs"]:
        return super().forward(slabs.flatten(-2)).unflatten(-1, (slabs.shape[-2], self.out_features // slabs.shape[-2]))


class Mixer(nn.Module):
    """Computes a residual for a volume from each cell's neighbours, reflections and means along the three axes.

    Args:
        width: Input and hidden channels.
        outputs: Output channels. None means `width`.
    """

    def __init__(self, width: int, outputs: int | None = None) -> None:
        super().__init__()
        self.mirror_linear = nn.Linear(3 * width, width)
        self.axis_linears = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in "xyz")
        self.conv = Conv3d(width, width)
        self.out = nn.Linear(width, outputs or width)

    @allow_bfloat16
    def forward(self, volume: Float[Tensor, "*batch x y z width"]) -> Float[Tensor, "*batch x y z outputs"]:
        """Compute the residual.

        Args:
            volume: Channels-last features, with at least one batch dimension.

        Returns:
            The residual, which the caller adds to `volume`.
        """
        mixed = self.mirror_linear(concatenate_mirrors(volume))
        for axis, linear in zip((-4, -3, -2), self.axis_linears, strict=True):
            mixed = mixed + linear(volume.mean(axis, keepdim=True))
        return self.out(F.relu(self.conv(volume + F.relu(mixed))))


class CoarseMixer(nn.Module):
    """A `Mixer` at half of the volume's resolution, with twice its channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down, self.mixer, self.up = Downsample(width, 2 * width), Mixer(2 * width), Upsample(2 * width, width)

    def forward(self, volume: Float[Tensor, "*batch x y z width"]) -> Float[Tensor, "*batch x y z width"]:
        coarse = normalise(self.down(F.relu(volume)))
        return self.up(normalise(coarse + self.mixer(coarse)))


class VolumeSummary(nn.Sequential):
    """Reduces a volume of `side`³ cells to one vector of `out_features`."""

    def __init__(self, side: int, in_channels: int, out_features: int) -> None:
        super().__init__(
            Downsample(in_channels, 2 * in_channels),
            nn.ReLU(),
            nn.Flatten(-4),
            nn.Linear((side // 2) ** 3 * 2 * in_channels, out_features),
            nn.LayerNorm(out_features),
        )
