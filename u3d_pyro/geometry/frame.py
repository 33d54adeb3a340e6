"""Similarity transforms (rotation, uniform scale and translation) from the model's cube to a user's coordinates."""

import itertools

import numpy as np
from jaxtyping import Float
from numpy import ndarray

Frame = Float[ndarray, "4 4"]  # from the cube to the user's coordinates
CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
EDGES = [pair for pair in itertools.combinations(range(8), 2) if (pair[0] ^ pair[1]).bit_count() == 1]


def create_upright_frame(up: str | Float[ndarray, " 3"] | tuple[float, ...]) -> Frame:
    """The rotation that maps z to `up`, an axis such as `-y` or a vector, and changes x as little as possible."""
    z = np.eye(3)["xyz".index(up[-1])] * (-1 if up[0] == "-" else 1) if isinstance(up, str) else np.array(up, float)
    z /= np.linalg.norm(z)
    y = np.cross(z, [1, 0, 0] if abs(z[0]) < 0.9 else [0, 1, 0])
    y /= np.linalg.norm(y)
    frame = np.eye(4)
    frame[:3, :3] = np.column_stack([np.cross(y, z), y, z])
    return frame


def reposition_frame(
    frame: Frame, centre: Float[ndarray, " 3"] | tuple[float, ...] | None, half_side: float | None = None
) -> Frame:
    """Keep the rotation of `frame`, and replace its `centre` and `half_side` unless they are `None`."""
    result = frame.copy()
    if half_side is not None:
        result[:3, :3] *= half_side / get_half_side(frame)
    if centre is not None:
        result[:3, 3] = centre
    return result


def get_half_side(frame: Frame) -> float:
    return float(np.linalg.norm(frame[:3, 0]))


def transform_points(frame: Frame, points: Float[ndarray, "*points 3"]) -> Float[ndarray, "*points 3"]:
    return points @ frame[:3, :3].T + frame[:3, 3]


def fit_frame(frame: Frame, points: Float[ndarray, "points 3"]) -> Frame:
    """The smallest cube with the rotation of `frame` that contains `points` and is centred on their bounding box."""
    rotation = reposition_frame(frame, (0, 0, 0), 1)
    local = points @ rotation[:3, :3]
    low, high = local.min(0), local.max(0)
    return reposition_frame(rotation, transform_points(rotation, (low + high) / 2), (high - low).max() / 2)
