"""A guide to start from. As it stands, it is the preset's own.

u3d verify --guide FILE
u3d train images --data views.h5 --out runs/mine --guide FILE
"""

import pyro.distributions as dist
from torch import Tensor

import u3d_pyro as u3d


class Guide(u3d.Guide):
    def __init__(self, model: u3d.Model, config: u3d.Preset, modalities: u3d.Modalities) -> None:
        super().__init__(model, u3d.default_reader(model.core, config, modalities))  # Add your own layers below.

    def posterior(self, t: int, x: Tensor, state: u3d.State) -> dist.TorchDistribution:
        """q(z_t | x, s_{t-1}, h_{t-1}). `x` encodes the observation. Try `dist.Laplace`."""
        loc, scale = self.reader(t, x, state)
        return dist.Normal(loc, scale).to_event(1)
