"""The albedo and lights of the painted primitives, which are fixed in a model of that dataset."""

import torch
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.renderers.lights import HEADLAMP, Lights
from u3d_pyro.structures import Modalities
from u3d_pyro.utils import create_constant

# Red, green and blue on the faces +x, +y and +z; cyan, magenta and yellow opposite them.
FACE_COLOURS = ((1.0, 0.2, 0.2), (0.2, 1.0, 0.2), (0.2, 0.3, 1.0), (0.2, 1.0, 1.0), (1.0, 0.2, 1.0), (1.0, 1.0, 0.2))
STUDIO_LIGHTS = Lights(0.3, ((-6.0, -5.0, -2.0, 0.4), (7.0, -1.0, 0.0, 0.25), (0.0, 7.0, -1.0, 0.15)))


def get_lights(modalities: Modalities) -> Lights:
    return STUDIO_LIGHTS if modalities.painted else HEADLAMP


def compute_painted_albedo(points: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch 3"]:
    """Look up the direction of each point in a cube map of `FACE_COLOURS`, averaging on the cube's edges."""
    components = torch.cat([points, -points], -1)
    is_max = (components >= components.amax(-1, keepdim=True) - 1e-6).to(points)
    return is_max @ create_constant(FACE_COLOURS, points) / is_max.sum(-1, keepdim=True)
