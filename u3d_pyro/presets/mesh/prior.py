"""The smoothness prior of a mesh canvas."""

from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.geometry.icosphere import Icosphere
from u3d_pyro.structures import Meshes


class SmoothnessPrior(nn.Module):
    """Each edge of a mesh costs `weight (1 - cos a)` nats, where a is the angle between its two faces' normals."""

    def __init__(self, level: int, weight: float) -> None:
        super().__init__()
        self.sphere, self.weight = Icosphere(level), weight

    def forward(self, canvas: Float[Tensor, "*batch vertices channels"]) -> Float[Tensor, "*batch"]:
        normals = Meshes.from_canvas(canvas, self.sphere.faces).normals
        left, right = (normals.index_select(-2, faces) for faces in self.sphere.face_adjacency)
        return -self.weight * (1 - (left * right).sum(-1)).sum(-1)
