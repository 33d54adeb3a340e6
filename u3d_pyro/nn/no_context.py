"""The reader of a model that takes no context."""

from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.structures import Modalities
from u3d_pyro.utils import require


class EmptyEncoding(NamedTuple):
    summary: None = None


class NoContext(nn.Module):
    """Rejects any context, and returns an empty read."""

    size = 0

    def __init__(self, config: object, modalities: Modalities) -> None:
        super().__init__()

    def encode(self, context: object, objects: int) -> EmptyEncoding:
        require(context is None, "this model takes no context: pass the data as `observed`")
        return EmptyEncoding()

    def forward(self, summary: None, hidden: Float[Tensor, "*batch state"]) -> Float[Tensor, "*batch 0"]:
        return hidden[..., :0]
