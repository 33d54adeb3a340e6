"""The error of a mesh's surface that its canvas does not express, as a smooth random displacement."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from u3d_pyro.geometry.sampling import sample_grids
from u3d_pyro.likelihoods.pixels import LEARNING_RATE_MULTIPLIER
from u3d_pyro.representations.meshes import MeshVertices
from u3d_pyro.structures import Camera

INITIAL_SCALE = 0.03  # in world units
FIELD_RESOLUTION, FIELD_LATENT_COUNT = 16, 32


class DisplacedMeshVertices(MeshVertices):
    """A mesh whose surface has Gaussian noise of a learned `scale`. `cut` samples it, and `blur` sums it out."""

    def __init__(self, faces: Int[Tensor, "faces 3"], resolution: int) -> None:
        super().__init__(faces, resolution)
        self.raw_scale = nn.Parameter(torch.tensor(0.0))

    @property
    def scale(self) -> Float[Tensor, ""]:
        """The standard deviation of the displacement, in world units."""
        return INITIAL_SCALE * (LEARNING_RATE_MULTIPLIER * self.raw_scale).exp()

    def cut(
        self, canvas: Float[Tensor, "*batch vertices channels"], level: Float[Tensor, "*batch x y z"]
    ) -> Float[Tensor, "*batch vertices channels"]:
        """Move vertices towards the centroid where `level` is high. Along normals, thin parts would turn inside out."""
        canvas = canvas.expand(*level.shape[:-3], -1, -1)
        vertices, albedo = canvas.tensor_split([3], -1)
        distance = -self.scale * sample_grids(torch.special.ndtri(level.clamp(1e-6, 1 - 1e-6))[..., None], vertices)
        offsets = vertices - vertices.mean(-2, keepdim=True)
        radius = offsets.norm(dim=-1, keepdim=True).hypot(4 * self.scale)  # The floor keeps vertices from crossing.
        return torch.cat([vertices + distance * offsets / radius, albedo], -1)

    def blur(
        self, masks: Float[Tensor, "*views height width"], cameras: Camera
    ) -> Float[Tensor, "*views height width"]:
        """Return the probability that each pixel shows the displaced mesh, which is exact for a straight outline."""
        scales = self.scale * cameras.intrinsics[..., :2] / cameras.position.norm(dim=-1, keepdim=True)
        rows, columns = map(_create_blur_matrices, cameras.size, scales.flip(-1).unbind(-1))
        return (rows @ masks @ columns.mT).clamp(0, 1)


def _create_blur_matrices(size: int, scale: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch size size"]:
    """The mean of a linearly interpolated Gaussian shift. Unlike a sampled Gaussian, it holds for a `scale` below 1."""
    x = torch.arange(-size, size + 1, device=scale.device).abs() / scale[..., None]
    # E relu(shift - d) has the weights as its second difference. Its part relu(-d) gives the identity, exactly.
    tail = scale[..., None] * ((-x.square() / 2).exp() / math.sqrt(2 * math.pi) - x * torch.special.ndtr(-x))
    weights = tail.diff(2).unfold(-1, size, 1).flip(-2) + torch.eye(size, device=scale.device)
    return F.normalize(weights, p=1, dim=-1)
