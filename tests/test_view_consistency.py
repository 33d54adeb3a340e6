"""Posed views whose masks, pixels, cameras or depth do not mean what they first seem to."""

import json
import math
import re
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from helpers import (
    TINY,
    assert_import_refused,
    assert_same_views,
    edit_transforms,
    import_to_sibling,
    make_asymmetric_solid,
    to_rgba_image,
    write_object,
)
from matplotlib.image import imsave
from PIL import Image, ImageOps
from scipy.spatial.transform import Rotation
from test_import_views import render_orbit_views, write_colmap

import u3d_pyro as u3d
from u3d_pyro.geometry.grid import get_cell_centres

VIEWS = render_orbit_views()
MASKS = VIEWS.mask.bool().numpy()
STRIPES = np.arange(64) // 8 % 3 + 1  # three labels


@pytest.fixture
def directory(tmp_path):
    return write_object(tmp_path / "a", VIEWS)


def edit_frames(directory, edit):
    edit_transforms(directory, lambda scene: [edit(index, frame) for index, frame in enumerate(scene["frames"])])


def edit_images(directory, edit, **save_options):
    for index in range(8):
        edit(Image.open(directory / f"{index}.png")).save(directory / f"{index}.png", **save_options)


def write_masks(directory, save, extension="png", keep_alpha=False):
    """Give each frame the mask file that `save(path, boolean mask)` writes."""
    for index, mask in enumerate(MASKS):
        save(directory / f"m{index}.{extension}", mask)
    edit_frames(directory, lambda index, frame: frame.update(mask_path=f"m{index}.{extension}"))
    if not keep_alpha:
        edit_images(directory, lambda image: image.convert("RGB"))


def save_array(path, values, dtype=np.uint8, **options):
    Image.fromarray(np.asarray(values).astype(dtype)).save(path, **options)


def save_palette(path, labels, colours):
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(colours)
    image.save(path)


def create_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def get_up(dataset):
    return dataset.to_user[0, :3, 2] / np.linalg.norm(dataset.to_user[0, :3, 2])


def assert_imports_original(directory, **options):
    assert_same_views(import_to_sibling(directory, **options).item(0).views, VIEWS, atol=1 / 255)


def test_consistent_views_get_no_remark_and_a_high_agreement(tmp_path, capsys):
    dataset = import_to_sibling(write_object(tmp_path / "a", VIEWS, depth=True))
    assert not capsys.readouterr().err
    assert "agree across views on 100%" in u3d.describe_dataset(dataset)


