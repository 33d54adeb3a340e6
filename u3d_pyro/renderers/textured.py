"""Anti-aliased colour images of imported meshes, for datasets. They have no gradient."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.renderers.rasteriser import find_surface_points
from u3d_pyro.structures import Appearance, Camera, Meshes, Views

SUPERSAMPLING = 3  # It is odd, so that one sample is at the pixel's centre and gives its depth.
DEFAULT_ALBEDO = 0.8


class DirectionalLight(NamedTuple):
    """Ambient light, and one distant white light that is fixed in the world and casts no shadow."""

    ambient: float
    intensity: float
    direction: Float[Tensor, "3"]  # a unit vector towards the light


@torch.no_grad()
def render_textured(mesh: Meshes, appearance: Appearance | None, cameras: Camera, light: DirectionalLight) -> Views:
    """Render one mesh from `[views]` cameras. Faces are flat, matte and two-sided."""
    height, width = (SUPERSAMPLING * side for side in cameras.size)
    (view, row, column), faces, weights, depth = find_surface_points(mesh, cameras.resized((height, width)))
    normals = mesh.normals[faces]
    facing_signs = (normals * (cameras.position[view] - mesh.vertices[mesh.faces[faces, 0]])).sum(1).sign()
    shading = light.ambient + light.intensity * (facing_signs * (normals @ light.direction)).relu()
    albedo = appearance.sample(faces, weights) if appearance else torch.full_like(weights, DEFAULT_ALBEDO)
    samples = torch.zeros(len(cameras.pose), height, width, 5)
    samples[view, row, column] = torch.column_stack([(albedo * shading[:, None]).clamp(0, 1), depth > 0, depth])
    colour, mask = F.avg_pool2d(samples[..., :4].movedim(-1, 1), SUPERSAMPLING).movedim(1, -1).split(3, -1)
    centres = slice(SUPERSAMPLING // 2, None, SUPERSAMPLING)
    return Views(cameras, mask[..., 0], samples[:, centres, centres, 4], (colour / mask.clamp(min=1e-6)).clamp(0, 1))
