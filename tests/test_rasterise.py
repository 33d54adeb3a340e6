import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from helpers import LAMPS, make_irregular_cameras, make_random_meshes

import u3d_pyro as u3d
from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.geometry.rotation import compute_angle_degrees, fit_rotation, rotation_from_6d
from u3d_pyro.geometry.solids import KINDS, Solid
from u3d_pyro.renderers.cast import cast_solid
from u3d_pyro.renderers.painted import STUDIO_LIGHTS, compute_painted_albedo

pytestmark = pytest.mark.usefixtures("two_threads")
EDGES = ["area", "sigmoid"]


def rasterise_hard(meshes, cameras, lights):
    return u3d.rasterise(meshes, cameras, lights, blur=0)


@pytest.fixture(params=["rasteriser", "opengl", "pytorch3d"])
def render(request):
    """Each renderer, without blur."""
    if request.param == "rasteriser":
        return rasterise_hard
    request.getfixturevalue(request.param)
    if request.param == "opengl":
        return u3d.render_opengl
    return lambda *scene: u3d.render_pytorch3d(*scene, blur=0)


def to_float64(meshes):
    return replace(meshes, vertices=meshes.vertices.double(), albedo=meshes.albedo.double())


def compute_match_fraction(first, second):
    matches = (first.mask == second.mask) & ((first.depth - second.depth).abs() < 2e-3)
    matches &= (first.colour - second.colour).abs().amax(-1) < 0.02
    return matches[(first.mask + second.mask) > 0].float().mean()


@pytest.mark.parametrize("level", range(5))
def test_icosphere_is_closed_with_an_orthogonal_sh_basis_and_full_rank_details(level):
    sphere = u3d.Icosphere(level)
    mesh = trimesh.Trimesh(sphere.directions, sphere.faces, process=False)
    assert (len(mesh.vertices), mesh.is_volume) == (10 * 4**level + 2, True)
    assert {*map(frozenset, sphere.face_adjacency.T.tolist())} == {*map(frozenset, mesh.face_adjacency.tolist())}
    products = sphere.sh_basis.T @ sphere.sh_basis / len(mesh.vertices)
    torch.testing.assert_close(products, products.diagonal().diag(), atol=1e-4, rtol=0)
    if level < 3:
        assert torch.linalg.matrix_rank(sphere.from_details(torch.eye(len(mesh.vertices)))) == len(mesh.vertices)


def test_normal_6d_vectors_give_uniform_rotations_and_round_trip():
    rotations = rotation_from_6d(torch.randn(20_000, 6))
    torch.testing.assert_close(rotations.det(), torch.ones(20_000), atol=1e-3, rtol=0)
    assert rotations.mean(0).abs().max() < 0.02
    assert compute_angle_degrees(rotations, torch.eye(3)).mean() == pytest.approx(90 + 360 / np.pi**2, abs=1)
    torch.testing.assert_close(rotation_from_6d(rotations.mT.flatten(1)[:, :6]), rotations, atol=1e-3, rtol=0)
    points = u3d.Icosphere(1).directions
    stretched = points * torch.tensor([0.3, 0.5, 0.8]) @ rotations[:9].mT
    assert compute_angle_degrees(fit_rotation(points, stretched), rotations[:9]).max() < 0.2


@pytest.mark.parametrize("kind", KINDS)
def test_each_renderer_matches_an_exact_ray_cast(render, kind):
    solid = Solid(kind, torch.tensor([0.4, 0.9, 0.65]), rotation_from_6d(torch.randn(6)))
    unit_mesh = {
        "box": trimesh.creation.box([2, 2, 2]),
        "cylinder": trimesh.creation.cylinder(1, 2, 400),
        "ellipsoid": trimesh.creation.icosphere(5),
    }[kind]
    points, cameras = torch.tensor(unit_mesh.vertices).float(), make_irregular_cameras(3, size=(40, 56))
    vertices = points * solid.extents @ solid.rotation.T
    mesh = u3d.Meshes(vertices, torch.tensor(unit_mesh.faces), 0.5 + points / 2)
    exact = cast_solid(solid, cameras, STUDIO_LIGHTS, lambda points: 0.5 + points / 2)
    assert exact.mask.sum() > 500
    assert compute_match_fraction(render(mesh, cameras, STUDIO_LIGHTS), exact) > 0.96
    inside = solid.contains(1.5 * get_cell_centres(24)).view(24, 24, 24)
    assert (u3d.voxelise(mesh, 24, 1.5) != inside).sum() <= 2 < inside.sum()


def test_renderers_agree_on_self_occluding_meshes(render):
    meshes, cameras = make_random_meshes(2, 3), make_irregular_cameras(3, 2, size=(30, 44))
    expected, actual = rasterise_hard(to_float64(meshes), cameras, LAMPS), render(meshes, cameras, LAMPS)
    assert actual.colour.shape == (2, 3, 2, 30, 44, 3)
    assert compute_match_fraction(actual, expected) > 0.99


