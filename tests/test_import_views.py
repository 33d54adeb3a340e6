import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from helpers import (
    assert_import_refused,
    assert_same_views,
    compute_mask_hit_fraction,
    edit_transforms,
    get_occupied_points,
    import_to_sibling,
    make_asymmetric_solid,
    make_irregular_cameras,
    render_orbit_views,
    to_rgba_image,
    write_object,
)
from PIL import Image
from scipy.spatial.transform import Rotation

import u3d_pyro as u3d
from u3d_pyro.geometry.frame import transform_points


def test_import_preserves_arbitrary_pinhole_cameras_and_frames(tmp_path):
    views = u3d.cast(make_asymmetric_solid(), make_irregular_cameras(3))
    cube = {"centre": (5, -2, 1), "half_side": 0.25}
    item = import_to_sibling(write_object(tmp_path / "a", views, depth=True, **cube), **cube).item(0)
    assert item.views.images.keys() == views.images.keys()
    assert_same_views(item.views, views, atol=1 / 255)
    assert item.to_user @ [1, 1, -1, 1] == pytest.approx([5.25, -1.75, 0.75, 1])


def convert_to_blender_format(scene):
    scene["camera_angle_x"] = math.radians(52)
    for frame in scene["frames"]:
        frame["file_path"] = ".\\" + frame["file_path"].removesuffix(".png")
        del frame["fl_x"], frame["fl_y"], frame["cx"], frame["cy"]


def declare_larger_image_size(scene):
    scene.update(w=96, h=96)
    for frame in scene["frames"]:
        frame.update({key: 4 * frame[key] for key in ("fl_x", "fl_y", "cx", "cy")})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("convert", [convert_to_blender_format, declare_larger_image_size])
def test_equivalent_camera_formats_give_the_same_rays(scene, convert, encoding):
    directory, views = scene
    edit_transforms(directory, convert)
    (directory / "transforms.json").write_text((directory / "transforms.json").read_text(), encoding)
    assert_same_views(import_to_sibling(directory).item(0).views, views, atol=1 / 255)


def test_greyscale_palette_and_separately_masked_images_are_equivalent(scene):
    directory, views = scene
    to_rgba_image(views[0]).convert("LA").save(directory / "0.png")
    to_rgba_image(views[1]).convert("L").convert("P").save(directory / "1.png", transparency=0)
    Image.fromarray((views.colour[2, ..., 0].numpy() * 65535).astype(np.uint16)).save(directory / "2.png")
    Image.fromarray(views.mask[2].bool().numpy()).save(directory / "mask.png")
    edit_transforms(directory, lambda scene: scene["frames"][2].update(mask_path="mask.png"))
    assert_same_views(import_to_sibling(directory).item(0).views, views, atol=1 / 255)


def test_downscaling_preserves_geometry_and_ignores_transparent_colour(tmp_path):
    views = u3d.cast(make_asymmetric_solid(), make_irregular_cameras(2, size=(96, 128)))
    red = replace(
        views, colour=torch.where(views.mask[..., None] > 0, torch.tensor([1.0, 0, 0]), torch.rand(2, 96, 128, 3))
    )
    small = import_to_sibling(write_object(tmp_path / "a", red), size=32).item(0).views
    assert small.cameras.size == (24, 32)
    assert ((small.mask > 0) & (small.mask < 1)).any()
    assert (small.mask - u3d.cast(make_asymmetric_solid(), small.cameras).mask).abs().mean() < 0.02
    assert (small.colour[small.mask >= 0.5] == torch.tensor([1.0, 0, 0])).all()


def test_distortion_is_removed(tmp_path):
    camera, k1, p1 = u3d.Camera.orbit(torch.tensor([30.0]), 20, (64, 64)), -0.5, 0.05
    x, y = 0.3, -0.25
    r2, focal = x * x + y * y, camera.intrinsics[0, 0].item()
    u, v = 32 + focal * (x * (1 + k1 * r2) + 2 * p1 * x * y), 32 + focal * (y * (1 + k1 * r2) + p1 * (r2 + 2 * y * y))
    pixel_centres = torch.arange(64) + 0.5
    blob = (-((pixel_centres - u) ** 2 + (pixel_centres[:, None] - v) ** 2) / 3).exp()[None]
    directory = write_object(tmp_path / "a", u3d.Views(camera, blob, colour=blob[..., None]))
    edit_transforms(directory, lambda scene: scene.update(k1=k1, p1=p1))
    mask = import_to_sibling(directory, centre=(0, 0, 0), half_side=1.5).item(0).views.mask[0]
    centre = [(mask.sum(axis) @ pixel_centres / mask.sum()).item() for axis in (0, 1)]
    assert centre == pytest.approx([32 + focal * x, 32 + focal * y], abs=0.2)


