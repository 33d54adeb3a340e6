"""Square thumbnails of views and shapes, and captioned grids of them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from numpy import ndarray
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy.ndimage import uniform_filter
from torch import Tensor

from u3d_pyro.geometry.grid import get_cell_index
from u3d_pyro.geometry.solids import Solid
from u3d_pyro.renderers.cast import cast, cast_solid
from u3d_pyro.renderers.display import Colour, composite_over, views_to_rgb
from u3d_pyro.renderers.lights import HEADLAMP
from u3d_pyro.renderers.rasteriser import find_surface_points, rasterise
from u3d_pyro.representations.shapes import Shape
from u3d_pyro.structures import Camera, Meshes, Views, to_uint8

TILE_SIZE, LARGE_TILE_SIZE = 128, 256  # pixels per side
BACKGROUND_COLOUR, TEXT_COLOUR = (255, 255, 255), (40, 40, 40)
SHAPE_COLOUR, TARGET_COLOUR = (0.45, 0.68, 1.0), (0.55, 0.85, 0.55)
CERTAIN_COLOUR, UNCERTAIN_COLOUR = (0.95, 0.95, 0.92), (1.0, 0.15, 0.05)
SATURATION_DISTANCE = 2.0  # Surfaces this many cells apart get UNCERTAIN_COLOUR.
MAX_FILL_FRACTION = 0.95
AMBIENT, LIGHT_DIRECTION = 0.4, (-0.28, -0.36, -0.89)  # in the camera's frame
TileGroup = tuple[str, Sequence[Image.Image]]  # a caption, and the tiles below it


def _resize_to_tile(pixels: UInt8[Tensor, "height width 3"], size: int = TILE_SIZE) -> Image.Image:
    image = Image.fromarray(pixels.numpy())
    method = Image.Resampling.NEAREST if max(image.size) < size else Image.Resampling.BOX
    return ImageOps.pad(image, (size, size), method, BACKGROUND_COLOUR)


def render_view_tiles(views: Views, size: int = TILE_SIZE) -> list[Image.Image]:
    return [_resize_to_tile(pixels, size) for pixels in views_to_rgb(views)]


def create_orbit_cameras(camera: Camera | None, azimuth_offsets: Sequence[float]) -> Camera:
    """Return one camera per offset, in degrees from the azimuth of `camera`."""
    azimuths = (30.0 if camera is None else camera.azimuth.item()) + torch.tensor(azimuth_offsets)
    return Camera.orbit(azimuths, 25.0, (2 * TILE_SIZE, 2 * TILE_SIZE), distance=6.0, field_of_view=30.0)


def fit_orbit_cameras(
    meshes: Sequence[Meshes | None], camera: Camera | None, azimuth_offsets: Sequence[float]
) -> Camera:
    """Like `create_orbit_cameras`, but zoomed until the meshes just fit every image."""
    cameras = create_orbit_cameras(camera, azimuth_offsets)
    if not (vertices := [mesh.vertices for mesh in meshes if mesh]):
        return cameras
    pixels, _ = cameras.project(torch.cat(vertices).T)
    zoom = MAX_FILL_FRACTION * TILE_SIZE / (pixels - TILE_SIZE).abs().max().clamp(min=1)
    return Camera.facing_centre(cameras.position, zoom * cameras.intrinsics[..., 0], cameras.size)


def get_rgb_albedo(mesh: Meshes) -> Float[Tensor, "vertices 3"]:
    return (torch.tensor(SHAPE_COLOUR) if mesh.albedo is None else mesh.albedo).expand_as(mesh.vertices)


def render_mesh_tiles(mesh: Meshes | None, cameras: Camera, size: int = TILE_SIZE) -> list[Image.Image]:
    """Render a mesh in its colours, anti-aliased. An empty shape gives blank tiles."""
    if mesh is None:
        return [Image.new("RGB", (size, size), BACKGROUND_COLOUR)] * len(cameras.pose)
    (images,) = render_smooth_images(mesh, [get_rgb_albedo(mesh)], cameras.resized((2 * size, 2 * size)))
    return [Image.fromarray(pixels).reduce(2) for pixels in images]


def render_smooth_images(
    mesh: Meshes, albedos: Sequence[Float[Tensor, "vertices 3"]], cameras: Camera
) -> UInt8[ndarray, "albedos views height width 3"]:
    """Render a mesh on white in each of `albedos`, with shading that is interpolated between its vertices."""
    (view, row, column), faces, weights, _ = find_surface_points(mesh, cameras)
    light_directions = torch.tensor(LIGHT_DIRECTION) @ cameras.pose[..., :3]
    shading = AMBIENT + (1 - AMBIENT) * (light_directions @ mesh.vertex_normals.T).abs()
    corners = mesh.faces.index_select(0, faces)
    weights = weights * shading.take(corners + view[:, None] * len(mesh.vertices))
    colours = F.embedding_bag(corners, torch.cat(list(albedos), 1), per_sample_weights=weights, mode="sum")
    images = np.full((len(albedos), len(shading), *cameras.size, 3), 255, np.uint8)
    images[:, view, row, column] = to_uint8(colours).view(len(view), len(albedos), 3).transpose(0, 1).numpy()
    return images


def render_colour_scale(size: int = TILE_SIZE) -> Image.Image:
    """The legend of `compute_uncertainty_colours`, as a tile."""
    tile, top, bottom = Image.new("RGB", (size, size), BACKGROUND_COLOUR), size // 8, size - size // 8
    weights = torch.linspace(1, 0, bottom - top)[:, None, None].expand(-1, 14, 1)
    tile.paste(Image.fromarray(to_uint8(_interpolate_uncertainty_colours(weights)).numpy()), (8, top))
    draw, font = ImageDraw.Draw(tile), ImageFont.load_default(12)
    labels = {top: f"{SATURATION_DISTANCE:g}+ cells", size // 2: "between samples", bottom: "0"}
    for row, label in labels.items():
        draw.text((27, row), label, TEXT_COLOUR, font, anchor="lm")
    return tile


def render_shape_tiles(
    shape: Shape | Solid,
    cameras: Camera,
    colour: Colour = SHAPE_COLOUR,
    disagreement: Float[Tensor, "x y z"] | None = None,
) -> list[Image.Image]:
    """Render a shaded shape. `disagreement` tints it red where the samples' surfaces are far apart."""
    if isinstance(shape, Meshes):
        views = rasterise(replace(shape, albedo=torch.ones_like(shape.vertices[:, :1])), cameras, blur=0)
    elif isinstance(shape, Solid):
        views = cast_solid(shape, cameras, HEADLAMP, lambda points: torch.ones_like(points[..., :1]))
    else:
        views = cast(shape, cameras)
    assert views.depth is not None
    assert views.colour is not None
    tint = torch.tensor(colour)
    if disagreement is not None:
        rays = views.depth[:, None].add(1e-4).flatten(2) * cameras.directions().flatten(2)
        tint = compute_uncertainty_colours(disagreement, cameras.position[..., None] + rays).unflatten(1, cameras.size)
    shaded = tint * (0.15 + 0.85 * views.colour)
    return list(map(_resize_to_tile, composite_over(shaded, views.mask, (1.0, 1.0, 1.0))))


