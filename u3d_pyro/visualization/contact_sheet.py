"""A dataset's contact sheet, which reveals wrong axis or camera conventions before training."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from PIL import Image, ImageDraw
from torch import Tensor

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.geometry.frame import CORNERS, EDGES
from u3d_pyro.renderers.display import views_to_rgb
from u3d_pyro.renderers.textured import DirectionalLight, render_textured
from u3d_pyro.structures import Camera, Views
from u3d_pyro.utils import subsample_evenly
from u3d_pyro.visualization.tiles import (
    BACKGROUND_COLOUR,
    TARGET_COLOUR,
    TEXT_COLOUR,
    TILE_SIZE,
    compose_grid,
    create_orbit_cameras,
    render_shape_tiles,
)

MAX_VIEW_COUNT, COLUMN_COUNT, MAX_CAMERA_COUNT = 7, 8, 200
CAPTION_CHARACTERS_PER_TILE = 16
SUPERSAMPLING = 2  # Lines are drawn at this multiple of the tile size, then downsampled.
CUBE_EDGES = torch.from_numpy(CORNERS[np.array(EDGES)]).float()
# The edges from the minimum corner: x is red, y is green, and z, which should point up, is blue.
EDGE_COLOURS = [{(0, 4): "#e0301e", (0, 2): "#18a030", (0, 1): "#1e50ff"}.get(edge, "#808080") for edge in EDGES]
Lines = Float[Tensor, "lines 2 3"]


def contact_sheet(dataset: Dataset, count: int = 12) -> Image.Image:
    """Render objects' volumes, coloured meshes, camera positions, and images with the cube's edges overlaid.

    Args:
        dataset: The dataset to show.
        count: The number of objects, evenly spaced over the file. It is doubled if the dataset has no images.

    Returns:
        An RGB image.
    """
    groups, count = [], count * (1 if dataset.kinds else 2)
    for item in map(dataset.item, subsample_evenly(np.arange(len(dataset)), count)):
        tiles = []
        if item.volume is not None:
            is_coloured = item.appearance and not item.views
            cameras = create_orbit_cameras(None, [0.0] if item.views or is_coloured else [0.0, 150.0])
            tiles += render_shape_tiles(item.volume, cameras, TARGET_COLOUR)
            if item.mesh and is_coloured:
                light = DirectionalLight(0.6, 0.4, F.normalize(cameras.position[0], dim=0))
                tiles.append(_render_view(render_textured(item.mesh, item.appearance, cameras, light)[0], False))
        if views := item.views:
            tiles += [_render_cameras(views.cameras)] * item.posed
            indices = subsample_evenly(np.arange(len(views.mask)), MAX_VIEW_COUNT)
            tiles += [_render_view(views[index], item.posed) for index in indices]
        groups.append((f"{item.name} ({item.split}) {item.label}"[: CAPTION_CHARACTERS_PER_TILE * len(tiles)], tiles))
    row_length = max(1, COLUMN_COUNT // max(len(tiles) for _, tiles in groups))
    return compose_grid([groups[start : start + row_length] for start in range(0, len(groups), row_length)])


def _render_view(view: Views, with_cube: bool) -> Image.Image:
    """Resample the image to square pixels, with a margin for cube edges that project outside it."""
    camera, side = view.cameras, SUPERSAMPLING * TILE_SIZE
    extents = torch.tensor(camera.size[::-1]) / camera.intrinsics[:2]
    width, height = (side * (0.85 if with_cube else 1) * extents / extents.max()).round().int().clamp(min=1).tolist()
    tile = Image.new("RGB", (side, side), BACKGROUND_COLOUR)
    left, top = (side - width) // 2, (side - height) // 2
    image = Image.fromarray(views_to_rgb(view[None])[0].numpy())
    tile.paste(image.resize((width, height), Image.Resampling.NEAREST), (left, top))
    if with_cube:
        intrinsics = camera.resized((height, width)).intrinsics + torch.tensor([0, 0, left, top])
        _draw_lines(tile, Camera(intrinsics, camera.pose, (side, side)), CUBE_EDGES, EDGE_COLOURS)
    return tile.reduce(SUPERSAMPLING)


def _render_cameras(cameras: Camera) -> Image.Image:
    """Draw the cube and each camera's frustum."""
    cameras, side = cameras[subsample_evenly(np.arange(len(cameras.pose)), MAX_CAMERA_COUNT)], SUPERSAMPLING * TILE_SIZE
    (height, width), positions = cameras.size, cameras.position
    radius = max(positions.norm(dim=1).max().item(), 2)
    corners = torch.tensor([[0.0, 0, 1], [width, 0, 1], [width, height, 1], [0, height, 1]])
    base = positions[:, None] + 0.15 * radius * corners @ cameras.unprojection.mT
    ends = torch.cat([base.roll(1, 1), positions[:, None].expand_as(base)], 1)
    lines = torch.stack([torch.cat([base, base], 1), ends], 2)
    tile = Image.new("RGB", (side, side), BACKGROUND_COLOUR)
    overview_camera = Camera.orbit(-60, 20, (side, side), 8 * radius, 15)
    _draw_lines(tile, overview_camera, lines.flatten(0, 1), [TEXT_COLOUR] * (8 * len(positions)), 1)
    _draw_lines(tile, overview_camera, CUBE_EDGES, EDGE_COLOURS)
    return tile.reduce(SUPERSAMPLING)


def _draw_lines(
    tile: Image.Image,
    camera: Camera,
    lines: Lines,
    colours: Sequence[str | tuple[int, int, int]],
    width: int = SUPERSAMPLING,
) -> None:
    pixels, depth = camera.project(lines.mT)
    draw, in_front = ImageDraw.Draw(tile), (depth > 0.01).all(1).tolist()
    for ends, colour, is_visible in zip(pixels.mT.flatten(1).tolist(), colours, in_front, strict=True):
        if is_visible:
            draw.line(ends, colour, width)
