"""The attention window of the paper's reads and writes."""

from jaxtyping import Float
from torch import Tensor

INITIAL_HALF_EXTENT = 0.7  # The canvas has a half extent of 1.


def decode_window(
    raw: Float[Tensor, "*batch 2*axes"],
) -> tuple[Float[Tensor, "*batch axes"], Float[Tensor, "*batch axes"]]:
    """Convert unconstrained outputs to a window's half extent and centre."""
    log_scale, centre = (0.3 * raw).tanh().chunk(2, -1)
    return INITIAL_HALF_EXTENT * (1.5 * log_scale).exp(), centre
