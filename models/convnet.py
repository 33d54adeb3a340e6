"""The paper's deterministic baseline: six convolutions from the context to a volume, with no latents and no steps.

It starts from the same evidence as the `volumes` preset. To give it three views in every step:

    u3d train volumes-views --model models/convnet.py --context-views 0 0 0 1 ...
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

import u3d_pyro as u3d


class Guess(NamedTuple):
    summary: None
    logits: Tensor


class Convnet(nn.Module):
    size = 0

    def __init__(self, config: u3d.Preset, modalities: u3d.Modalities) -> None:
        super().__init__()
        self.modalities, self.side = modalities, modalities.resolution
        fine, wide = config.width // 2, config.width
        self.first, self.last = nn.Conv3d(3, fine, 4, 2, 1), nn.ConvTranspose3d(fine, 1, 4, 2, 1)
        layers = nn.Conv3d(fine, wide, 2, 2), nn.Conv3d(wide, wide, 3, 1, 1), nn.Conv3d(wide, wide, 3, 1, 1)
        self.middle = nn.Sequential(*[step for layer in layers for step in (layer, nn.ReLU())])
        self.up = nn.ConvTranspose3d(wide, fine, 2, 2)

    def encode(self, context: u3d.Views | u3d.Voxels | u3d.Labels | None, objects: int) -> Guess:
        cells = self.last.weight.new_zeros(objects, self.side, self.side, self.side, 3)
        if isinstance(context, u3d.Views | u3d.Voxels):
            cells = u3d.evidence(context, self.modalities, self.side)
        fine = self.first(nn.functional.pad(4 * cells, (0, 0, *(0, -self.side % 4) * 3)).movedim(-1, 1)).relu()
        logits = 6 * self.last(torch.relu(fine + self.up(self.middle(fine)))) - 4
        return Guess(None, logits.movedim(1, -1)[:, : self.side, : self.side, : self.side])

    def forward(self, summary: None, hidden: Tensor) -> Tensor:
        return hidden[..., :0]


class Model(u3d.Model):
    def __init__(self, config: u3d.Preset, modalities: u3d.Modalities) -> None:
        if config.name not in ("volumes", "volumes-views"):
            raise u3d.InputError(f"{__file__}: is for the presets volumes and volumes-views, not {config.name}")
        super().__init__(**u3d.default_parts(replace(config, latents=0), modalities))
        self.reader, self.writer = Convnet(config, modalities), Unwritten()
        self.core = u3d.Core(steps=0, latents=0, read=0, size=1).requires_grad_(False)


class Guide(u3d.Guide):
    def __init__(self, model: Model, config: u3d.Preset, modalities: u3d.Modalities) -> None:
        super().__init__(model, None)  # type: ignore[arg-type]  # With no latents, it reads nothing.


class Unwritten(nn.Module):
    event_dim, latents = 4, 0
    local: Sequence[int] = ()

    def start(self, context: Guess) -> None:
        return None

    def develop(self, canvas: None, context: Guess) -> Tensor:
        return u3d.to_chance(context.logits)
