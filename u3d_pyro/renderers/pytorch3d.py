"""Optional PyTorch3D support: its rasteriser behind the `Renderer` interface, and type conversions."""

from types import ModuleType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.ops.rasterise.reference import LOGIT_CUTOFF, NEAR_PLANE
from u3d_pyro.renderers.lights import HEADLAMP, Lights
from u3d_pyro.renderers.rasteriser import DEFAULT_BLUR
from u3d_pyro.structures import Camera, Meshes, Views
from u3d_pyro.utils import InputError, require

INSTALL_URL = "https://github.com/facebookresearch/pytorch3d/blob/main/INSTALL.md"
AXIS_SIGNS = (-1.0, -1.0, 1.0)  # PyTorch3D's cameras have x to the left and y up.


def _import_pytorch3d() -> ModuleType:
    try:
        import pytorch3d.renderer
        import pytorch3d.structures
    except ImportError as error:
        raise InputError(f"PyTorch3D cannot be imported ({error}); {INSTALL_URL} says how to build it") from error
    return pytorch3d


def render_pytorch3d(
    meshes: Meshes, cameras: Camera, lights: Lights = HEADLAMP, *, blur: float = DEFAULT_BLUR, faces_per_pixel: int = 50
) -> Views:
    """Render meshes with PyTorch3D. The result matches `rasterise` with `edges="sigmoid"`.

    Args:
        meshes: Meshes of shape `[*batch]`.
        cameras: Cameras that broadcast to `[*batch, views]`.
        lights: The lighting, in each camera's frame.
        blur: The distance in pixels over which a face extends past its edges. Zero gives hard masks.
        faces_per_pixel: The maximum number of faces that contribute to a pixel's mask.

    Returns:
        Soft masks, depth and, if `meshes` has albedo, shaded colour.

    Raises:
        InputError: If PyTorch3D is not installed.
    """
    library = _import_pytorch3d()
    renderer = library.renderer
    meshes, cameras = meshes.to_camera_frames(cameras)
    intrinsics = cameras.intrinsics.reshape(-1, 4)
    at_origin = Camera(intrinsics, torch.eye(3, 4).to(intrinsics).expand(len(intrinsics), 3, 4), cameras.size)
    blur_radius = (2 * blur / min(cameras.size)) ** 2
    settings = renderer.RasterizationSettings(
        cameras.size, blur_radius, faces_per_pixel if blur else 1, perspective_correct=True, z_clip_value=NEAR_PLANE
    )
    scene = to_pytorch3d(meshes)
    fragments = renderer.MeshRasterizer(to_pytorch3d(at_origin), settings)(scene)
    is_valid = fragments.pix_to_face >= 0
    if blur:
        mask = 1 - (1 - is_valid * (-fragments.dists * LOGIT_CUTOFF / blur_radius).sigmoid()).prod(-1)
    else:
        mask = is_valid[..., 0].float()
    # Fragments are sorted by depth, and those that cover the pixel's centre have a negative distance.
    first = (is_valid & (fragments.dists <= 0)).byte().argmax(-1, keepdim=True)
    depth, colour = fragments.zbuf.gather(-1, first)[..., 0] * is_valid[..., 0], None
    if meshes.albedo is not None:
        albedo = scene.sample_textures(fragments).take_along_dim(first[..., None], -2).squeeze(-2)
        normals = meshes.normals.flatten(0, 1)[fragments.pix_to_face.gather(-1, first)[..., 0]]
        shading = lights.compute_shading(at_origin.directions().movedim(1, 0) * depth, normals.movedim(-1, 0))
        colour = (albedo * shading[..., None]).unflatten(0, cameras.shape)
    return Views(cameras, mask.unflatten(0, cameras.shape), depth.unflatten(0, cameras.shape), colour)


def to_pytorch3d(ours: Meshes | Camera | Float[Tensor, "*batch x y z channels"]) -> Any:
    """Convert to PyTorch3D's types. World coordinates are unchanged.

    Args:
        ours: `Meshes`, a `Camera` or a cubic voxel canvas.

    Returns:
        PyTorch3D's `Meshes`, `PerspectiveCameras` or `Volumes`, with the leading dimensions flattened.

    Raises:
        InputError: If PyTorch3D is not installed, or the canvas is not cubic.
    """
    library = _import_pytorch3d()
    if isinstance(ours, Camera):
        sizes = [ours.size] * ours.shape.numel()
        return library.renderer.PerspectiveCameras(
            *get_camera_parameters(ours), device=ours.pose.device, image_size=sizes
        )
    if isinstance(ours, Meshes):
        vertices = ours.vertices.reshape(-1, *ours.vertices.shape[-2:])
        textures = None
        if ours.albedo is not None:
            textures = library.renderer.TexturesVertex(ours.albedo.reshape(*vertices.shape[:2], -1))
        return library.structures.Meshes(vertices, ours.faces.expand(len(vertices), -1, -1), textures)
    require(
        ours.dim() >= 4 and len(set(ours.shape[-4:-1])) == 1,
        f"a volume must be a cubic [..., x, y, z, channels] canvas, not {tuple(ours.shape)}",
    )
    grids = ours.reshape(-1, *ours.shape[-4:]).permute(0, 4, 3, 2, 1)
    return library.structures.Volumes(grids[:, :1], grids[:, 1:] if grids.shape[1] > 1 else None, 2 / grids.shape[-1])


