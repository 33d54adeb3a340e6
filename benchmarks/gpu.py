"""Check and time the Triton kernels and a training step on a CUDA device. It generates its own data.

Each operator runs forward and backward, beside its reference. The marcher's peers are as in `ray_marcher.py`, with
Lightplane too if it is installed. Lightplane always decodes its samples with an MLP, here the smallest that it allows.
"""

import functools
import importlib.util
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rasteriser import create_scene
from ray_marcher import CASES, FAR, NEAR, render_grid_sample, render_march
from timing import measure_milliseconds
from torch import Tensor

import u3d_pyro as u3d
from u3d_pyro.data.samplers.factory import create_sampler
from u3d_pyro.ops import carve, lift, march, rasterise, trilinear
from u3d_pyro.training.loop import create_loader
from u3d_pyro.training.module import TrainingModule

LIGHTPLANE_CHANNELS = 16
STEP_COUNT = 30
GPU_SETTINGS: list[dict[str, Any]] = [
    {"batch_size": 8},
    {"batch_size": 256},
    {"batch_size": 256, "precision": "bfloat16"},
    {"batch_size": 8, "cuda_graphs": True},
    {"batch_size": 256, "precision": "bfloat16", "cuda_graphs": True},
    {"batch_size": 32, "precision": "bfloat16", "cuda_graphs": True, "resolution": 64, "width": 64},
]


def measure_on_gpu(function: Callable[[], Tensor], source: Tensor) -> tuple[float, float, list[Tensor]]:
    """Return the milliseconds and peak megabytes of both passes, with the output and any gradient of `source`."""

    def run_passes() -> list[Tensor]:
        output = function()
        gradients = torch.autograd.grad(output.square().sum(), source) if output.requires_grad else ()
        torch.cuda.synchronize()
        return [output.detach(), *gradients]

    milliseconds = measure_milliseconds(run_passes, 20)
    torch.cuda.reset_peak_memory_stats()
    allocated, results = torch.cuda.memory_allocated(), run_passes()
    return milliseconds, (torch.cuda.max_memory_allocated() - allocated) / 1e6, results


def sample_cameras(objects: int, views: int, size: int) -> u3d.Camera:
    cameras = u3d.Camera.orbit(360 * torch.rand(objects, views), 70 * torch.rand(objects, views) - 20, (size, size))
    return cameras.map(Tensor.cuda)


def compare_operators() -> None:
    cameras, (meshes, _) = sample_cameras(32, 5, 64), create_scene(32, 3, 64)
    rays = torch.cat([cameras.unprojection, cameras.position[..., None]], -1)
    canvas, images = torch.rand(32, 32, 32, 32, 4).cuda(), torch.rand(32, 5, 16, 64, 64).cuda()
    points = (meshes.vertices.detach() * torch.tensor([20, 20, 1]) + torch.tensor([32, 32, 4])).cuda()
    march_arguments = rays, images[:, :, 0].clone(), march.MEAN, 1.0
    cases = {
        "march": (
            canvas,
            functools.partial(march.march_rays, draw_count=1),
            march.reference.march_rays,
            march_arguments,
        ),
        "trilinear": (
            canvas,
            trilinear.march_rays,
            lambda grid, *arguments: trilinear.reference.march_rays(trilinear.to_padded_logits(grid), grid, *arguments),
            (rays[:, :1], images[:, :1, 0].clone(), march.MEAN, 1.0),
        ),
        "lift": (images, lift.lift_features, lift.reference.lift_features, (cameras.projection, 16, 16)),
        "carve": (
            images[:, :, 0].clone(),
            carve.carve_cells,
            carve.reference.carve_cells,
            (None, cameras.projection, 32),
        ),
        "rasterise": (
            points,
            lambda *arguments: rasterise.rasterise_faces(*arguments)[0],
            lambda *arguments: rasterise.reference.rasterise_faces(*arguments)[0],
            (meshes.faces.cuda(), 64, 64, 0.5, False),
        ),
    }
    for name, (source, kernel, reference, arguments) in cases.items():
        source.requires_grad_(name != "carve")
        (kernel_ms, kernel_mb, actual), (reference_ms, reference_mb, expected) = (
            measure_on_gpu(functools.partial(function, source, *arguments), source) for function in (kernel, reference)
        )
        error = max(((a - b).abs().mean() / b.abs().mean()).item() for a, b in zip(actual, expected, strict=True))
        print(
            f"{name:10}{kernel_ms:6.2f} ms, {kernel_mb:.0f} MB; reference {reference_ms:.2f} ms, {reference_mb:.0f} MB"
        )
        assert error < 1e-3, f"{name} has a mean relative error of {error:.2g}"


