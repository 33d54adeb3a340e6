"""The colours and textures of an imported mesh."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, UInt8
from torch import Tensor

REPEAT, CLAMP, MIRROR = range(3)


class Texture(NamedTuple):
    """An image that is mapped onto faces.

    Args:
        pixels: sRGB values.
        wrap_modes: Beyond the image, along u and v: 0 to repeat it, 1 to clamp, or 2 to mirror it.
    """

    pixels: UInt8[Tensor, "height width 3"]
    wrap_modes: tuple[int, int] = (REPEAT, REPEAT)

    def sample(self, uv: Float[Tensor, "points 2"]) -> Float[Tensor, "points 3"]:
        """Return the colours at `uv`, interpolated bilinearly, from 0 to 1."""
        wrapped = [(x % 1, x, 1 - (x % 2 - 1).abs())[mode] for x, mode in zip(uv.T, self.wrap_modes, strict=True)]
        image, grid = self.pixels.movedim(-1, 0)[None].to(uv), 2 * torch.stack(wrapped, -1)[None, None] - 1
        return F.grid_sample(image, grid, padding_mode="border", align_corners=False)[0, :, 0].T / 255


@dataclass(frozen=True, eq=False)
class Appearance:
    """The albedo of a mesh's faces, in sRGB: the interpolated colours of a face's corners, times any texture.

    Args:
        colours: The RGB colour of each corner, from 0 to 1.
        uv: The texture coordinates of each corner, with (0, 0) at the image's top left and (1, 1) at its bottom right.
        texture_indices: The index of each face's texture, or -1 for none.
        textures: The images.
    """

    colours: Float[Tensor, "faces 3 3"]
    uv: Float[Tensor, "faces 3 2"]
    texture_indices: Int[Tensor, " faces"]
    textures: tuple[Texture, ...] = ()

    def sample(self, faces: Int[Tensor, " points"], weights: Float[Tensor, "points 3"]) -> Float[Tensor, "points 3"]:
        """Look up the albedo at points on the mesh.

        Args:
            faces: The face of each point.
            weights: Its barycentric coordinates.

        Returns:
            RGB from 0 to 1.
        """
        albedo, uv = ((weights[:, None] @ values[faces])[:, 0] for values in (self.colours, self.uv))
        texture_indices = self.texture_indices[faces]
        for index, texture in enumerate(self.textures):
            points = (texture_indices == index).nonzero()[:, 0]
            if len(points):
                albedo[points] *= texture.sample(uv[points])
        return albedo


def to_uint8(colour: Float[Tensor, "*shape"]) -> UInt8[Tensor, "*shape"]:
    """Quantise values from 0 to 1, clamping any others."""
    return colour.detach().clamp(0, 1).mul_(255).round_().byte()
