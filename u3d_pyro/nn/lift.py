"""Parameter-free layers that map posed images to voxel grids."""

import torch
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.geometry.grid import find_depth_cells
from u3d_pyro.ops.carve import carve_cells
from u3d_pyro.ops.lift import lift_features
from u3d_pyro.structures import Camera, Views

REFRAMED_HALF_WIDTH = 1.5  # Half the width that a reframed image spans at the origin, in world units.


def reframe(
    images: Float[Tensor, "objects views channels height width"], cameras: Camera, size: int
) -> tuple[Float[Tensor, "objects views channels size size"], Camera]:
    """Resample `images` for upright cameras that face the origin and frame the cube, and return those cameras too.

    A network's input then does not depend on the original intrinsics or roll.
    """
    position = cameras.position
    reframed = Camera.facing_centre(position, size / 2 * position.norm(dim=-1) / REFRAMED_HALF_WIDTH, (size, size))
    # The new image is the old one lifted to one slice of cells, which passes through the origin and faces the camera.
    right, down, forward = reframed.pose[..., :3].unbind(-2)
    slice_axes = torch.stack([0 * forward, REFRAMED_HALF_WIDTH * down, REFRAMED_HALF_WIDTH * right], -1)
    slice_pose = torch.cat([cameras.pose[..., :3] @ slice_axes, cameras.pose[..., 3:]], -1)
    projections = Camera(cameras.intrinsics, slice_pose, cameras.size).projection
    cells = lift_features(images.flatten(0, 1)[:, None], projections.flatten(0, 1)[:, None], size, 1)
    return cells.view(*cameras.shape, size, size, -1).movedim(-1, 2), reframed


def lift(
    features: Float[Tensor, "*batch views channels height width"], cameras: Camera, side: int
) -> Float[Tensor, "*batch x y z channels"]:
    """Unproject feature images into a voxel grid.

    Args:
        features: Feature images of any size, each of which spans its camera's field of view.
        cameras: Cameras that broadcast to `[*batch, views]`.
        side: The grid's resolution.

    Returns:
        The features at each cell's projection, interpolated bilinearly and summed over views.
    """
    *batch, views, _, height, width = features.shape
    projections = cameras.resized((height, width)).expand(*batch, views).projection
    cells = lift_features(features[None].flatten(0, len(batch)), projections[None].flatten(0, len(batch)), side, side)
    return cells.reshape(*batch, side, side, side, -1)


def carve(views: Views, side: int, use_depth: bool) -> Float[Tensor, "objects x y z channels"]:
    """Carve a grid. Channel 0 marks empty cells; with `use_depth`, channel 1 marks cells in which a ray ends."""
    background = 1 - views.pixels("mask")
    if views.known is not None:
        background = background * views.known
    depth = views.pixels("depth") if use_depth else None
    empty = carve_cells(background, depth, views.cameras.projection, side).view(-1, side, side, side)
    return empty[..., None] if depth is None else torch.stack([empty, find_depth_cells(depth, views.cameras, side)], -1)