@pytest.mark.parametrize(
    "save",
    [
        lambda path, mask: save_array(path, mask),
        lambda path, mask: save_array(path, mask * STRIPES),
        lambda path, mask: save_array(path, mask * STRIPES * 85),
        lambda path, mask: save_array(path, mask * STRIPES**9, np.uint16),
        lambda path, mask: save_array(path, np.where(mask, STRIPES - 1, 255)),
        lambda path, mask: save_array(path, np.where(mask, STRIPES // 2 * 2 + 1, 2)),
        lambda path, mask: imsave(path, mask),
        lambda path, mask: imsave(path, mask * STRIPES),
        lambda path, mask: imsave(path, mask, cmap="gray"),
        lambda path, mask: imsave(path, mask, cmap="binary"),
        lambda path, mask: save_palette(path, mask * STRIPES, [0, 0, 0, 128, 0, 0, 0, 0, 64, 224, 224, 192]),
        lambda path, mask: save_palette(path, mask * STRIPES, [255, 255, 255, 255, 0, 0, 0, 255, 0, 0, 0, 255]),
    ],
)
def test_labels_palettes_and_colour_maps_give_the_silhouette(directory, save):
    write_masks(directory, save)
    assert_imports_original(directory)


def test_soft_mask_edges_are_kept(directory):
    def soften(mask):
        return np.where(mask, 255, np.roll(mask, 1, 1) * 100)

    write_masks(directory, lambda path, mask: save_array(path, soften(mask)))
    assert (255 * import_to_sibling(directory).item(0).views.mask[0]).round().tolist() == soften(MASKS[0]).tolist()


def test_jpeg_masks_are_read_unless_compression_destroyed_their_values(directory):
    write_masks(directory, lambda path, mask: save_array(path, mask, quality=95), "jpg")
    assert_import_refused(directory, "has the values 0, 1")
    write_masks(directory, imsave, "jpg")
    assert ((import_to_sibling(directory).item(0).views.mask - VIEWS.mask).abs() > 0.5).float().mean() < 0.002


@pytest.mark.parametrize("inverted", [range(8), [1, 5]])
def test_inverted_masks_are_inverted_with_a_remark(directory, capsys, inverted):
    write_masks(directory, lambda path, mask: save_array(path, 255 * (mask ^ (int(path.stem[1]) in inverted))))
    assert_imports_original(directory)
    assert f"inverted {len(inverted)} masks" in capsys.readouterr().err


def test_masks_that_cannot_be_checked_need_the_flag(directory):
    write_masks(directory, lambda path, mask: save_array(path, 255 * ~mask))
    edit_transforms(directory, lambda scene: scene.update(frames=scene["frames"][:1]))
    assert_import_refused(directory, "inverted.*--masks black")
    assert_same_views(import_to_sibling(directory, masks="black").item(0).views, VIEWS[:1], atol=1 / 255)


def test_an_inverted_mask_of_an_unposed_image_needs_the_flag(tmp_path):
    to_rgba_image(VIEWS[0]).convert("RGB").save(tmp_path / "a.png")
    save_array(tmp_path / "a_mask.png", 255 * ~MASKS[0])
    assert_import_refused(tmp_path / "a.png", "inverted")
    assert torch.equal(import_to_sibling(tmp_path / "a.png", masks="black").item(0).views.mask, VIEWS.mask[:1])


@pytest.mark.parametrize("tool", ["nerfstudio", "instant-ngp"])
def test_ignored_pixels_are_missing_and_alpha_is_the_silhouette(directory, tool):
    known = np.ones((48, 64), bool)
    known[28:] = False
    if tool == "nerfstudio":
        save_array(directory / "mask.png", 255 * known)
        edit_frames(directory, lambda _, frame: frame.update(mask_path="mask.png"))
    else:
        for index in range(8):
            save_array(directory / f"dynamic_mask_{index}.png", 255 * ~known)
    views = import_to_sibling(directory).item(0).views
    assert (views.known.numpy() == known).all()
    assert (views.mask.numpy() == MASKS * known).all()


def test_a_shared_mask_is_no_silhouette(directory):
    save_array(directory / "mask.png", np.pad(np.full((28, 44), 255), 10))
    edit_frames(directory, lambda _, frame: frame.update(mask_path="mask.png"))
    edit_images(directory, lambda image: image.convert("RGB"))
    assert_import_refused(directory, "mask of every frame")


def test_masks_of_another_size_are_named_with_both_sizes(directory, capsys):
    write_masks(directory, lambda path, mask: save_array(path, 255 * mask[1:-2, 2:-2]))
    assert_import_refused(directory, "is 60 × 45, but its image is 64 × 48")
    write_masks(directory, lambda path, mask: save_array(path, 255 * mask.repeat(2, 0).repeat(2, 1)))
    assert_imports_original(directory)
    assert "from 128 × 96 to its image's 64 × 48" in capsys.readouterr().err


def test_one_contradictory_view_is_skipped(directory, capsys):
    to_rgba_image(VIEWS[3]).rotate(0, translate=(22, 0)).save(directory / "3.png")
    assert_same_views(import_to_sibling(directory).item(0).views, VIEWS[[0, 1, 2, 4, 5, 6, 7]], atol=1 / 255)
    assert "3.png: its mask or pose contradicts" in capsys.readouterr().err


def test_masks_of_other_frames_are_refused_and_show_reports_them(directory):
    edit_frames(directory, lambda index, frame: frame.update(file_path=f"{3 * index % 8}.png"))
    assert_import_refused(directory, "agree with the other views' masks")
    summary = u3d.describe_dataset(import_to_sibling(directory, masks="white"))
    assert int(re.search(r"agree across views on (\d+)%", summary)[1]) < 60


def test_the_most_frequent_cause_is_named(directory):
    edit_images(directory, lambda image: Image.new("RGB", image.size))
    (directory / "0.png").unlink()
    assert_import_refused(directory, "7 fail like .*has no mask")


def save_16_bit_rgb(path, values):
    """Write a PNG from its specification, since Pillow cannot."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + struct.pack(">IIBBBBB", 64, 48, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    content = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(content))


@pytest.mark.parametrize(
    ("extension", "save"),
    [
        ("png", lambda path, grey: save_array(path, np.round(4095 * grey), np.uint16)),
        ("png", lambda path, grey: save_16_bit_rgb(path, np.round(4095 * grey)[..., None].repeat(3, 2))),
        ("png", lambda path, grey: save_16_bit_rgb(path, np.round(65535 * grey)[..., None].repeat(3, 2))),
        ("tif", lambda path, grey: save_array(path, grey, np.float32)),
    ],
)
def test_12_bit_and_float_images_keep_their_brightness(directory, extension, save):
    write_masks(directory, save_array)
    grey = VIEWS.colour[..., 0] * torch.tensor([0.1, *[1] * 7])[:, None, None]  # The first would fit 10 bits.
    for index in range(8):
        save(directory / f"{index}.{extension}", grey[index].numpy())
    edit_frames(directory, lambda index, frame: frame.update(file_path=f"{index}.{extension}"))
    torch.testing.assert_close(import_to_sibling(directory).item(0).views.colour[..., 0], grey, atol=1 / 255, rtol=0)


def transform_poses(directory, left, right):
    edit_frames(
        directory, lambda _, frame: frame.update(transform_matrix=(left @ frame["transform_matrix"] @ right).tolist())
    )


@pytest.mark.parametrize(("degrees", "view_count"), [(30, 8), (-90, 8), (180, 8), (-90, 2)])
def test_up_follows_from_the_cameras(directory, capsys, degrees, view_count):
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.from_euler("x", degrees, degrees=True).as_matrix()
    transform_poses(directory, rotation, np.eye(4))
    edit_transforms(directory, lambda scene: scene.update(frames=scene["frames"][:view_count]))
    assert get_up(import_to_sibling(directory)) == pytest.approx(rotation[:3, 2], abs=0.01)
    assert "judging by its cameras" in capsys.readouterr().err


def test_up_is_taken_from_the_flag_or_the_file(directory, run_command):
    assert "up 0 -0.6 0.8" in run_command(f"data import {directory} --up 0 -3 4 --out vector.h5")
    assert "up 0 -1 0" in run_command(f"data import --up=-y {directory} --out axis.h5")
    edit_transforms(directory, lambda scene: scene.update(up=[2, 0, 0]))
    assert get_up(import_to_sibling(directory)) == pytest.approx([1, 0, 0])


@pytest.mark.parametrize("is_mask_upright", [False, True])
@pytest.mark.parametrize(("orientation", "degrees"), [(3, 180), (6, 90), (8, -90)])
def test_poses_are_of_the_stored_pixels_and_exif_gives_up(tmp_path, orientation, degrees, is_mask_upright):
    upright = render_orbit_views(size=(48, 48)).cameras
    roll = torch.from_numpy(Rotation.from_euler("z", -degrees, degrees=True).as_matrix()).float()
    stored = u3d.cast(make_asymmetric_solid(), u3d.Camera(upright.intrinsics, roll @ upright.pose, upright.size))
    directory = write_object(tmp_path / "a", stored)
    edit_images(directory, lambda image: image, exif=create_exif(orientation))
    displayed = np.asarray(ImageOps.exif_transpose(Image.open(directory / "0.png")))[..., 3] / 255
    assert np.abs(displayed - u3d.cast(make_asymmetric_solid(), upright).mask[0].numpy()).mean() < 1e-3
    for index in range(8):
        image = Image.open(directory / f"{index}.png")
        alpha = np.asarray(ImageOps.exif_transpose(image) if is_mask_upright else image)[..., 3]
        save_array(directory / f"m{index}.png", alpha)
    edit_frames(directory, lambda index, frame: frame.update(mask_path=f"m{index}.png"))
    edit_images(directory, lambda image: image.convert("RGB"), exif=create_exif(orientation))
    assert_same_views(import_to_sibling(directory).item(0).views, stored, atol=1 / 255)


def write_depth(directory, depth, extension, **keys):
    for index, values in enumerate(depth.numpy()):
        path = directory / f"d{index}.{extension}"
        np.save(path, values) if extension == "npy" else save_array(path, values.round(), np.uint16)
    edit_frames(directory, lambda index, frame: frame.update(depth_file_path=f"d{index}.{extension}"))
    edit_transforms(directory, lambda scene: scene.update(keys))


@pytest.mark.parametrize(
    ("factor", "keys"),
    [(500, {"depth_unit_scale_factor": 0.002}), (1000, {}), (1, {"depth_unit_scale_factor": 0.001})],
)
def test_npy_depth_is_read_in_the_units_that_fit(directory, factor, keys):
    write_depth(directory, factor * VIEWS.depth, "npy", **keys)
    torch.testing.assert_close(import_to_sibling(directory).item(0).views.depth, VIEWS.depth)


def test_depth_in_unknown_units_is_dropped_and_the_factor_is_named(directory, capsys):
    write_depth(directory, VIEWS.depth / 0.004, "png")
    assert "depth" not in import_to_sibling(directory).kinds
    assert "--depth-scale 0.004 would fit" in capsys.readouterr().err
    depth = u3d.import_data(directory, directory.with_name("b.h5"), depth_scale=0.004).item(0).views.depth
    torch.testing.assert_close(depth, VIEWS.depth, atol=0.003, rtol=0)


def test_reconstruct_takes_the_flags_that_the_check_names(directory, data, run_command):
    u3d.create_run(data, u3d.Config(**TINY)).save("run")
    write_masks(directory, lambda path, mask: save_array(path, 255 * mask[1:-2, 2:-2]))
    write_depth(directory, VIEWS.depth / 0.004, "png")
    command = f"reconstruct run {directory} --out shapes --samples 2 --formats obj"
    assert "--masks white" in run_command(command, 1)
    assert "--depth-scale 0.004" in run_command(f"{command} --masks white", 1)
    run_command(f"{command} --masks white --depth-scale 0.004")
    assert (directory.with_name("shapes") / "a/summary.png").exists()


def test_a_reading_far_outside_the_cube_is_no_reading(directory):
    is_valid = torch.arange(64) % 3 == 0
    write_depth(directory, (1000 * VIEWS.depth).where(is_valid, 65535), "png")
    torch.testing.assert_close(
        import_to_sibling(directory).item(0).views.depth, VIEWS.depth * is_valid, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("scales", [(0.5, 0.5, 0.5, 1), (0.8, 0.8, 1, 1)])
def test_scaled_poses_are_normalised(directory, capsys, scales):
    transform_poses(directory, np.eye(4), np.diag(scales))
    assert_imports_original(directory)
    assert "in 8 of 8 frames, normalised" in capsys.readouterr().err


def test_the_largest_colmap_model_is_read_with_downscaled_directories(tmp_path):
    sparse = write_colmap(tmp_path / "a", VIEWS, np.eye(4)) / "sparse"
    shutil.copytree(sparse / "0", sparse / "2")
    (sparse / "0/images.txt").write_bytes(b"\n".join((sparse / "0/images.txt").read_bytes().splitlines()[:6]))
    (sparse / "2/cameras.txt").write_text(
        f"1 PINHOLE 128 96 {' '.join(map(str, (2 * VIEWS.cameras.intrinsics[0]).tolist()))}"
    )
    for name in ("images", "masks"):
        (tmp_path / "a" / name).rename(tmp_path / "a" / f"{name}_2")
    assert_imports_original(tmp_path / "a", centre=(0, 0, 0), half_side=1, up="z")


@pytest.mark.parametrize("size", [{}, {"w": 256, "h": 192}])
def test_downscaled_nerfstudio_directories_replace_missing_files(directory, size):
    write_masks(directory, save_array)
    write_depth(directory, VIEWS.depth, "npy", **size)

    def move_files(_, frame):
        frame.update({key: 4 * frame[key] for key in ("fl_x", "fl_y", "cx", "cy")})
        for key, parent in (("file_path", "images"), ("mask_path", "masks"), ("depth_file_path", "depths")):
            (directory / f"{parent}_4").mkdir(exist_ok=True)
            (directory / frame[key]).rename(directory / f"{parent}_4" / frame[key])
            frame[key] = f"{parent}/{frame[key]}"

    edit_frames(directory, move_files)
    assert_imports_original(directory)


@pytest.mark.parametrize(
    ("scene_keys", "frame_keys"),
    [
        ({"x_fov": 60, "fl_x": 999}, {}),
        ({"fl_x": 999, "fl_y": 999}, {"camera_angle_x": math.radians(60)}),
        ({"x_fov": 10, "is_fisheye": False, "latlong": False}, {"fl_y": 32 * math.sqrt(3), "fl_x": 32 * math.sqrt(3)}),
    ],
)
def test_focal_lengths_have_the_precedence_of_instant_ngp(directory, scene_keys, frame_keys):
    scene = json.loads((directory / "transforms.json").read_text())
    frames = [{"file_path": x["file_path"], "transform_matrix_start": x["transform_matrix"]} for x in scene["frames"]]
    (directory / "transforms.json").write_text(json.dumps(scene_keys | {"frames": [x | frame_keys for x in frames]}))
    assert_imports_original(directory)


@pytest.mark.parametrize(
    "key", ["orthographic", "latlong", "equirectangular", "ftheta_p0", "from_mitsuba", "k5", "transform_matrix_end"]
)
def test_unsupported_cameras_are_refused_by_name(directory, key):
    edit_transforms(directory, lambda scene: scene.update({key: 1}))
    assert_import_refused(directory, f"{key}.* not supported")


@pytest.mark.parametrize("key", ["black_transparent", "alpha file"])
def test_instant_ngp_transparency_is_applied(directory, key):
    edit_images(directory, lambda image: image.convert("RGB"))
    edit_transforms(directory, lambda scene: scene.update({key: True}))
    for index, mask in enumerate(MASKS if key == "alpha file" else ()):
        save_array(directory / f"{index}.png.alpha.png", 255 * mask)
    assert_imports_original(directory)


def test_without_a_pose_estimator_one_image_must_be_framed_like_the_training_images(data, tmp_path):
    from u3d_pyro.data.domain import Domain

    dataset = u3d.Dataset(data)
    domain, image = (
        Domain.from_dataset(dataset, u3d.Config(architecture="slabs")),
        to_rgba_image(dataset.item(0).views[0]),
    )
    image.save(tmp_path / "whole.png")
    assert u3d.read_picture(tmp_path / "whole.png", domain, 0, 20).views.mask.sum() > 0
    for fix, framed in (("Pad", image.crop(image.getbbox())), ("Crop", ImageOps.expand(image, 60))):
        framed.save(tmp_path / "framed.png")
        with pytest.raises(u3d.InputError, match=f"framed unlike the training images.*{fix} the image"):
            u3d.read_picture(tmp_path / "framed.png", domain, 0, 20)


def test_close_ups_are_not_inverted(tmp_path):
    solid = torch.linalg.vector_norm(get_cell_centres(16).view(3, 16, 16, 16), dim=0) < 0.9
    views = u3d.cast(solid, u3d.Camera.orbit(torch.arange(8) * 45.0, 20, (32, 32), field_of_view=21))
    assert 0.5 < views.mask[:, 0].mean() < 1
    directory = write_object(tmp_path / "a", views)
    assert torch.equal(import_to_sibling(directory, centre=(0, 0, 0), half_side=1).item(0).views.mask, views.mask)


def test_cameras_inside_the_default_cube_need_parallax_or_a_cube(tmp_path):
    assert_import_refused(write_object(tmp_path / "a", VIEWS[:1], half_side=0.1), "too little parallax")
