"""The reference implementation of space carving."""

from jaxtyping import Float
from torch import Tensor

from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.geometry.sampling import sample_images
from u3d_pyro.structures import project_points


def carve_cells(
    background: Float[Tensor, "objects views height width"],
    depth: Float[Tensor, "objects views height width"] | None,
    projections: Float[Tensor, "objects views 3 4"],
    side: int,
) -> Float[Tensor, "objects cells"]:
    pixels, cell_depth = project_points(projections, get_cell_centres(side, background.device).to(background))
    empty = sample_images(background[:, :, None], pixels).squeeze(2)
    if depth is not None:
        surface_depth = sample_images(depth[:, :, None], pixels, "nearest").squeeze(2)
        clearance = (surface_depth - cell_depth) * (side / 2)  # in cells
        empty = empty.maximum(clearance.clamp(max=1).where(surface_depth > 0, 0))
    return empty.amax(1)