def test_meshes_with_grey_or_no_albedo_render(render):
    meshes, cameras = make_random_meshes(2), make_irregular_cameras(1)
    rgb = render(meshes, cameras, LAMPS)
    grey, uncoloured = (
        render(replace(meshes, albedo=albedo), cameras, LAMPS) for albedo in (meshes.albedo[..., :1], None)
    )
    torch.testing.assert_close(grey.colour, rgb.colour[..., :1])
    assert uncoloured.colour is None
    assert torch.equal(uncoloured.mask, rgb.mask)


def test_opengl_clips_each_mesh_to_its_tile_across_several_atlases(opengl):
    meshes, cameras = make_random_meshes(150), make_irregular_cameras(150, 1, size=(64, 20), distance=1.7)
    assert (
        compute_match_fraction(u3d.render_opengl(meshes, cameras, LAMPS), rasterise_hard(meshes, cameras, LAMPS)) > 0.99
    )


def test_back_face_culling_does_not_change_closed_meshes(opengl):
    sphere, cameras = u3d.Icosphere(2), make_irregular_cameras(3)
    mesh = u3d.Meshes(sphere.directions * torch.tensor([0.4, 0.9, 0.6]), sphere.faces, torch.rand(162, 3))
    assert compute_match_fraction(u3d.render_opengl(mesh, cameras, closed=True), u3d.render_opengl(mesh, cameras)) == 1


@pytest.mark.parametrize(
    ("setup_code", "expected_hint"),
    [("sys.modules['moderngl'] = None", ".[opengl]"), ("os.environ['GLCONTEXT_LINUX_LIBEGL'] = 'none.so'", "libegl1")],
)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux draws through EGL")
def test_missing_opengl_says_what_to_install(setup_code, expected_hint):
    code = f"import os, sys; {setup_code}; from u3d_pyro.renderers.opengl import _get_context; _get_context()"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ).stderr
    assert "InputError" in error.splitlines()[-1]
    assert expected_hint in error.splitlines()[-1]


@pytest.mark.parametrize("blur", [0.5, 1.7])
@pytest.mark.parametrize("edges", EDGES)
@pytest.mark.usefixtures("each_kernel")
def test_the_kernel_matches_the_reference(edges, blur):
    meshes, cameras, results = make_random_meshes(2, 2), make_irregular_cameras(2, 2), []
    for dtype in (torch.float32, torch.float64):
        inputs = [tensor.to(dtype).requires_grad_() for tensor in (meshes.vertices, meshes.albedo, cameras.pose)]
        scene = u3d.Meshes(inputs[0], meshes.faces, inputs[1]), replace(cameras, pose=inputs[2]), LAMPS
        images = u3d.rasterise(*scene, blur=blur, edges=edges).images
        torch.manual_seed(1)
        # Just outside the silhouette, two faces may tie for a pixel.
        covered = rasterise_hard(*scene).mask
        images |= {"depth": images["depth"] * covered, "colour": images["colour"] * covered[..., None]}
        total = sum((image * torch.randn(image.shape)).sum() for image in images.values())
        results.append([*images.values(), *torch.autograd.grad(total, inputs)])
    for kernel, reference in zip(*results, strict=True):
        torch.testing.assert_close(kernel.double(), reference, atol=2e-3 * reference.abs().max().item(), rtol=0)


@pytest.mark.parametrize("edges", EDGES)
def test_gradients_match_finite_differences(edges):
    mesh, cameras = to_float64(make_random_meshes(level=0)), make_irregular_cameras(1, size=(9, 12))

    def render_images(vertices, albedo, pose):
        scene = u3d.Meshes(vertices, mesh.faces, albedo), replace(cameras, pose=pose), LAMPS
        views, covered = u3d.rasterise(*scene, edges=edges), rasterise_hard(*scene).mask
        return views.mask, views.depth * covered, views.colour * covered[..., None]

    inputs = [tensor.double().requires_grad_() for tensor in (mesh.vertices, mesh.albedo, cameras.pose)]
    assert torch.autograd.gradcheck(render_images, inputs, atol=1e-4, fast_mode=True)


@pytest.mark.parametrize("is_open", [False, True])
def test_a_soft_mask_is_the_covered_fraction_of_each_pixel(is_open):
    sphere, cameras = u3d.Icosphere(3), make_irregular_cameras(2)
    mesh = u3d.Meshes(sphere.directions * torch.tensor([0.4, 0.9, 0.6]), sphere.faces)
    if is_open:
        mesh = u3d.Meshes(torch.randn(3, 3) / 2, torch.tensor([[0, 1, 2]]))
    fine = u3d.soft_masks(mesh, cameras.resized((18 * 24, 26 * 24)), blur=0)
    assert (u3d.soft_masks(mesh, cameras) - torch.nn.functional.avg_pool2d(fine, 24)).abs().max() < 0.03


