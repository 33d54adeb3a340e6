"""p(z_t | s_{t-1}) in place of N(0, I)."""

import pyro.distributions as dist
from torch import nn

import u3d_pyro as u3d


class Model(u3d.Model):
    def __init__(self, config: u3d.Config, modalities: u3d.Modalities) -> None:
        super().__init__(**u3d.default_parts(config, modalities))
        self.first_prior = None
        self.heads = nn.ModuleList(u3d.GaussianHead(self.core.size, self.core.latents_at(t)) for t in self.core.steps)

    def prior(self, t: int, state: u3d.State) -> dist.TorchDistribution:
        return dist.Normal(*self.heads[t - 1](state.hidden)).to_event(1)