def create_lightplane_renderer(grid: Tensor, cameras: u3d.Camera) -> Callable[[], Tensor]:
    from lightplane import LightplaneRenderer, Rays

    layer_counts = {f"mlp_n_layers_{name}": 1 for name in ("opacity", "trunk", "color")}
    options = {"enable_direction_dependent_colors": False, "ray_embedding_num_harmonics": None} | layer_counts
    renderer = LightplaneRenderer(grid.shape[1] * 3 // 2, 3, LIGHTPLANE_CHANNELS, LIGHTPLANE_CHANNELS, **options).cuda()
    directions = cameras.directions().flatten(-2).mT
    origins, ones = cameras.position[:, :, None].expand_as(directions), torch.ones(directions[..., 0].numel()).cuda()
    indices = torch.arange(len(grid), device="cuda").repeat_interleave(len(ones) // len(grid))
    rays = Rays(directions.reshape(-1, 3), origins.reshape(-1, 3), indices, NEAR * ones, FAR * ones)
    return lambda: renderer(rays, [grid])[1]


def compare_marchers() -> None:
    for objects, side, views, size in [*CASES, (32, 64, 4, 128)]:
        cameras, volumes = (
            sample_cameras(objects, views, size),
            torch.rand(objects, *[side] * 3).cuda().requires_grad_(),
        )
        march_ms, march_mb, _ = measure_on_gpu(functools.partial(render_march, volumes, cameras), volumes)
        print(f"{objects} volumes of {side}³, {views} views of {size} px: {march_ms:.2f} ms, {march_mb:.1f} MB")
        peers = {"grid_sample": (functools.partial(render_grid_sample, volumes, cameras), volumes)}
        if importlib.util.find_spec("lightplane"):
            grid = torch.rand(*volumes.shape, LIGHTPLANE_CHANNELS, device="cuda", requires_grad=True)
            peers["Lightplane"] = create_lightplane_renderer(grid, cameras), grid
        for name, peer in peers.items():
            peer_ms, peer_mb, _ = measure_on_gpu(*peer)
            print(f"  {name:12}{peer_ms / march_ms:5.1f} times as long, in {peer_mb / march_mb:.1f} times the memory")


def measure_objects_per_second(data: Path, device: str, **settings: Any) -> float:
    """The rate of training steps with the guide, including the reading of batches. All have one context view."""
    shapes = {"context_views": (0, 1), "observed_views": (5, 5), "occlusion": 0}
    run = u3d.create_run(data, u3d.Config(**shapes, **settings, guide_delay=0, steps=10_000))
    run.networks.to(device)
    module, sampler = TrainingModule(run), create_sampler(u3d.Dataset(data), "train", run.config, run.domain)
    batches = iter(create_loader(sampler, run))

    def train() -> None:
        for batch in itertools.islice(batches, STEP_COUNT):
            output = module.train_step(batch)
        assert output.is_finite

    return 1000 * STEP_COUNT * run.config.batch_size / measure_milliseconds(train, 1)


def compare_training() -> None:
    with tempfile.TemporaryDirectory() as directory:
        solids = u3d.make_primitives(Path(directory, "solids.h5"), objects=2000, resolution=32)
        data = u3d.render_dataset(solids.path, Path(directory, "views.h5"), depth=False).path
        torch.set_num_threads(2)
        cpu_rate = measure_objects_per_second(data, "cpu", surface="smooth")
        print(f"Training on two CPU cores: {cpu_rate:.0f} objects a second")
        for settings in GPU_SETTINGS:
            rate = measure_objects_per_second(data, "cuda", surface="smooth", **settings)
            print(f"  on the GPU, with {settings}: {rate:.0f}, or {rate / cpu_rate:.1f} times as many", flush=True)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    compare_operators()
    compare_marchers()
    compare_training()
