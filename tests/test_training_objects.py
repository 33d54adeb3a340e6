"""A run knows its training objects by content, and never scores one silently."""

import json
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
import trimesh
from helpers import ROOT, TINY, make_asymmetric_solid, rewrite_dataset, write_object

import u3d_pyro as u3d
from u3d_pyro.data.domain import Domain
from u3d_pyro.data.row_reader import RowReader
from u3d_pyro.evaluation.baselines import find_nearest_training_objects
from u3d_pyro.evaluation.selection import select_objects
from u3d_pyro.runs.training_objects import TRAINING_OBJECTS_FILE, TrainingObjects

CONFIG = u3d.Config(**TINY | {"steps": 1, "depth": False})


def describe_evaluation(run, data, split="test"):
    return u3d.describe_scores(u3d.evaluate(run, data, split, samples=1, particles=1, objects=2).summary())


def move_to_test_split(data, path):
    return u3d.Dataset(rewrite_dataset(data, path, lambda item: replace(item, split="test", name=f"new {item.name}")))


def copy_as_format_3(data, path):
    with h5py.File(shutil.copy(data, path), "r+") as file:
        del file["digests"]
        file.attrs["version"] = 3
    return u3d.Dataset(path)


def get_held_out_names(run, dataset):
    return set(dataset.names[select_objects(run, dataset, "test", None)[0]])


def write_posed_object(directory, shift, train_count=None):
    """Write 8 views. With `train_count`, that many are in transforms_train.json and the rest in _test.json."""
    cameras = u3d.Camera.orbit(torch.arange(8) * 135.0, 20, (24, 24))
    file = write_object(directory, u3d.cast(make_asymmetric_solid().roll(shift, 1), cameras)) / "transforms.json"
    if train_count:
        frames = json.loads(file.read_text())["frames"]
        for split, subset in (("train", frames[:train_count]), ("test", frames[train_count:])):
            file.with_stem(f"transforms_{split}").write_text(json.dumps({"frames": subset}))
        file.unlink()
    return directory


def test_evaluate_and_check_skip_and_count_training_objects_in_another_file(trained, data, tmp_path):
    run, original, moved = u3d.load(trained), u3d.Dataset(data), move_to_test_split(data, tmp_path / "moved.h5")
    expected = [f"new {name}" for name in original.names[original.splits != "train"]]
    evaluation = u3d.evaluate(run, moved, samples=1, particles=1)
    check = u3d.check(run, moved, draws=19, objects=2)
    assert evaluation.names == expected
    assert set(check["scores"]["object"].values) <= set(expected)
    note = f"{40 - len(expected)} more were skipped because the run was trained on them."
    assert note in u3d.describe_scores(evaluation.summary())
    assert note in u3d.describe_check(u3d.summarise_check(check))


def test_the_train_split_is_scored_and_labelled(trained, data):
    training, held_out = (describe_evaluation(u3d.load(trained), data, split) for split in ("train", "test"))
    assert "The run was trained on 2 of them" in training
    assert "Held-out" not in training
    assert "Held-out data" in held_out
    assert "trained" not in held_out


@pytest.mark.parametrize("is_format_3", [False, True])
def test_objects_are_recognised_after_rendering_with_or_without_volumes(is_format_3, solids, tmp_path):
    source = copy_as_format_3(solids, tmp_path / "old.h5") if is_format_3 else u3d.Dataset(solids)
    run = u3d.create_run(u3d.render_dataset(source, tmp_path / "images.h5", views=2, size=16, volumes=False), CONFIG)
    moved = move_to_test_split(solids, tmp_path / "moved.h5")
    truth = u3d.render_dataset(moved, tmp_path / "truth.h5", views=1, size=8, seed=1)
    assert get_held_out_names(run, truth) == set(moved.names[source.splits != "train"])


def test_digests_computed_for_format_3_equal_the_stored_ones(data, tmp_path):
    np.testing.assert_array_equal(copy_as_format_3(data, tmp_path / "old.h5").digests, u3d.Dataset(data).digests)


