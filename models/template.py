"""A model to start from. As it stands, it is the preset's own.

u3d verify --model FILE
u3d train images --data views.h5 --out runs/mine --model FILE --prior-scale 0.5
"""

from dataclasses import dataclass

import pyro.distributions as dist

import u3d_pyro as u3d


@dataclass(frozen=True)
class Config(u3d.Config):
    """Each field becomes a flag of `u3d train`, and is saved with the run."""

    prior_scale: float = 1.0
    """The standard deviation of the latents of the first write."""


class Model(u3d.Model):
    def __init__(self, config: Config, modalities: u3d.Modalities) -> None:
        parts = u3d.default_parts(config, modalities)  # Replace its reader, writer, projection or likelihood here.
        super().__init__(**parts)
        self.prior_scale = config.prior_scale

    def prior(self, t: int, state: u3d.State) -> dist.TorchDistribution:
        """p(z_t | s_{t-1}). `state.hidden` is s_{t-1}, and `state.canvas` is h_{t-1}."""
        loc = state.hidden.new_zeros(self.core.latents_at(t))
        return dist.Normal(loc, loc + (self.prior_scale if t == 1 else 1)).to_event(1)
