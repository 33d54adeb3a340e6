"""At each step, render the canvas so far and read where its silhouettes are wrong."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn

import u3d_pyro as u3d


class Guide(u3d.Guide):
    def __init__(self, model: u3d.Model, config: u3d.Config, modalities: u3d.Modalities) -> None:
        super().__init__(model, u3d.HullReader(model.core, config, modalities))
        self.errors = nn.Linear(2, config.width, bias=False)

    def encode(self, batch: u3d.Batch, start: u3d.State) -> tuple[Tensor, u3d.Views | None]:
        return super().encode(batch, start), batch.observed

    def posterior(self, t: int, x: tuple[Tensor, u3d.Views], state: u3d.State) -> dist.TorchDistribution:
        hull, views = x
        known = torch.ones_like(views.mask) if views.known is None else views.known.float()
        # Not detached: the error depends on the earlier latents, and their gradient must pass through it.
        error = known * (views.pixels("mask") - self.model.projection(self.model.develop(state), views.cameras).hit)
        present = known.amax((2, 3)).sum(1).clamp(min=1).view(-1, 1, 1, 1, 1)
        images = torch.stack([error.relu(), (-error).relu()], -3) / present
        fine = u3d.lift(images, views.cameras, 2 * hull.shape[-2])
        cells = nn.functional.avg_pool3d(fine.flatten(0, -5).movedim(-1, 1), 2).movedim(1, -1)
        return super().posterior(t, hull + self.errors(8 * cells.unflatten(0, fine.shape[:-4])), state)
