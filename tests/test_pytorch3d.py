"""Comparisons with PyTorch3D where it is installed, and with its recorded outputs everywhere.

Run this file as a script, with PyTorch3D installed, to record them again.
"""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import LAMPS, ROOT, SMALL_FLAGS, make_asymmetric_solid, make_irregular_cameras, make_random_meshes

import u3d_pyro as u3d
from u3d_pyro.ops.rasterise.reference import LOGIT_CUTOFF
from u3d_pyro.renderers.pytorch3d import get_camera_parameters

RECORDING = ROOT / "tests/stored/pytorch3d.npz"
SIZE, BLUR = (18, 26), 0.8


def record_outputs():
    """Render from OpenCV camera parameters using only PyTorch3D's functions, and save the inputs and outputs."""
    from pytorch3d import renderer, structures, utils

    torch.manual_seed(0)
    meshes, cameras = make_random_meshes(2, level=1), make_irregular_cameras(2, size=SIZE)
    rotation, translation, blur_radius = cameras.pose[..., :3], cameras.pose[..., 3], (2 * BLUR / min(SIZE)) ** 2
    matrix = cameras.projection[..., :3] @ rotation.mT
    external = utils.cameras_from_opencv_projection(rotation, translation, matrix, torch.tensor([SIZE] * 2))
    scene = structures.Meshes(meshes.vertices, meshes.faces.expand(2, -1, -1))
    depth = renderer.MeshRasterizer(external, renderer.RasterizationSettings(SIZE))(scene).zbuf[..., 0]
    rasteriser = renderer.MeshRasterizer(external, renderer.RasterizationSettings(SIZE, blur_radius, 80))
    soft = renderer.MeshRenderer(
        rasteriser, renderer.SoftSilhouetteShader(renderer.BlendParams(blur_radius / LOGIT_CUTOFF))
    )(scene)
    arrays = {"vertices": meshes.vertices, "faces": meshes.faces, "intrinsics": cameras.intrinsics}
    arrays |= {"R": external.R, "T": external.T, "focal": external.focal_length, "centre": external.principal_point}
    np.savez_compressed(RECORDING, **arrays, pose=cameras.pose, depth=depth, soft=soft[..., 3])


def test_rasteriser_matches_recorded_pytorch3d_outputs():
    recorded = {name: torch.from_numpy(array) for name, array in np.load(RECORDING).items()}
    meshes = u3d.Meshes(recorded["vertices"], recorded["faces"])
    cameras = u3d.Camera(recorded["intrinsics"], recorded["pose"], SIZE)[:, None]
    depth = u3d.rasterise(meshes, cameras, blur=0).depth[:, 0]
    torch.testing.assert_close(depth, recorded["depth"].relu(), atol=1e-3, rtol=0)
    soft = u3d.soft_masks(meshes, cameras, blur=BLUR, edges="sigmoid")[:, 0]
    torch.testing.assert_close(soft, recorded["soft"], atol=1e-3, rtol=0)
    expected = [recorded[name] for name in ("focal", "centre", "R", "T")]
    torch.testing.assert_close(get_camera_parameters(cameras), expected)


def test_missing_pytorch3d_error_links_to_its_install_page(monkeypatch, run_command, data):
    for name in ("pytorch3d", "pytorch3d.renderer"):
        monkeypatch.setitem(sys.modules, name, None)
    message = run_command(f"train mesh --renderer pytorch3d --data {data} --out run {SMALL_FLAGS}", 1)
    assert "github.com/facebookresearch/pytorch3d/blob/main/INSTALL.md" in message
    with pytest.raises(u3d.InputError, match="INSTALL"):
        u3d.to_pytorch3d(make_random_meshes())