def compute_uncertainty_colours(
    disagreement: Float[Tensor, "x y z"], points: Float[Tensor, "*batch 3 points"]
) -> Float[Tensor, "*batch points 3"]:
    # Summed across a surface, disagreement is the expected distance in cells between two samples' surfaces.
    distance = 5 * torch.from_numpy(uniform_filter(disagreement.numpy(force=True), 5, mode="constant")).flatten()
    weight = (distance[get_cell_index(points, len(disagreement))] / SATURATION_DISTANCE).clamp(0, 1)
    return _interpolate_uncertainty_colours(weight[..., None])


def colour_by_uncertainty(mesh: Meshes, disagreement: Float[Tensor, "x y z"]) -> Meshes:
    return replace(mesh, albedo=compute_uncertainty_colours(disagreement, mesh.vertices.T))


def _interpolate_uncertainty_colours(weights: Float[Tensor, "*batch 1"]) -> Float[Tensor, "*batch 3"]:
    return torch.lerp(torch.tensor(CERTAIN_COLOUR), torch.tensor(UNCERTAIN_COLOUR), weights)


def compose_grid(rows: Sequence[Sequence[TileGroup]]) -> Image.Image:
    """Lay out rows of tile groups in one image. A row without captions has no caption line."""
    margin, caption_height = 12, 22
    sizes = [max((tile.height for _, tiles in row for tile in tiles), default=TILE_SIZE) for row in rows]
    heights = [
        size + 2 + caption_height * any(caption for caption, _ in row) for row, size in zip(rows, sizes, strict=True)
    ]
    width = max(sum(sum(tile.width for tile in tiles) + margin for _, tiles in row) for row in rows) + margin
    image = Image.new("RGB", (width, sum(heights) + margin), BACKGROUND_COLOUR)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    for row, size, bottom in zip(rows, sizes, np.cumsum(heights).tolist(), strict=True):
        left = margin
        for caption, tiles in row:
            draw.text((left, bottom - size - 3), " ".join(caption.split()), TEXT_COLOUR, font, anchor="ld")
            for tile in tiles:
                image.paste(tile, (left, bottom - size))
                left += tile.width
            left += margin
    return image
