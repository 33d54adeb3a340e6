import io
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from helpers import make_asymmetric_solid, make_random_meshes, write_object
from PIL import Image, ImageSequence
from scipy.spatial.transform import Rotation

import u3d_pyro as u3d
from u3d_pyro.geometry.frame import create_upright_frame, reposition_frame, transform_points
from u3d_pyro.geometry.grid import get_cell_centres

FRAME = reposition_frame(create_upright_frame("y"), (50, 0, -9), 3)
MARKUP_TITLE = '<img src=x onerror="document.title=1"></script> é'


def make_shapes(*solids):
    return u3d.Shapes(torch.stack(solids).float()[..., None])


def make_volume(*regions, side=16):
    solid = torch.zeros(side, side, side, dtype=torch.bool)
    for region in regions:
        solid[region] = True
    return solid


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """Red where x is low and blue where it is high; the samples differ in the upright bar's height."""
    canvases = torch.zeros(4, 16, 16, 16, 4)
    canvases[..., 0], canvases[:, :8, ..., 1], canvases[:, 8:, ..., 3] = make_asymmetric_solid(), 0.8, 0.8
    canvases[0, :, :, 9:, 0] = 0
    u3d.export(u3d.Shapes(canvases), FRAME, output_directory := tmp_path_factory.mktemp("shapes"), title=MARKUP_TITLE)
    return output_directory


@pytest.mark.parametrize("extension", ["obj", "ply", "stl", "glb"])
def test_meshes_are_watertight_coloured_and_in_the_users_frame(output_directory, extension):
    scene = trimesh.load_scene(output_directory / f"shape.{extension}")
    (mesh,), (visual,) = scene.dump(), [each.visual for each in scene.geometry.values()]
    corners = transform_points(FRAME, np.array([[2, 4, 3], [13, 14, 15]]) / 8 - 1)
    assert mesh.is_volume
    assert mesh.bounds == pytest.approx(np.sort(corners, 0), abs=0.15)
    if extension != "stl":
        colours = visual.vertex_attributes["color"] if extension == "glb" else visual.vertex_colors
        assert (colours[mesh.vertices[:, 0] < 49.5, :3] == (255, 0, 0)).all()
        assert (colours[mesh.vertices[:, 0] > 50.5, :3] == (0, 0, 255)).all()


@pytest.mark.parametrize("extension", ["ply", "stl", "glb"])
@pytest.mark.parametrize(
    ("up", "centre", "half_side"),
    [("z", (5, 6, 7), 3), ("y", (5, 6, 7), 3), ("-x", (0, 0, 0), 1e-7), ("z", (500_000, 5_000_000, 100), 0.75)],
    ids=["z-up", "y-up", "tiny", "far-origin"],
)
def test_each_mesh_format_imports_back_equal_to_the_obj(tmp_path, capsys, extension, up, centre, half_side):
    frame = reposition_frame(create_upright_frame(up), centre, half_side)
    shapes = u3d.Shapes(make_asymmetric_solid()[None, ..., None] * torch.tensor([1, 1, 0, 0.0]))
    u3d.export(shapes, frame, tmp_path, ("obj", extension))
    assert ("too far from the origin" in capsys.readouterr().err) == (extension == "stl" and half_side == 0.75)
    expected = u3d.import_data(tmp_path / "shape.obj", tmp_path / "obj.h5", up=up).item(0)
    options = {} if extension == "glb" else {"up": up}
    actual = u3d.import_data(tmp_path / f"shape.{extension}", tmp_path / "other.h5", **options).item(0)
    assert u3d.to_mesh(actual.mesh).triangles == pytest.approx(u3d.to_mesh(expected.mesh).triangles, abs=1e-5)
    rotation = create_upright_frame("y") @ create_upright_frame(up).T if extension == "glb" else np.eye(4)
    assert actual.to_user == pytest.approx(rotation @ expected.to_user, rel=0, abs=1e-5 * half_side)
    if extension == "ply":
        assert (trimesh.load_mesh(tmp_path / "shape.ply").visual.vertex_colors == (255, 0, 0, 255)).all()


