import pytest
import torch
from helpers import make_irregular_cameras

import u3d_pyro as u3d
from u3d_pyro.geometry.grid import get_cell_centres

pytestmark = pytest.mark.usefixtures("two_threads")


def compute_images_and_gradients(canvas, cameras, query):
    canvas, cameras = canvas.clone().requires_grad_(), cameras.map(lambda x: x.to(canvas, copy=True).requires_grad_())
    rendering = u3d.march(canvas, cameras, smooth=True)
    images = [rendering.normals, rendering.hit, rendering.depth, rendering.albedo, rendering.depth_density(query, 0.2)]
    loss = sum((image * torch.arange(image.numel()).view_as(image).sin()).sum() for image in images)
    gradients = torch.autograd.grad(loss, [canvas, cameras.intrinsics, cameras.pose])
    return [*images, rendering.depth_quantile(query / 5), *gradients]


@pytest.mark.parametrize(("batch", "side", "channels", "distance"), [((), 5, 1, 0.9), ((3,), 4, 4, 3.5)])
@pytest.mark.usefixtures("each_kernel")
def test_kernel_matches_the_reference_in_values_and_gradients(batch, side, channels, distance):
    canvas = torch.rand(*batch, side, side, side, channels)
    canvas[..., 0] = (12 * torch.randn(canvas.shape[:-1])).clamp(-11, 5).sigmoid()
    canvas[..., 1:3, 1:3, 2:4, 0] = 1 - 2**-16  # Rays saturate here.
    cameras = make_irregular_cameras(*batch, 2, size=(7, 10), distance=distance)
    query = 5 * torch.rand(2, *cameras.size) * (torch.rand(2, *cameras.size) > 0.3)
    kernel, reference = (
        compute_images_and_gradients(canvas.to(t), cameras, query) for t in (torch.float, torch.double)
    )
    assert reference[1].max() == 1 > reference[1].min()
    for actual, expected in zip(kernel, reference, strict=True):
        scale = expected.abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(actual, expected.float(), atol=5e-4 * scale, rtol=2e-3)


def test_reference_gradients_match_finite_differences():
    cameras, query = make_irregular_cameras(2, size=(4, 5)).map(torch.Tensor.double), 3 + torch.rand(2, 4, 5)

    def render(canvas, intrinsics, pose):
        rendering = u3d.march(canvas, u3d.Camera(intrinsics, pose, cameras.size), smooth=True)
        return rendering.normals, rendering.hit, rendering.depth, rendering.albedo, rendering.depth_density(query, 0.3)

    inputs = torch.rand(3, 3, 3, 2, dtype=torch.float64), cameras.intrinsics, cameras.pose
    assert torch.autograd.gradcheck(render, [each.requires_grad_() for each in inputs], fast_mode=True)


def test_a_coarse_grid_renders_a_sphere_within_a_fraction_of_a_cell():
    centre, radius, cameras = torch.tensor([0.2, -0.1, 0.3]), 0.55, make_irregular_cameras(3, size=(60, 80))
    distances = (get_cell_centres(16).T - centre).norm(dim=1).view(16, 16, 16, 1)
    rendering = u3d.march((60 * (radius - distances)).sigmoid(), cameras, smooth=True)
    directions, offsets = cameras.directions(), (cameras.position - centre)[..., None, None]
    quadratic, linear = directions.square().sum(1), (directions * offsets).sum(1)
    discriminant = linear.square() - quadratic * (offsets.square().sum(1) - radius**2)
    depth, is_hit = (-linear - discriminant.sqrt()) / quadratic, rendering.hit > 0.5
    assert (is_hit != (discriminant > 0)).sum() < 0.04 * is_hit.sum()
    interior = discriminant > 0.1
    assert (rendering.depth / rendering.hit - depth)[interior].abs().max() < 0.25 * 2 / 16
    cosines = (rendering.normals * (offsets + depth[:, None] * directions) / radius).sum(1)
    assert cosines[interior].min() > 0.98
    assert not rendering.hit[discriminant < -0.3].any()


@pytest.mark.usefixtures("each_kernel")
def test_nan_occupancy_propagates_to_the_image():
    assert u3d.march(torch.full((2, 2, 2, 1), torch.nan), make_irregular_cameras(1), smooth=True).hit.isnan().any()


def test_a_grid_with_more_cells_than_float32_can_index_matches_the_reference():
    canvas, cameras = torch.zeros(270, 270, 270, 1), u3d.Camera.orbit(torch.tensor([10.0]), 5.0, (8, 8))
    canvas[262:, 100:200, 50:140] = torch.rand(8, 100, 90, 1)
    actual, expected = u3d.march(canvas, cameras, True), u3d.march(canvas.double(), cameras, True)
    assert actual.hit.sum() > 2
    torch.testing.assert_close(actual.depth, expected.depth.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("smooth", [False, True])
def test_rays_with_only_a_hit_gradient_match_the_reference_beside_other_rays(smooth):
    canvas, cameras = 0.9 * torch.rand(2, 6, 6, 6, 2), make_irregular_cameras(2, 3, size=(9, 11))
    weights, is_foreground = torch.randn(2, 3, 9, 11), torch.rand(2, 3, 9, 11) < 0.3
    gradients = []
    for dtype in (torch.float32, torch.float64):
        grid, pose = (each.to(dtype, copy=True).requires_grad_() for each in (canvas, cameras.pose))
        rendering = u3d.march(grid, u3d.Camera(cameras.intrinsics.to(dtype), pose, cameras.size), smooth)
        loss = (weights * (rendering.hit + is_foreground * rendering.albedo[:, :, 0])).sum()
        gradients.append([each.float() for each in torch.autograd.grad(loss, [grid, pose][: 1 + smooth])])
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=2e-3)
