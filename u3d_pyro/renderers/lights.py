"""The lighting model of all mesh renderers."""

from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from u3d_pyro.structures import normalise_vectors
from u3d_pyro.utils import create_constant


class Lights(NamedTuple):
    """Ambient light and white point lights, fixed relative to the camera. Shading is Lambertian, without shadows.

    Args:
        ambient: The ambient intensity.
        lamps: Each point light's `(x, y, z, intensity)`, in the camera's frame.
    """

    ambient: float
    lamps: tuple[tuple[float, float, float, float], ...] = ()

    def compute_shading(
        self, points: Float[Tensor, "3 *points"], normals: Float[Tensor, "3 *points"]
    ) -> Float[Tensor, "*points"]:
        """Shade the side of a surface that faces the camera.

        Args:
            points: Surface points in the camera's frame.
            normals: Normals in the camera's frame, of any length and sign.

        Returns:
            The factor by which to multiply the albedo.
        """
        lamps = create_constant(self.lamps, points).view(-1, 4, *[1] * (points.dim() - 1))
        front_normals = -(points * normals).sum(0).sign() * normalise_vectors(normals, 0)
        cosines = (normalise_vectors(lamps[:, :3] - points, 1) * front_normals).sum(1).relu()
        return self.ambient + (lamps[:, 3] * cosines).sum(0)


HEADLAMP = Lights(0.25, ((0.0, 0.0, 0.0, 0.75),))
