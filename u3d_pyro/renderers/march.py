"""The differentiable voxel renderer, for any leading dimensions and any device."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.ops import trilinear
from u3d_pyro.ops.march import march_rays
from u3d_pyro.ops.march.reference import ALBEDO_PLANE, DENSITY, DEPTH_PLANE, MEAN, QUANTILE
from u3d_pyro.structures import Camera
from u3d_pyro.utils import require

MIN_SQUARED_GRADIENT = 1e-4  # Below it a normal shrinks to zero, since its direction is noise.


@dataclass(frozen=True, eq=False)
class Rendering:
    """The distribution of where each ray terminates in a canvas.

    `facets`, `depth` and `albedo` are weighted by the termination probability. Divide by `hit` to condition on a hit.

    Args:
        canvas: The rendered canvas.
        cameras: The cameras, which broadcast to `[*batch, views]`.
        facets: The probability of terminating on a voxel face that is normal to x, y or z. For a smooth surface, the
            squares of the normal's components stand in for those faces.
        hit: The probability of terminating in the canvas.
        depth: The expected depth along the camera's z axis, in world units.
        albedo: The expected albedo.
        normals: For a smooth surface, the outward unit normal, which is not weighted.
    """

    canvas: Float[Tensor, "*batch x y z channels"]
    cameras: Camera
    facets: Float[Tensor, "*batch views 3 height width"]
    hit: Float[Tensor, "*batch views height width"]
    depth: Float[Tensor, "*batch views height width"]
    albedo: Float[Tensor, "*batch views colours height width"]
    normals: Float[Tensor, "*batch views 3 height width"] | None = None

    def depth_density(
        self, depth: Float[Tensor, "*batch views height width"], blur: float
    ) -> Float[Tensor, "*batch views height width"]:
        """Evaluate the density of the termination depth plus Student-t(3) noise.

        Args:
            depth: The depth at which to evaluate each ray. Rays with zero are skipped.
            blur: The noise's standard deviation, in world units.

        Returns:
            A density that integrates to `hit`.
        """
        return _render_planes(self.canvas, self.cameras, depth, DENSITY, blur, self.normals is not None)[
            ..., DEPTH_PLANE, :, :
        ]

    def depth_quantile(
        self, probability: Float[Tensor, "*batch views height width"]
    ) -> Float[Tensor, "*batch views height width"]:
        """Invert the cumulative distribution of the termination depth.

        Args:
            probability: A cumulative probability for each ray, up to `hit`. Rays with zero are skipped.

        Returns:
            The depth by which each ray has terminated with that probability. It has no gradient.
        """
        planes = _render_planes(self.canvas, self.cameras, probability, QUANTILE, 1.0, self.normals is not None)
        return planes[..., DEPTH_PLANE, :, :].detach()


def march(canvas: Float[Tensor, "*batch x y z channels"], cameras: Camera, smooth: bool = False) -> Rendering:
    """Render a voxel canvas by ray marching.

    A ray samples a uniform level, and stops at the first cell whose occupancy is higher. With independent cells, a deep
    fog would pass for a wall, and training would find the fog.

    By default cells are cubes: rays visit every cell that they cross, and gradients do not reach the cameras.

    Args:
        canvas: A cubic grid over [-1, 1]³. Its channels are occupancy, then any albedo.
        cameras: Cameras that broadcast to `[*batch, views]`.
        smooth: Interpolate the log-odds and the albedo trilinearly, and sample them every half cell. Surfaces then have
            normals, gradients reach the cameras, and an occupancy below 0.0003 is exactly empty.

    Returns:
        A rendering that is differentiable with respect to `canvas`.

    Raises:
        InputError: If `canvas` is not cubic, or `cameras` has no views dimension.
    """
    require(
        canvas.dim() >= 4 and len(set(canvas.shape[-4:-1])) == 1 and cameras.shape,
        f"march needs a cubic [..., x, y, z, channels] canvas and [..., views] cameras, "
        f"not {tuple(canvas.shape)} and {tuple(cameras.shape)}",
    )
    planes = _render_planes(canvas, cameras, canvas.new_zeros(()).expand(1, *cameras.size), MEAN, 1.0, smooth)
    facets, hit, depth, albedo = planes.split([3, 1, 1, planes.shape[-3] - ALBEDO_PLANE], -3)
    normals = None
    if smooth:  # The first planes hold the gradient of the log-odds.
        normals = facets * -(facets.square().sum(-3, keepdim=True) + MIN_SQUARED_GRADIENT).rsqrt()
        facets = hit * normals.square()
    return Rendering(canvas, cameras, facets, hit.squeeze(-3), depth.squeeze(-3), albedo, normals)


def march_smooth(canvas: Float[Tensor, "*batch x y z channels"], cameras: Camera) -> Rendering:
    """`march` with `smooth`, as a projection."""
    return march(canvas, cameras, smooth=True)


def _render_planes(canvas: Tensor, cameras: Camera, query: Tensor, mode: int, blur: float, smooth: bool) -> Tensor:
    """Call `march_rays` with the leading dimensions broadcast and flattened."""
    batch = torch.Size(np.broadcast_shapes(canvas.shape[:-4], cameras.shape[:-1], query.shape[:-3]))

    def flatten_batch(tensor: Tensor, *shape: int) -> Tensor:
        return tensor.to(canvas).expand(*batch, *shape).reshape(-1, *shape)

    view_count = cameras.shape[-1]
    rays = torch.cat([cameras.unprojection, cameras.position[..., None]], -1)
    rays, query = flatten_batch(rays, view_count, 3, 4), flatten_batch(query, view_count, *cameras.size)
    canvas = flatten_batch(canvas, *canvas.shape[-4:])
    if smooth:
        planes = trilinear.march_rays(canvas, rays, query, mode, blur)
    else:
        planes = march_rays(canvas, rays.detach(), query, mode, blur, _count_draws(batch, cameras.shape[:-1]))
    return planes.reshape(*batch, *planes.shape[1:])


def _count_draws(batch: torch.Size, camera_batch: torch.Size) -> int:
    """The total size of the leading dimensions of `batch` along which the cameras are broadcast."""
    camera_dims = next((len(camera_batch) - dim for dim, size in enumerate(camera_batch) if size > 1), 0)
    return batch[: len(batch) - camera_dims].numel()
