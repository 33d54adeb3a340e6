"""Time the forward and backward passes for masks: the ray marcher, `grid_sample` and, if installed, PyTorch3D.

The baselines take 48 samples per ray, 1.15 cells apart. The marcher visits every cell that a ray
crosses, and its smooth form samples every half cell, so their steps are never longer.
The volumes are uniform noise, so that no ray terminates early.
"""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from timing import measure_milliseconds
from torch import Tensor

import u3d_pyro as u3d

Volumes = Float[Tensor, "objects x y z"]
Masks = Float[Tensor, "objects views height width"]
NEAR, FAR = 4 - 3**0.5, 4 + 3**0.5
CASES = [(32, 32, 3, 32), (1, 32, 3, 64), (4, 64, 3, 128)]  # objects, resolution, views, pixels


def render_march(volumes: Volumes, cameras: u3d.Camera) -> Masks:
    return u3d.march(volumes[..., None], cameras).hit


def render_smooth(volumes: Volumes, cameras: u3d.Camera) -> Masks:
    return u3d.march(volumes[..., None], cameras, smooth=True).hit


def render_grid_sample(volumes: Volumes, cameras: u3d.Camera) -> Masks:
    depths = torch.linspace(NEAR, FAR, volumes.shape[1] * 3 // 2, device=volumes.device)[:, None]
    points = cameras.position[:, :, None, None] + depths * cameras.directions().flatten(-2).mT[..., None, :]
    sampled = F.grid_sample(volumes.permute(0, 3, 2, 1)[:, None], points, align_corners=False)
    return 1 - (1 - sampled[:, 0]).prod(-1).unflatten(-1, cameras.size)


def render_pytorch3d(volumes: Volumes, cameras: u3d.Camera) -> Masks:
    from pytorch3d import renderer, structures, utils

    (objects, views), side, flat = cameras.shape, volumes.shape[1], cameras.map(lambda x: x.flatten(0, 1))
    matrix = flat.projection[..., :3] @ flat.pose[..., :3].mT
    sizes = torch.tensor(cameras.size).expand(objects * views, 2)
    converted = utils.cameras_from_opencv_projection(flat.pose[..., :3], flat.pose[..., 3], matrix, sizes)
    rays = renderer.NDCMultinomialRaysampler(
        image_width=cameras.size[1],
        image_height=cameras.size[0],
        n_pts_per_ray=side * 3 // 2,
        min_depth=NEAR,
        max_depth=FAR,
    )
    densities = volumes.permute(0, 3, 2, 1).repeat_interleave(views, 0)[:, None]
    scene = structures.Volumes(densities, voxel_size=2 / side)
    masks, _ = renderer.VolumeRenderer(rays, renderer.AbsorptionOnlyRaymarcher())(cameras=converted, volumes=scene)
    return masks.view(objects, views, *cameras.size)


def run_forward_backward(render: Callable[[Volumes, u3d.Camera], Masks], volumes: Volumes, cameras: u3d.Camera) -> None:
    torch.autograd.grad(render(volumes, cameras).sum(), volumes)


def main() -> None:
    torch.manual_seed(0)
    baselines = [render_grid_sample] + [render_pytorch3d] * bool(importlib.util.find_spec("pytorch3d"))
    for objects, side, views, size in CASES:
        cameras = u3d.Camera.orbit(360 * torch.rand(objects, views), 70 * torch.rand(objects, views) - 20, (size, size))
        noise = torch.rand(objects, side, side, side, requires_grad=True)
        box = torch.zeros_like(noise)
        box[:, side // 8 : -side // 8, side // 4 :, : side // 2] = 1
        march_ms, smooth_ms = (
            measure_milliseconds(partial(run_forward_backward, render, noise, cameras), 30)
            for render in (render_march, render_smooth)
        )
        print(f"{objects} volumes of {side}³, {views} views of {size} px: {march_ms:.1f} ms; smooth {smooth_ms:.1f} ms")
        for baseline in baselines:
            baseline_ms = measure_milliseconds(partial(run_forward_backward, baseline, noise, cameras), 7)
            agreement = ((baseline(box, cameras) > 0.5) == (render_march(box, cameras) > 0.5)).float().mean()
            name = baseline.__name__.removeprefix("render_")
            ratios = f"{baseline_ms / march_ms:.1f} and {baseline_ms / smooth_ms:.1f}"
            print(f"  {name:12}{baseline_ms:6.0f} ms, {ratios} times as long; masks agree on {agreement:.1%}")


if __name__ == "__main__":
    main()
