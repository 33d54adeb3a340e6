"""The feature pyramid of a volume, and the `volumes` preset's context reader."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.nn.layers import Downsample, Mixer, Upsample, normalise
from u3d_pyro.nn.lift import carve, lift
from u3d_pyro.presets.base import Preset
from u3d_pyro.presets.volumes.scales import Pyramid, get_pyramid_widths, pad_volume
from u3d_pyro.presets.volumes.symmetry import SYMMETRY_FEATURE_COUNT, compute_symmetry_features
from u3d_pyro.structures import Context, Labels, Modalities, Views, Voxels


def evidence(given: Views | Voxels, modalities: Modalities, side: int) -> Float[Tensor, "objects x y z 3"]:
    """Convert a context to a network's input volume, without learned weights.

    Args:
        given: `[objects, views]` posed images, or partial volumes.
        modalities: Selects whether the depth and the colour of views are used.
        side: The resolution at which views are carved. Volumes keep their own.

    Returns:
        Three channels for each voxel. From volumes: known to be solid, missing, and 0. From views: on a measured
        surface, not carved away, and the centred grey level of the pixels that it projects to.
    """
    if isinstance(given, Voxels):
        return torch.stack([given.values, given.missing.float(), torch.zeros_like(given.values)], -1)
    empty, *surface = carve(given, side, modalities.depth).unbind(-1)
    grey = torch.zeros_like(empty)
    if modalities.colours:
        images = (given.pixels("colour").mean(-1) * given.view_weights[..., None, None])[:, :, None]
        grey = (1 - empty) * (4 * lift(images, given.cameras, side)[..., 0] - 3)
    return torch.stack([surface[0] if surface else torch.zeros_like(empty), 1 - empty, grey], -1)


class BottleneckBlock(nn.Module):
    """A residual `Mixer` on a reduced number of channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner_width = max(width // 2, min(width, 16))
        self.reduction, self.mixer = nn.Linear(width, inner_width), Mixer(inner_width, width)

    def forward(self, volume: Float[Tensor, "*batch x y z width"]) -> Float[Tensor, "*batch x y z width"]:
        return volume + self.mixer(self.reduction(normalise(volume)))


class PyramidEncoder(nn.Module):
    """Encodes a volume as features at three scales."""

    def __init__(self, config: Preset, in_channels: int) -> None:
        super().__init__()
        coarse, middle, fine = get_pyramid_widths(config)
        self.fine = Downsample(in_channels, fine)
        self.middle = nn.Sequential(nn.ReLU(), Downsample(fine, middle), BottleneckBlock(middle))
        self.coarse = nn.Sequential(
            nn.LayerNorm(middle), nn.ReLU(), Downsample(middle, coarse), BottleneckBlock(coarse)
        )
        self.up = Upsample(coarse, middle)

    def forward(self, volume: Float[Tensor, "objects x y z channels"], fine_bias: Tensor | None = None) -> Pyramid:
        fine = self.fine(4 * pad_volume(volume))
        fine = fine if fine_bias is None else fine + fine_bias
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        return coarse, middle + self.up(F.relu(coarse)), fine


class PyramidEncoding(NamedTuple):
    summary: Float[Tensor, "objects state"]
    pyramid: Pyramid = ()  # empty unless the context is spatial: views or voxels
    voxels: Voxels | None = None  # the context, if it is a partial volume
    symmetry_features: Float[Tensor, "objects half half half 8*features"] | None = None


class PyramidReader(nn.Module):
    """Reads a context that is None, class labels, views or partial volumes."""

    def __init__(self, config: Preset, modalities: Modalities) -> None:
        super().__init__()
        self.size, self.modalities = config.state, modalities
        coarse_width, _, fine_width = get_pyramid_widths(config)
        self.class_embedding = nn.Embedding(1 + modalities.classes, config.state)
        self.encoder = PyramidEncoder(config, 3)
        self.symmetry_embedding = nn.Linear(8 * SYMMETRY_FEATURE_COUNT, fine_width, bias=False)
        self.summary_head = nn.Linear(coarse_width, config.state)

    def encode(self, context: Context | None, objects: int) -> PyramidEncoding:
        unconditional = self.class_embedding.weight[0].expand(objects, -1)
        if context is None:
            return PyramidEncoding(unconditional)
        if isinstance(context, Labels):
            return PyramidEncoding(unconditional + self.class_embedding(1 + context.index))
        voxels = context if isinstance(context, Voxels) else None
        symmetry_features = compute_symmetry_features(voxels) if voxels else None
        volume = evidence(context, self.modalities, self.modalities.resolution)
        pyramid = self.encoder(volume, self.symmetry_embedding(symmetry_features) if voxels else None)
        summary = unconditional + self.summary_head(normalise(pyramid[0]).mean((1, 2, 3)))
        return PyramidEncoding(summary, pyramid, voxels, symmetry_features)

    def forward(self, summary: Float[Tensor, "objects size"], hidden: Tensor) -> Float[Tensor, "objects size"]:
        return summary