def test_soft_masks_and_their_gradients_match(pytorch3d):
    meshes, cameras, weights = make_random_meshes(2), make_irregular_cameras(2, 2), torch.randn(2, 2, 18, 26)
    meshes.vertices.requires_grad_()
    actual = u3d.soft_masks(meshes, cameras, edges="sigmoid")
    expected = u3d.render_pytorch3d(meshes, cameras, LAMPS).mask
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    gradients = [torch.autograd.grad((mask * weights).sum(), meshes.vertices)[0] for mask in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=0.01 * gradients[0].abs().max().item(), rtol=0)


@pytest.mark.parametrize("size", [(18, 26), (26, 18)])
def test_cameras_convert_both_ways(pytorch3d, size):
    renderer, points, native = pytorch3d.renderer, torch.rand(9, 3) - 0.5, make_irregular_cameras(2, size=size)
    rotation, translation = renderer.look_at_view_transform(3, [10, 50], [20, 200])
    intrinsics = {"focal_length": ((30, 25),), "principal_point": ((11, 8),)}
    for external, camera in [
        (u3d.to_pytorch3d(native), native),
        (renderer.FoVPerspectiveCameras(R=rotation, T=translation, fov=40), None),
        (renderer.PerspectiveCameras(R=rotation, T=translation, in_ndc=False, image_size=(size,), **intrinsics), None),
    ]:
        expected = external.transform_points_screen(points, image_size=size)[..., :2]
        for candidate in filter(None, (camera, u3d.from_pytorch3d(external, size))):
            torch.testing.assert_close(candidate.project(points.T)[0].mT, expected, atol=1e-3, rtol=0)
    sizeless = u3d.from_pytorch3d(
        renderer.PerspectiveCameras(R=rotation, T=translation, in_ndc=False, **intrinsics), size
    )
    torch.testing.assert_close(sizeless.projection, u3d.from_pytorch3d(external).projection)
    assert u3d.from_pytorch3d(u3d.to_pytorch3d(native)).size == size
    with pytest.raises(u3d.InputError, match="not FoVOrthographicCameras"):
        u3d.from_pytorch3d(renderer.FoVOrthographicCameras(), size)


def test_meshes_convert_both_ways(pytorch3d):
    for meshes in (make_random_meshes(2), replace(make_random_meshes(2), albedo=None)):
        external = u3d.to_pytorch3d(meshes)
        torch.testing.assert_close(external.faces_normals_padded(), meshes.normals, atol=1e-3, rtol=0)
        torch.testing.assert_close(vars(u3d.from_pytorch3d(external)), vars(meshes))


def test_a_converted_volume_renders_the_same_mask(pytorch3d):
    renderer, cameras = pytorch3d.renderer, make_irregular_cameras(1, size=(40, 56))
    canvas = torch.stack([make_asymmetric_solid().float(), torch.rand(16, 16, 16)], -1)[None]
    volumes = u3d.to_pytorch3d(canvas)
    rays = renderer.NDCMultinomialRaysampler(
        image_width=56, image_height=40, n_pts_per_ray=200, min_depth=1.5, max_depth=5.5
    )
    volume_renderer = renderer.VolumeRenderer(rays, renderer.AbsorptionOnlyRaymarcher(), sample_mode="nearest")
    expected = volume_renderer(cameras=u3d.to_pytorch3d(cameras), volumes=volumes)[0][..., 0] > 0.5
    actual = u3d.cast(make_asymmetric_solid(), cameras).mask > 0
    assert (actual & expected).sum() > 0.93 * (actual | expected).sum()
    assert torch.equal(u3d.from_pytorch3d(volumes), canvas)
    with pytest.raises(u3d.InputError, match="voxel_size=2/16"):
        u3d.from_pytorch3d(pytorch3d.structures.Volumes(volumes.densities()))


def test_training_runs_with_the_pytorch3d_renderer(pytorch3d, run_command, data):
    output = run_command(f"train mesh --renderer pytorch3d --level 1 --data {data} --out run {SMALL_FLAGS} --steps 3")
    assert "3 steps" in output
    assert "skipped" not in output


if __name__ == "__main__":
    record_outputs()
