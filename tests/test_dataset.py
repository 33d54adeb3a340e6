import pickle
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from helpers import assert_same_views, make_asymmetric_solid, make_random_views

import u3d_pyro as u3d


def test_round_trip_with_differing_view_counts(tmp_path):
    views = make_random_views(2, 4, colours=3)
    items = [
        u3d.Item("é <b>", "train", "chair", make_asymmetric_solid(), views[0]),
        u3d.Item("b", "test", "", ~make_asymmetric_solid(), views[1, :2]),
    ]
    dataset = pickle.loads(pickle.dumps(u3d.write_dataset(tmp_path / "d.h5", items)))
    for index, item in enumerate(items):
        actual = dataset.item(index)
        assert (actual.name, actual.split, actual.label) == (item.name, item.split, item.label)
        assert torch.equal(actual.volume, item.volume)
        assert_same_views(actual.views, item.views, atol=1 / 255)
    padded = dataset.views(np.array([1, 0]), np.arange(3)[None])
    assert padded.known.any((2, 3)).tolist() == [[True, True, False], [True, True, True]]


def test_file_is_versioned_chunked_and_compressed(data):
    with h5py.File(data) as file:
        assert file.attrs["version"] == 4
        for key in ("volumes", "views/mask", "views/depth", "views/colour"):
            assert (file[key].chunks[0], file[key].compression) == (1, "gzip")


def test_validation_split_is_a_seeded_fraction_of_train(tmp_path):
    first, same_seed, other_seed = (
        u3d.make_primitives(tmp_path / f"{name}.h5", objects=100, seed=seed)
        for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    assert (len(first.split("val")), len(first.split("test"))) == (4, 10)
    assert first.fingerprint == same_seed.fingerprint
    assert first.split("val").tolist() != other_seed.split("val").tolist()


def test_primitives_have_the_requested_size(tmp_path):
    dataset = u3d.make_primitives(tmp_path / "p.h5", objects=60, sides=(16, 16), shift=0)
    sizes = dataset.volumes(np.arange(60)).sum((1, 2, 3)).numpy() / 16**3
    assert len(set(dataset.labels)) == 6
    for label, fraction in {"cube": 1, "sphere": np.pi / 6, "pyramid": 1 / 3}.items():
        assert sizes[dataset.labels == label] == pytest.approx(fraction, rel=0.05)


def test_rendered_cameras_follow_the_protocol(data):
    cameras = u3d.Dataset(data).cameras(np.arange(40), np.arange(6)[None])
    assert cameras.position.norm(dim=-1).numpy() == pytest.approx(4, abs=1e-5)
    assert -20 <= cameras.elevation.min() < -17
    assert 47 < cameras.elevation.max() <= 50
    assert (2 * torch.atan(12 / cameras.intrinsics[..., 0]).rad2deg()).numpy() == pytest.approx(52)


def test_duplicates_are_detected_after_volumes_are_dropped(tmp_path):
    items = [u3d.Item(name, split, volume=make_asymmetric_solid()) for name, split in (("a", "train"), ("b", "test"))]
    u3d.write_dataset(tmp_path / "v.h5", items)
    assert u3d.render_dataset(tmp_path / "v.h5", tmp_path / "r.h5", volumes=False).leaked.tolist() == [False, True]


def test_invalid_objects_leave_no_file(tmp_path):
    views = make_random_views(1, 2)[0]
    cases = {
        "that of the preceding objects": u3d.Item("b", views=replace(views, depth=None)),
        "NaN": u3d.Item("b", views=replace(views, mask=views.mask * torch.nan)),
        "rigid": u3d.Item("b", views=replace(views, cameras=replace(views.cameras, pose=2 * views.cameras.pose))),
        "named 'a'": u3d.Item("a", views=views),
    }
    for message, item in cases.items():
        with pytest.raises(u3d.InputError, match=message):
            u3d.write_dataset(tmp_path / "d.h5", [u3d.Item("a", views=views), item])
    assert not list(tmp_path.iterdir())


def test_missing_corrupt_foreign_and_newer_files_are_rejected(data, tmp_path):
    path, content = tmp_path / "d.h5", bytearray(data.read_bytes())
    with pytest.raises(u3d.InputError, match=r"d\.h5: no such file"):
        u3d.Dataset(path)
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(u3d.InputError, match=r"d\.h5: cannot be read"):
        u3d.Dataset(path)
    with h5py.File(data) as file:
        content[file["views/depth"].id.get_chunk_info(0).byte_offset + 50] ^= 0xFF
    path.write_bytes(content)
    with pytest.raises(u3d.InputError, match=r"d\.h5: cannot be read"):
        u3d.Dataset(path).item(0)
    for attributes, message in (({}, "not a u3d dataset"), ({"format": "u3d-dataset", "version": 99}, "newer")):
        with h5py.File(tmp_path / "other.h5", "w") as file:
            file.attrs.update(attributes)
        with pytest.raises(u3d.InputError, match=message):
            u3d.Dataset(tmp_path / "other.h5")


@pytest.mark.parametrize("version", [1, 2])
def test_older_formats_are_rejected_with_a_hint_to_import_again(tmp_path, version):
    path = u3d.write_dataset(tmp_path / "old.h5", [u3d.Item("a", volume=make_asymmetric_solid())]).path
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = version
        del file["mesh_counts"], file.attrs["posed"], file.attrs["painted"]
    message = rf"old\.h5: dataset format {version} is older than format 3; import the data again"
    with pytest.raises(u3d.InputError, match=message):
        u3d.Dataset(path)
    with pytest.raises(u3d.InputError, match=message):
        u3d.import_data(path, tmp_path / "new.h5")
