"""A headless OpenGL renderer. It renders a batch of images in one draw call, as the tiles of an atlas."""

import functools
import os
import sys
import threading
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from u3d_pyro.ops.rasterise.reference import NEAR_PLANE
from u3d_pyro.renderers.lights import HEADLAMP, Lights
from u3d_pyro.structures import Camera, Meshes, Views
from u3d_pyro.utils import InputError, require, to_numpy

ATLAS_HEIGHT = 8192  # Pixels. Tiles form one column, so the atlas's memory layout is a batch of images.
GL_CLIP_DISTANCE0 = 0x3000  # The enum value of the first user clip plane.
_CONTEXT_LOCK = threading.Lock()

VERTEX_SHADER = f"""
#version 330
uniform int vertices, tiles;
uniform sampler2D intrinsics;  // fx, fy, cx and cy of each tile, as fractions of its size
in vec3 position, albedo;
out vec3 point, base_colour;

void main() {{
    int tile = gl_VertexID / vertices;
    vec4 tile_intrinsics = texelFetch(intrinsics, ivec2(tile, 0), 0);
    float depth = position.z;
    vec2 uv = tile_intrinsics.xy * position.xy + tile_intrinsics.zw * depth;
    float y = 2 * (uv.y + tile * depth) / tiles - depth;
    gl_Position = vec4(2 * uv.x - depth, y, depth - 2 * {NEAR_PLANE}, depth);
    gl_ClipDistance[0] = uv.y;  // These two planes clip a mesh to its own tile.
    gl_ClipDistance[1] = depth - uv.y;
    point = position;
    base_colour = albedo;
}}
"""
FRAGMENT_SHADER = """
#version 330
uniform float ambient;
uniform vec4 lamps[%d];
in vec3 point, base_colour;
out vec4 colour_and_depth;

void main() {
    vec3 normal = normalize(cross(dFdy(point), dFdx(point)));
    float light = ambient;
    for (int k = 0; k < lamps.length(); k++)
        light += lamps[k].w * max(dot(normal, normalize(lamps[k].xyz - point)), 0);
    colour_and_depth = vec4(light * base_colour, point.z);
}
"""


@torch.no_grad()
def render_opengl(meshes: Meshes, cameras: Camera, lights: Lights = HEADLAMP, *, closed: bool = False) -> Views:
    """Render meshes with OpenGL, without gradients.

    Args:
        meshes: Meshes of shape `[*batch]`.
        cameras: Cameras that broadcast to `[*batch, views]`.
        lights: The lighting, in each camera's frame.
        closed: Whether to cull back faces. This is faster, and does not change the images of closed meshes.

    Returns:
        Hard masks, depth and, if `meshes` has albedo, shaded colour.

    Raises:
        InputError: If moderngl or an OpenGL driver is missing, or the process was forked after its first use.
    """
    meshes, cameras = meshes.to_camera_frames(cameras)
    height, width = cameras.size
    require(max(height, width) <= ATLAS_HEIGHT, f"OpenGL renders at most {ATLAS_HEIGHT} pixels per side")
    vertices = meshes.vertices.float().cpu()
    albedo = vertices if meshes.albedo is None else meshes.albedo.to(vertices).expand_as(vertices)
    intrinsics = cameras.intrinsics.reshape(-1, 4).float().cpu() / torch.tensor([width, height] * 2)
    pixels, faces = vertices.new_empty(len(vertices), height, width, 4), meshes.faces.cpu()
    tiles = ATLAS_HEIGHT // height
    for start in range(0, len(vertices), tiles):
        chunk = slice(start, start + tiles)
        _render_atlas(vertices[chunk], albedo[chunk], intrinsics[chunk], pixels[chunk], faces, lights, closed)
    pixels = pixels.to(meshes.vertices).unflatten(0, cameras.shape)
    colour = None if meshes.albedo is None else pixels[..., : meshes.albedo.shape[-1]]
    return Views(cameras, pixels[..., 3].sign(), pixels[..., 3], colour)


def _render_atlas(
    vertices: Float[Tensor, "tiles vertices 3"],
    albedo: Float[Tensor, "tiles vertices 3"],
    intrinsics: Float[Tensor, "tiles 4"],
    pixels: Float[Tensor, "tiles height width 4"],
    faces: Int[Tensor, "faces 3"],
    lights: Lights,
    closed: bool,
) -> None:
    (tiles, vertex_count, _), (height, width) = vertices.shape, pixels.shape[1:3]
    indices = faces.int() + vertex_count * torch.arange(tiles, dtype=torch.int32)[:, None, None]
    with _CONTEXT_LOCK, _get_context() as gl, ExitStack() as stack:
        require(gl.extra == os.getpid(), "an OpenGL context is invalid after a fork; use the spawn start method")

        def release_later(resource: Any) -> Any:
            stack.callback(resource.release)
            return resource

        lamps = lights.lamps or ((0, 0, 0, 0),)
        program = _get_program(len(lamps))
        program["vertices"], program["tiles"], program["ambient"] = vertex_count, tiles, lights.ambient
        program["lamps"].write(to_numpy(torch.tensor(lamps).float()))
        release_later(gl.texture((tiles, 1), 4, to_numpy(intrinsics), dtype="f4")).use()
        inputs = {"position": vertices, "albedo": albedo}
        attributes = [(release_later(gl.buffer(to_numpy(values))), "3f", name) for name, values in inputs.items()]
        (gl.enable if closed else gl.disable)(gl.CULL_FACE)
        atlas, viewport = _get_atlas(width), (0, 0, width, tiles * height)
        atlas.use()
        atlas.viewport = viewport
        atlas.clear(viewport=viewport)
        index_buffer = release_later(gl.buffer(to_numpy(indices)))
        release_later(gl.vertex_array(program, attributes, index_buffer)).render()
        atlas.read_into(pixels.numpy(), viewport, components=4, dtype="f4")


@functools.cache
def _get_context() -> Any:
    try:
        import moderngl
    except ImportError:
        raise InputError(
            "OpenGL needs moderngl: install u3d-pyro with its extra, as `pip install '.[opengl]'`"
        ) from None
    try:
        backend: dict[str, Any] = {"backend": "egl"} if sys.platform == "linux" else {}
        gl = moderngl.create_context(330, standalone=True, **backend)
    except Exception as error:  # moderngl raises no narrower type.
        raise InputError(
            f"no OpenGL driver is available ({error}); on Debian or Ubuntu, "
            "`apt install libegl1 libgl1 libgl1-mesa-dri` installs one that needs no GPU or display"
        ) from error
    gl.enable(gl.DEPTH_TEST)
    gl.enable_direct(GL_CLIP_DISTANCE0)
    gl.enable_direct(GL_CLIP_DISTANCE0 + 1)
    gl.front_face = "cw"  # Image rows run downwards, and OpenGL's run upwards.
    gl.gc_mode, gl.extra = "auto", os.getpid()
    return gl


@functools.cache
def _get_program(lamp_count: int) -> Any:
    return _get_context().program(VERTEX_SHADER, FRAGMENT_SHADER % lamp_count)


@functools.lru_cache(4)
def _get_atlas(width: int) -> Any:
    gl, size = _get_context(), (width, ATLAS_HEIGHT)
    return gl.framebuffer(gl.renderbuffer(size, dtype="f4"), gl.depth_renderbuffer(size))