def get_camera_parameters(cameras: Camera) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """PyTorch3D's focal length, principal point, R and T. Its NDC unit is half the image's shorter side."""
    pose, intrinsics = cameras.pose.reshape(-1, 3, 4), cameras.intrinsics.reshape(-1, 4)
    pose, size = pose * pose.new_tensor(AXIS_SIGNS)[:, None], intrinsics.new_tensor(cameras.size)
    focal, principal_point = 2 * intrinsics[:, :2] / size.min(), (size.flip(0) - 2 * intrinsics[:, 2:]) / size.min()
    return focal, principal_point, pose[..., :3].mT, pose[..., 3]


def from_pytorch3d(theirs: Any, size: tuple[int, int] | None = None) -> Any:
    """Convert from PyTorch3D's types.

    Args:
        theirs: PyTorch3D's `Meshes` with common faces, perspective cameras, or `Volumes` that span [-1, 1]³.
        size: The image's `(height, width)`. It is required for cameras that store no image size.

    Returns:
        A batch of `Meshes`, a batched `Camera`, or a batch of voxel canvases.

    Raises:
        InputError: If PyTorch3D is not installed, or `theirs` has no equivalent.
    """
    library = _import_pytorch3d()
    if isinstance(theirs, library.structures.Meshes):
        faces, textures = theirs.faces_padded(), theirs.textures
        require(
            theirs.equisized and (faces == faces[0]).all(), "these meshes differ in their faces; convert each alone"
        )
        has_vertex_colours = isinstance(textures, library.renderer.TexturesVertex)
        require(has_vertex_colours or textures is None, f"only vertex colours convert, not {type(textures).__name__}")
        return Meshes(theirs.verts_padded(), faces[0], textures.verts_features_padded() if has_vertex_colours else None)
    if isinstance(theirs, library.structures.Volumes):
        centres = theirs.get_coord_grid().permute(0, 4, 3, 2, 1)
        side = centres.shape[-1]
        require(
            centres.shape[2:] == (side,) * 3
            and (centres.flatten(2) - get_cell_centres(side).to(centres)).abs().max() < 1e-4,
            f"these volumes are not the cube [-1, 1]³: that needs equal sides, voxel_size=2/{side} and no translation",
        )
        parts = [part for part in (theirs.densities(), theirs.features()) if part is not None]
        return torch.cat(parts, 1).permute(0, 4, 3, 2, 1)
    require(
        isinstance(theirs, library.renderer.PerspectiveCameras | library.renderer.FoVPerspectiveCameras),
        f"only Meshes, Volumes and perspective cameras convert, not {type(theirs).__name__}",
    )
    return _convert_cameras(theirs, size or _get_image_size(theirs))


def _get_image_size(cameras: Any) -> tuple[int, int]:
    sizes = cameras.get_image_size()
    require(sizes is not None and (sizes == sizes[0]).all(), "these cameras have no single image size; pass `size`")
    return int(sizes[0, 0]), int(sizes[0, 1])


def _convert_cameras(theirs: Any, size: tuple[int, int]) -> Camera:
    pose = theirs.get_world_to_view_transform().get_matrix().mT[:, :3]
    # Recover the intrinsics by projecting two rays, which works for every parameterisation of the camera.
    rays = pose.new_tensor([[0, 0, 1], [1, 1, 1]]).expand(len(pose), 2, 3)
    theirs = theirs.clone()
    if theirs.get_image_size() is None:
        theirs.image_size = pose.new_tensor([size] * len(pose))
    to_ndc = theirs.get_projection_transform().compose(theirs.get_ndc_camera_transform())
    centre, diagonal = (to_ndc.transform_points(rays)[..., :2] * min(size) / 2).unbind(1)
    intrinsics = torch.cat([diagonal - centre, pose.new_tensor(size[::-1]) / 2 - centre], 1)
    return Camera(intrinsics, pose * pose.new_tensor(AXIS_SIGNS)[:, None], size)