def test_frames_without_an_image_are_skipped_and_reported(scene, capsys):
    directory, views = scene
    (directory / "1.png").unlink()
    assert_same_views(import_to_sibling(directory).item(0).views, views[[0, 2]], atol=1 / 255)
    assert "frame 1.png: no such file" in capsys.readouterr().err


def test_directories_determine_splits_and_names(scene, tmp_path, capsys):
    for name in ("test/b", "train/a", "train/b", "val/chaise longue é"):
        shutil.copytree(scene[0], tmp_path / "tree" / name)
    (tmp_path / "tree/train/.DS_Store").touch()
    (tmp_path / "tree/train/forgotten").mkdir()
    dataset = import_to_sibling(tmp_path / "tree")
    assert list(dataset.names) == ["a", "train_b", "chaise longue é", "test_b"]
    assert list(dataset.splits) == ["train", "train", "val", "test"]
    assert "forgotten" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m @ (np.eye(4) + np.eye(4, k=1) / 2), "not a rigid transform"),
        (lambda m: m @ np.diag([-1, 1, 1, 1]), "not a rigid transform"),
        (lambda m: m.T, "not a rigid transform"),
        (lambda m: m * np.nan, "NaN"),
        (lambda m: m[:3, :3], "shape"),
        (lambda m: m @ np.diag([1, -1, -1, 1]), "convention"),
        (np.linalg.inv, "convention"),
    ],
)
def test_invalid_poses_are_rejected(scene, change, message):
    def corrupt_poses(transforms):
        for frame in transforms["frames"]:
            frame["transform_matrix"] = change(np.array(frame["transform_matrix"])).tolist()

    edit_transforms(scene[0], corrupt_poses)
    assert_import_refused(scene[0], message)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: [p.write_bytes(p.read_bytes()[:90]) for p in root.glob("*.png")], r"0\.png: cannot be read"),
        (lambda root: [Image.new("RGB", (24, 24)).save(p) for p in root.glob("*.png")], r"0\.png: has no mask"),
        (lambda root: [Image.new("RGBA", (24, 24)).save(p) for p in root.glob("*.png")], "its mask is empty"),
        (lambda root: (root / "transforms.json").write_text('{"frames": ['), "cannot be read"),
        (lambda root: (root / "transforms.json").write_text("{}"), "lacks 'frames'"),
        (lambda root: [file.unlink() for file in root.glob("*.png")], "none of its 3 frames"),
        (lambda root: shutil.rmtree(root), "no such file"),
    ],
)
def test_invalid_scene_directories_are_rejected(scene, corrupt, message):
    corrupt(scene[0])
    assert_import_refused(scene[0], message)


def test_third_party_blender_scene_has_a_consistent_visual_hull(real_data, tmp_path):
    from u3d_pyro.evaluation.baselines import compute_visual_hull

    views = (
        u3d.import_data(real_data / "views/lego/transforms_test.json", tmp_path / "l.h5", half_side=1.3).item(0).views
    )
    predicted, truth = u3d.cast(compute_visual_hull(views[None], 64)[0], views.cameras).mask > 0, views.mask >= 0.5
    assert (predicted & truth).sum() / (predicted | truth).sum() > 0.85


def test_mixed_image_sizes_and_aspect_ratios_preserve_rays(tmp_path):
    for name, size in (("a", (48, 64)), ("b", (48, 64)), ("c", (200, 120))):
        write_object(tmp_path / "in" / name, render_orbit_views(size=size), depth=name == "a")
    write_object(tmp_path / "tall", tall := render_orbit_views(size=(90, 70)))
    frame = json.loads((tmp_path / "tall/transforms.json").read_text())["frames"][2]
    edit_transforms(
        tmp_path / "in/b", lambda scene: scene["frames"].append(frame | {"file_path": "..\\..\\TALL\\2.PNG"})
    )
    dataset = import_to_sibling(tmp_path / "in")
    assert (dataset.size, dataset.view_counts.tolist()) == ((48, 64), [8, 9, 8])
    assert dataset.item(1).views.cameras.pose[8].numpy() == pytest.approx(tall.cameras.pose[2].numpy(), abs=1e-5)
    for views in (dataset.item(1).views[8:], dataset.item(2).views):
        assert (views.mask - u3d.cast(make_asymmetric_solid(), views.cameras).mask).abs().mean() < 0.02


