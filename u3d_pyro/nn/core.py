"""The recurrent state, and the head that maps it to a Gaussian."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.nn.step_linear import StepLinear

MIN_SCALE = 1e-3
Encoding = TypeVar("Encoding")
Canvas = TypeVar("Canvas")


class State(NamedTuple, Generic[Encoding, Canvas]):
    """The state of the generative process after t steps.

    Attributes:
        context: The reader's encoding of c.
        hidden: s_t.
        cell: The LSTM's cell state.
        canvas: h_t, in the writer's own form.
    """

    context: Encoding
    hidden: Float[Tensor, "*batch size"]
    cell: Float[Tensor, "*batch size"]
    canvas: Canvas


def concatenate_broadcast(*vectors: Float[Tensor, "*#batch _"]) -> Float[Tensor, "*batch total"]:
    """Concatenate vectors, of which only some may have particle dimensions."""
    batch = max((vector.shape[:-1] for vector in vectors), key=lambda shape: (len(shape), math.prod(shape)))
    return torch.cat([vector.expand(*batch, -1) for vector in vectors], -1)


class Core(nn.Module):
    """An LSTM over T steps. Unlike `nn.LSTMCell`, it takes any leading dimensions.

    Args:
        steps: T.
        latents: The number of leading elements of each z_t that the LSTM reads.
        read: The size of e_t.
        size: The size of s_t.
        local: For each step, the number of further elements of z_t, which only the writer reads.
    """

    def __init__(self, steps: int, latents: int, read: int, size: int, local: Sequence[int] = ()) -> None:
        super().__init__()
        self.steps, self.latents, self.size = range(1, steps + 1), latents, size
        self.step_count = steps  # `limit_steps` does not change it.
        self.local = local or [0] * steps
        self.gates = StepLinear(latents + read + size, 4 * size)
        with torch.no_grad():
            self.gates.bias[: 3 * size] += 1

    def latents_at(self, t: int) -> int:
        """The size of z_t, for t from 1 to T."""
        return self.latents + self.local[t - 1]

    @contextmanager
    def limit_steps(self, step_count: int) -> Iterator[None]:
        """Within it, the model and its guide take only their first `step_count` steps."""
        all_steps, self.steps = self.steps, self.steps[:step_count]
        try:
            yield
        finally:
            self.steps = all_steps

    def start(self, objects: int) -> tuple[Float[Tensor, "objects size"], Float[Tensor, "objects size"]]:
        """The initial `hidden` and `cell` for a batch of `objects`."""
        zeros = self.gates.bias.new_zeros(objects, self.size)
        return zeros, zeros

    def forward(
        self, state: State, z: Float[Tensor, "*batch latents"], read: Float[Tensor, "*batch read"]
    ) -> tuple[Float[Tensor, "*batch size"], Float[Tensor, "*batch size"]]:
        """The next `hidden` and `cell`, from the previous state, z_t and e_t."""
        inputs = concatenate_broadcast(z[..., : self.latents], read, state.hidden)
        gates, candidate = self.gates(inputs).split([3 * self.size, self.size], -1)
        forget_gate, input_gate, output_gate = gates.sigmoid().chunk(3, -1)
        cell = forget_gate * state.cell + input_gate * candidate.tanh()
        return output_gate * cell.tanh(), cell


def create_standard_gaussian(
    state: State, latent_count: int
) -> tuple[Float[Tensor, "*batch latents"], Float[Tensor, "*batch latents"]]:
    """The location and scale of the prior: the posterior of a latent that the likelihood does not depend on."""
    loc = state.hidden.new_zeros(*state.hidden.shape[:-1], latent_count)
    return loc, loc + 1


def to_posterior_scale(unconstrained: Tensor) -> Tensor:
    """A scale that starts near 0.5. At 1, the noise would hide the latents' signal from the writer."""
    return F.softplus(unconstrained - 0.5) + MIN_SCALE


class GaussianHead(nn.Module):
    """An MLP from some vectors to a location and a scale, which start near 0 and 1.

    Args:
        inputs: The total size of the vectors.
        latents: The size of the location and of the scale.
        width: The size of the hidden layer.
    """

    def __init__(self, inputs: int, latents: int, width: int = 128) -> None:
        super().__init__()
        self.net = nn.Sequential(StepLinear(inputs, width), nn.ReLU(), nn.Linear(width, 2 * max(latents, 1)))

    def forward(self, *vectors: Tensor) -> tuple[Float[Tensor, "*batch latents"], Float[Tensor, "*batch latents"]]:
        """The location and the scale, from `vectors` whose leading dimensions broadcast."""
        loc, scale = self.net(concatenate_broadcast(*vectors)).chunk(2, -1)
        return loc, F.softplus(scale + 0.5) + MIN_SCALE
