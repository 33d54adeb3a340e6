import itertools
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trimesh
from helpers import assert_import_refused, import_to_sibling, make_asymmetric_solid, to_rgba_image
from PIL import Image

import u3d_pyro as u3d
from u3d_pyro.utils import parallel


@pytest.fixture
def tree(tmp_path):
    for index, name in enumerate(["bed/test/b 1.OFF", "bed/train/é.off", "bed/train/x.off", "chair/train/x.off"]):
        (path := tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        trimesh.creation.box((1, 2, 3 + index)).export(path, file_type="off")
    return tmp_path / "tree"


def test_directory_tree_determines_names_labels_and_splits(tree):
    dataset = import_to_sibling(tree)
    assert list(dataset.names) == ["bed_x", "é", "chair_x", "b 1"]
    assert list(dataset.labels) == ["bed", "bed", "chair", "bed"]
    assert sorted(dataset.splits) == ["test", "train", "train", "val"]


def test_unrelated_files_are_ignored_and_invalid_files_are_reported(tree, tmp_path, capsys):
    expected = import_to_sibling(tree)
    for name in (".DS_Store", "README", "bed/train/._x.off", "bed/notes.txt", "bed/train/[red]broken.off"):
        (tree / name).write_text("OFF\nnonsense")
    Image.new("RGBA", (8, 8)).save(tree / "bed/texture.png")
    (tree / "bed/loop").symlink_to(tree)
    (tree / "bed/train/gone.obj").symlink_to(tree / "nowhere")
    reimported = u3d.import_data(tree, tmp_path / "reimported.h5")
    assert (reimported.fingerprint, list(reimported.names)) == (expected.fingerprint, list(expected.names))
    stderr = capsys.readouterr().err
    for fragment in ("[red]broken.off: cannot be read", "gone.obj: no such file", "README", "texture.png", "loop"):
        assert fragment in stderr


def test_import_without_usable_objects_fails_and_reports_each_file(tree):
    for file in tree.rglob("*.[oO]*"):
        file.write_text("")
    assert_import_refused(tree, r"(?s)contains no usable object.*x\.off.*b 1\.OFF")


def test_parallel_import_matches_serial_import(tree, tmp_path, monkeypatch, capsys):
    for index in range(6):
        shutil.copy(tree / "chair/train/x.off", tree / f"chair/train/y{index}.off")
    (tree / "chair/train/z.off").write_text("broken")
    serial, started = import_to_sibling(tree, workers=0), []
    original = parallel._map_in_processes
    monkeypatch.setattr(parallel, "MIN_SAVED_SECONDS", -float("inf"))
    monkeypatch.setattr(parallel, "_map_in_processes", lambda *arguments: started.append(1) or original(*arguments))
    capsys.readouterr()
    assert u3d.import_data(tree, tmp_path / "two.h5", workers=2).fingerprint == serial.fingerprint
    assert started
    assert "z.off: cannot be read" in capsys.readouterr().err


def test_a_function_that_cannot_be_pickled_runs_in_this_process(monkeypatch):
    monkeypatch.setattr(parallel, "MIN_SAVED_SECONDS", -float("inf"))
    lock = threading.Lock()
    assert list(parallel.ordered_map(lambda item: item + lock.locked(), range(6), workers=2)) == list(range(6))


@pytest.mark.parametrize(("result_size", "expect_workers"), [(1, True), (10**6, False)])
def test_workers_start_only_if_computation_outweighs_transfer(result_size, expect_workers, monkeypatch):
    clock, started = itertools.count(step=0.01), []
    monkeypatch.setattr(parallel, "time", SimpleNamespace(perf_counter=clock.__next__))
    monkeypatch.setattr(parallel, "_map_in_processes", lambda *_: started.append(1) or ())
    list(itertools.islice(parallel.ordered_map(torch.zeros, [result_size] * 10_000, workers=2), 10))
    assert bool(started) == expect_workers


def test_killed_import_leaves_no_readable_dataset(tmp_path):
    script = """
import os, sys, torch, u3d_pyro as u3d
def iterate_items():
    yield from (u3d.Item(str(k), volume=torch.rand(32, 32, 32) > 0.5) for k in range(200))
    os._exit(9)
u3d.write_dataset(sys.argv[1], iterate_items())
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "d.h5"]).returncode == 9
    assert not (tmp_path / "d.h5").exists()
    with pytest.raises(u3d.InputError):
        u3d.Dataset(next(tmp_path.glob(".partial*/d.h5")))


def test_unposed_images_import_and_train(tmp_path, capsys):
    views = u3d.cast(make_asymmetric_solid(), u3d.Camera.orbit(torch.arange(6) * 60.0, 20, (32, 32)))
    for directory in ("images", "masks"):
        (tmp_path / "in" / directory).mkdir(parents=True)
    for index in range(4):
        to_rgba_image(views[index]).save(tmp_path / f"in/images/{index}.png")
    to_rgba_image(views[4]).convert("RGB").save(tmp_path / "in/images/4.bmp")
    for name in ("5", "white"):
        Image.new("RGB", (64, 64), "white").save(tmp_path / f"in/images/{name}.JPG")
    to_rgba_image(views[5]).getchannel("A").save(tmp_path / "in/masks/5.png")
    dataset = import_to_sibling(tmp_path / "in")
    assert not dataset.posed
    assert torch.equal(dataset.views(np.arange(6), np.zeros((1, 1), int)).mask[:, 0], views.mask)
    assert "white.JPG: has no mask" in capsys.readouterr().err
    config = u3d.MeshConfig(steps=2, level=1, width=8, state=8)
    assert u3d.train(dataset.path, tmp_path / "run", config).progress.steps == 2


def test_existing_datasets_and_shapenet_voxel_files_are_skipped(tree):
    (tree / "bed/train/x.solid.binvox").touch()
    first, reimported = (u3d.import_data(tree, tree / f"{up}.h5", up=up) for up in "zy")
    assert list(first.names) == list(reimported.names)
    assert (reimported.to_user[:, 1, 2] > 0).all()


def test_class_may_be_named_train(tree):
    (tree / "bed").rename(tree / "train")
    dataset = import_to_sibling(tree)
    assert (dataset.labels[-1], dataset.splits[-1]) == ("train", "test")


def test_earlier_outputs_are_skipped_unless_they_are_all_that_is_selected(tmp_path, capsys):
    (exported := tmp_path / "in/shapes/a").mkdir(parents=True)
    for path in ("a.png", "photos.sheet.png", "shapes/a/summary.png"):
        to_rgba_image(u3d.cast(make_asymmetric_solid(), u3d.Camera.orbit(torch.zeros(1), 20))[0]).save(
            tmp_path / "in" / path
        )
    np.save(exported / "samples.npy", make_asymmetric_solid()[None])
    (exported / "physics.json").touch()
    assert list(u3d.import_data(tmp_path / "in", tmp_path / "a.h5").names) == ["a"]
    assert "Skipped 3 files that u3d wrote" in capsys.readouterr().err
    assert list(u3d.import_data(tmp_path / "in", tmp_path / "b.h5", include=["*.npy"]).names) == ["samples"]


def test_a_dataset_beside_only_exported_shapes_is_the_input(tmp_path):
    (exported := tmp_path / "in/shapes/a").mkdir(parents=True)
    np.save(exported / "samples.npy", ~make_asymmetric_solid()[None])
    (exported / "physics.json").touch()
    u3d.write_dataset(tmp_path / "in/d.h5", [u3d.Item("a", volume=make_asymmetric_solid())])
    assert torch.equal(import_to_sibling(tmp_path / "in").volumes([0])[0], make_asymmetric_solid())
    assert len(u3d.Dataset(tmp_path / "out.h5")) == 1