@pytest.mark.parametrize("is_mask_upright", [False, True])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_rotation_is_applied_if_only_then_the_poses_fit(tmp_path, orientation, is_mask_upright):
    from PIL import ImageOps

    directory = write_object(tmp_path / "a", views := render_orbit_views(3))
    upright, exif = to_rgba_image(views[0]), Image.Exif()
    exif[274] = orientation
    for transpose in Image.Transpose:  # Find the stored image that Pillow displays as `upright`.
        upright.transpose(transpose).save(directory / "0.png", exif=exif)
        if ImageOps.exif_transpose(Image.open(directory / "0.png")).tobytes() == upright.tobytes():
            break
    mask = upright.getchannel("A")
    mask.save(directory / "m.png") if is_mask_upright else mask.transpose(transpose).save(
        directory / "m.png", exif=exif
    )
    edit_transforms(directory, lambda scene: scene["frames"][0].update(mask_path="m.png"))
    assert_same_views(import_to_sibling(directory).item(0).views, views, atol=1 / 255)


def test_declared_size_overrides_exif_orientation(tmp_path):
    directory, exif = write_object(tmp_path / "a", views := render_orbit_views(3)), Image.Exif()
    exif[274] = 6
    to_rgba_image(views[0]).save(directory / "0.png", exif=exif)
    edit_transforms(directory, lambda scene: scene.update(w=64, h=48))
    assert_same_views(import_to_sibling(directory).item(0).views, views, atol=1 / 255)


def test_instant_ngp_depth_and_nerfstudio_splits(tmp_path):
    directory = write_object(tmp_path / "a", views := render_orbit_views(4))

    def change(scene):
        scene.update(integer_depth_scale=1e-4, aabb_scale=16, test_filenames=["./3.png"], camera_model="OPENCV")
        for index, frame in enumerate(scene["frames"]):
            Image.fromarray((views.depth[index] * 1e4).round().numpy().astype("u2")).save(directory / f"d{index}.png")
            frame.update(depth_path=f"d{index}.png")
        scene["frames"][0]["file_path"] = "C:\\Users\\someone\\a\\0.png"

    edit_transforms(directory, change)
    dataset = import_to_sibling(directory)
    assert (list(dataset.names), list(dataset.splits)) == (["a_train", "a_test"], ["train", "test"])
    assert_same_views(dataset.item(0).views, views[:3], atol=1 / 255)
    assert_same_views(dataset.item(1).views, views[3:], atol=1 / 255)


def test_oversized_image_is_rejected_from_its_header(scene):
    for file in scene[0].glob("*.png"):
        Image.new("1", (9000, 9000)).save(file)
    assert_import_refused(scene[0], "limit")


def write_colmap(directory, views, frame, model="PINHOLE", coefficients=()):
    """Write a text model, following COLMAP's specification, of the scene transformed by `frame`."""
    (sparse := directory / "sparse/0").mkdir(parents=True)
    (directory / "images").mkdir()
    (directory / "masks").mkdir()
    (height, width), intrinsics, rows = views.cameras.size, views.cameras.intrinsics[0].tolist(), []
    (sparse / "cameras.txt").write_text(
        f"1 {model} {width} {height} {' '.join(map(str, [*intrinsics, *coefficients]))}\n"
    )
    for index in range(len(views.mask)):
        pose = views.cameras.pose[index].double().numpy() @ np.linalg.inv(frame) * np.linalg.norm(frame[:3, 0])
        numbers = [*Rotation.from_matrix(pose[:, :3]).as_quat(scalar_first=True), *pose[:, 3]]
        rows.append(f"{index + 1} {' '.join(map(str, numbers))} 1 vue é {index}.png\n\n")
        to_rgba_image(views[index]).convert("RGB").save(directory / f"images/vue é {index}.png")
        to_rgba_image(views[index]).getchannel("A").save(directory / f"masks/vue é {index}.png.png")
    (sparse / "images.txt").write_text("".join(rows), "utf-8-sig", newline="\r\n")
    return directory


def test_colmap_up_axis_and_cube_are_estimated_in_any_frame(tmp_path):
    frame = np.eye(4)
    frame[:3, :3], frame[:3, 3] = 7 * Rotation.from_rotvec([1, 2, 0.5]).as_matrix(), (3, -40, 9)
    item = import_to_sibling(write_colmap(tmp_path / "a", views := render_orbit_views(), frame)).item(0)
    assert torch.equal(item.views.mask, views.mask)
    assert compute_mask_hit_fraction(item, transform_points(frame, get_occupied_points())) > 0.98
    assert item.to_user[:3, 2] @ frame[:3, 2] / np.linalg.norm(item.to_user[:3, 2]) == pytest.approx(7, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "coefficients"),
    [
        ("OPENCV", {"k1": -0.3, "k2": 0.1, "p1": 0.02, "p2": -0.03}),
        ("OPENCV_FISHEYE", {"k1": 0.1, "k2": 0.2, "k3": -0.1, "k4": 0.3}),
    ],
)
def test_distortion_models_match_colmap(tmp_path, model, coefficients):
    cube = {"centre": (0, 0, 0), "half_side": 1.2, "up": "z"}
    reference = u3d.import_data(
        write_colmap(tmp_path / "a", views := render_orbit_views(), np.eye(4), model, coefficients.values()),
        tmp_path / "a.h5",
        **cube,
    )
    edit_transforms(write_object(tmp_path / "b", views), lambda scene: scene.update(camera_model=model, **coefficients))
    actual = import_to_sibling(tmp_path / "b", **cube).item(0).views
    assert (actual.mask - views.mask).abs().max() > 0.1
    assert (actual.mask - reference.item(0).views.mask).abs().max() < 0.01


