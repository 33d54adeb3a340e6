"""The amortized recurrent guide. It has no LSTM of its own, but runs the model's. For t = 1..T:

z_t ~ N(loc, scale), both read from x given s_{t-1} and h_{t-1}
s_t, h_t = the model's own step
"""

from typing import Generic

import pyro
import pyro.distributions as dist
from torch import Tensor

from u3d_pyro.interfaces import Encoding, Observation, ObservationReader
from u3d_pyro.likelihoods.scoring import compute_log_likelihood
from u3d_pyro.model import Model
from u3d_pyro.nn.camera_noise import CAMERA_SITE, CameraReader
from u3d_pyro.nn.core import State
from u3d_pyro.programs.cache import cacheable
from u3d_pyro.programs.parameters import ProgramModule
from u3d_pyro.structures import Batch, Camera, Views


class Guide(ProgramModule, Generic[Encoding, Observation]):
    """q(z | x, c), as a Pyro program. With nothing observed, it is the prior.

    A variant swaps the reader, or overrides `posterior`.

    Args:
        model: The model whose steps it runs. The model's parameters are not among the guide's.
        reader: Encodes x, and gives the location and scale of each z_t.
    """

    param_prefix = "guide"
    model: Model
    is_delayed = False  # `train` sets it during `guide_delay`, when reading x would only cost time.

    def __init__(self, model: Model, reader: ObservationReader[Encoding, Observation]) -> None:
        super().__init__()
        self.__dict__["model"] = model  # Assignment would register it as a submodule.
        self.reader, self.camera_reader = reader, CameraReader() if model.camera_noise else None

    def forward(self, batch: Batch) -> None:
        """Sample every latent site of the model, given `batch`."""
        model = self.model
        with pyro.plate("objects", batch.size, dim=-1):
            state = model.start(batch)
            x = self.encode(batch, state) if batch.observed and model.core.latents and not self.is_delayed else None
            for t in model.core.steps:
                z = pyro.sample(f"z_{t}", model.prior(t, state) if x is None else self.posterior(t, x, state))
                state = model.step(t, state, z)
            self.sensor(batch)
            self.sample_cameras(batch, state)

    @cacheable
    def encode(self, batch: Batch, start: State) -> Observation:
        """Encode `batch.observed` once, given the model's state before the first write."""
        return self.reader.encode(batch, start.context)

    def posterior(self, t: int, x: Observation, state: State) -> dist.TorchDistribution:
        """The distribution of z_t, given the encoding `x` and the model's state after t - 1 writes."""
        return dist.Normal(*self.reader(t, x, state)).to_event(1)

    def sensor(self, batch: Batch) -> None:
        """Sample the latents of the model's `sensor`, if it has any, given `batch`."""

    def sample_cameras(self, batch: Batch, state: State) -> None:
        """Sample the site `camera`, if the model has it, given the model's `state` after the last write."""
        model, views = self.model, batch.observed
        if not (model.camera_noise and self.camera_reader and isinstance(views, Views)):
            return
        canvas, kinds = model.develop(state), [kind for kind in model.likelihood.kinds if kind != "colour"]

        def score_cameras(views: Views, cameras: Camera) -> Tensor:
            projected = model.projection(canvas.detach(), cameras)
            return compute_log_likelihood(model.likelihood, kinds, projected, views)

        hit = model.projection(canvas, views.cameras).hit
        reference = (batch.context if isinstance(batch.context, Views) else views).cameras[:, :1]
        pyro.sample(CAMERA_SITE, self.camera_reader(model.camera_noise, views, hit, score_cameras, reference))

    def adopt_loaded_parameters(self) -> None:
        """Copy loaded values into the guide, and into the model, whose steps run first in the guide."""
        self.model.adopt_loaded_parameters()
        super().adopt_loaded_parameters()
