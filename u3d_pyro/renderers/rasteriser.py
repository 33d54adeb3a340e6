"""The differentiable mesh renderer, for any leading dimensions and any device."""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from u3d_pyro.ops.rasterise import rasterise_faces
from u3d_pyro.ops.rasterise.reference import NEAR_PLANE
from u3d_pyro.renderers.lights import HEADLAMP, Lights
from u3d_pyro.structures import Camera, Meshes, Views
from u3d_pyro.utils import require, select_indices

Renderer = Callable[[Meshes, Camera, Lights], Views]
Edges = Literal["area", "sigmoid"]
DEFAULT_BLUR = 0.5  # pixels
FULL_COVERAGE = 1 - 1e-6  # Inside a silhouette the faces' gradients cancel, so saturating here skips them.


def rasterise(
    meshes: Meshes, cameras: Camera, lights: Lights = HEADLAMP, *, blur: float = DEFAULT_BLUR, edges: Edges = "area"
) -> Views:
    """Render meshes, with gradients for their vertices and albedo and for the cameras.

    Faces are flat, matte and two-sided. Depth and colour come from the nearest face over a pixel's centre or, beside
    the outline, from one close by, so an edge that hides another part of the same mesh has no gradient. A face with a
    corner behind the camera is not drawn. The rule `area` needs neighbouring faces to wind the same way.

    Args:
        meshes: Meshes of shape `[*batch]`.
        cameras: Cameras that broadcast to `[*batch, views]`.
        lights: The lighting, in each camera's frame.
        blur: The distance in pixels over which a face extends past its edges. Zero gives hard masks.
        edges: The rule for soft edges; see `soft_masks`.

    Returns:
        Soft masks, depth and, if `meshes` has albedo, shaded colour.
    """
    meshes, cameras = meshes.to_camera_frames(cameras)
    mask, face_index = _rasterise_masks(meshes, cameras, blur, edges)
    image, _, _ = pixels = select_indices(face_index >= 0)
    face = face_index[pixels]

    def scatter_pixels(values: Float[Tensor, "*channels pixels"]) -> Tensor:
        values = values.where(face >= 0, 0).movedim(-1, 0)
        images = values.new_zeros(*face_index.shape, *values.shape[1:])
        return images.index_put_(pixels, values).unflatten(0, cameras.shape)

    corners = _gather_corners(meshes.vertices, meshes.faces, image, face)
    weights = _compute_barycentrics(corners, cameras, pixels)
    points, colour = (corners * weights).sum(1), None
    if meshes.albedo is not None:
        a, b, c = corners.unbind(1)
        shading = lights.compute_shading(points, torch.linalg.cross(b - a, c - a, dim=0))
        colour = scatter_pixels((_gather_corners(meshes.albedo, meshes.faces, image, face) * weights).sum(1) * shading)
    return Views(cameras, mask, scatter_pixels(points[2]), colour)


def soft_masks(
    meshes: Meshes, cameras: Camera, *, blur: float = DEFAULT_BLUR, edges: Edges = "area"
) -> Float[Tensor, "*batch views height width"]:
    """Render only the masks of `rasterise`.

    Args:
        meshes: Meshes of shape `[*batch]`.
        cameras: Cameras that broadcast to `[*batch, views]`.
        blur: The distance in pixels over which a face extends past its edges. Zero gives hard masks.
        edges: With `area`, a pixel's value is the covered fraction of a square of side `2 * blur`, so `blur` does not
            move the silhouette's boundary. `sigmoid` is the rule of SoftRas and PyTorch3D, which moves it outwards.

    Returns:
        Coverage from 0 to 1.

    Raises:
        InputError: If `blur` is negative or not finite, or `edges` is unknown.
    """
    return _rasterise_masks(*meshes.to_camera_frames(cameras), blur, edges)[0]


def find_surface_points(
    mesh: Meshes, cameras: Camera
) -> tuple[tuple[Tensor, ...], Int[Tensor, " pixels"], Float[Tensor, "pixels 3"], Float[Tensor, " pixels"]]:
    """The view, row and column of each pixel that one mesh covers, and its face, barycentric weights and depth."""
    meshes, cameras = mesh.to_camera_frames(cameras)
    _, face_index = _rasterise_masks(meshes, cameras, 0, "area")
    pixels = (face_index >= 0).nonzero(as_tuple=True)
    faces = face_index[pixels]
    corners = _gather_corners(meshes.vertices, meshes.faces, pixels[0], faces)
    weights = _compute_barycentrics(corners, cameras, pixels)
    return pixels, faces, weights.T, (corners[2] * weights).sum(0)


def _gather_corners(
    values: Float[Tensor, "images vertices channels"],
    faces: Int[Tensor, "faces 3"],
    image: Int[Tensor, " pixels"],
    face: Int[Tensor, " pixels"],
) -> Float[Tensor, "channels 3 pixels"]:
    vertex_index = (faces[face] + image[:, None] * values.shape[1]).T
    return values.flatten(0, 1).T.index_select(1, vertex_index.flatten()).unflatten(1, vertex_index.shape)


def _compute_barycentrics(
    corners: Float[Tensor, "xyz 3 pixels"], cameras: Camera, pixels: tuple[Tensor, ...]
) -> Float[Tensor, "3 pixels"]:
    image, row, column = pixels
    intrinsics = cameras.intrinsics.reshape(-1, 4)[image].T
    ray = (torch.stack([column, row]) + 0.5 - intrinsics[2:]) / intrinsics[:2]
    # After a shear that takes the ray to the z axis, 2D barycentric weights are perspective-correct.
    x, y = corners[:2] - ray[:, None] * corners[2]
    weights = x.roll(-1, 0) * y.roll(1, 0) - y.roll(-1, 0) * x.roll(1, 0)
    weights = (weights * weights.sum(0).sign()).relu() + 1e-12
    return weights / weights.sum(0)


def _rasterise_masks(
    meshes: Meshes, cameras: Camera, blur: float, edges: Edges
) -> tuple[Tensor, Int[Tensor, "images height width"]]:
    """The masks and visible face indices of `meshes` that are in their cameras' frames."""
    require(0 <= blur < math.inf, f"blur must be zero or more pixels, not {blur}")
    require(edges in ("area", "sigmoid"), f"edges must be area or sigmoid, not {edges!r}")
    intrinsics, (xy, depth) = cameras.intrinsics.reshape(-1, 1, 4), meshes.vertices.split([2, 1], -1)
    points = torch.cat([xy / depth.clamp(min=NEAR_PLANE) * intrinsics[..., :2] + intrinsics[..., 2:], depth], -1)
    coverage, face_index = rasterise_faces(points, meshes.faces, *cameras.size, float(blur), edges == "sigmoid")
    if not blur:
        mask = (face_index >= 0).to(coverage)
    elif edges == "sigmoid":
        mask = -(-coverage.sum(1)).expm1()
    else:
        mask = F.hardtanh(torch.maximum(*coverage.unbind(1)) / FULL_COVERAGE, 0, 1)
    # A NaN vertex must propagate to the loss; otherwise its faces would be culled silently.
    nan_or_zero = 0 * points.detach().sum((1, 2))[:, None, None]
    return (mask + nan_or_zero).unflatten(0, cameras.shape), face_index
