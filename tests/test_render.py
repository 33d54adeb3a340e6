import subprocess
import sys

import pytest
import torch
from helpers import make_asymmetric_solid, make_irregular_cameras, make_random_views

import u3d_pyro as u3d
from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.nn.lift import carve, lift, reframe

pytestmark = pytest.mark.usefixtures("two_threads")


def compute_images_and_gradient(canvas, cameras, query):
    canvas = canvas.clone().requires_grad_()
    rendering = u3d.march(canvas, cameras)
    images = [rendering.facets, rendering.hit, rendering.depth, rendering.albedo, rendering.depth_density(query, 0.2)]
    loss = sum((image * torch.arange(image.numel()).view_as(image).sin()).sum() for image in images)
    return [*images, rendering.depth_quantile(query / 5), *torch.autograd.grad(loss, canvas)]


@pytest.mark.parametrize("distance", [3.5, 0.6])
@pytest.mark.parametrize(
    ("batch", "side", "channels"), [((), 7, 1), ((3,), 8, 2), ((2, 1), 5, 4), ((9, 2), 5, 4), ((3, 4, 1), 4, 1)]
)
@pytest.mark.usefixtures("each_kernel")
def test_kernel_matches_the_reference_in_values_and_gradients(batch, side, channels, distance):
    canvas = torch.rand(*batch, side, side, side, channels)
    cameras = make_irregular_cameras(*batch[-1:], 2, distance=distance)
    query = 5 * torch.rand(2, *cameras.size) * (torch.rand(2, *cameras.size) > 0.3)
    kernel, reference = (
        compute_images_and_gradient(canvas.to(dtype), cameras, query) for dtype in (torch.float32, torch.float64)
    )
    assert reference[0].max() > 0.5
    for actual, expected in zip(kernel, reference, strict=True):
        torch.testing.assert_close(actual, expected.float(), atol=2e-4, rtol=1e-4)


def test_reference_gradient_matches_finite_differences():
    cameras, query = make_irregular_cameras(2, size=(4, 5)), 3 + torch.rand(2, 4, 5)

    def render(canvas):
        rendering = u3d.march(canvas, cameras)
        return rendering.facets, rendering.hit, rendering.depth, rendering.albedo, rendering.depth_density(query, 0.3)

    assert torch.autograd.gradcheck(
        render, torch.rand(3, 3, 3, 2, dtype=torch.float64, requires_grad=True), fast_mode=True
    )


@pytest.mark.parametrize("distance", [3.5, 0.9])
@pytest.mark.usefixtures("each_kernel")
def test_marcher_and_exact_cast_agree_on_a_solid(distance):
    cameras = make_irregular_cameras(6, size=(40, 56), distance=distance)
    cameras = cameras[u3d.march(make_asymmetric_solid().float()[..., None], cameras).depth.flatten(1).amax(1) > 0]
    exact = u3d.cast(make_asymmetric_solid(), cameras)
    marched = u3d.march(make_asymmetric_solid().float()[..., None], cameras)
    assert exact.mask.sum() > 500
    assert torch.equal(marched.hit, exact.mask)
    torch.testing.assert_close(marched.depth, exact.depth, atol=1e-4, rtol=0)
    grey = 0.25 * marched.hit + 0.75 * (marched.facets * cameras.unit_directions().abs()).sum(1)
    torch.testing.assert_close(grey, exact.colour[..., 0], atol=1e-4, rtol=0)


def test_marching_is_the_mean_over_thresholds_of_solid_renderings():
    canvas, cameras = torch.randint(0, 6, (4, 4, 4, 1)) / 5, make_irregular_cameras(2)
    solids = [u3d.cast(canvas[..., 0] > level / 5 + 0.1, cameras) for level in range(5)]
    marched = u3d.march(canvas, cameras)
    torch.testing.assert_close(marched.hit, sum(views.mask for views in solids) / 5)
    torch.testing.assert_close(marched.depth, sum(views.depth for views in solids) / 5, atol=1e-4, rtol=0)


@pytest.mark.parametrize("renderer", ["kernel", "reference", "cast"])
def test_one_voxel_projects_to_the_pixel_given_by_k_r_t(renderer):
    solid = torch.zeros(16, 16, 16, dtype=torch.bool)
    solid[11, 4, 9] = True
    cameras = make_irregular_cameras(4, size=(100, 140))
    if renderer == "cast":
        masks = u3d.cast(solid, cameras).mask
    else:
        masks = u3d.march(solid[..., None].to(torch.float32 if renderer == "kernel" else torch.float64), cameras).hit
    for mask, (fx, fy, cx, cy), pose in zip(masks, cameras.intrinsics, cameras.pose, strict=True):
        x, y, z = pose @ torch.tensor([11.5 / 8 - 1, 4.5 / 8 - 1, 9.5 / 8 - 1, 1])
        row, column = mask.nonzero().float().mean(0) + 0.5
        assert abs(column - (fx * x / z + cx)) < 0.5
        assert abs(row - (fy * y / z + cy)) < 0.5