def test_r2n2_camera_positions_follow_the_format(tmp_path):
    (directory := tmp_path / "a/rendering").mkdir(parents=True)
    azimuths, rows = torch.tensor([20.0, 140, 260]), ""
    views = u3d.cast(
        make_asymmetric_solid(),
        u3d.Camera.orbit(-azimuths, 25, (32, 32), 2 * 1.75, math.degrees(2 * math.atan(16 / 35))),
    )
    for index, azimuth in enumerate(azimuths.tolist()):
        to_rgba_image(views[index]).save(directory / f"{index:02d}.png")
        rows += f"{azimuth} 25 0 1 25\r\n"
    (directory / "rendering_metadata.txt").write_text(rows, "utf-8-sig")
    item = import_to_sibling(tmp_path / "a").item(0)
    assert_same_views(item.views, views, atol=1 / 255)
    az, el = np.radians([20, 25])
    expected = 1.75 * np.array([np.cos(el) * np.cos(az), np.sin(el), np.cos(el) * np.sin(az)])
    assert transform_points(item.to_user, item.views.cameras.position[0].numpy()) == pytest.approx(expected, abs=1e-5)


def test_the_real_plane_projects_inside_its_masks(real_data, tmp_path):
    item = u3d.import_data(real_data / "views/r2n2_plane", tmp_path / "p.h5", size=274).item(0)
    assert compute_mask_hit_fraction(item, trimesh.load(real_data / "views/r2n2_plane/truth.obj").vertices) >= 0.99


def test_the_real_statue_reprojects_the_same_from_text_and_binary(real_data, tmp_path):
    import pycolmap

    sparse = real_data / "views/statue_colmap/sparse/0"
    text, binary = (
        u3d.import_data(sparse / f"cameras.{k}", tmp_path / f"{k}.h5", size=96).item(0) for k in ("txt", "bin")
    )
    assert_same_views(text.views, binary.views, atol=2 / 255)
    model, errors, cameras = pycolmap.Reconstruction(sparse), [], text.views.cameras.resized((1200, 800))
    for index, image in enumerate(sorted(model.images.values(), key=lambda image: image.name)):
        visible = [point for point in image.points2D if point.has_point3D()]
        local = transform_points(
            np.linalg.inv(text.to_user), np.array([model.points3D[point.point3D_id].xyz for point in visible])
        )
        projected = cameras[index].project(torch.from_numpy(local).float().T)[0].T.numpy()
        undistorted = image.camera.cam_from_img(np.array([point.xy for point in visible])) * 2395.65 + (400, 600)
        errors += np.linalg.norm(projected - undistorted, axis=1).tolist()
    assert np.mean(errors) < 2


@pytest.mark.parametrize("stem", ["cameras", "images"])
def test_truncated_colmap_model_is_rejected(tmp_path, stem):
    import pycolmap

    sparse = write_colmap(tmp_path / "a", render_orbit_views(), np.eye(4)) / "sparse/0"
    (sparse / "points3D.txt").write_text("1 0 0 0 0 0 0 0\n")
    (sparse / "images.txt").write_text((sparse / "images.txt").read_text("utf-8-sig").replace("vue é ", ""))
    pycolmap.Reconstruction(sparse).write_binary(sparse)
    (sparse / f"{stem}.bin").write_bytes((sparse / f"{stem}.bin").read_bytes()[:-13])
    assert_import_refused(tmp_path / "a", "cannot be read|truncated")


def test_frames_outside_the_test_file_are_train_and_invalid_frames_are_reported(tmp_path, capsys):
    directory = write_object(tmp_path / "a", render_orbit_views())
    scene = json.loads((directory / "transforms.json").read_text())
    (directory / "transforms_test.json").write_text(json.dumps({"frames": scene["frames"][:2]}))
    edit_transforms(directory, lambda scene: scene["frames"][2].pop("transform_matrix"))
    Image.new("RGBA", (64, 48)).save(directory / "3.png")
    assert import_to_sibling(directory).view_counts.tolist() == [4, 2]
    stderr = capsys.readouterr().err
    assert "2.png: cannot be read as a frame: it lacks 'transform_matrix'" in stderr
    assert "3.png: its mask is empty" in stderr
