import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from helpers import make_random_views, to_rgba_image
from PIL import Image, ImageDraw

import u3d_pyro as u3d
from u3d_pyro.runs.description import PRETRAINED_DIRECTORY


def test_pretrained_run_is_small_and_credits_its_data():
    assert sum(file.stat().st_size for file in PRETRAINED_DIRECTORY.iterdir()) < 8e6
    assert "CC BY 4.0" in (PRETRAINED_DIRECTORY / "README.md").read_text("utf-8")


def test_photo_of_a_box_on_white_becomes_a_coloured_box(run_command):
    solid = torch.zeros(32, 32, 32, dtype=torch.bool)
    solid[5:27, 10:22, 1:31] = True
    view = u3d.cast(solid, u3d.Camera.orbit(torch.tensor([55.0]), 25, (300, 400), field_of_view=50))[0]
    image = to_rgba_image(u3d.Views(view.cameras, view.mask, colour=view.colour * torch.tensor([0.8, 0.2, 0.1])))
    Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB").crop((90, 0, 400, 290)).save(
        "photo.jpg"
    )
    run_command("reconstruct pretrained photo.jpg --out shapes --samples 2 --formats ply")
    mesh = trimesh.load_mesh("shapes/photo/shape.ply")
    assert mesh.is_watertight
    assert sorted(mesh.bounding_box_oriented.primitive.extents) == pytest.approx([0.75, 1.375, 1.875], abs=0.35)
    red, green, _, _ = np.median(mesh.visual.vertex_colors, 0)
    assert red > 2 * green


def test_scribble_is_named_as_unlike_the_training_data_and_a_scanned_object_is_not(tmp_path, capsys, request):
    run, image = u3d.load("pretrained"), Image.new("RGBA", (128, 128))
    ImageDraw.Draw(image).line([(10, 10), (120, 30), (20, 70), (110, 115), (60, 5), (15, 120)], "red", 3)
    image.save(tmp_path / "scribble.png")
    u3d.reconstruct(run, u3d.read_picture(tmp_path / "scribble.png", run.domain).views, 1)
    assert "unlike the training data" in capsys.readouterr().err
    with zipfile.ZipFile(request.getfixturevalue("real_data") / "gso.zip") as archive:
        path = archive.extract("gso/train/2_of_Jenga_Classic_Game/00.webp", tmp_path)
    u3d.reconstruct(run, u3d.read_picture(path, run.domain).views, 1)
    assert not capsys.readouterr().err


def test_pretrained_run_is_fine_tuned_and_never_resumed_or_preferred_to_the_users(run_command):
    views = make_random_views(3, 4, colours=3)
    u3d.write_dataset("data.h5", [u3d.Item(str(index), views=views[index]) for index in range(3)])
    assert "not a run" in run_command("train images --data data.h5 --out pretrained --resume", 1)
    run_command("train images --data data.h5 --out pretrained --init-from pretrained --steps 1 --batch-size 1")
    assert (u3d.load("pretrained").path, u3d.load("pretrained").progress.steps) == (Path("pretrained"), 1)
