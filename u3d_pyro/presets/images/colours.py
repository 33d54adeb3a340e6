"""The colours of a smooth canvas: the context's own pixels, and shading by each object's light.

Tensors are in the layout of `gather_blocks`, with the channels of 2³ cells in their last dimension. Of each cell's
channels, the first is occupancy, which nothing here changes.
"""

import itertools
from typing import NamedTuple

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.likelihoods.pixels import MAX_ALBEDO
from u3d_pyro.nn.layers import gather_blocks, normalise
from u3d_pyro.nn.lift import lift
from u3d_pyro.structures import Camera
from u3d_pyro.utils import create_constant

MIN_ALBEDO = 0.02  # It bounds the logit of black.
CORNER_SIGNS = list(itertools.product((0.25, -0.25), repeat=3))  # They map a block's log-odds to minus their gradient.


class LiftedColours(NamedTuple):
    """The logits of the views' mean colour, and the difference from them of the pixels that each cell projects to."""

    mean: Float[Tensor, "objects 1 1 1 8*channels"]
    detail: Float[Tensor, "objects half half half 8*channels"]


def lift_colours(
    colour: Float[Tensor, "objects views colours size size"],
    weights: Float[Tensor, "objects views 1 size size"],
    cameras: Camera,
    resolution: int,
) -> LiftedColours:
    """`weights` is each pixel's mask times the weight of its view."""
    logits = F.pad((colour / MAX_ALBEDO).logit(MIN_ALBEDO), (0, 0, 0, 0, 1, 0))
    mean = (weights * logits).sum((1, 3, 4), keepdim=True) / (weights.sum((1, 3, 4), keepdim=True) + 1e-3)
    detail = gather_blocks(lift(weights * (logits - mean), cameras, resolution))
    return LiftedColours(mean.movedim(2, -1).tile(8), detail)


class ColourDecoder(nn.Module):
    """Adds to the logits of colour a gated copy of the lifted pixels, and the product of the normal with a light."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.light_head, self.gate = nn.Linear(width, 3), nn.Linear(width // 2, 1)

    def compute_light(self, canvas: Float[Tensor, "*batch x y z width"]) -> Float[Tensor, "*batch 3"]:
        return self.light_head(normalise(canvas.mean((-4, -3, -2))))

    def forward(
        self,
        logits: Float[Tensor, "*batch half half half 8*channels"],
        features: Float[Tensor, "*batch half half half fine_width"],
        canvas: Float[Tensor, "*batch x y z width"],
        lifted: LiftedColours | None,
    ) -> Float[Tensor, "*batch half half half 8*channels"]:
        is_colour = create_constant([0] + [1] * (logits.shape[-1] // 8 - 1), logits)
        to_normal = create_constant(CORNER_SIGNS, logits)[:, None] * (1 - is_colour[:, None])
        normals = (logits.flatten(-4, -2) @ to_normal.flatten(0, 1)).mT.contiguous()
        shading = (self.compute_light(canvas).unsqueeze(-2) @ normals) * (normals.square().sum(-2, True) + 1).rsqrt()
        logits = logits.addcmul(shading.view(*logits.shape[:-1], 1), is_colour.tile(8))
        if lifted is None:
            return logits
        return logits.add_(lifted.mean).addcmul_(self.gate(features).sigmoid(), lifted.detail)