def test_the_glb_is_y_up_and_matte_for_a_tilted_frame(tmp_path):
    frame = reposition_frame(create_upright_frame(np.array([0.2, -0.5, 0.866])), (1, 2, 3), 8)
    u3d.export(make_shapes(make_volume(np.s_[:2, :4, :])), frame, tmp_path, ("glb",))
    (mesh,) = trimesh.load_scene(tmp_path / "shape.glb").dump()
    assert mesh.extents == pytest.approx([2, 16, 4], abs=0.02)
    assert (mesh.visual.material.metallicFactor, mesh.visual.material.roughnessFactor) == (0, 1)


def test_the_binvox_has_five_header_lines_and_runs_in_x_z_y_order(tmp_path):
    solid = make_asymmetric_solid()
    u3d.export(make_shapes(solid), reposition_frame(np.eye(4), (500_000, 5_000_000, 100), 0.75), tmp_path, ("binvox",))
    *header, runs = (tmp_path / "shape.binvox").read_bytes().split(b"\n", 5)
    assert header == [b"#binvox 1", b"dim 16 16 16", b"translate 499999.25 4999999.25 99.25", b"scale 1.5", b"data"]
    np.testing.assert_array_equal(np.repeat([*runs[::2]], [*runs[1::2]]).reshape(16, 16, 16).swapaxes(1, 2), solid)
    for name in ("shape.binvox", "occupancy.npy", "samples.npy"):
        assert torch.equal(u3d.import_data(tmp_path / name, tmp_path / f"{name}.h5").item(0).volume, solid)


@pytest.mark.parametrize("levels", [2, 3, 1000])
@pytest.mark.parametrize("seed", range(5))
def test_any_volume_gives_a_watertight_stl(seed, levels):
    torch.manual_seed(seed)
    content = u3d.to_mesh(torch.randint(levels, (9, 9, 9)) / (levels - 1), FRAME).export(file_type="stl")
    assert trimesh.load_mesh(io.BytesIO(content), "stl").is_volume


@pytest.mark.parametrize("rotated", [False, True])
def test_a_binvox_aligns_with_the_exported_mesh(tmp_path, rotated):
    frame = FRAME.copy()
    frame[:3, :3] = frame[:3, :3] @ Rotation.from_rotvec([0.3 * rotated, 0, 0.5 * rotated]).as_matrix()
    u3d.export(make_shapes(make_asymmetric_solid(32)), frame, tmp_path, ("binvox", "stl"))
    item = u3d.import_data(tmp_path / "shape.binvox", tmp_path / "v.h5").item(0)
    points = transform_points(item.to_user, get_cell_centres(len(item.volume)).T[item.volume.flatten()].numpy())
    assert trimesh.load_mesh(tmp_path / "shape.stl").contains(points[::5]).mean() > 0.97
    assert len(points) == pytest.approx(make_asymmetric_solid(32).sum().item(), rel=0.03)


def test_the_turntable_frames_all_differ(output_directory):
    frames = [
        np.array(frame.convert("RGB"))
        for frame in ImageSequence.Iterator(Image.open(output_directory / "turntable.gif"))
    ]
    assert len({frame.tobytes() for frame in frames}) == 24


