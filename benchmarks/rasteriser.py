"""Measure the mesh renderers' speed and agreement. The comparisons need PyTorch3D.

PyTorch3D uses sigma 1e-4, truncated where the sigmoid is 1e-4, and 50 faces per pixel.
"""

import importlib.util
import itertools
from collections.abc import Callable
from functools import partial

import torch
from timing import measure_milliseconds
from torch import Tensor

import u3d_pyro as u3d
from u3d_pyro.ops.rasterise.reference import LOGIT_CUTOFF
from u3d_pyro.renderers.painted import STUDIO_LIGHTS, compute_painted_albedo

SIGMA = 1e-4
CASES = [(32, 2, 32), (32, 3, 64), (1, 3, 64), (4, 4, 128)]  # meshes, level, pixels
HAS_PYTORCH3D = importlib.util.find_spec("pytorch3d") is not None
RenderFunction = Callable[[u3d.Meshes, u3d.Camera], Tensor]


def create_scene(count: int, level: int, size: int) -> tuple[u3d.Meshes, u3d.Camera]:
    """Randomly deformed spheres of radius about 1, with one camera each."""
    sphere = u3d.Icosphere(level)
    vertices = sphere.directions + sphere.from_details(0.1 * torch.randn(count, *sphere.directions.shape))
    meshes = u3d.Meshes(
        vertices.requires_grad_(), sphere.faces, compute_painted_albedo(sphere.directions).expand_as(vertices)
    )
    return meshes, u3d.Camera.orbit(360 * torch.rand(count, 1), 70 * torch.rand(count, 1) - 20, (size, size))


def render_baseline_masks(meshes: u3d.Meshes, cameras: u3d.Camera) -> Tensor:
    from pytorch3d import renderer

    settings = renderer.RasterizationSettings(cameras.size, LOGIT_CUTOFF * SIGMA, faces_per_pixel=50)
    shader = renderer.SoftSilhouetteShader(renderer.BlendParams(SIGMA))
    render = renderer.MeshRenderer(renderer.MeshRasterizer(u3d.to_pytorch3d(cameras), settings), shader)
    return render(u3d.to_pytorch3d(meshes))[:, None, ..., 3]


def run_forward_backward(render: RenderFunction, meshes: u3d.Meshes, cameras: u3d.Camera) -> None:
    images = render(meshes, cameras)
    torch.autograd.grad(images, meshes.vertices, torch.ones_like(images))


def benchmark_soft_masks(count: int, level: int, size: int) -> None:
    meshes, cameras = create_scene(count, level, size)
    blur = (LOGIT_CUTOFF * SIGMA) ** 0.5 * size / 2
    print(f"{count} meshes of {meshes.vertices.shape[1]} vertices, {size} px, blur {blur:.2f} px")
    if HAS_PYTORCH3D:
        expected = render_baseline_masks(meshes, cameras)
        baseline_ms = measure_milliseconds(
            partial(run_forward_backward, render_baseline_masks, meshes, cameras), 1 if size > 32 else 3, warm_up=False
        )
        print(f"  PyTorch3D {baseline_ms:.0f} ms")
    for edges in ("sigmoid", "area"):
        render = partial(u3d.soft_masks, blur=blur, edges=edges)
        elapsed_ms = measure_milliseconds(partial(run_forward_backward, render, meshes, cameras), 50)
        actual = render(meshes, cameras)
        line = f"  {edges:10}{elapsed_ms:.2f} ms"
        if HAS_PYTORCH3D:
            agreement, error = ((actual > 0.5) == (expected > 0.5)).float().mean(), (actual - expected).abs().mean()
            line += f", {baseline_ms / elapsed_ms:.0f} times as fast"
            line += f"; masks agree on {agreement:.2%}, and differ by {error:.1e}"
        print(line)
    elapsed_ms = measure_milliseconds(
        partial(run_forward_backward, lambda *scene: u3d.rasterise(*scene).colour, meshes, cameras), 20
    )
    print(f"  colour    {elapsed_ms:.2f} ms")


@torch.no_grad()
def compare_hard_renderers() -> None:
    renderers = {"rasterise": partial(u3d.rasterise, blur=0), "OpenGL": u3d.render_opengl}
    renderers |= {"PyTorch3D": partial(u3d.render_pytorch3d, blur=0)} if HAS_PYTORCH3D else {}
    meshes, cameras = create_scene(32, 2, 64)
    views = {name: render(meshes, cameras, STUDIO_LIGHTS) for name, render in renderers.items()}
    for (first_name, first), (second_name, second) in itertools.combinations(views.items(), 2):
        matches = (first.mask == second.mask) & ((first.depth - second.depth).abs() < 0.01)
        matches = (matches & ((first.colour - second.colour).abs().amax(-1) < 2 / 255)).float()
        foreground = matches[first.mask + second.mask > 0]
        print(f"{first_name} and {second_name}: {matches.mean():.3%} of pixels, {foreground.mean():.3%} of foreground")


def benchmark_opengl() -> None:
    for (count, size), closed in itertools.product(((1024, 32), (1024, 64), (1, 32)), (True, False)):
        elapsed_ms = measure_milliseconds(
            partial(u3d.render_opengl, *create_scene(count, 2, size), STUDIO_LIGHTS, closed=closed), 20
        )
        print(f"OpenGL, {count} meshes of 320 faces, {size} px, {closed=}: {1000 * count / elapsed_ms:.0f} per second")


if __name__ == "__main__":
    torch.manual_seed(0)
    benchmark_opengl()
    compare_hard_renderers()
    for case in CASES:
        benchmark_soft_masks(*case)
