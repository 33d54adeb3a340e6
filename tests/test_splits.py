"""Split names, the automatic validation split, and the file patterns of an import."""

import numpy as np
import pytest
import torch
import trimesh
from helpers import assert_import_refused, import_to_sibling, write_object

import u3d_pyro as u3d
from u3d_pyro.data.discovery import find_sources
from u3d_pyro.data.splits import parse_split


def make_volumes(count, seed=0):
    return np.random.default_rng(seed).random((count, 4, 4, 4)) > 0.5


def find_in_tree(root, paths, **patterns):
    """Create empty files, and return the source of each relative path, and the warnings."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    sources, warnings = find_sources(root, **patterns)
    return {source.path.relative_to(root).as_posix(): source for source in sources}, warnings


def get_validation_names(dataset):
    return set(dataset.names[dataset.splits == "val"])


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("train", "train X_train Xtrain trainX TRAINING train-set trainval train_val Xtr y_tr"),
        ("val", "val valid Validation val2017 x.dev evalSet"),
        ("test", "test X_test XTest testX testset testing test_voxels modelnet10-test test01 holdout Xte X_te"),
        (None, "latest contest strain interval valve trainer device train_test_split tr te_01"),
    ],
)
def test_spellings_of_splits(expected, names):
    assert {name: parse_split(name) for name in names.split()} == dict.fromkeys(names.split(), expected)


@pytest.mark.parametrize(
    "expected",
    [
        {"Boat/a.obj": (None, "Boat"), "Train/b.obj": (None, "Train"), "Train/c.obj": (None, "Train")},
        {"test/train/a.obj": ("test", "train"), "test/train/b.obj": ("test", "train")},
        {"test/train/a.obj": ("test", "train"), "test/car/b.obj": ("test", "car"), "train/car/c.obj": ("train", "car")},
        {"train/test/a.obj": ("test", "train"), "car/train/b.obj": ("train", "car")},
        {"test_tube/a.obj": (None, "test_tube"), "toy_train/b.obj": (None, "toy_train"), "car/c.obj": (None, "car"),
         "car/d.obj": (None, "car")},
        {"Training Set/a.obj": ("train", ""), "TestData/b.obj": ("test", "")},
        {"train2017/a.obj": ("train", ""), "val2017/b.obj": ("val", ""), "extra/c.obj": (None, "extra")},
        {"cars_train/a.obj": ("train", "cars"), "cars_test/b.obj": ("test", "cars")},
        {"test/a.obj": ("test", ""), "b.obj": (None, "")},
        {"train_01.obj": ("train", ""), "test_02.obj": ("test", "")},
        {"test.obj": (None, ""), "car.obj": (None, "")},
        {"cars_test.npy": ("test", ""), "boats.npy": (None, ""), "test_tube.npy": (None, "")},
        {"test/X_train.npy": ("test", "")},
    ],
)  # fmt: skip
def test_a_path_component_is_a_split_only_where_its_siblings_are(expected, tmp_path):
    sources, warnings = find_in_tree(tmp_path, expected)
    assert {path: (source.split, source.label) for path, source in sources.items()} == expected
    assert not warnings


def test_a_class_named_test_is_reported(tmp_path):
    sources, warnings = find_in_tree(tmp_path, ["test/a.obj", "car/b.obj", "car/c.obj"])
    assert sources["test/a.obj"].label == "test"
    assert "test: is not a split" in warnings[0]


@pytest.mark.parametrize(
    ("train", "test"), [("X_train", "X_test"), ("trainX", "testX"), ("training", "Testing"), ("Xtr", "Xte")]
)
@pytest.mark.parametrize("container", ["files", "keys"])
def test_array_files_and_keys_name_their_splits(train, test, container, tmp_path):
    volumes = make_volumes(16)
    (root := tmp_path / "in").mkdir()
    if container == "keys":
        np.savez(root / "all.npz", **{test: volumes[10:], train: volumes[:10]})
    else:
        np.save(root / f"{train}.npy", volumes[:10])
        np.save(root / f"{test}.npy", volumes[10:])
        assert set(u3d.import_data(root / f"{test}.npy", tmp_path / "one.h5").splits) == {"test"}
    dataset = import_to_sibling(root)
    np.testing.assert_array_equal(dataset.volumes(dataset.split("test")), volumes[10:])


def test_label_keys_without_a_separator(tmp_path):
    np.savez(tmp_path / "in.npz", Xtrain=make_volumes(2), Ytrain=[3, 4], Xtest=make_volumes(2, 1), Ytest=[5, 6])
    dataset = import_to_sibling(tmp_path / "in.npz")
    assert list(dataset.labels[dataset.split("test")]) == ["5", "6"]


def test_a_directory_split_overrides_the_split_of_a_transforms_file(scene, tmp_path):
    for name, file_split in (("test/a", "train"), ("train/b", "test")):
        directory = write_object(tmp_path / "in" / name, scene[1])
        (directory / "transforms.json").rename(directory / f"transforms_{file_split}.json")
    dataset = import_to_sibling(tmp_path / "in")
    assert dict(zip(dataset.names, dataset.splits, strict=True)) == {"a": "test", "b": "train"}


def test_the_validation_split_is_independent_of_other_objects_order_and_names(tmp_path):
    volumes = torch.from_numpy(make_volumes(400))

    def find_validation_indices(indices, prefix, seed=0):
        items = (u3d.Item(f"{prefix}{index}", volume=volumes[index]) for index in indices)
        dataset = u3d.write_dataset(tmp_path / f"{prefix}.h5", items, seed=seed)
        return {int(name[1:]) for name in get_validation_names(dataset)}

    expected = find_validation_indices(range(400), "a")
    assert 10 <= len(expected) <= 30
    assert find_validation_indices(range(199, -1, -1), "b") == expected & set(range(200))
    assert find_validation_indices(range(400), "c", seed=1) != expected


def test_a_small_dataset_has_a_validation_object_that_was_never_a_training_object(tmp_path):
    items, trained = [u3d.Item(str(k), volume=torch.from_numpy(v)) for k, v in enumerate(make_volumes(24))], set()
    for count in range(2, 25, 2):
        dataset = u3d.write_dataset(tmp_path / f"{count}.h5", items[:count])
        validation = get_validation_names(dataset)
        assert 1 <= len(validation) <= max(1, count // 4)
        assert not validation & trained
        trained |= set(dataset.names) - validation


@pytest.mark.parametrize("kind", ["meshes", "volumes"])
def test_the_validation_split_is_independent_of_the_resolution(kind, tmp_path):
    (root := tmp_path / "in").mkdir()
    for index, volume in enumerate(make_volumes(12)):
        if kind == "meshes":
            trimesh.creation.box((4 + index % 4 * 4, 4 + index // 4 * 4, 20)).export(root / f"{index}.off")
        else:
            np.save(root / f"{index}.npy", volume)
    first, second = (u3d.import_data(root, tmp_path / f"{side}.h5", resolution=side) for side in (12, 16))
    assert get_validation_names(first) == get_validation_names(second) != set()


TREE = ["a/model.obj", "a/model_collision_0.obj", "a/Collision/part.stl", "b/deep/er/model.glb", "top.obj"]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ({"exclude": ["*collision*"]}, [0, 3, 4]),
        ({"exclude": ["collision/"]}, [0, 1, 3, 4]),
        ({"include": ["model.*"]}, [0, 3]),
        ({"include": ["**/*.obj"]}, [0, 1, 4]),
        ({"include": ["b/**/*.glb", "top.obj"]}, [3, 4]),
        ({"include": ["a"], "exclude": ["*_0.obj", "*.stl"]}, [0]),
    ],
)
def test_patterns_select_files_and_directories(patterns, expected, tmp_path):
    sources, warnings = find_in_tree(tmp_path, TREE, **patterns)
    assert set(sources) == {TREE[index] for index in expected}
    assert warnings == [f"Skipped {5 - len(expected)} of 5 files by --include and --exclude"]


def test_a_pattern_does_not_turn_a_class_into_a_split(tmp_path):
    sources, _ = find_in_tree(tmp_path, ["Train/a.obj", "Train/b.obj", "Boat/c.obj"], include=["train"])
    assert {(source.split, source.label) for source in sources.values()} == {(None, "Train")}


def test_patterns_from_the_command_line_and_their_errors(run_command, tmp_path):
    (root := tmp_path / "in").mkdir()
    for index, name in enumerate(["cup", "cup_collision", "cup_hull"]):
        np.save(root / f"{name}.npy", make_volumes(1, index)[0])
    assert_import_refused(root, r"nothing to import.*'\*\.glb' matches nothing", include="*.glb")
    assert_import_refused(root / "cup.npy", "apply to a tree", exclude="*collision*")
    assert "given 2 times" in run_command("data import in --out d.h5 --exclude a --exclude b", status=1)
    run_command("data import in --out d.h5 --exclude *collision* *hull*")
    assert list(u3d.Dataset("d.h5").names) == ["cup"]
