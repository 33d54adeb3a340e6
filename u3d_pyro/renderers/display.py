"""Views as 8-bit RGB images."""

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from u3d_pyro.structures import Views, to_uint8

BACKGROUND_COLOUR = (0.86, 0.90, 0.95)  # Not white, so that white objects are visible.
Colour = tuple[float, float, float]


def composite_over(
    colour: Float[Tensor, "*pixels #3"], mask: Float[Tensor, "*pixels"], background: Colour
) -> UInt8[Tensor, "*pixels 3"]:
    pixels = torch.lerp(mask.new_tensor(background), colour.expand(*mask.shape, 3), mask[..., None])
    return to_uint8(pixels)


def views_to_rgb(views: Views) -> UInt8[Tensor, "views height width 3"]:
    """Display the colour of `views` if present; otherwise depth as brightness; otherwise the mask."""
    colour = views.colour
    if colour is None and views.depth is not None:
        colour = (0.45 + 0.35 * (views.cameras.position.norm(dim=-1)[:, None, None] - views.depth))[..., None]
    if colour is None:
        colour = torch.full_like(views.mask[..., None], 0.3)
    return composite_over(colour, views.mask, BACKGROUND_COLOUR)