@pytest.fixture(params=["point", "line", "flat", "repeated vertices", "behind", "straddling", "off screen", "huge"])
def edge_case(request):
    """A degenerate or out-of-view mesh, a camera, and whether the mesh is visible."""
    mesh, case = make_random_meshes(), request.param
    scale, shift = {
        "point": (0, 0),
        "line": ([0, 1, 0], 0),
        "flat": ([1, 0, 1], 0),
        "behind": (1, [9, 0, 0]),
        "straddling": (1, [4, 0, 0]),
        "off screen": (1, [0, 50, 0]),
        "huge": ([1, 1e6, 1e6], 0),
    }.get(case, (1, 0))
    faces = torch.cat([mesh.faces, mesh.faces[:, [0, 0, 1]]]) if case == "repeated vertices" else mesh.faces
    mesh = u3d.Meshes(mesh.vertices * torch.tensor(scale) + torch.tensor(shift), faces, mesh.albedo)
    return mesh, u3d.Camera.orbit(torch.zeros(1), 0, (15, 15)), case in ("repeated vertices", "straddling", "huge")


@pytest.mark.parametrize("name", ["area", "sigmoid", "area reference", "sigmoid reference", "opengl", "pytorch3d"])
def test_edge_case_meshes_give_finite_values_and_gradients(edge_case, name, request):
    mesh, cameras, is_visible = edge_case
    mesh.vertices.requires_grad_()
    if name in ("opengl", "pytorch3d"):
        request.getfixturevalue(name)
        views = getattr(u3d, f"render_{name}")(mesh, cameras, LAMPS)
    else:
        views = u3d.rasterise(to_float64(mesh) if "reference" in name else mesh, cameras, LAMPS, edges=name.split()[0])
    total = sum(image.sum() for image in views.images.values())
    assert total.isfinite()
    assert name == "opengl" or torch.autograd.grad(total, mesh.vertices)[0].isfinite().all()
    assert views.mask.any() == is_visible or name == "pytorch3d"


@pytest.mark.usefixtures("each_kernel")
def test_the_kernel_matches_the_reference_on_edge_cases(edge_case):
    mesh, cameras, _ = edge_case
    for edges in EDGES:
        actual, expected = (u3d.soft_masks(each, cameras, edges=edges) for each in (mesh, to_float64(mesh)))
        torch.testing.assert_close(actual, expected.float(), atol=1e-2, rtol=0)


@pytest.mark.usefixtures("each_kernel")
def test_the_kernel_matches_the_reference_on_edges_along_the_pixel_grid():
    corners, gradients = torch.tensor([[0, -0.83, -0.61], [0, 0.77, -0.61], [0, 0.77, 0.92]]), []
    for dtype in (torch.float32, torch.float64):
        mesh = u3d.Meshes(corners.to(dtype).requires_grad_(), torch.tensor([[0, 1, 2]]))
        mask = u3d.soft_masks(mesh, u3d.Camera.orbit(torch.zeros(1), 0, (15, 15)))
        gradients += torch.autograd.grad(mask.sum(), mesh.vertices)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0, check_dtype=False)


def test_opengl_rendering_is_thread_safe(opengl):
    meshes, cameras = make_random_meshes(8, 20), make_irregular_cameras(1)
    with ThreadPoolExecutor(4) as pool:
        depths = list(pool.map(lambda index: u3d.render_opengl(meshes[index], cameras).depth, range(8)))
    assert torch.equal(
        torch.stack(depths), torch.stack([u3d.render_opengl(meshes[k], cameras).depth for k in range(8)])
    )


@pytest.mark.usefixtures("each_kernel")
def test_a_nan_vertex_propagates_only_to_its_own_image():
    meshes = make_random_meshes(2)
    meshes.vertices[0, 3, 1] = torch.nan
    assert u3d.rasterise(meshes, make_irregular_cameras(1)).mask.isnan().flatten(1).any(1).tolist() == [True, False]


def test_out_of_range_vertex_indices_are_rejected():
    with pytest.raises(u3d.InputError, match="faces must index vertices 0 to 2"):
        u3d.Meshes(torch.zeros(3, 3), torch.tensor([[0, 1, 3]]))


def test_painted_albedo_has_one_colour_per_cube_face():
    colours = compute_painted_albedo(torch.cat([torch.eye(3), -torch.eye(3)]) + 0.3 * torch.rand(6, 3))
    assert (colours > 0.5).int().tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 1], [1, 0, 1], [1, 1, 0]]
