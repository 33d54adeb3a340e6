import io
import os
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from helpers import assert_import_refused, import_to_sibling, make_asymmetric_solid

import u3d_pyro as u3d
from u3d_pyro.evaluation.metrics import compute_iou
from u3d_pyro.geometry.frame import transform_points
from u3d_pyro.geometry.grid import dilate, get_cell_centres


@pytest.mark.parametrize(
    "convert",
    [
        lambda v: v,
        lambda v: v.astype("f2") * 0.9,
        lambda v: v.astype("u1") * 255,
        np.asfortranarray,
        lambda v: v[None, ..., None],
    ],
)
def test_volume_imports_with_any_dtype_and_layout(tmp_path, convert):
    np.save(tmp_path / "v.npy", convert(make_asymmetric_solid().numpy()))
    assert torch.equal(import_to_sibling(tmp_path / "v.npy").item(0).volume, make_asymmetric_solid())


def test_npz_keys_determine_splits_and_labels_and_skipped_volumes_are_reported(tmp_path, capsys):
    a, b, empty = make_asymmetric_solid().numpy(), make_asymmetric_solid().flip(0).numpy(), np.zeros((16, 16, 16), bool)
    np.savez(tmp_path / "v.npz", X_test=[a, b], y_test=[7, 8], X_train=[empty, a], y_train=[1, 2])
    dataset = import_to_sibling(tmp_path / "v.npz", min_voxels=1)
    assert list(zip(dataset.splits, dataset.labels, dataset.leaked, strict=True)) == [
        ("train", "2", False),
        ("test", "7", True),
        ("test", "8", False),
    ]
    assert "1 held-out objects duplicate" in capsys.readouterr().err
    deduplicated = u3d.import_data(tmp_path / "v.npz", tmp_path / "deduplicated.h5", min_voxels=1, drop_duplicates=True)
    assert list(deduplicated.labels) == ["2", "8"]
    assert "Skipped 1 volumes with fewer than 1 voxels.\nSkipped 1 duplicates" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((2, 4, 5, 6)), "shape"),
        (np.zeros((8, 8)), "shape"),
        (np.full((4, 4, 4), np.nan), "NaN"),
        (np.linspace(-1, 1, 64).reshape(4, 4, 4), "values range from -1 to 1"),
        (np.full((4, 4, 4), None), "cannot be read"),
        (np.zeros((513, 2, 2), bool), "limit"),
    ],
)
def test_invalid_volumes_are_rejected(tmp_path, array, message):
    np.save(tmp_path / "v.npy", array)
    assert_import_refused(tmp_path / "v.npy", message)


@pytest.mark.parametrize(("name", "save"), [("v.npy", np.save), ("v.npz", np.savez_compressed)])
@pytest.mark.parametrize("end_offset", [0, 30, -30])
def test_truncated_volumes_are_rejected(tmp_path, name, save, end_offset):
    path = tmp_path / name
    save(path, make_asymmetric_solid().numpy())
    path.write_bytes(path.read_bytes()[:end_offset])
    assert_import_refused(path, "cannot be read")


def test_filtered_modelnet_has_the_benchmark_object_counts(real_data, tmp_path):
    dataset = u3d.import_data(real_data / "modelnet10_32.npz", tmp_path / "m.h5", min_voxels=50, drop_duplicates=True)
    assert (len(dataset) - len(dataset.split("test")), len(dataset.split("test"))) == (3734, 826)


def write_binvox(path, solid, corner=(0, 0, 0), side=1, dim=None):
    """Write a file following the binvox specification: y varies fastest, then z, then x."""
    n = len(solid)
    runs = b"".join(bytes([int(solid[x, y, z]), 1]) for x in range(n) for z in range(n) for y in range(n))
    header = (
        f"#binvox 1\ndim {dim or n} {dim or n} {dim or n}\ntranslate {' '.join(map(str, corner))}\nscale {side}\ndata\n"
    )
    path.write_bytes(header.encode() + runs)


def get_sorted_user_points(item):
    points = transform_points(
        item.to_user, get_cell_centres(len(item.volume)).T[item.volume.flatten()].double().numpy()
    )
    return points[np.lexsort(points.round(4).T)]


@pytest.mark.parametrize("up", ["z", "y", "-x"])
def test_binvox_position_is_preserved_for_any_up_axis(tmp_path, up):
    write_binvox(tmp_path / "v.BINVOX", make_asymmetric_solid().numpy(), (10, 20, 30), 8)
    item = import_to_sibling(tmp_path / "v.BINVOX", up=up).item(0)
    expected = (np.argwhere(make_asymmetric_solid().numpy()) + 0.5) / 2 + (10, 20, 30)
    assert get_sorted_user_points(item) == pytest.approx(expected[np.lexsort(expected.T)])
    assert item.to_user[:3, 2] == pytest.approx({"z": [0, 0, 4], "y": [0, 4, 0], "-x": [-4, 0, 0]}[up])


@pytest.mark.parametrize(("dim", "message"), [(17, "header says"), (100_000, "limit")])
def test_binvox_header_is_validated_before_allocation(tmp_path, dim, message):
    write_binvox(tmp_path / "v.binvox", make_asymmetric_solid().numpy(), dim=dim)
    assert_import_refused(tmp_path / "v.binvox", message)


