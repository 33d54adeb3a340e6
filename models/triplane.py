"""A canvas of three axis-aligned feature planes. A small MLP decodes their sum at each cell."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

import u3d_pyro as u3d


@dataclass(frozen=True)
class Config(u3d.Config):
    plane_channels: int = 8
    """Features in each plane."""


class Triplane(u3d.Representation):
    """The planes yz, xz and xy. The decoder's weights are trained and saved with the model."""

    def __init__(self, channels: int, colours: int) -> None:
        super().__init__()
        self.decoder = nn.Sequential(nn.ReLU(), nn.Linear(channels, 1 + colours))
        self.offset = nn.Buffer(torch.tensor([-1.5] + [0.0] * colours), persistent=False)

    def to_occupancy(self, canvas: Float[Tensor, "*batch 3 side side features"]) -> Float[Tensor, "*batch x y z _"]:
        yz, xz, xy = canvas.unbind(-4)
        features = yz.unsqueeze(-4) + xz.unsqueeze(-3) + xy.unsqueeze(-2)
        return (3 * self.decoder(features) + self.offset).sigmoid()


class PlaneWriter(u3d.VolumeWriter):
    """The default writes. A linear layer maps each line of features along an axis to 2 × 2 cells of a plane."""

    def __init__(self, config: Config, modalities: u3d.Modalities) -> None:
        super().__init__(config, modalities)
        del self.out
        line_size = config.resolution // 2 * (config.width // 2)
        self.planes = nn.ModuleList(nn.Linear(line_size, 4 * config.plane_channels) for _ in "xyz")

    def develop(self, canvas: Tensor, context: u3d.ViewEncoding) -> Float[Tensor, "*batch 3 side side features"]:
        features = self.features(canvas, context)
        lines = [features.movedim(axis, -2).flatten(-2) for axis in (-4, -3, -2)]
        planes = torch.stack([layer(line) for layer, line in zip(self.planes, lines, strict=True)], -4)
        return nn.functional.pixel_shuffle(planes.movedim(-1, -3), 2).movedim(-3, -1)


class Model(u3d.Model):
    def __init__(self, config: Config, modalities: u3d.Modalities) -> None:
        if config.name != "images":
            raise u3d.InputError(f"{__file__}: is for the preset images, not {config.name}")
        parts, representation = (
            u3d.default_parts(config, modalities),
            Triplane(config.plane_channels, modalities.colours),
        )
        parts["writer"] = PlaneWriter(config, modalities)
        parts["representation"], parts["projection"] = representation, representation.render
        super().__init__(**parts)