def test_meshes_are_recognised_after_an_import_with_other_options(tmp_path):
    for index, name in enumerate(["first/a", "second/test/renamed", "second/test/new"]):
        (path := tmp_path / f"{name}.off").parent.mkdir(parents=True, exist_ok=True)
        trimesh.creation.box((1, 2, 3 + index // 2)).export(path)
    run = u3d.create_run(u3d.import_data(tmp_path / "first", tmp_path / "a.h5", resolution=16), u3d.VolumesConfig())
    dataset = u3d.import_data(tmp_path / "second", tmp_path / "b.h5", resolution=8, up="y")
    assert get_held_out_names(run, dataset) == {"new"}


def test_the_record_survives_saving_resuming_and_freezing(data, tmp_path):
    dataset, moved = u3d.Dataset(data), move_to_test_split(data, tmp_path / "moved.h5")
    first, second = (
        u3d.write_dataset(tmp_path / f"{k}.h5", map(dataset.item, dataset.split("train")[k::3])) for k in (0, 1)
    )
    u3d.create_run(first, CONFIG).save(tmp_path / "run")
    u3d.train(first, tmp_path / "run", resume=True)
    u3d.train(second, tmp_path / "guide", CONFIG, frozen=tmp_path / "run")
    trained = {f"new {name}" for part in (first, second) for name in part.names[part.split("train")]}
    run = u3d.load(tmp_path / "guide")
    assert get_held_out_names(run, moved) == set(moved.names) - trained
    run.batches(dataset)
    assert get_held_out_names(run, moved) == set(moved.names[dataset.splits != "train"])
    (tmp_path / "run" / TRAINING_OBJECTS_FILE).write_bytes(b"damaged")
    with pytest.raises(u3d.InputError, match="cannot be read as a record of training objects"):
        u3d.load(tmp_path / "run")


def test_a_run_of_format_5_knows_only_its_own_dataset_until_it_is_resumed(tmp_path):
    data, path = ROOT / "tests/stored/meshes.h5", shutil.copytree(ROOT / "tests/stored/images", tmp_path / "run")
    moved = move_to_test_split(data, tmp_path / "moved.h5")
    assert "The run was trained on" in describe_evaluation(u3d.load(path), data, "train")
    images = rewrite_dataset(data, tmp_path / "r.h5", lambda item: replace(item, volume=None))
    assert "overlap with them is unknown" in describe_evaluation(u3d.load(path), images, "train")
    u3d.train(data, path, resume=True)
    assert get_held_out_names(u3d.load(path), moved) == set(moved.names[u3d.Dataset(data).splits != "train"])


@pytest.mark.parametrize("is_format_3", [False, True])
def test_held_out_views_of_many_objects_are_labelled_as_new_views(is_format_3, tmp_path):
    for shift in range(3):
        write_posed_object(tmp_path / f"in/{shift}", shift - 1, train_count=5)
    dataset = u3d.import_data(tmp_path / "in", tmp_path / "d.h5")
    assert list(dataset.splits) == ["train", "test"] * 3
    dataset = copy_as_format_3(dataset, tmp_path / "old.h5") if is_format_3 else dataset
    text = describe_evaluation(run := u3d.create_run(dataset, CONFIG), dataset)
    assert "new views of training objects" in text
    assert "Held-out" not in text
    write_posed_object(tmp_path / "in/test/new", 2)
    assert get_held_out_names(run, u3d.import_data(tmp_path / "in", tmp_path / "mixed.h5")) == {"new"}


def test_a_frame_in_both_transforms_files_is_not_held_out(tmp_path, capsys):
    directory = write_posed_object(tmp_path / "in", 0, train_count=5)
    train, test = (json.loads((directory / f"transforms_{name}.json").read_text()) for name in ("train", "test"))
    (directory / "transforms_test.json").write_text(json.dumps({"frames": train["frames"][:2] + test["frames"]}))
    assert u3d.import_data(directory, tmp_path / "d.h5").view_counts.tolist() == [5, 3]
    assert "skipped 2 held-out frames" in capsys.readouterr().err


def test_split_directories_with_their_own_cameras_are_views_of_one_object(tmp_path):
    for shift, name in enumerate(["a/train", "a/test", "b/train", "b/test"]):
        write_posed_object(tmp_path / "in" / name, shift - 1)
    dataset = u3d.import_data(tmp_path / "in", tmp_path / "d.h5")
    assert select_objects(u3d.create_run(dataset, CONFIG), dataset, "test", None)[1]["new_views_scored"] == 2


def test_a_single_object_run_scores_only_views_that_it_was_not_trained_on(tmp_path):
    directory = write_posed_object(tmp_path / "in", 0)
    whole, split, smaller = (
        u3d.import_data(directory, tmp_path / f"{index}.h5", **options)
        for index, options in enumerate([{}, {"hold_out": 4}, {"hold_out": 4, "size": 16}])
    )
    assert "new views of training objects" in describe_evaluation(u3d.create_run(split), smaller)
    with pytest.raises(u3d.InputError, match="was trained on all 1 objects of split 'test'"):
        u3d.evaluate(u3d.create_run(whole), split)


def test_the_record_of_100_000_objects_is_small(tmp_path):
    digests = np.random.default_rng(0).integers(1, 2**64, 300_000, np.uint64)
    TrainingObjects(digests, is_complete=True).write(tmp_path)
    assert (tmp_path / TRAINING_OBJECTS_FILE).stat().st_size < 2.5e6
    np.testing.assert_array_equal(TrainingObjects.read(tmp_path).digests, digests)


def test_one_object_with_many_views_does_not_pad_the_others(trained, data, tmp_path, monkeypatch):
    def repeat_views(item):
        return replace(item, views=item.views[np.arange(1000) // 999]) if item.name == name else item

    original = u3d.Dataset(data)
    name = original.names[index := original.split("train")[-1]]
    dataset = u3d.Dataset(rewrite_dataset(data, tmp_path / "ragged.h5", repeat_views))
    row_counts, read_rows = [], RowReader.read
    monkeypatch.setattr(
        RowReader, "read", lambda self, key, rows: row_counts.append(rows.size) or read_rows(self, key, rows)
    )
    assert "retrieval" in describe_evaluation(u3d.load(trained), dataset)
    nearest = find_nearest_training_objects(dataset, np.array([index]), np.array([[0, 1]]), ("mask", "colour"))
    assert nearest.tolist() == [index]
    Domain.from_dataset(dataset, CONFIG)
    next(u3d.training_batches(dataset, replace(CONFIG, batch_size=40)))
    assert max(row_counts) <= dataset.view_counts.sum()
