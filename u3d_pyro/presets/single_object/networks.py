"""The networks for a dataset of one object, whose parameters are the canvas itself."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.nn.core import Core
from u3d_pyro.nn.no_context import EmptyEncoding, NoContext
from u3d_pyro.presets.single_object.config import ObjectConfig
from u3d_pyro.structures import Batch, Modalities

INITIAL_LOGIT = -2.0
LEARNING_RATE_MULTIPLIER = 10.0  # Scales the logit parameters, which must change by more than a weight does.
FINEST_LEVEL_MULTIPLIER = 0.3  # The finest level learns more slowly, since few rays intersect each of its cells.
WRITE_NOISE_SCALE = 0.5  # in logits
COARSEST_CELL_SIZE = 8  # in voxels


class NullContextEncoder(NoContext):
    """Accepts any context and ignores it."""

    def encode(self, context: object, objects: int) -> EmptyEncoding:
        return EmptyEncoding()


class LogitGridWriter(nn.Module):
    """The sum of learned logit grids at four scales, and of a smooth random field from each z_t.

    Where the views determine a cell, training makes its logit large relative to those fields.
    """

    event_dim, latents = 4, 0

    def __init__(self, config: ObjectConfig, modalities: Modalities) -> None:
        super().__init__()
        self.sides = [config.resolution // COARSEST_CELL_SIZE * 2**level for level in range(4)]
        self.local: Sequence[int] = [config.latents**3] * config.writes
        self.levels = nn.ParameterList(torch.zeros(*[side] * 3, 1 + modalities.colours) for side in self.sides)

    def start(self, context: EmptyEncoding) -> Float[Tensor, "x y z"]:
        return self.levels[0].new_zeros([self.sides[0]] * 3)

    def forward(self, t: int, hidden: Tensor, z: Float[Tensor, "*batch latents"], canvas: Tensor) -> Tensor:
        if not (side := round(math.cbrt(z.shape[-1]))):
            return canvas.expand(*z.shape[:-1], -1, -1, -1)
        field = F.interpolate(z.reshape(-1, 1, side, side, side), [self.sides[0]] * 3, mode="trilinear")
        return canvas + WRITE_NOISE_SCALE * field.view(*z.shape[:-1], *field.shape[2:])

    def develop(self, canvas: Float[Tensor, "*batch x y z"], context: object) -> Float[Tensor, "*batch 8*x 8*y 8*z c"]:
        coarsest, *middle, finest = self.levels
        offsets = (canvas.flatten(0, -4)[..., None] + INITIAL_LOGIT) / LEARNING_RATE_MULTIPLIER
        logits = coarsest + F.pad(offsets, (0, coarsest.shape[-1] - 1))
        for level in middle:
            logits = level + F.interpolate(logits.movedim(-1, 1), scale_factor=2, mode="trilinear").movedim(1, -1)
        side = self.sides[-2]
        upsampled = torch.cat([LEARNING_RATE_MULTIPLIER * logits] * 2, -1)[:, :, None, :, None]
        finest_scale = FINEST_LEVEL_MULTIPLIER * LEARNING_RATE_MULTIPLIER
        logits = torch.add(upsampled, finest.view(side, 2, side, 2, side, -1), alpha=finest_scale)
        return logits.sigmoid_().view(*canvas.shape[:-3], *finest.shape)


class NullEncoder(nn.Module):
    """Makes the guide equal to the prior, since the model's parameters already encode the views."""

    def __init__(self, core: Core, config: ObjectConfig, modalities: Modalities) -> None:
        super().__init__()

    def encode(self, batch: Batch, context: object) -> None:
        return None