def test_empty_shapes_are_reported(tmp_path, capsys):
    u3d.export(make_shapes(make_volume(), make_volume()), FRAME, tmp_path)
    assert "shape: has no mesh" in capsys.readouterr().err
    assert json.loads((tmp_path / "physics.json").read_text())["stands"]["probability"] == 0


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    driver, chromium = shutil.which("chromedriver"), shutil.which("chromium")
    if not (driver and chromium) and "U3D_BROWSER" not in os.environ:
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    flags += " disable-dev-shm-usage enable-unsafe-swiftshader use-angle=swiftshader window-size=900,900"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for flag in (*flags.split(), f"user-data-dir={tmp_path}"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def test_the_viewer_renders_rotates_and_switches_meshes_in_a_browser(output_directory, browser, tmp_path):
    from selenium.webdriver import ActionChains
    from selenium.webdriver.support.wait import WebDriverWait

    browser.get(Path(shutil.copy(output_directory / "view.html", tmp_path)).as_uri())
    canvas = browser.find_element("tag name", "canvas")

    def render_colour_masks(name):
        (button := browser.find_element("xpath", f"//button[.='{name}']")).click()
        WebDriverWait(browser, 30).until(lambda _: button.get_attribute("aria-pressed") == "true")
        red, green, blue = np.array(Image.open(io.BytesIO(canvas.screenshot_as_png)).convert("RGB"), int).T
        return (red > green + 30) & (red > blue + 30), blue > red + 60

    assert browser.title == browser.find_element("tag name", "h1").text == MARKUP_TITLE
    red, blue = render_colour_masks("Shape")
    assert min(red.sum(), blue.sum()) > 1000
    assert red.nonzero()[0].mean() > blue.nonzero()[0].mean()  # Seen from +x and a little +y, -x lies to the right.
    assert render_colour_masks("Sample 0")[1].sum() < 0.8 * blue.sum()
    uncertain, _ = render_colour_masks("Uncertainty")
    assert uncertain.nonzero()[1].mean() < blue.nonzero()[1].mean()  # The top of the bar.
    ActionChains(browser).click_and_hold(canvas).move_by_offset(-235, 0).move_by_offset(-100, 0).release().perform()
    rotated = render_colour_masks("Shape")
    assert (rotated[0] & red).sum() < 0.5 * red.sum()
    assert not [row for row in browser.get_log("browser") if row["level"] == "SEVERE"]
    assert not browser.execute_script("return performance.getEntriesByType('resource')")


def test_a_box_has_the_closed_form_mass_properties_in_the_users_frame():
    physics = u3d.physics(make_shapes(make_volume(np.s_[0:4, 8:16, 2:14])), FRAME)
    sides = np.array([4, 12, 8]) * 3 / 8  # along the user's x, y and z
    assert physics.volume == pytest.approx([sides.prod()])
    assert physics.centre_of_mass[0] == pytest.approx([47.75, 0, -10.5])
    assert physics.inertia[0] == pytest.approx(np.diag(sides.prod() * ((sides**2).sum() - sides**2) / 12))


def test_meshes_and_their_voxels_have_the_same_physics():
    mesh = make_random_meshes(1)
    as_mesh = u3d.MeshShapes(mesh.vertices / mesh.vertices.abs().max(), mesh.faces, 96)
    from_mesh, from_voxels = (u3d.physics(shapes, FRAME) for shapes in (as_mesh, make_shapes(*as_mesh.samples)))
    assert from_voxels.centre_of_mass == pytest.approx(from_mesh.centre_of_mass, abs=0.01)
    assert from_voxels.inertia == pytest.approx(from_mesh.inertia, abs=0.02 * from_mesh.inertia.max())


TOP, LEGS = np.s_[1:15, 1:15, 10:12], [np.s_[x, y, 2:10] for x in (1, 14) for y in (1, 14)]


@pytest.mark.parametrize(
    ("solid", "stands"),
    [
        (make_volume(TOP, *LEGS), True),
        (make_volume(TOP, *LEGS[:2]), False),
        (
            make_volume(TOP, *LEGS[:2], np.s_[14, 8, 3:10]),
            True,
        ),  # The third leg is one cell short: the tilt is under 10°.
        (make_volume(TOP, *LEGS[:2], np.s_[14, 8, 7:10]), False),  # It is five cells short: the tilt is over 10°.
        (make_volume(TOP, np.s_[7:9, 7:9, 2:10]), True),
        (make_volume(TOP, np.s_[4:6, 7:9, 2:10]), False),
        (make_volume(np.s_[3, 3, 3]), True),
        (make_volume(np.s_[:, :, 3]), True),
    ],
)
def test_static_stability(solid, stands):
    assert u3d.physics(make_shapes(solid), FRAME).stands.tolist() == [stands]


def test_error_bars_come_from_the_samples():
    summary = u3d.physics(make_shapes(*[make_volume(TOP, *LEGS)] * 3, make_volume(TOP, *LEGS[:2]))).summary()
    volume, stands = summary["volume"], summary["stands"]
    assert (volume["mean"], volume["sd"]) == pytest.approx((420 / 512, 8 / 512))
    assert volume["high"] - volume["mean"] == pytest.approx(2.353 * 8 / 512 * 1.25**0.5, rel=1e-3)
    assert 0.3 < stands["low"] < stands["probability"] == 0.75 < stands["high"] < 1


def test_the_single_object_workflow_from_images_to_a_mesh(run_command, tmp_path):
    views = u3d.cast(
        make_asymmetric_solid(), u3d.Camera.orbit(torch.arange(24) * 135.0, torch.linspace(-30, 60, 24), (32, 32))
    )
    write_object(
        tmp_path / "object", replace(views, colour=views.colour * torch.tensor([0.9, 0.5, 0.1])), (50, 0, -9), 3
    )
    run_command("data import object --out d.h5 --hold-out 6")
    assert "blue should point up" in run_command("data show d.h5")
    run_command("train images --data d.h5 --out run --steps 120 --resolution 32")
    assert "120 steps" in run_command("train images --data d.h5 --out run --resume")
    assert u3d.load("run").config == u3d.ObjectConfig(steps=120, resolution=32)
    assert "nothing to infer" in run_command("reconstruct run object --out shapes --refine 2", 1)
    summary = json.loads(run_command("check run --data d.h5 --draws 19 --out check --json"))
    assert "area_coverage" in summary
    assert summary["mask_iou"] > 0.75
    assert json.loads(run_command("evaluate run --data d.h5 --json --save-views views"))["mask_iou"] > 0.75
    assert len(list(Path("views").glob("*/true/*"))) == 4
    run_command("data import object --out other.h5 --half-side 5")
    options = run_command("evaluate run --data other.h5 --split train", 1).partition("import it with")[2]
    run_command(f"data import object --out same.h5 {options}")
    np.testing.assert_allclose(u3d.Dataset("same.h5").to_user[0], u3d.load("run").domain.to_user, atol=1e-4)
    run_command("reconstruct run object --half-side 9 --out shapes --samples 2")
    mesh = trimesh.load_mesh("shapes/object/shape.ply")
    assert mesh.bounds == pytest.approx(np.array([[2, 4, 3], [13, 14, 15]]) * 3 / 8 - 3 + (50, 0, -9), abs=0.5)
    red, green, blue, _ = np.median(mesh.visual.vertex_colors, 0)
    assert red > green > blue
    run, (first, second) = u3d.load("run"), (replace(views[:1], colour=views.colour[:1] * k) for k in (0, 1))
    assert run.domain.smooth
    assert torch.equal(*(u3d.reconstruct(run, view, 1).get_mesh().albedo for view in (first, second)))
    run_command("sample run --out samples --samples 2")
    assert {path.suffix for path in Path("samples").glob("sample_1.*")} == {".obj", ".ply", ".stl", ".glb", ".binvox"}


def test_export_never_overwrites_a_file(tmp_path):
    (tmp_path / "shape.obj").write_text("original")
    with pytest.raises(u3d.InputError, match="already exists"):
        u3d.export(make_shapes(make_asymmetric_solid()), FRAME, tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["original"]


def test_previews_show_the_input_and_the_shapes_colours(tmp_path):
    views = u3d.cast(make_asymmetric_solid(), u3d.Camera.orbit(torch.zeros(1), 20))
    shapes = u3d.Shapes(make_asymmetric_solid()[None, ..., None] * torch.tensor([1, 0, 0, 0.8]))
    u3d.export(shapes, FRAME, tmp_path, ("gif", "html"), views=replace(views, colour=views.colour * torch.eye(3)[1]))
    _, green, blue = np.array(Image.open(tmp_path / "turntable.gif").convert("RGB"), int).T
    assert (green[:256] > blue[:256] + 50).sum() > 2000
    assert (blue[256:512] > green[256:512] + 50).sum() > 5000
    assert 'alt="Input view 1"' in (tmp_path / "view.html").read_text()


def test_the_binvox_of_mesh_samples_is_their_medoid(tmp_path):
    sphere, offsets = u3d.Icosphere(2), torch.tensor([[-0.6, 0, 0], [0, 0.1, 0], [0.6, 0, 0]])
    shapes = u3d.MeshShapes(0.3 * sphere.directions + offsets[:, None], sphere.faces, 16)
    u3d.export(shapes, np.eye(4), tmp_path / "out", ["binvox"])
    assert (tmp_path / "out/shape.binvox").read_bytes() == (tmp_path / "out/sample_1.binvox").read_bytes()
