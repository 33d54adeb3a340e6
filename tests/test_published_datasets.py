"""Each writer here follows its dataset's own loader, and not our reader."""

import gzip
import json
import shutil

import numpy as np
import pytest
import torch
from helpers import make_asymmetric_solid, to_rgba_image
from PIL import Image

import u3d_pyro as u3d

SIZE = 40, 56
Y_UP = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])  # from z-up to y-up coordinates


def make_views(shift=0, size=SIZE):
    azimuth = torch.arange(12) * 30.0 + 7
    cameras = u3d.Camera.orbit(azimuth, 25 + 15 * azimuth.sin(), size, 5)
    cameras = u3d.Camera(cameras.intrinsics + torch.tensor([0, 0, 3, -2]), cameras.pose, size)
    views = u3d.cast(make_asymmetric_solid().roll(shift, 1), cameras)
    return u3d.Views(cameras, views.mask, colour=0.9 * views.colour)


def get_pose(view, rotation, scale):
    """World to camera, in a world that is the cube rotated and scaled."""
    pose = view.cameras.pose.double().numpy()
    return np.block([[pose[:, :3] @ rotation.T, scale * pose[:, 3:]], [0, 0, 0, 1]])


def save_on_white(view, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = to_rgba_image(view)
    Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB").save(path)


def save_mask(view, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    to_rgba_image(view).getchannel("A").save(path)


def write_srn(directory, views):
    (directory / "pose").mkdir(parents=True)
    for index in range(len(views.mask)):
        save_on_white(views[index], directory / f"rgb/{index:06}.png")
        matrix = np.linalg.inv(get_pose(views[index], np.eye(3), 0.5))
        (directory / f"pose/{index:06}.txt").write_text(" ".join(map(str, matrix.ravel())) + "\n")
    f, _, cx, cy = views.cameras.intrinsics[0].tolist()
    (directory / "intrinsics.txt").write_text(f"{f} {cx} {cy} 0.\n0. 0. 0.\n1.\n{SIZE[0]} {SIZE[1]}\n")


def write_nmr(directory, views):
    arrays = {}
    for index in range(len(views.mask)):
        save_on_white(views[index], directory / f"image/{index:04}.png")
        save_mask(views[index], directory / f"mask/{index:04}.png")
        fx, fy, cx, cy = views.cameras.intrinsics[index].numpy() * 2 / (SIZE[::-1] * 2)
        arrays[f"camera_mat_{index}"] = np.array([[fx, 0, cx - 1, 0], [0, fy, cy - 1, 0], *np.eye(4)[2:]])
        arrays[f"world_mat_{index}"] = get_pose(views[index], Y_UP, 0.5)
        arrays[f"world_mat_inv_{index}"] = np.linalg.inv(arrays[f"world_mat_{index}"])
    np.savez(directory / "cameras.npz", **arrays)


def write_co3d(category, sequences, intrinsics_format="ndc_isotropic"):
    frames = []
    for name, views in sequences.items():
        for index in reversed(range(len(views.mask))):
            paths = {kind: f"{category.name}/{name}/{kind}s/frame{index:06}.png" for kind in ("image", "mask")}
            save_on_white(views[index], category.parent / paths["image"])
            save_mask(views[index], category.parent / paths["mask"])
            pose, (focal, centre) = (
                get_pose(views[index], -Y_UP * [[-1], [1], [1]], 3),
                views.cameras.intrinsics[index].numpy().reshape(2, 2),
            )
            rotation, translation = pose[:3, :3].T * [-1, -1, 1], pose[:3, 3] * [-1, -1, 1]
            half_size = np.array(SIZE[::-1]) / 2
            unit = min(half_size) if intrinsics_format == "ndc_isotropic" else half_size
            viewpoint = {
                "R": rotation,
                "T": translation,
                "focal_length": focal / unit,
                "principal_point": (half_size - centre) / unit,
            }
            viewpoint = {key: value.tolist() for key, value in viewpoint.items()}
            frame = {"sequence_name": name, "frame_number": index, "image": {"path": paths["image"], "size": SIZE}}
            viewpoint |= {"intrinsics_format": intrinsics_format} if intrinsics_format else {}
            frames.append(frame | {"mask": {"path": paths["mask"]}, "viewpoint": viewpoint})
    (category / "frame_annotations.jgz").write_bytes(gzip.compress(json.dumps(frames).encode()))


def assert_same_scene(item, views, rotation, scale):
    """The cameras project the file's world as the original ones project the cube, and z is up."""
    to_cube = np.linalg.inv(item.to_user) @ np.block([[scale * rotation, np.zeros((3, 1))], [0, 0, 0, 1]])
    points = torch.rand(4, 20).index_fill(0, torch.tensor(3), 1)
    actual, _ = item.views.cameras.project((torch.from_numpy(to_cube).float() @ points)[:3])
    torch.testing.assert_close(actual, views.cameras.project(points[:3])[0], atol=1e-2, rtol=0)
    assert to_cube[2, 2] / np.linalg.norm(to_cube[2, :3]) > 0.99
    assert torch.equal(item.views.mask, views.mask)
    torch.testing.assert_close(item.views.pixels("colour"), views.pixels("colour"), atol=0.005, rtol=0)


def test_srn_has_masks_from_its_white_background_and_splits_from_its_directories(tmp_path):
    directories = ["chairs_train/chairs_2.0_train/a", "chairs_val/b", "chairs_test/c"]
    for shift, directory in enumerate(directories):
        write_srn(tmp_path / "srn" / directory, make_views(shift))
    dataset = u3d.import_data(tmp_path / "srn", tmp_path / "d.h5")
    assert list(zip(dataset.names, dataset.splits, strict=True)) == [("a", "train"), ("b", "val"), ("c", "test")]
    assert_same_scene(dataset.item(1), make_views(1), np.eye(3), 0.5)
    np.testing.assert_allclose(dataset.to_user[1], np.diag([0.5, 0.5, 0.5, 1]))


def test_nmr_has_splits_from_its_lists_and_labels_from_its_categories(tmp_path, capsys):
    category = tmp_path / "NMR_Dataset/03001627"
    for shift, name in enumerate("abcd"):
        write_nmr(category / name, make_views(shift - 1))
    for split, names in {"train": "b\r\n", "val": "c", "test": "a\n"}.items():
        (category / f"softras_{split}.lst").write_text(names)
    dataset = u3d.import_data(category.parent, tmp_path / "d.h5")
    assert dict(zip(dataset.names, dataset.splits, strict=True)) == {"a": "test", "b": "train", "c": "val"}
    assert set(dataset.labels) == {"03001627"}
    assert "d: is in none of the files" in " ".join(capsys.readouterr().err.split())
    assert_same_scene(dataset.item(1), make_views(), Y_UP, 0.5)


@pytest.mark.parametrize("intrinsics_format", ["ndc_isotropic", None])
def test_co3d_has_an_object_for_each_sequence_and_never_trains_on_a_held_out_one(intrinsics_format, tmp_path, capsys):
    category = tmp_path / "co3d/hydrant"
    write_co3d(category, {name: make_views(shift) for shift, name in enumerate("abc")}, intrinsics_format)
    rows = {name: [name, 0, ""] for name in "abc"}
    if intrinsics_format:
        (category / "set_lists").mkdir()
        lists = {"train": list(rows.values()), "val": [rows["b"], rows["c"]], "test": [rows["c"]]}
        (category / "set_lists/set_lists_fewview_dev.json").write_text(json.dumps(lists))
    else:
        lists = {"train_known": [rows["a"]], "val_known": [rows["b"]], "test_known": [rows["c"]]}
        (category / "set_lists.json").write_text(json.dumps(lists))
    dataset = u3d.import_data(category.parent, tmp_path / "d.h5")
    assert list(zip(dataset.names, dataset.splits, strict=True)) == [("a", "train"), ("b", "val"), ("c", "test")]
    assert "Skipped" not in capsys.readouterr().err
    assert_same_scene(dataset.item(0), make_views(), -Y_UP * [[-1], [1], [1]], 3)
    assert u3d.import_data(category / "c", tmp_path / "c.h5").splits.tolist() == ["test"]


@pytest.mark.parametrize(
    ("writer", "damage", "message"),
    [
        (write_srn, lambda path: (path / "intrinsics.txt").write_text("131 64 64"), "intrinsics.txt: has 3 numbers"),
        (write_srn, lambda path: shutil.rmtree(path / "pose"), "000000.txt: no such file"),
        (write_nmr, lambda path: (path / "image/0003.png").unlink(), "has 12 cameras for 11 images"),
        (write_nmr, lambda path: (path / "cameras.npz").write_text("x"), "cameras.npz: cannot be read"),
        (
            lambda path, views: write_co3d(path.parent, {path.name: views}),
            lambda path: (path.parent / "frame_annotations.jgz").write_text("[]"),
            "frame_annotations.jgz: cannot be read",
        ),
    ],
)
def test_a_damaged_object_is_refused_with_its_file_and_cause(writer, damage, message, tmp_path):
    writer(directory := tmp_path / "category/a", make_views())
    damage(directory)
    with pytest.raises(u3d.InputError, match=message):
        u3d.import_data(directory, tmp_path / "d.h5")
