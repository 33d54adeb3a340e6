"""The reference implementation of separable resampling."""

import torch
import torch.nn.functional as F
from torch import Tensor


def resample_separable(inputs: Tensor, scale: Tensor, shift: Tensor, side: int) -> Tensor:
    """Apply one small matrix product per axis. The last product also sums over steps."""
    (*batch, steps, axes), (size, channels) = scale.shape, inputs.shape[-2:]
    positions = (torch.arange(side, device=scale.device) + 0.5) * (2 / side) - 1
    source = torch.addcmul(shift[..., None], scale[..., None], positions).movedim(-2, 0) * (size / 2) + (size - 1) / 2
    cells = torch.arange(size, device=scale.device)[:, None]
    first, *others = F.relu(1 - (source[..., None, :] - cells).abs()).reshape(axes, -1, size, side)
    # Each product contracts the leading axis and appends the new one, so the large results are never transposed.
    result = inputs.movedim(-axes - 1, -2)
    for weights in others:
        result = result.reshape(len(weights), size, -1).mT @ weights
    result = first.reshape(-1, steps * size, side).mT @ result.view(len(first) // steps, steps * size, -1)
    return result.view(*batch, side, channels, *[side] * (axes - 1)).movedim(-axes, -1)
