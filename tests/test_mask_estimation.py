import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_import_refused, import_to_sibling, make_asymmetric_solid, to_rgba_image, write_object
from PIL import Image, ImageDraw, ImageFilter

import u3d_pyro as u3d
from u3d_pyro.data.domain import Domain
from u3d_pyro.data.io import sam
from u3d_pyro.data.io.backgrounds import remove_plain_background


@pytest.fixture
def no_sam(monkeypatch):
    monkeypatch.setattr(sam, "is_sam_installed", lambda: False)


@pytest.fixture(scope="module")
def views():
    cameras = u3d.Camera.orbit(torch.tensor([20.0, 130, 250]), torch.tensor([10.0, 35, -5]), (96, 128))
    views = u3d.cast(make_asymmetric_solid(), cameras)
    return replace(views, colour=views.colour * torch.tensor([0.9, 0.5, 0.1]))


def composite(image, background):
    background = background if isinstance(background, Image.Image) else Image.new("RGB", image.size, background)
    return Image.alpha_composite(background.convert("RGBA"), image).convert("RGB")


def write_opaque_scene(directory, views, background):
    for file in write_object(directory, views).glob("*.png"):
        composite(Image.open(file), background).save(file)
    return directory


def compute_mask_iou(actual, expected):
    actual, expected = np.asarray(actual) > 0.5, np.asarray(expected) > 0.5
    return (actual & expected).sum() / (actual | expected).sum()


@pytest.mark.parametrize("background", ["white", (20, 170, 60), (128, 128, 128)])
@pytest.mark.parametrize(("file_format", "noise"), [("PNG", 0), ("JPEG", 0), ("JPEG", 2)])
def test_a_plain_background_is_removed_despite_noise_and_compression(views, background, file_format, noise):
    pixels = np.array(composite(to_rgba_image(views[0]).resize((512, 384), Image.Resampling.BILINEAR), background))
    pixels = (pixels + np.random.default_rng(0).normal(0, noise, pixels.shape)).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(stream := io.BytesIO(), file_format, quality=80)
    mask = remove_plain_background(Image.open(stream))
    assert compute_mask_iou(np.array(mask.alpha.resize((128, 96), Image.Resampling.BOX)) / 255, views.mask[0]) > 0.95
    assert not mask.doubt


def test_a_hole_stays_open_and_a_nearly_white_label_is_filled():
    draw = ImageDraw.Draw(image := Image.new("RGB", (100, 100), "white"))
    draw.rectangle((10, 10, 90, 90), "navy")
    draw.rectangle((20, 20, 28, 28), "white")
    draw.rectangle((40, 40, 80, 80), (251, 251, 250))
    mask = remove_plain_background(image)
    assert [mask.alpha.getpixel((k, k)) for k in (5, 15, 24, 60)] == [0, 255, 0, 255]


def test_estimated_masks_are_saved_and_a_corrected_one_is_used(views, tmp_path, capsys, no_sam):
    directory = write_opaque_scene(tmp_path / "in/chair", views, "white")
    first = u3d.import_data(tmp_path, tmp_path / "out.h5", size=128).item(0).views
    assert compute_mask_iou(first.mask, views.mask) > 0.99
    assert "Estimated the masks of 1 objects" in capsys.readouterr().err
    (file,) = (tmp_path / "out.estimated-masks").glob("chair-1-*.png")
    ImageDraw.Draw(saved := Image.open(file)).rectangle((0, 0, 128, 30), (0, 0, 0, 0))
    saved.save(file)
    (tmp_path / "out.h5").unlink()
    second = u3d.import_data(tmp_path, tmp_path / "out.h5", size=128).item(0).views
    assert second.mask[1, :30].sum() == 0 < first.mask[1, :30].sum()
    assert "Skipped" not in capsys.readouterr().err
    assert len(list(directory.iterdir())) == 4


