import json
import math
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from PIL import Image

import u3d_pyro as u3d
from u3d_pyro.geometry.frame import transform_points
from u3d_pyro.geometry.grid import get_cell_centres

TINY = {"resolution": 16, "writes": 2, "latents": 3, "state": 16, "width": 8, "batch_size": 4, "steps": 6}
TINY_FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in TINY.items())
SMALL = {"writes": 3, "latents": 2, "state": 16, "width": 16}  # valid for every preset
SMALL_FLAGS = " ".join(f"--{name} {value}" for name, value in SMALL.items())
LAMPS = u3d.Lights(0.2, ((1, -2, 0, 0.5), (-3, 0, 1, 0.3)))
ROOT = Path(__file__).parents[1]


@contextmanager
def hide_gpus():
    """Hide GPUs from this process and its subprocesses, since only CPU runs are bitwise reproducible."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        yield


def make_asymmetric_solid(side=16):
    """Return a boolean volume with no rotational or mirror symmetry."""
    solid = torch.zeros(16, 16, 16, dtype=torch.bool)
    solid[2:13, 4:7, 3:6] = solid[2:5, 4:14, 3:6] = solid[10:13, 4:7, 3:15] = True
    index = torch.arange(side) * 16 // side
    return solid[index][:, index][:, :, index]


def make_irregular_cameras(*shape, size=(18, 26), distance=3.5):
    """Return random cameras with roll, a non-square image, unequal focal lengths and an off-centre principal point."""
    upright = u3d.Camera.orbit(360 * torch.rand(shape), 120 * torch.rand(shape) - 60, size, distance)
    generator = 0.1 * torch.randn(*shape, 3, 3)
    intrinsics = upright.intrinsics * torch.tensor([0.9, 0.8, 1.13, 0.88])
    return u3d.Camera(intrinsics, torch.matrix_exp(generator - generator.mT) @ upright.pose, size)


def make_random_meshes(*shape, level=2):
    """Return random coloured meshes that are asymmetric and non-convex."""
    sphere = u3d.Icosphere(level)
    displacements = sphere.from_details(0.15 * torch.randn(*shape, *sphere.directions.shape))
    vertices = sphere.directions * torch.tensor([0.9, 0.5, 0.7]) + displacements
    return u3d.Meshes(vertices, sphere.faces, torch.rand(vertices.shape))


def make_random_views(object_count, view_count, colours=1):
    cameras = make_irregular_cameras(object_count, view_count)
    views = u3d.Views.join(
        [u3d.cast(make_asymmetric_solid().roll(k, 1), cameras[k])[None] for k in range(object_count)]
    )
    return replace(views, colour=views.colour * torch.tensor([1.0, 0.6, 0.3])[:colours] if colours else None)


def build_tiny_pair(depth=True, colours=1, **settings):
    return u3d.build(u3d.Config(**TINY | settings), u3d.Modalities(depth, colours))


def to_rgba_image(view):
    pixels = torch.cat([view.colour.expand(-1, -1, 3), view.mask[..., None]], -1)
    return Image.fromarray((255 * pixels).round().byte().numpy())


def write_object(directory, views, centre=(0, 0, 0), half_side=1, depth=False):
    directory.mkdir(parents=True)
    frames = []
    for index in range(len(views.mask)):
        view = views[index]
        to_rgba_image(view).save(directory / f"{index}.png")
        camera_to_world = np.linalg.inv(np.vstack([view.cameras.pose.double(), [0, 0, 0, 1]])) @ np.diag([1, -1, -1, 1])
        camera_to_world[:3, 3] = camera_to_world[:3, 3] * half_side + centre
        intrinsics = dict(zip(("fl_x", "fl_y", "cx", "cy"), view.cameras.intrinsics.tolist(), strict=True))
        frames.append({"file_path": f"{index}.png", "transform_matrix": camera_to_world.tolist(), **intrinsics})
        if depth:
            np.save(directory / f"{index}.npy", view.depth * half_side)
            frames[-1]["depth_file_path"] = f"{index}.npy"
    (directory / "transforms.json").write_text(json.dumps({"frames": frames}))
    return directory


def edit_transforms(directory, edit):
    scene = json.loads((directory / "transforms.json").read_text())
    edit(scene)
    (directory / "transforms.json").write_text(json.dumps(scene))


def rewrite_dataset(data, path, transform):
    dataset = u3d.Dataset(data)
    return u3d.write_dataset(path, (transform(dataset.item(index)) for index in range(len(dataset)))).path


def flatten_weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def assert_same_views(actual, expected, atol=1e-5):
    torch.testing.assert_close(actual.cameras.projection, expected.cameras.projection, atol=1e-3, rtol=1e-5)
    for kind in actual.images:
        torch.testing.assert_close(actual.pixels(kind), expected.pixels(kind), atol=atol, rtol=0)


@torch.no_grad()
def assert_bounds_match_pyro_traces(run, batch, particle_count=3):
    """Compare `u3d.bounds` with the ELBO and IWAE bounds computed from stock Pyro traces under the same seed."""
    torch.manual_seed(0)
    with pyro.plate("particles", particle_count, dim=-2):
        guide_trace = pyro.poutine.trace(run.guide).get_trace(batch)
        model_trace = pyro.poutine.trace(pyro.poutine.replay(run.model, guide_trace)).get_trace(batch)
    log_weights = torch.zeros(particle_count, batch.size, dtype=torch.float64)
    for sign, trace in ((1, model_trace), (-1, guide_trace)):
        trace.compute_log_prob()
        for site in trace.nodes.values():
            if site["type"] == "sample":
                log_weights += sign * site["log_prob"]
    expected = {"neg_elbo": -log_weights.mean(0), "neg_iwae": math.log(particle_count) - log_weights.logsumexp(0)}
    torch.manual_seed(0)
    actual = u3d.bounds(run, batch, particle_count)
    for name in expected:
        torch.testing.assert_close(actual[name].double(), expected[name], rtol=1e-5, atol=1e-2)


def import_to_sibling(path, **options):
    return u3d.import_data(path, path.parent / "out.h5", **options)


def assert_import_refused(path, message, **options):
    with pytest.raises(u3d.InputError, match=message) as error:
        import_to_sibling(path, **options)
    assert path.name in str(error.value)
    assert not [file for file in path.parent.iterdir() if file.name.startswith(("out", ".partial"))]


def render_orbit_views(count=8, size=(48, 64)):
    cameras = u3d.Camera.orbit(torch.arange(count) * 360.0 / count + 10, torch.linspace(-10, 45, count), size, 4, 60)
    return u3d.cast(make_asymmetric_solid(), cameras)


def get_occupied_points():
    return get_cell_centres(16).T[make_asymmetric_solid().flatten()].double().numpy()


def compute_mask_hit_fraction(item, points):
    """Return the fraction of the projections of `points`, in user coordinates, that are on the mask when in view."""
    local = torch.from_numpy(transform_points(np.linalg.inv(item.to_user), np.asarray(points))).float()
    (u, v), (height, width) = item.views.cameras.project(local.T)[0].floor().long().unbind(1), item.views.cameras.size
    visible = (u >= 0) & (u < width) & (v >= 0) & (v < height)
    view = torch.arange(len(u))[:, None].expand_as(u)
    return (item.views.mask[view[visible], v[visible], u[visible]] > 0).float().mean().item()
