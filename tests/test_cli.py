import importlib.metadata
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from helpers import ROOT, TINY_FLAGS, make_asymmetric_solid, to_rgba_image, write_object
from PIL import Image

import u3d_pyro as u3d
from u3d_pyro.cli.main import COMMANDS, main


def test_make_render_train_and_evaluate_end_to_end(run_command):
    run_command("data make primitives --out v.h5 --objects 20")
    run_command("data render v.h5 --out i.h5 --views 4 --size 16")
    assert "20 objects (17 train, 1 val, 2 test)" in run_command("data show i.h5")
    assert np.asarray(Image.open("i.sheet.png")).std() > 0
    assert "6 steps" in run_command(f"train images --data i.h5 --out run {TINY_FLAGS}")
    assert "6 steps" in run_command("train images --data i.h5 --out run --resume")
    summary = json.loads(run_command("evaluate run --data i.h5 --json --samples 2 --out scores"))
    assert {"iou", "iou_se", "neg_elbo", "neg_elbo_se", "neg_iwae", "neg_iwae_se", "f_score"} <= summary.keys()
    assert json.loads(Path("scores/scores.json").read_text())["summary"] == summary
    table = run_command("evaluate run --data i.h5 --samples 2")
    assert all(word in table for word in ("mean shape", "retrieval", "visual hull", "F-score", "log score"))


def test_imported_colour_images_train_and_export_meshes_in_source_coordinates(run_command, tmp_path):
    for k in range(3):
        views = u3d.cast(make_asymmetric_solid().roll(k, 1), u3d.Camera.orbit(360 * torch.rand(2 + k), 20, (20, 28)))
        write_object(
            tmp_path / f"in/{k}", replace(views, colour=views.colour * (0.5 + torch.rand(3) / 2)), (50, 0, -9), 3
        )
    assert "2 to 4 per object, 28 × 20: mask, colour" in run_command(
        "data import in --out d.h5 --centre 50 0 -9 --half-side 3"
    )
    run_command(f"train images --data d.h5 --out run {TINY_FLAGS}")
    run = u3d.load("run")
    run.model.writer.out.bias.detach().fill_(5)  # Make every voxel occupied.
    run.save("edited")
    run_command("reconstruct edited in/1 --out out --samples 2")
    assert trimesh.load("out/1/shape.obj").bounds == pytest.approx(np.array([[47, -3, -12], [53, 3, -6]]), abs=0.01)


def test_single_image_with_angles_matches_the_posed_view(run_command, trained, scene):
    directory, views = scene
    padded = Image.new("RGBA", (40, 24))
    padded.paste(to_rgba_image(views[0]), (8, 0))
    padded.resize((120, 72), Image.Resampling.NEAREST).save("photo.PNG")
    run_command(f"reconstruct {trained} {directory} --out posed --views 1")
    run_command(f"reconstruct {trained} photo.PNG --azimuth 20 --elevation 10 --angle-error 0 --out from_angles")
    posed, from_angles = np.load("posed/chair/occupancy.npy"), np.load("from_angles/photo/occupancy.npy")
    assert (posed.shape, posed.dtype) == ((16, 16, 16), np.float32)
    assert np.abs(from_angles - posed).mean() < 0.002
    run_command(f"reconstruct {trained} photo.PNG --azimuth 110 --elevation 10 --out wrong_angles")
    assert np.abs(np.load("wrong_angles/photo/occupancy.npy") - posed).mean() > 0.002
    assert {"summary.png", "steps.png", "disagreement.npy", "samples.npy"} <= {
        file.name for file in Path("from_angles/photo").iterdir()
    }


def test_sample_writes_different_shapes(run_command, trained):
    run_command(f"sample {trained} --out out --samples 5")
    samples = np.load("out/samples.npy")
    assert samples.shape == (5, 16, 16, 16)
    assert len(np.unique(samples, axis=0)) > 1
    assert Path("out/samples.png").exists()


