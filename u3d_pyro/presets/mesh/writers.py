"""Writers whose canvas is a deformed sphere: each vertex's position, followed by its albedo.

A latent rotation is two orthonormalised vectors (Zhou et al. 2019): that form is continuous, and its standard normal
prior is a uniform rotation.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.geometry.icosphere import DETAIL_DECAY, Icosphere
from u3d_pyro.geometry.rotation import rotation_from_6d
from u3d_pyro.geometry.sampling import sample_grids
from u3d_pyro.likelihoods.pixels import MAX_ALBEDO
from u3d_pyro.nn.core import concatenate_broadcast
from u3d_pyro.nn.layers import compute_slab_means, normalise
from u3d_pyro.presets.images.view_reader import ViewEncoding
from u3d_pyro.presets.images.writers import GridWriter
from u3d_pyro.presets.mesh.config import MeshConfig
from u3d_pyro.presets.mesh.displacement import FIELD_LATENT_COUNT
from u3d_pyro.renderers.painted import compute_painted_albedo
from u3d_pyro.structures import Modalities
from u3d_pyro.utils import create_constant

INITIAL_RADIUS = 0.6
POSE_LATENT_COUNT = 6  # the last latents of z_1
# Factors from network outputs to vertex displacements. With a larger factor for the spherical harmonics or the
# details, a noisy gradient makes the surface rough.
DISPLACEMENT_SCALE, HARMONIC_SCALE, DETAIL_SCALE = 0.2, 0.03, 0.1


class Deformation(nn.Module):
    """Converts a field on the sphere's leading vertices to a mesh: a log-radius or an offset, then albedo channels."""

    def __init__(self, config: MeshConfig, modalities: Modalities) -> None:
        super().__init__()
        self.sphere, self.position_channels = Icosphere(config.level), 1 if config.form == "radii" else 3
        self.channels = self.position_channels + (0 if modalities.painted else modalities.colours)
        self.painted = modalities.painted

    def compute_vertices(self, field: Float[Tensor, "*batch vertices channels"]) -> Float[Tensor, "*batch vertices 3"]:
        rest_vertices = INITIAL_RADIUS * self.sphere.directions[: field.shape[-2]]
        displacement = field[..., : self.position_channels]
        return rest_vertices * displacement.exp() if self.position_channels == 1 else rest_vertices + displacement

    def compute_albedo(self, field: Float[Tensor, "*batch vertices channels"]) -> Float[Tensor, "*batch vertices _"]:
        if not self.painted:
            return MAX_ALBEDO * (field[..., self.position_channels :] / DISPLACEMENT_SCALE).sigmoid()
        if self.position_channels == 1:  # Vertices on fixed rays slide over the texture as the shape stretches.
            vertices = self.compute_vertices(field.detach())
            return compute_painted_albedo(vertices / vertices.abs().amax(-2, keepdim=True))
        return compute_painted_albedo(self.sphere.directions).expand(*field.shape[:-1], 3)


def _create_head(in_features: int, out_features: int) -> nn.Linear:
    """Create a linear layer whose initial output is near zero, so that training starts from a sphere."""
    layer = nn.Linear(in_features, out_features)
    with torch.no_grad():
        layer.weight.mul_(0.1)
        layer.bias.zero_()
    return layer