@pytest.mark.usefixtures("each_kernel")
def test_rays_along_an_axis_and_cameras_that_look_away():
    axis_aligned = u3d.Camera.orbit(torch.tensor([0.0, 90]), torch.tensor([0.0, 90]), (5, 5))
    assert u3d.march(torch.ones(3, 3, 3, 1), axis_aligned).depth[:, 2, 2].tolist() == pytest.approx([3, 3])
    away = u3d.Camera(axis_aligned.intrinsics, torch.tensor([[1.0], [-1], [-1]]) * axis_aligned.pose, (5, 5))
    assert not u3d.march(torch.ones(3, 3, 3, 1), away).hit.any()
    assert not u3d.cast(torch.ones(3, 3, 3, dtype=torch.bool), away).mask.any()


@pytest.mark.usefixtures("each_kernel")
def test_nan_occupancy_propagates_to_the_image():
    assert u3d.march(torch.full((4, 4, 4, 1), torch.nan), make_irregular_cameras(1)).hit.isnan().any()


def test_orbit_has_z_up_and_azimuth_from_x_towards_y():
    camera = u3d.Camera.orbit(90, 0)
    torch.testing.assert_close(camera.position, torch.tensor([0.0, 4, 0]))
    (u, v), _ = camera.project(torch.tensor([[0.5], [0.0], [0.5]]))
    assert u < 32
    assert v < 32


def test_strided_views_match_renderings_from_their_cameras():
    views = make_random_views(1, 3).strided(3, 2, 1)[0]
    torch.testing.assert_close(u3d.cast(make_asymmetric_solid(), views.cameras).depth, views.depth)


@pytest.mark.parametrize("distance", [3.5, 0.7])
@pytest.mark.usefixtures("each_kernel")
def test_lifting_kernel_matches_grid_sample(distance):
    features, cameras = torch.randn(3, 2, 5, 9, 13), make_irregular_cameras(3, 2, distance=distance)
    features[0] *= torch.rand(2, 5, 9, 13) < 0.05  # The CPU kernel skips pixels that are zero.
    grad_output, results = torch.randn(3, 6, 6, 6, 5), []
    for dtype in (torch.float32, torch.float64):
        source = features.to(dtype).requires_grad_()
        lifted = lift(source, cameras.map(lambda x, dtype=dtype: x.to(dtype)), 6)
        results.append((lifted.float(), torch.autograd.grad(lifted, source, grad_output.to(dtype))[0].float()))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("depth", [False, True])
@pytest.mark.usefixtures("each_kernel")
def test_carving_kernel_matches_the_reference(depth):
    views = make_random_views(2, 3)
    torch.testing.assert_close(
        carve(views, 16, depth), carve(views.map(torch.Tensor.double), 16, depth).float(), atol=1e-4, rtol=0
    )


def test_carving_removes_only_empty_cells_and_marks_only_solid_cells_as_surface():
    views = u3d.cast(make_asymmetric_solid(), make_irregular_cameras(12, size=(128, 128)))[None]
    empty, surface = (carve(views, 16, True)[0] > 0.5).unbind(-1)
    assert not (empty & make_asymmetric_solid()).any()
    assert empty[~make_asymmetric_solid()].float().mean() > 0.95
    assert make_asymmetric_solid()[surface].float().mean() > 0.99


def test_reframed_images_match_renderings_from_the_new_cameras():
    views = u3d.cast(make_asymmetric_solid(), make_irregular_cameras(3, size=(150, 170)))[None]
    masks, cameras = reframe(views.mask[:, :, None], views.cameras, 32)
    assert (masks[0, :, 0] - u3d.cast(make_asymmetric_solid(), cameras[0]).mask).abs().mean() < 0.01


def test_extracted_mesh_is_watertight_and_has_the_volume_and_bounds_of_the_voxels():
    mesh = u3d.to_mesh(make_asymmetric_solid().float())
    centres = get_cell_centres(16)[:, make_asymmetric_solid().flatten()]
    assert mesh.is_watertight
    assert mesh.volume == pytest.approx(centres.shape[1] / 8**3, rel=0.12)
    assert mesh.bounds[0] == pytest.approx(centres.amin(1).numpy() - 1 / 16, abs=1e-3)
    assert mesh.bounds[1] == pytest.approx(centres.amax(1).numpy() + 1 / 16, abs=1e-3)
    assert u3d.to_mesh(torch.zeros(4, 4, 4)).is_empty
    with pytest.raises(u3d.InputError, match="NaN"):
        u3d.to_mesh(torch.full([4, 4, 4], torch.nan))


def test_importing_and_rendering_change_no_global_setting():
    program = """
import pyro, torch, numba
torch.set_num_threads(1)
def get_settings():
    return (pyro.settings.get(), torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist())
before = get_settings()
from u3d_pyro import *
build(Config(), Modalities())
march(torch.ones(2, 2, 2, 1), Camera.orbit(torch.zeros(1), 0))
assert get_settings() == before and numba.get_num_threads() == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_lifting_needs_no_leading_dimension():
    features, cameras = torch.randn(2, 3, 4, 9, 13), make_irregular_cameras(2, 3)
    assert torch.equal(u3d.lift(features[1], cameras[1], 6), u3d.lift(features, cameras, 6)[1])
