"""The reference implementation of lifting."""

from jaxtyping import Float
from torch import Tensor

from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.geometry.sampling import sample_images
from u3d_pyro.structures import project_points


def lift_features(
    features: Float[Tensor, "objects views channels height width"],
    projections: Float[Tensor, "objects views 3 4"],
    side: int,
    slice_count: int,
) -> Float[Tensor, "objects cells channels"]:
    centres = get_cell_centres(side, features.device)[:, : slice_count * side**2].to(features)
    pixels, _ = project_points(projections, centres)
    return sample_images(features, pixels).sum(1).mT
