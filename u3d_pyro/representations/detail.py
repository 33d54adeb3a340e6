"""The colours of the input views that are finer than a cell of the canvas."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.geometry.sampling import sample_images
from u3d_pyro.renderers.march import Rendering, march
from u3d_pyro.structures import Camera

DEPTH_MAP_SIZE = 64
OCCLUSION_RANGE = (1.0, 2.5)  # cells behind a view's surface, over which a point fades from visible to hidden
VIEW_CONCENTRATION = 8.0  # of the weights of views, by their alignment with the viewing direction
FADE_CONCENTRATION = 2.0  # An error in depth displaces detail by more, the further a new view is from the input.
MIN_HIT = 0.02  # Rays below it are skipped.


@dataclass(frozen=True, eq=False)
class ViewDetail:
    """What the input views' colours differ by from their predictions. It is added wherever they see a surface."""

    cameras: Camera
    residuals: Float[Tensor, "views colours height width"]

    def sample(
        self,
        voxels: Float[Tensor, "x y z channels"],
        points: Float[Tensor, "points 3"],
        directions: Float[Tensor, "points 3"],
        fade: float = 0.0,
    ) -> Float[Tensor, "points colours"]:
        """The detail at `points` on the surface of `voxels`, mostly from the views in `directions` from them."""
        rendering = march(voxels[..., :1], self.cameras.resized((DEPTH_MAP_SIZE,) * 2), smooth=True)
        pixels, depths = self.cameras.project(points.T)
        maps = torch.stack([rendering.depth, rendering.hit], 1)[None]
        depth_sums, hits = sample_images(maps, rendering.cameras.project(points.T)[0][None])[0].unbind(1)
        cells_behind, (start, end) = (depths - depth_sums / (hits + 1e-6)) * len(voxels) / 2, OCCLUSION_RANGE
        visibility = ((end - cells_behind) / (end - start)).clamp(0, 1)
        distances = 1 - F.normalize(self.cameras.position, dim=-1) @ F.normalize(directions, dim=-1).T
        weights = F.normalize(visibility * (-VIEW_CONCENTRATION * distances).exp(), p=1, dim=0)
        weights = weights * visibility * (-fade * distances).exp()
        return (weights[:, None] * sample_images(self.residuals[None], pixels[None])[0]).sum(0).T

    def render(self, rendering: Rendering) -> Float[Tensor, "views height width colours"]:
        """The detail in a rendering of `[samples, views]`, averaged over the samples whose rays hit."""
        shape = *rendering.hit.shape, 3
        origins = rendering.cameras.position[..., None, None, :].expand(shape)
        directions = rendering.cameras.directions().movedim(-3, -1).expand(shape)
        total = rendering.hit.new_zeros(*shape[1:-1], self.residuals.shape[1])
        for canvas, hit, depth, origin, direction in zip(
            rendering.canvas, rendering.hit, rendering.depth, origins, directions, strict=True
        ):
            if len((rays := (hit > MIN_HIT).nonzero(as_tuple=True))[0]):
                points = origin[rays] + (depth[rays] / hit[rays])[:, None] * direction[rays]
                total[rays] += hit[rays][:, None] * self.sample(canvas, points, origin[rays], FADE_CONCENTRATION)
        return total / rendering.hit.sum(0).clamp(min=MIN_HIT)[..., None]

    def to(self, device: torch.device) -> "ViewDetail":
        return ViewDetail(self.cameras.map(lambda tensor: tensor.to(device)), self.residuals.to(device))