@pytest.mark.parametrize(("blur", "bottom"), [(0, 90), (4, 75)])
def test_a_mask_with_a_shadow_is_named_as_doubtful(views, tmp_path, capsys, no_sam, blur, bottom):
    directory = write_opaque_scene(tmp_path / "chair", views, "white")
    ImageDraw.Draw(shadow := Image.new("RGB", (128, 96), "white")).ellipse((35, 55, 95, bottom), (190, 190, 190))
    composite(to_rgba_image(views[2]), shadow.filter(ImageFilter.GaussianBlur(blur))).save(directory / "2.png")
    import_to_sibling(directory)
    report = capsys.readouterr().err
    assert report.count("doubtful") == 1
    assert "(2.png), the estimated mask is doubtful" in report
    assert "u3d-pyro[masks]" in report


@pytest.mark.parametrize(("noise", "expected_area"), [(0, 1024), (20, 512)])
def test_dark_parts_on_black_are_kept_or_else_the_mask_is_doubtful(tmp_path, capsys, no_sam, noise, expected_area):
    pixels = np.random.default_rng(0).integers(noise + 1, size=(64, 64, 3), dtype=np.uint8)
    pixels[16:48, 16:32], pixels[16:48, 32:48] = (200, 200, 0), (0, 0, 180)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert (import_to_sibling(tmp_path / "a.png").item(0).views.mask > 0.5).sum() == expected_area
    assert ("doubtful" in capsys.readouterr().err) == (noise > 0)


def test_without_the_extra_a_cluttered_background_says_what_to_install(views, tmp_path, no_sam):
    directory = write_opaque_scene(tmp_path / "chair", views, Image.linear_gradient("L").resize((128, 96)))
    assert_import_refused(directory, r"pip install 'u3d-pyro\[masks\]'")


def test_a_rotated_colour_photo_on_white_equals_its_grey_cutout(data, tmp_path, views):
    domain = Domain.from_dataset(u3d.Dataset(data), u3d.Config())
    (cutout := to_rgba_image(views[0])).convert("LA").save(tmp_path / "cutout.png")
    (exif := Image.Exif())[274] = 6
    composite(cutout, "white").transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.png", exif=exif)
    actual, expected = (u3d.read_picture(tmp_path / name, domain, 20, 10).views for name in ("photo.png", "cutout.png"))
    assert (actual.mask - expected.mask).abs().max() < 0.15
    assert (actual.colour - expected.colour)[expected.mask > 0.5].abs().max() < 0.02


def test_transparent_corners_are_no_silhouette(data, tmp_path, views):
    domain, image = Domain.from_dataset(u3d.Dataset(data), u3d.Config()), composite(to_rgba_image(views[0]), "white")
    image.save(tmp_path / "opaque.png")
    ImageDraw.Draw(alpha := Image.new("L", image.size)).rounded_rectangle((0, 0, 127, 95), 6, 255)
    image.putalpha(alpha)
    image.save(tmp_path / "rounded.png")
    expected, actual = (u3d.read_picture(tmp_path / name, domain).views for name in ("opaque.png", "rounded.png"))
    assert torch.equal(actual.mask, expected.mask)


def test_reconstruct_saves_the_estimated_mask_of_the_whole_photo(trained, views, run_command):
    composite(to_rgba_image(views[0]), "white").save("photo.jpg")
    run_command(f"reconstruct {trained} photo.jpg --azimuth 20 --elevation 10 --out out --formats obj --samples 2")
    assert compute_mask_iou(np.array(Image.open(Path("out/photo/mask_0.png"))) / 255, views.mask[0]) > 0.9


def test_sam_segments_a_real_photo(real_data, tmp_path):
    pytest.importorskip("transformers")
    root = real_data / "views/statue_colmap"
    file = sorted((root / "images").iterdir())[0]
    (tmp_path / file.name).write_bytes(file.read_bytes())
    mask = import_to_sibling(tmp_path / file.name, size=128).item(0).views.mask[0]
    expected = Image.open(next((root / "masks").glob(f"{file.stem}*"))).convert("L").resize(mask.shape[::-1])
    assert compute_mask_iou(mask, np.array(expected) / 255) > 0.85