def test_object_names_cannot_escape_the_output_directory(run_command, trained, scene):
    u3d.write_dataset("d.h5", [u3d.Item(name, views=scene[1]) for name in ("../escape", "..", "[red]a")])
    run_command(f"reconstruct {trained} d.h5 --out deep/out --samples 1")
    assert [path.name for path in Path("deep").iterdir()] == ["out"]
    assert len(list(Path("deep/out").glob("*/occupancy.npy"))) == 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train images --data none.h5 --out out", "none.h5: no such file"),
        ("train images --data {solids} --out out", "no images"),
        ("data render {data} --out out --views 0", "views must be"),
        ("train images --data {data} --out out --resume", "out: not a run"),
        ("data render {data} --out {solids}", "already exists"),
        ("evaluate {run} --data {data} --split tset", "no objects in split 'tset'"),
        ("evaluate nowhere --data {data}", "nowhere: not a run"),
        ("reconstruct {run} chair/0.png --out out --angle-error -1", "angle_error must be zero or more"),
        ("reconstruct {run} chair/0.png --out out --azimuth 0 --elevation 88", "trained on"),
        ("reconstruct {run} {solids} --out out", "no images"),
        ("reconstruct {run} chair --out out --samples 0", "samples must be"),
        ("reconstruct {run} chair --out out --refine -1", "zero or more"),
        ("evaluate {run} --data {data} --particles 0", "particles must be"),
        ("check {run} --data {data} --out out --draws 5", "draws must be"),
        ("check {run} --data {data} --out out --objects 0", "objects must be"),
        ("train images --data {data} --out out --frozen chair", "chair: not a run"),
        ("compare chair chair", "check.nc: no such file"),
        ("reconstruct {run} chair --out chair", "already exists"),
    ],
)
def test_invalid_commands_report_the_cause_and_write_nothing(
    run_command, command, message, trained, data, solids, scene
):
    assert message in run_command(command.format(run=trained, data=data, solids=solids), status=1)
    assert [path.name for path in Path().iterdir()] == ["chair"]


def test_failure_on_a_later_object_leaves_no_partial_output(run_command, trained, scene, tmp_path):
    for name in "ab":
        write_object(tmp_path / "in" / name, scene[1])
    Path("in/b/transforms.json").write_text("{")
    assert "in/b/transforms.json" in run_command(f"reconstruct {trained} in --out out --samples 1", status=1)
    assert sorted(path.name for path in Path().iterdir()) == ["chair", "in"]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*name.split(), "--help"])
    assert f"u3d {name}" in capsys.readouterr().out


def test_wheel_runs_outside_the_checkout_and_help_does_not_import_torch(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"u3d_pyro"}
        assert "u3d_pyro/visualization/report.html" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    program = """
import sys, u3d_pyro
from u3d_pyro.cli.main import main
assert "site/u3d_pyro" in u3d_pyro.__file__
assert main(["--help"]) == 0 and "torch" not in sys.modules
assert main("new guide mine.py --like flow".split()) == 0 and "torch" not in sys.modules
from u3d_pyro import *
build(Config(), Modalities(), model="sdf", guide="mine.py")
assert "site/u3d_pyro" in str(load("pretrained").path)
sys.exit(main("data make primitives --out v.h5 --objects 3".split()))
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"})


def test_version_is_the_wheels(run_command):
    assert run_command("--version") == f"u3d-pyro {importlib.metadata.version('u3d-pyro')}\n"


@pytest.mark.parametrize("role", ["model", "guide"])
def test_new_writes_a_variant_that_verifies_and_never_overwrites(role, run_command):
    run_command(f"new {role} mine.py")
    assert "satisfy the contract" in run_command(f"verify --{role} mine.py")
    assert "already exists" in run_command(f"new {role} mine.py", 1)
    assert "template" in run_command(f"new {role} other.py --like none", 1)
    assert f"none: is no file, and no shipped {role}" in run_command(f"verify --{role} none", 1)


def test_resume_rejects_an_explicit_conflicting_flag_at_its_default_value(run_command, data):
    run_command(f"train images --data {data} --out run {TINY_FLAGS} --seed 1")
    assert "began with seed = 1" in run_command(f"train images --data {data} --out run --resume --seed 0", 1)
