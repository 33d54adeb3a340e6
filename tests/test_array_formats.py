import h5py
import numpy as np
import pytest
import scipy.io
import torch
from helpers import assert_import_refused, import_to_sibling, make_asymmetric_solid

import u3d_pyro as u3d

STACK = np.stack([make_asymmetric_solid().roll(shift, 0).numpy() for shift in range(12)])


def test_numbered_files_and_hdf5_keys_are_read_in_natural_order(tmp_path):
    (tmp_path / "in").mkdir()
    with h5py.File(tmp_path / "v.h5", "w") as file:
        for index, volume in enumerate(STACK):
            np.save(tmp_path / "in" / f"{index}.npy", volume)
            file[f"shape{index}"] = volume
    for name in ("in", "v.h5"):
        dataset = u3d.import_data(tmp_path / name, tmp_path / f"{name}.out")
        np.testing.assert_array_equal(dataset.volumes(range(12)), STACK)


@pytest.mark.parametrize(
    "get_options",
    [
        lambda array: {"chunks": array.chunks, "shuffle": True, "compression": "gzip"},
        lambda array: {"chunks": array.chunks, "fletcher32": True, "compression": "gzip"},
        lambda array: {"chunks": array.chunks, "compression": "lzf"},
        lambda array: {"chunks": array.chunks},
        lambda array: {"chunks": tuple(min(side, 3) for side in array.shape), "compression": "gzip"},
        lambda array: {"chunks": (5, *array.shape[1:]), "compression": "gzip"},
        lambda array: {"chunks": array.chunks, "compression": "gzip", "dtype": array.dtype.newbyteorder(">")},
        lambda array: {},
    ],
    ids=["shuffle", "checksum", "lzf", "unfiltered", "tiles", "rows", "big-endian", "contiguous"],
)
def test_a_repacked_dataset_has_the_same_content(data, tmp_path, get_options):
    with h5py.File(data) as source, h5py.File(tmp_path / "repacked.h5", "w") as target:

        def copy_array(key, node):
            if isinstance(node, h5py.Dataset):
                options = get_options(node) | {"maxshape": node.maxshape} if node.chunks and get_options(node) else {}
                target.create_dataset(key, data=node[()], **{"dtype": node.dtype} | options)

        source.visititems(copy_array)
        target.attrs.update(source.attrs)
    actual, expected = u3d.Dataset(tmp_path / "repacked.h5"), u3d.Dataset(data)
    objects, views = np.array([7, 0, 7, 3]), np.array([[2, 0, 1]])
    assert torch.equal(actual.volumes(objects), expected.volumes(objects))
    assert torch.equal(actual.cameras(objects, views).pose, expected.cameras(objects, views).pose)
    torch.testing.assert_close(
        actual.views(objects, views).images, expected.views(objects, views).images, rtol=0, atol=0
    )


def write_matlab_v73(path, **variables):
    """Write lists as cell arrays, and strings and tuples of strings as char arrays."""

    def write_variable(key, value):
        matlab_class = "uint8"
        if isinstance(value, list):
            cells = [write_variable(f"#refs#/{key}{-index}", cell).ref for index, cell in enumerate(value)]
            value, matlab_class = np.array([cells], h5py.ref_dtype), "cell"
        elif isinstance(value, str | tuple):
            rows = [value] if isinstance(value, str) else [row.ljust(9) for row in value]
            value, matlab_class = np.array([[*map(ord, row)] for row in rows], "u2"), "char"
        file[key] = value.T
        file[key].attrs["MATLAB_class"] = np.bytes_(matlab_class)
        return file[key]

    with h5py.File(path, "w", userblock_size=512) as file:
        for key, value in variables.items():
            write_variable(key, value)


LABELS = ["chair", "table", "étagère"]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_matlab_v73(path, voxels=STACK[:3].astype("u1"), labels=tuple(LABELS)),
        lambda path: write_matlab_v73(path, voxels=STACK[:3].astype("u1"), labels=LABELS),
        lambda path: write_matlab_v73(path, voxels=[*STACK[:3].astype("u1")], labels=LABELS),
        lambda path: scipy.io.savemat(path, {"voxels": STACK[:3], "labels": np.array(LABELS)}),
        lambda path: scipy.io.savemat(path, {"voxels": STACK[:3], "labels": np.array(LABELS, object)}),
    ],
    ids=["v7.3-char", "v7.3-cell", "v7.3-cell-volumes", "v5-char", "v5-cell"],
)
def test_matlab_text_labels_are_decoded(tmp_path, write):
    write(tmp_path / "v.mat")
    dataset = import_to_sibling(tmp_path / "v.mat")
    assert list(dataset.labels) == LABELS
    np.testing.assert_array_equal(dataset.volumes(range(3)), STACK[:3])


def test_matlab_objects_and_matrices_that_are_not_one_hot_are_rejected_as_labels(tmp_path):
    write_matlab_v73(tmp_path / "v.mat", voxels=STACK[:6].astype("u1"), labels=np.ones((1, 6), "u4"))
    with h5py.File(tmp_path / "v.mat", "r+") as file:
        file["labels"].attrs.update(MATLAB_class=np.bytes_("categorical"), MATLAB_object_decode=3)
    assert_import_refused(tmp_path / "v.mat", "categorical object; convert it with cellstr")
    np.savez(tmp_path / "v.npz", x=STACK[:2], y=[[3, 7], [4, 1]])
    assert_import_refused(tmp_path / "v.npz", "not one-hot")
