"""The codec's networks. The canvas is only a profile along each axis, since the likelihood models the local detail.

The model uses only operations that `compression.fixed_point` computes reproducibly.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.nn.core import Core, GaussianHead, State
from u3d_pyro.nn.layers import compute_slab_means
from u3d_pyro.nn.no_context import EmptyEncoding
from u3d_pyro.presets.base import Preset
from u3d_pyro.presets.codec.likelihood import PROFILE_CHANNELS
from u3d_pyro.structures import Batch, Modalities

INITIAL_LOGIT = -2.5  # for each axis


class ProfileWriter(nn.Module):
    """Adds an MLP's output to the features of each slab."""

    event_dim = 2
    local: Sequence[int] = ()

    def __init__(self, config: Preset, modalities: Modalities) -> None:
        super().__init__()
        self.latents = config.latents
        self.initial_canvas = nn.Parameter(0.1 * torch.randn(3 * modalities.resolution, PROFILE_CHANNELS))
        self.write = nn.Sequential(
            nn.Linear(config.state + config.latents, 2 * config.state),
            nn.ReLU(),
            nn.Linear(2 * config.state, self.initial_canvas.numel()),
        )
        with torch.no_grad():
            self.initial_canvas[:, 0] = INITIAL_LOGIT

    def start(self, context: EmptyEncoding) -> Float[Tensor, "3*side profile"]:
        return self.initial_canvas

    def forward(self, t: int, hidden: Tensor, z: Tensor, canvas: Tensor) -> Float[Tensor, "*batch 3*side profile"]:
        return canvas + self.write(torch.cat([hidden, z], -1)).unflatten(-1, self.initial_canvas.shape)

    def develop(self, canvas: Tensor, context: EmptyEncoding) -> Float[Tensor, "*batch 3*side profile"]:
        return canvas


class ProfileReader(nn.Module):
    """Reads global statistics that no neighbourhood contains: each slab's occupancy, and the reflection asymmetry."""

    def __init__(self, core: Core, config: Preset, modalities: Modalities) -> None:
        super().__init__()
        self.summary_head = nn.Sequential(nn.Linear(6 * modalities.resolution + 6, 256), nn.ReLU())
        self.heads = nn.ModuleList(GaussianHead(256 + core.size, core.latents) for _ in core.steps)

    def encode(self, batch: Batch, context: EmptyEncoding) -> Float[Tensor, "objects features"]:
        assert batch.observed
        solid = batch.observed.solid
        slabs = compute_slab_means(solid[..., None].float()).flatten(1)
        mismatch_counts = [
            (solid != solid.flip(axis).roll(shift, axis)).sum((1, 2, 3)) for axis in (1, 2) for shift in (-1, 0, 1)
        ]
        asymmetry = torch.stack(mismatch_counts, 1).log1p() - 5
        return self.summary_head(torch.cat([2 * slabs.sqrt(), slabs.sign() - 0.5, 2 * asymmetry], 1))

    def forward(self, t: int, x: Tensor, state: State) -> tuple[Tensor, Tensor]:
        return self.heads[t - 1](x, state.hidden)
