"""A turntable animation of shapes, and a self-contained interactive HTML viewer."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from u3d_pyro.structures import Meshes, Views, to_uint8
from u3d_pyro.visualization.templates import encode_data_url, render_template
from u3d_pyro.visualization.tiles import (
    LARGE_TILE_SIZE,
    TILE_SIZE,
    colour_by_uncertainty,
    fit_orbit_cameras,
    get_rgb_albedo,
    render_colour_scale,
    render_smooth_images,
    render_view_tiles,
)

FRAME_COUNT = 24
MAX_TURNTABLE_SAMPLES, MAX_VIEWER_SAMPLES, MAX_VIEWER_INPUTS = 4, 16, 4
POSITION_STEP = 2**-13  # The viewer stores vertex positions as int16 multiples of this.


class Scene(NamedTuple):
    """The meshes and statistics to display. A mesh is None if its shape is empty."""

    title: str
    best: Meshes | None
    samples: Sequence[Meshes | None]
    disagreement: Float[Tensor, "x y z"]
    physics: dict[str, Any]
    views: Views | None = None  # the input

    def get_captioned_meshes(self) -> dict[str, Meshes]:
        """Return the non-empty meshes by caption."""
        meshes = {f"Sample {index}": mesh for index, mesh in enumerate(self.samples[:MAX_VIEWER_SAMPLES]) if mesh}
        if best := self.best:
            return {"Shape": best, "Uncertainty": colour_by_uncertainty(best, self.disagreement)} | meshes
        return meshes

    def render_input_tiles(self, count: int) -> list[Image.Image]:
        return render_view_tiles(self.views[:count], LARGE_TILE_SIZE) if self.views else []


def render_turntable(scene: Scene) -> list[Image.Image]:
    """Return frames of the input, the best shape and its uncertainty or, without a best shape, of the first samples."""
    meshes = list(scene.get_captioned_meshes().values())[: 2 if scene.best else MAX_TURNTABLE_SAMPLES]
    if not meshes:
        return []
    cameras = fit_orbit_cameras(meshes, None, [360 * frame / FRAME_COUNT for frame in range(FRAME_COUNT)])
    cameras, first, legends = cameras.resized((LARGE_TILE_SIZE,) * 2), meshes[0], []
    if scene.best:  # Both meshes have one geometry, which is rasterised once.
        columns = list(render_smooth_images(first, list(map(get_rgb_albedo, meshes)), cameras))
        legends.append(render_colour_scale(LARGE_TILE_SIZE).crop((0, 0, TILE_SIZE, LARGE_TILE_SIZE)))
    else:
        columns = [render_smooth_images(mesh, [get_rgb_albedo(mesh)], cameras)[0] for mesh in meshes]
    before, after = (
        [np.repeat([tile], FRAME_COUNT, 0) for tile in map(np.asarray, tiles)]
        for tiles in (scene.render_input_tiles(1), legends)
    )
    # All frames share one palette, because separate palettes would flicker.
    strip = Image.fromarray(np.concatenate(np.concatenate([*before, *columns, *after], 2)))
    strip = strip.quantize(method=Image.Quantize.FASTOCTREE)
    tops = range(0, strip.height, LARGE_TILE_SIZE)
    return [strip.crop((0, top, strip.width, top + LARGE_TILE_SIZE)) for top in tops]


def render_viewer_html(scene: Scene) -> str:
    meshes = scene.get_captioned_meshes()
    return render_template(
        "view.html",
        title=scene.title,
        meshes=[{"name": name, **_encode_mesh(mesh)} for name, mesh in meshes.items()],
        radius=max((mesh.vertices.norm(dim=1).max().item() for mesh in meshes.values()), default=1),
        inputs=[encode_data_url(tile.save, "png", "png") for tile in scene.render_input_tiles(MAX_VIEWER_INPUTS)],
        scale=encode_data_url(render_colour_scale().save, "png", "png"),
        physics=scene.physics,
        step=POSITION_STEP,
    )


def _encode_mesh(mesh: Meshes) -> dict[str, str]:
    """Return the vertex and index buffers, deflated and base64-encoded."""
    positions = (mesh.vertices / POSITION_STEP).round().clamp(-32767, 32767).numpy().astype("<i2")
    arrays = {
        "positions": positions,
        "colours": to_uint8(get_rgb_albedo(mesh)).numpy(),
        "normals": (127 * mesh.vertex_normals).round().numpy().astype("i1"),
        "faces": mesh.faces.numpy().astype("<u4"),
    }
    return {name: base64.b64encode(zlib.compress(array.tobytes(), 1)).decode() for name, array in arrays.items()}
