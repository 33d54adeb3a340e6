"""The projection of a mesh canvas through a differentiable renderer."""

from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.distributions.reinforce import PerturbedCopies
from u3d_pyro.geometry.icosphere import Icosphere
from u3d_pyro.presets.mesh.config import MeshConfig
from u3d_pyro.renderers.painted import get_lights
from u3d_pyro.renderers.rasteriser import Renderer
from u3d_pyro.structures import Camera, Meshes, Modalities, Views


class MeshRendering(NamedTuple):
    """The images of a mesh and, from a black box in training, those of its perturbed copies."""

    views: Views
    copies: PerturbedCopies | None = None

    @property
    def hit(self) -> Float[Tensor, "*batch views height width"]:
        return self.views.mask

    @property
    def depth(self) -> Float[Tensor, "*batch views height width"] | None:
        """The depth weighted by `hit`, like `Rendering.depth`, or None if the renderer gives no depth."""
        return None if self.views.depth is None else self.hit * self.views.depth


class MeshProjection(nn.Module):
    """Renders a mesh canvas with a differentiable renderer.

    Args:
        render: A function from `(meshes, cameras, lights)` to `Views`, such as `rasterise`.
        config: Its `level` selects the icosphere whose faces the mesh has.
        modalities: Selects the lights.
    """

    def __init__(self, render: Renderer, config: MeshConfig, modalities: Modalities) -> None:
        super().__init__()
        self.render, self.sphere = render, Icosphere(config.level)
        self.lights = get_lights(modalities)

    def forward(self, canvas: Float[Tensor, "*batch vertices channels"], cameras: Camera) -> MeshRendering:
        """Render the canvas.

        Args:
            canvas: Each vertex's position, followed by any albedo channels.
            cameras: `[*batch, views]` cameras.

        Returns:
            The rendered `views`, with their coverage `hit` and hit-weighted `depth`.
        """
        return MeshRendering(self.render(Meshes.from_canvas(canvas, self.sphere.faces), cameras, self.lights))
