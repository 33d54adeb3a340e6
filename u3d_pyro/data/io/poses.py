"""Validate and invert the rigid transforms that files give as camera poses."""

import math

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from u3d_pyro.utils import require

RIGID_TOLERANCE = 1e-2  # Poses are often saved with three decimals.
OPENCV_AXES, OPENGL_AXES = (1, 1, 1), (1, -1, -1)  # the signs of a camera's axes, relative to OpenCV's


def invert_pose(
    matrix: Float[ndarray, "rows 4"], name: str, source: object, axes: tuple[int, int, int] = OPENCV_AXES
) -> tuple[Float[ndarray, "3 4"], str | None]:
    """Convert a camera-to-world `matrix` to a world-to-camera pose with OpenCV axes, and any remark on `name`."""
    require(matrix.shape in ((3, 4), (4, 4)), f"{source}: {name} has shape {matrix.shape}, not 4 × 4")
    require(math.isfinite(matrix.sum()), f"{source}: {name} contains NaN or infinity")
    # Python's scalars are faster than NumPy here. Blender's matrix_world includes the camera object's scale.
    scales = [math.hypot(*column) or 1 for column in matrix[:3, :3].T.tolist()]
    to_world = matrix[:3, :3] / scales
    (a, b, c), (d, e, f), (g, h, i) = to_world.tolist()
    shear = max(abs(a * b + d * e + g * h), abs(a * c + d * f + g * i), abs(b * c + e * f + h * i))
    determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
    is_affine = len(matrix) == 3 or math.dist(matrix[3].tolist(), (0, 0, 0, 1)) <= RIGID_TOLERANCE
    require(
        shear <= 2 * RIGID_TOLERANCE and determinant > 0 and is_affine,
        f"{source}: {name} is not a rigid transform: it shears or mirrors, or is transposed",
    )
    if shear > 1e-7:
        to_world = np.matmul(*np.linalg.svd(to_world)[::2])  # The nearest rotation.
    rotation = (to_world * axes).T
    remark = f"normalised the scaled columns of {name}" if math.dist(scales, (1, 1, 1)) > 2 * RIGID_TOLERANCE else None
    return np.concatenate([rotation, -rotation @ matrix[:3, 3:]], 1), remark


def validate_pose(matrix: Float[ndarray, "rows 4"], name: str, source: object) -> Float[ndarray, "3 4"]:
    """Return a world-to-camera `matrix`, if it is rigid."""
    inverse, remark = invert_pose(matrix, name, source)
    require(not remark, f"{source}: {name} is not a rigid transform: it scales")
    return invert_pose(inverse, name, source)[0]
