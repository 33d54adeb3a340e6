"""The `paper-images` network for masks, using only Pyro and torch: the baseline of `paper_step.py`."""

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from ray_marcher import render_grid_sample
from torch import Tensor, nn

import u3d_pyro as u3d

STEP_COUNT, LATENT_SIZE, STATE_SIZE, READ_SIZE = 12, 10, 300, 256
PATCH_SIZE, RESOLUTION, CHANNELS = 8, 32, 16


def decode_window(raw: Tensor) -> tuple[Tensor, Tensor]:
    size, centre = (0.3 * raw).tanh().chunk(2, -1)
    return 0.7 * (1.5 * size).exp(), centre


def warp(inputs: Tensor, scale: Tensor, shift: Tensor, side: int) -> Tensor:
    maps = torch.cat([scale.diag_embed(), shift[..., None]], -1)
    grid = F.affine_grid(maps, [*inputs.shape[:2], *[side] * scale.shape[-1]], align_corners=False)
    return F.grid_sample(inputs, grid, align_corners=False)


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolve = nn.Sequential(
            nn.Conv2d(2, CHANNELS, 4, 2, 1), nn.ReLU(), nn.Conv2d(CHANNELS, CHANNELS, 4, 2, 1)
        )
        self.attention, self.project = nn.Linear(STATE_SIZE, 4), nn.Linear(PATCH_SIZE**2 * CHANNELS, READ_SIZE)
        self.camera = nn.Linear(3, 2 * READ_SIZE)

    def encode(self, views: u3d.Views) -> tuple[Tensor, Tensor]:
        masks = F.interpolate(views.mask.flatten(0, 1)[:, None], 48, mode="bilinear")
        features = self.convolve(torch.cat([masks, torch.zeros_like(masks)], 1)).relu()
        return features, self.camera(F.normalize(views.cameras.position, dim=-1))

    def forward(self, encoded: tuple[Tensor, Tensor], hidden: Tensor) -> Tensor:
        features, (gain, bias) = encoded[0], encoded[1].chunk(2, -1)
        size, centre = decode_window(self.attention(hidden).repeat_interleave(gain.shape[1], 0))
        glimpses = self.project(warp(features, size, centre, PATCH_SIZE).flatten(1)).view_as(gain)
        return (glimpses * (1 + gain) + bias).relu().mean(1)


class PlainPyroNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.context, self.observed, self.lstm = Reader(), Reader(), nn.LSTMCell(LATENT_SIZE + READ_SIZE, STATE_SIZE)
        self.patch, self.attention = nn.Linear(STATE_SIZE, PATCH_SIZE**3), nn.Linear(STATE_SIZE, 6)
        self.head = nn.Sequential(
            nn.Linear(2 * READ_SIZE + STATE_SIZE, READ_SIZE), nn.ReLU(), nn.Linear(READ_SIZE, 2 * LATENT_SIZE)
        )

    def model(self, batch: u3d.Batch) -> None:
        pyro.module("network", self)
        context, state = self.context.encode(batch.context), (torch.zeros(batch.size, STATE_SIZE),) * 2
        canvas = torch.zeros(batch.size, 1, RESOLUTION, RESOLUTION, RESOLUTION)
        with pyro.plate("objects", batch.size):
            for t in range(STEP_COUNT):
                z = pyro.sample(f"z_{t}", dist.Normal(torch.zeros(LATENT_SIZE), 1).to_event(1))
                state = self.lstm(torch.cat([z, self.context(context, state[0])], -1), state)
                size, centre = decode_window(self.attention(state[0]))
                patch = self.patch(state[0]).view(-1, 1, PATCH_SIZE, PATCH_SIZE, PATCH_SIZE)
                canvas = canvas + warp(patch, 1 / size, -centre / size, RESOLUTION)
            hit = render_grid_sample((8 * canvas[:, 0] - 3).sigmoid(), batch.observed.cameras)
            pyro.sample("x", dist.Bernoulli(hit.clamp(1e-4, 1 - 1e-4)).to_event(3), obs=batch.observed.mask)

    def guide(self, batch: u3d.Batch) -> None:
        pyro.module("network", self)
        context, x = self.context.encode(batch.context), self.observed.encode(batch.observed)
        state = (torch.zeros(batch.size, STATE_SIZE),) * 2
        with pyro.plate("objects", batch.size):
            for t in range(STEP_COUNT):
                read = self.context(context, state[0])
                loc, scale = self.head(torch.cat([self.observed(x, state[0]), read, state[0]], -1)).chunk(2, -1)
                z = pyro.sample(f"z_{t}", dist.Normal(loc, F.softplus(scale) + 1e-3).to_event(1))
                state = self.lstm(torch.cat([z, read], -1), state)
