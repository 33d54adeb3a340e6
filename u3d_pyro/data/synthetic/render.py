"""Render posed images of a dataset's volumes or meshes."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.item import Item
from u3d_pyro.data.writing import write_dataset
from u3d_pyro.renderers.cast import cast
from u3d_pyro.renderers.rasteriser import rasterise
from u3d_pyro.renderers.textured import SUPERSAMPLING, DirectionalLight, render_textured
from u3d_pyro.structures import Appearance, Camera, Meshes, Views
from u3d_pyro.utils import PathLike, create_generator, require, require_image_size, track

MIN_ELEVATION, MAX_ELEVATION = -20.0, 50.0
FIXED_ANGLES = ((0.0, 0.0), (90.0, 0.0), (0.0, 90.0))  # azimuth and elevation: from +x, +y and +z
AMBIENT_RANGE, BRIGHTNESS_RANGE, LIGHT_ELEVATION_RANGE = (0.3, 0.6), (0.9, 1.2), (15, 75)
MAX_VIEW_COUNT = 1000
MAX_BATCH_ELEMENTS = 10**6  # vertices plus pixels in one rasteriser call


def render_dataset(
    path: PathLike,
    out: PathLike,
    *,
    views: int = 12,
    fixed: int = 0,
    size: int = 64,
    seed: int = 0,
    depth: bool = True,
    volumes: bool = True,
    meshes: bool = True,
    colour: bool = True,
    field_of_view: float = 52.0,
) -> Dataset:
    """Render each object of a dataset from random cameras, into a new dataset.

    Cameras are at distance 4 with a uniform azimuth, and an elevation uniform in -20° to 50°. They depend on the seed
    alone. The grey level is `0.25 + 0.75 |normal · ray|`.

    If any mesh has colours or textures, all views are in colour and anti-aliased. Each object then has its own light,
    fixed in the world: an ambient term of 0.3 to 0.6, and a distant lamp 15° to 75° high that brings the total to 0.9
    to 1.2. There are no shadows or highlights.

    Args:
        path: A dataset file with volumes.
        out: The dataset file to create.
        views: Number of views of each object.
        fixed: Number of leading views, up to 3, that look from +x, +y and +z instead of from random directions.
        size: Image height and width in pixels.
        seed: Random seed for the cameras.
        depth: Store depth maps in addition to the masks and shaded images.
        volumes: Keep the volumes, stencils, meshes and labels.
        meshes: Render an object that was imported as a mesh from that mesh instead of its voxels.
        colour: Render the colours and textures of meshes, instead of grey.
        field_of_view: In degrees. The default just holds the cube from any direction.

    Returns:
        The new dataset.

    Raises:
        InputError: If `out` exists, `path` has no volumes, or an argument is out of range.
    """
    require(1 <= views <= MAX_VIEW_COUNT, f"views must be 1 to {MAX_VIEW_COUNT}, not {views}")
    max_fixed = min(views, len(FIXED_ANGLES))
    require(0 <= fixed <= max_fixed, f"fixed must be 0 to {max_fixed}, not {fixed}")
    require_image_size(size)
    require(0 < field_of_view < 180, f"field_of_view must be between 0 and 180 degrees, not {field_of_view}")
    dataset = Dataset(path)
    is_coloured = colour and meshes and dataset.has_appearances
    require(dataset.resolution, f"{path}: has no volumes to render")

    def iterate_items() -> Iterator[Item]:
        for index in track(range(len(dataset)), "Rendering"):
            item, generator = dataset.item(index), create_generator(seed, index)
            angles = torch.from_numpy(generator.uniform((0, MIN_ELEVATION), (360, MAX_ELEVATION), (views, 2)))
            angles[:fixed] = torch.tensor(FIXED_ANGLES)[:fixed]
            assert item.volume is not None
            cameras = Camera.orbit(angles[:, 0], angles[:, 1], (size, size), field_of_view=field_of_view)
            if item.mesh and meshes:
                images = _render_mesh(
                    item.mesh, item.appearance, cameras, _sample_light(generator) if is_coloured else None
                )
            else:
                images = cast(item.volume, cameras)
                images = replace(images, colour=images.pixels("colour").expand(-1, -1, -1, 3 if is_coloured else 1))
            item = replace(
                item, views=images if depth else replace(images, depth=None), voxelised=not (item.mesh and meshes)
            )
            item = replace(item, digests=item.digests._replace(content=int(dataset.digests[index, 1])))
            yield item if volumes else replace(item, volume=None, stencil=None, mesh=None, label="")

    return write_dataset(out, iterate_items(), seed=seed)


def _sample_light(generator: np.random.Generator) -> DirectionalLight:
    ambient, brightness = generator.uniform(*AMBIENT_RANGE), generator.uniform(*BRIGHTNESS_RANGE)
    position = Camera.orbit(generator.uniform(0, 360), generator.uniform(*LIGHT_ELEVATION_RANGE), distance=1).position
    return DirectionalLight(ambient, brightness - ambient, position)


def _render_mesh(mesh: Meshes, appearance: Appearance | None, cameras: Camera, light: DirectionalLight | None) -> Views:
    """Render in colour under `light`, or without one in grey under a headlight."""
    white_mesh = replace(mesh, albedo=torch.ones_like(mesh.vertices[:, :1]))
    sample_count = math.prod(cameras.size) * (SUPERSAMPLING**2 if light else 1)
    batches = torch.arange(len(cameras.pose)).split(max(1, MAX_BATCH_ELEMENTS // (len(mesh.vertices) + sample_count)))
    if light:
        return Views.join([render_textured(mesh, appearance, cameras[batch], light) for batch in batches])
    views = Views.join([rasterise(white_mesh, cameras[batch], blur=0) for batch in batches])
    return replace(views, colour=views.pixels("colour").clamp(0, 1))
