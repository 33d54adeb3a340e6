"""Estimate which direction is up from cameras, which people and renderers hold with little roll."""

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray

AXES = np.vstack([np.eye(3), -np.eye(3)])
# Rolls are the root mean square of the sine between the images' rows and the horizontal plane.
MIN_ROLL, MAX_LEVEL_ROLL, MIN_TILTED_ROLL = 0.03, 0.2, 0.35
MAX_P_VALUE = 1e-3  # the probability that random roll alone fits another direction as well
Direction = Float[ndarray, " 3"]


def estimate_up(
    poses: Float[ndarray, "views 3 4"], orientations: Int[ndarray, " views"], default: Direction | None
) -> Direction:
    """Return the unit vector that is orthogonal to the displayed images' rows and points towards their tops.

    Args:
        poses: World to camera, with OpenCV axes, of the stored images.
        orientations: The images' EXIF orientations.
        default: The direction to return unless the cameras contradict it.
    """
    is_sideways = (orientations > 4)[:, None]
    rows = np.where(is_sideways, poses[:, 1, :3], poses[:, 0, :3])
    signs = np.where(np.isin(orientations, (3, 4, 7, 8)), 1, -1)[:, None]
    mean_up = (signs * np.where(is_sideways, poses[:, 0, :3], poses[:, 1, :3])).mean(0)
    # `mean_up` decides where the rows are parallel, and gives the sign.
    estimate = np.linalg.solve(rows.T @ rows / len(rows) + 0.01 * np.eye(3), mean_up + 1e-9)
    estimate /= np.linalg.norm(estimate)
    if default is None:
        return estimate

    def compute_roll(up: Direction) -> float:
        return float(np.sqrt(np.mean((rows @ up) ** 2)))

    # One or two views may well look straight down, so only more of them must have their tops up.
    if compute_roll(default) > MIN_TILTED_ROLL or mean_up @ default < (0.1 if len(rows) > 2 else -0.1):
        level_axes = [axis for axis in AXES if compute_roll(axis) < MAX_LEVEL_ROLL and mean_up @ axis > 0.3]
        default = max(level_axes, key=mean_up.dot, default=default)
    roll, default_roll = compute_roll(estimate), compute_roll(default)
    is_level = roll < min(MAX_LEVEL_ROLL, default_roll) and mean_up @ estimate > 0.3 and default_roll > MIN_ROLL
    # An F-test with two fitted parameters.
    return estimate if is_level and (roll / default_roll) ** max(len(rows) - 2, 0) < MAX_P_VALUE else default