class MeshWriter(GridWriter):
    """The writer for given poses. It writes the same features as `VolumeWriter`, and decodes them to a mesh.

    At each subdivision level, each vertex is displaced by a function of the features at its position.
    """

    event_dim = 2

    def __init__(self, config: MeshConfig, modalities: Modalities) -> None:
        super().__init__(config, modalities)
        self.deformation, width = Deformation(config, modalities), 2 * config.width
        vertex_counts, channels = self.deformation.sphere.vertex_counts, self.deformation.channels
        self.global_encoder = nn.Sequential(nn.Linear(config.slab_count * config.width, config.state), nn.ReLU())
        self.base_head = _create_head(config.state, vertex_counts[0] * channels)
        self.global_embedding = nn.Linear(config.state, width)
        self.vertex_embedding = nn.Parameter(0.3 * torch.randn(vertex_counts[-1], width))
        self.reads = nn.ModuleList(nn.Linear(3 * config.width // 2 + 3 + channels, width) for _ in vertex_counts)
        self.displacement_heads = nn.ModuleList(
            nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU(), _create_head(width, channels))
            for _ in vertex_counts
        )

    def develop(
        self, canvas: Float[Tensor, "*batch x y z width"], context: ViewEncoding
    ) -> Float[Tensor, "*batch vertices channels"]:
        deformation, canvas = self.deformation, normalise(canvas)
        global_features = self.global_encoder(compute_slab_means(canvas).flatten(-2))
        field = DISPLACEMENT_SCALE * self.base_head(global_features).unflatten(-1, (12, -1))
        global_bias = self.global_embedding(global_features)[..., None, :]
        for level, (read, head) in enumerate(zip(self.reads, self.displacement_heads, strict=True)):
            field = deformation.sphere.subdivide(field) if level else field
            vertices = deformation.compute_vertices(field)
            inputs = [sample_grids(canvas, vertices), sample_grids(context.fine, vertices), 2 * vertices, 2 * field]
            features = read(torch.cat(inputs, -1)) + global_bias + self.vertex_embedding[: field.shape[-2]]
            field = field + DISPLACEMENT_SCALE * DETAIL_DECAY ** (level / 2) * head(features)
        return torch.cat([deformation.compute_vertices(field), deformation.compute_albedo(field)], -1)


class LatentPoseCanvas(NamedTuple):
    code: Float[Tensor, "*batch state"]  # of the shape in its canonical frame
    rotation: Float[Tensor, "*batch 3 3"]


class LatentPoseWriter(nn.Module):
    """The writer for latent poses. An MLP decodes the canonical shape, and the last latents of z_1 rotate it."""

    event_dim = 2

    def __init__(self, config: MeshConfig, modalities: Modalities) -> None:
        super().__init__()
        self.deformation, self.latents, size = Deformation(config, modalities), config.latents, config.state
        self.local = [POSE_LATENT_COUNT] + [0] * (config.writes - 1)
        self.local[-1] += FIELD_LATENT_COUNT * config.has_level_field
        self.initial_code = nn.Parameter(torch.zeros(size))
        self.writes = nn.ModuleList(nn.Linear(size + config.latents, size) for _ in range(config.writes))
        self.decoder = nn.Sequential(
            nn.LayerNorm(size), nn.SiLU(), nn.Linear(size, config.width), nn.LayerNorm(config.width)
        )
        sphere, channels = self.deformation.sphere, self.deformation.channels
        self.harmonic_head = _create_head(config.width, sphere.sh_basis.shape[1] * channels)
        self.detail_head = _create_head(config.width, sphere.vertex_counts[-1] * channels) if config.details else None
        self.scale_head = _create_head(size, 3) if config.form == "offsets" else None

    def start(self, context: object) -> LatentPoseCanvas:
        return LatentPoseCanvas(self.initial_code, create_constant(torch.eye(3), self.initial_code))

    def forward(self, t: int, hidden: Tensor, z: Tensor, canvas: LatentPoseCanvas) -> LatentPoseCanvas:
        shape_z, pose_z = z.tensor_split([self.latents], -1)
        code = canvas.code + self.writes[t - 1](concatenate_broadcast(hidden, shape_z))
        return LatentPoseCanvas(code, rotation_from_6d(pose_z) if t == 1 else canvas.rotation)

    def develop(self, canvas: LatentPoseCanvas, context: object) -> Float[Tensor, "*batch vertices channels"]:
        deformation, sphere = self.deformation, self.deformation.sphere
        features, field_shape = self.decoder(canvas.code), (-1, deformation.channels)
        field = HARMONIC_SCALE * sphere.sh_basis @ self.harmonic_head(features).unflatten(-1, field_shape)
        if self.detail_head:
            field = field + DETAIL_SCALE * sphere.from_details(self.detail_head(features).unflatten(-1, field_shape))
        vertices = deformation.compute_vertices(field)
        if self.scale_head:
            # Remove the affine part of the offsets, so that the shape cannot encode the pose.
            directions = sphere.directions
            linear = directions.T @ vertices * (3 / len(directions))
            vertices = vertices - vertices.mean(-2, keepdim=True) - directions @ linear + INITIAL_RADIUS * directions
            vertices = vertices * (DISPLACEMENT_SCALE * self.scale_head(canvas.code)).exp()[..., None, :]
        return torch.cat([vertices @ canvas.rotation.mT, deformation.compute_albedo(field)], -1)
