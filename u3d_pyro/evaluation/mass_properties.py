"""Mass properties and static stability of shapes as rigid bodies of uniform density, with their uncertainty."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special
import trimesh
from jaxtyping import Bool, Float
from numpy import ndarray
from scipy.spatial import ConvexHull

from u3d_pyro.geometry.frame import CORNERS, Frame, get_half_side, transform_points
from u3d_pyro.representations.shapes import Shape, Shapes
from u3d_pyro.structures import Meshes

INTERVAL_QUANTILES = (0.05, 0.95)
MAX_TILT_DEGREES = 10.0  # A body that comes to rest within this angle counts as upright.
BodyProperties = tuple[float, Float[ndarray, " 3"], Float[ndarray, "3 3"], bool]  # as the fields of `Physics`
EMPTY_BODY: BodyProperties = 0.0, np.full(3, np.nan), np.zeros((3, 3)), False


@dataclass(frozen=True, eq=False)
class Physics:
    """Each sample's rigid-body properties at unit density, in the user's units and axes.

    Attributes:
        volume: `[samples]`, which equals the mass.
        centre_of_mass: `[samples, 3]`. NaN for an empty sample.
        inertia: The inertia tensor about the centre of mass, `[samples, 3, 3]`.
        stands: Whether the sample rests on level ground within 10° of upright, `[samples]`.
    """

    volume: Float[ndarray, " samples"]
    centre_of_mass: Float[ndarray, "samples 3"]
    inertia: Float[ndarray, "samples 3 3"]
    stands: Bool[ndarray, " samples"]

    def summary(self) -> dict[str, Any]:
        """Aggregate the properties over samples.

        Returns:
            The contents of `physics.json`. `volume`, `centre_of_mass` and `inertia` each have `mean`, `sd`, and a 90%
            prediction interval from `low` to `high`. `stands` has `probability`, with a 90% Jeffreys interval.
        """
        sample_count, stable_count = len(self.stands), int(self.stands.sum())
        probability = stable_count / sample_count
        low, high = scipy.special.betaincinv(stable_count + 0.5, sample_count - stable_count + 0.5, INTERVAL_QUANTILES)
        return {
            "samples": sample_count,
            "volume": _summarise_samples(self.volume, lower_bound=0),
            "centre_of_mass": _summarise_samples(self.centre_of_mass[self.volume > 0]),
            "inertia": _summarise_samples(self.inertia, lower_bound=np.where(np.eye(3), 0, -np.inf)),
            "stands": {"probability": probability, "low": min(low, probability), "high": max(high, probability)},
        }


def physics(shapes: Shapes, to_user: Frame | None = None) -> Physics:
    """Compute each sample's mass properties, and whether it stands upright.

    A shape stands if its convex hull has a face below, within 10° of level, over which its centre of mass lies. Loose
    parts count as joined. In the result's `summary`, each property has a `mean`, an `sd`, and from `low` to `high` a
    90% Student interval for a further sample; `stands` has a `probability` with a 90% Jeffreys interval.

    Args:
        shapes: Voxel or mesh samples. Gravity is along the cube's -z, whichever of the user's axes that is.
        to_user: The `[4, 4]` transform from the cube [-1, 1]³ to the user's coordinates. The default is the identity.

    Returns:
        The properties at unit density, in the user's units and axes.
    """
    bodies = map(_compute_body_properties, shapes.get_samples(len(shapes.canvases)))
    volume, centre, inertia, stands = map(np.array, zip(*bodies, strict=True))
    frame = np.eye(4) if to_user is None else to_user
    volume_scale, linear = get_half_side(frame) ** 3, frame[:3, :3]
    inertia = volume_scale * linear @ inertia @ linear.T
    return Physics(volume_scale * volume, transform_points(frame, centre), inertia, stands)


def _compute_body_properties(shape: Shape) -> BodyProperties:
    if isinstance(shape, Meshes):
        vertices = shape.vertices.double().numpy()
        mass = trimesh.triangles.mass_properties(vertices[shape.faces.numpy()])
        if mass.volume <= 0:
            return EMPTY_BODY
        return mass.volume, mass.center_mass, np.asarray(mass.inertia), _is_stable(vertices, mass.center_mass)
    solid, cell_size = shape.numpy(), 2 / len(shape)
    if not solid.any():
        return EMPTY_BODY
    cells = (np.argwhere(solid) + 0.5) * cell_size - 1
    volume, centre = len(cells) * cell_size**3, cells.mean(0)
    moments = volume * (np.cov(cells.T, ddof=0) + np.eye(3) * cell_size**2 / 12)
    # The lower convex hull needs only each column's lowest cell. The highest cell overall closes it.
    x, y = np.nonzero(solid.any(2))
    lowest_cells = (np.column_stack([x, y, solid.argmax(2)[x, y]]) + 0.5) * cell_size - 1
    points = np.vstack([lowest_cells, cells[cells[:, 2].argmax()]])
    hull_points = points[ConvexHull(points, qhull_options="QJ").vertices] if len(points) > 50 else points
    corners = hull_points[:, None] + CORNERS * cell_size / 2
    return volume, centre, np.trace(moments) * np.eye(3) - moments, _is_stable(corners.reshape(-1, 3), centre)


def _is_stable(points: Float[ndarray, "points 3"], centre: Float[ndarray, " 3"]) -> bool:
    """Return whether the centre of mass projects into a near-horizontal bottom face of the convex hull."""
    planes = ConvexHull(np.vstack([points, centre])).equations
    support_planes = planes[planes[:, 2] <= -math.cos(math.radians(MAX_TILT_DEGREES))]
    normals, offsets = support_planes[:, :3], support_planes[:, 3]
    projections = centre - (normals @ centre + offsets)[:, None] * normals
    return bool((projections @ planes[:, :3].T + planes[:, 3] <= 1e-9).all(1).any())


def _summarise_samples(
    values: Float[ndarray, "samples *shape"], lower_bound: ndarray | float = -np.inf
) -> dict[str, Any]:
    """Use Student's prediction interval, because there may be too few samples for empirical quantiles."""
    if (count := len(values)) < 2:
        return {"mean": values[0].tolist() if count else None, "sd": None, "low": None, "high": None}
    mean, std = values.mean(0), values.std(0, ddof=1)
    half_width = scipy.special.stdtrit(count - 1, INTERVAL_QUANTILES[1]) * std * math.sqrt(1 + 1 / count)
    summary = {"mean": mean, "sd": std, "low": np.maximum(mean - half_width, lower_bound), "high": mean + half_width}
    return {name: value.tolist() for name, value in summary.items()}