def test_oversized_array_is_rejected_from_its_header(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (9000,) * 3})
    with zipfile.ZipFile(tmp_path / "v.npz", "w") as archive:
        archive.writestr("v.npy", header.getvalue())
    assert_import_refused(tmp_path / "v.npz", "limit")


def test_no_pickle_is_loaded(tmp_path):
    class UnpickleDetector:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.savez(tmp_path / "v.npz", x=make_asymmetric_solid().numpy(), y=np.array([UnpickleDetector()]))
    assert_import_refused(tmp_path / "v.npz", "cannot be read")
    assert not (tmp_path / "unpickled").exists()


def test_matlab_v5_and_v73_files_import(tmp_path):
    (tmp_path / "in").mkdir()
    scipy.io.savemat(tmp_path / "in/old.mat", {"instance": make_asymmetric_solid().numpy().astype("i1"), "scale": 2.0})
    with h5py.File(tmp_path / "in/new.mat", "w", userblock_size=512) as file:
        file["instance"] = make_asymmetric_solid().numpy().T.astype("f8")
    assert (import_to_sibling(tmp_path / "in").volumes([0, 1]) == make_asymmetric_solid()).all()


def test_generic_hdf5_gives_splits_and_labels_and_reports_skipped_arrays(tmp_path, capsys):
    stack = np.stack([make_asymmetric_solid().roll(k, 0).numpy() for k in range(3)])
    with h5py.File(tmp_path / "v.hdf5", "w") as file:
        file["train/voxels"], file["test/voxels"] = stack[:2, ..., None], stack[2:, None].astype("f4")
        file["train/labels"], file["test/labels"], file["points"] = ["é", "b"], [7], np.zeros((3, 50, 3))
    dataset = import_to_sibling(tmp_path / "v.hdf5")
    assert (dataset.volumes([0, 1, 2]).numpy() == stack).all()
    assert (list(dataset.labels), dataset.splits[2]) == (["é", "b", "7"], "test")
    assert "skipped the arrays points" in capsys.readouterr().err
    assert len(u3d.import_data(tmp_path / "v.hdf5", tmp_path / "one.h5", key="test/voxels")) == 1


def test_non_cubic_volume_is_padded_and_resampling_preserves_thin_parts(tmp_path, capsys):
    (tmp_path / "in").mkdir()
    wire = np.zeros((64, 64, 64), bool)
    wire[5, 9] = True
    for name, volume in {
        "a": make_asymmetric_solid().numpy(),
        "b": make_asymmetric_solid().numpy()[:, 2:14],
        "c": wire,
    }.items():
        np.save(tmp_path / "in" / name, volume)
    a, b, c = import_to_sibling(tmp_path / "in").volumes([0, 1, 2])
    assert torch.equal(a, b)
    assert c[1, 2].all()
    assert c.sum() == 16
    assert "Resampled 1 volumes from 64³ to 16³" in capsys.readouterr().err


def test_invalid_volume_in_a_stack_is_skipped(tmp_path, capsys):
    stack = np.stack([make_asymmetric_solid().roll(k, 0).float().numpy() for k in range(20)])
    stack[3, 0, 0, 0] = np.nan
    (tmp_path / "in").mkdir()
    for name in "ab":
        np.save(tmp_path / "in" / name, stack)
    assert len(import_to_sibling(tmp_path / "in")) == 38
    assert "b.npy, volume 3: contains NaN" in capsys.readouterr().err


def test_reimporting_a_dataset_preserves_its_fingerprint(data, tmp_path):
    assert u3d.import_data(data, tmp_path / "again.h5").fingerprint == u3d.Dataset(data).fingerprint


@pytest.mark.parametrize(
    ("voxels", "mesh"), [("chair_model", "chair_model.obj"), ("toilet_off_256", "toilet_0345.off")]
)
def test_each_real_binvox_overlays_its_mesh(real_data, tmp_path, voxels, mesh):
    reference = u3d.import_data(real_data / f"voxels/{voxels}.binvox", tmp_path / "v.h5", resolution=32).item(0)
    cube = {"centre": tuple(reference.to_user[:3, 3]), "half_side": reference.to_user[0, 0]}
    actual = u3d.import_data(real_data / "voxels" / mesh, tmp_path / "m.h5", **cube).item(0)
    assert (reference.volume & dilate(actual.volume)).sum() / reference.volume.sum() > 0.97
    assert (
        compute_iou(reference.volume, actual.volume)
        > 0.6
        > compute_iou(reference.volume.transpose(1, 2), actual.volume)
    )


@pytest.mark.parametrize(
    ("directory", "count"), [("voxels", 11), ("meshes/jets", 102), ("meshes/modelnet", 7), ("meshes/formats", 7)]
)
def test_every_real_shape_imports(real_data, tmp_path, directory, count):
    dataset = u3d.import_data(real_data / directory, tmp_path / "d.h5")
    assert (dataset.volumes(range(len(dataset))).sum((1, 2, 3)) > 50).sum() == count
