"""Isosurface extraction, and conversion to trimesh."""

import numpy as np
import torch
import torch.nn.functional as F
import trimesh
from jaxtyping import Float
from skimage.measure import marching_cubes
from torch import Tensor

from u3d_pyro.geometry.frame import Frame
from u3d_pyro.geometry.surface_cleaning import remove_specks, smooth_terraces
from u3d_pyro.structures import Meshes, to_uint8
from u3d_pyro.utils import require


def to_mesh(
    shape: Float[Tensor, "x y z *channels"] | Meshes, to_user: Frame | None = None, *, raw: bool = False
) -> trimesh.Trimesh:
    """Convert one shape to a trimesh mesh, with any vertex colours.

    Args:
        shape: A single mesh, or a volume of occupancy and any albedo, whose surface is taken at occupancy 0.5.
        to_user: A 4 × 4 transform from the model's cube to the user's coordinates.
        raw: Keep a volume's surface as marching cubes gives it. By default, its terraces are smoothed, and bodies and
            cavities under an eighth of the length of the longest body are removed.

    Returns:
        The mesh. It has no faces if the volume is empty.

    Raises:
        InputError: If `shape` is a batch of meshes, or a volume that contains NaN.
    """
    mesh = shape if isinstance(shape, Meshes) else extract_surface(shape, raw)
    if mesh is None:
        return trimesh.Trimesh()
    require(not mesh.shape, f"to_mesh takes one mesh, not a batch of {tuple(mesh.shape)}")
    colours = None if mesh.albedo is None else to_uint8(mesh.albedo).expand(-1, 3).cpu().numpy()
    vertices, faces = (tensor.numpy(force=True).copy() for tensor in (mesh.vertices, mesh.faces))
    result = trimesh.Trimesh(vertices, faces, vertex_colors=colours, process=False)
    return result if to_user is None else result.apply_transform(to_user)


def extract_surface(volume: Float[Tensor, "x y z *channels"], raw: bool = False) -> Meshes | None:
    """The closed surface of `occupancy > 0.5`, coloured by any channels after the first; `None` if it is empty."""
    volume = volume.detach().cpu().float().reshape(*volume.shape[:3], -1)
    values = np.pad(volume[..., 0].numpy(), 1)
    require(not np.isnan(values).any(), "a volume with NaN in it has no surface")
    solid = values > 0.5
    spans = [np.flatnonzero(solid.any(other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1))]
    if not len(spans[0]):
        return None
    # Crop, because marching cubes is no faster in empty space.
    box = tuple(slice(span[0] - 1, span[-1] + 2) for span in spans)
    values = values[box].clip(0.3, 0.7) - 0.5  # Without clipping, thin parts of low occupancy would shrink.
    # A value equal to the isolevel, or a tie between opposite corners of a cell, would make the surface non-manifold.
    values = np.where(values > 0, 1.01 * np.maximum(values, 0.01), np.minimum(values, -0.01))
    points, faces, _, _ = marching_cubes(values, 0, gradient_direction="ascent")
    if not raw:
        points, faces = remove_specks(points, faces)
        points = smooth_terraces(points, faces, values)
    points += [span.start for span in box]
    vertices, albedo = torch.from_numpy((points - 0.5) * (2 / len(volume)) - 1), None
    if volume.shape[-1] > 1:  # Weight colours by occupancy, since an empty cell's colour is arbitrary.
        weighted = volume[..., :1] * F.pad(volume[..., 1:], (1, 0), value=1)
        grid = vertices.flip(1)[None, None, None]
        sampled = F.grid_sample(weighted.movedim(-1, 0)[None], grid, align_corners=False)
        albedo = (sampled[:, 1:] / sampled[:, :1])[0, :, 0, 0].T
    return Meshes(vertices, torch.from_numpy(faces.astype(np.int64)), albedo)
