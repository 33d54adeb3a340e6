"""One image with any crop, and rough angles or none."""

import os
import sys
from dataclasses import replace

import pytest
import torch
from helpers import TINY, make_asymmetric_solid, to_rgba_image
from PIL import ImageOps

import u3d_pyro as u3d
from u3d_pyro.evaluation.metrics import compute_iou
from u3d_pyro.inference.photos import Poses, align_canvases, describe_misfit, sample_poses

SOLID = make_asymmetric_solid()


def render_views(*shape):
    cameras = u3d.Camera.orbit(360 * torch.rand(shape), 60 * torch.rand(shape) - 15)
    views = u3d.cast(SOLID, cameras.map(lambda tensor: tensor.flatten(0, len(shape) - 1)))
    return views.map(lambda tensor: tensor.unflatten(0, shape))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run whose pose estimator alone is trained, on one solid."""
    torch.manual_seed(0)
    items = [u3d.Item(str(index), views=render_views(12)) for index in range(8)]
    data = u3d.write_dataset(tmp_path_factory.mktemp("photos") / "data.h5", items)
    run = u3d.create_run(data, u3d.Config(**TINY, depth=False))
    optimiser, views = torch.optim.Adam(run.pose_estimator.parameters()), render_views(400, 1)
    for step in range(200):
        optimiser.param_groups[0]["lr"] = 4e-3 * (1 - step / 200)
        optimiser.zero_grad()
        run.pose_estimator.compute_loss(views[torch.randint(400, (12,))]).backward()
        optimiser.step()
    return run


@pytest.fixture
def read_photo(run, tmp_path):
    def read(view, *angles, edit=lambda image: image, **options):
        edit(to_rgba_image(view)).save(tmp_path / "photo.png")
        return u3d.read_picture(tmp_path / "photo.png", run.domain, *angles, **options).views

    return read


def crop_tightly(image):
    return ImageOps.scale(image.crop(image.getbbox()), 7)


@pytest.mark.parametrize("edit", [crop_tightly, lambda image: ImageOps.expand(image, (300, 20, 40, 150))])
def test_camera_of_any_crop_is_inferred_with_no_angles(run, read_photo, edit):
    views, ious, errors = render_views(9), [], []
    for index in range(9):
        posed = u3d.estimate_camera(run, read_photo(views[index], edit=edit))
        ious.append(compute_iou(u3d.cast(SOLID, posed.cameras).mask[None] > 0.5, posed.mask[None] > 0.5))
        errors.append(((posed.cameras.azimuth - views.cameras.azimuth[index] + 180) % 360 - 180).abs())
    assert torch.cat(errors).median() < 8
    assert torch.cat(ious).median() > 0.65


def test_stated_angles_are_a_prior_unless_they_are_exact(run, read_photo):
    view = u3d.cast(SOLID, u3d.Camera.orbit(torch.tensor([60.0]), 20))[0]
    rough = sample_poses(run, read_photo(view, 80, 35, edit=crop_tightly), 50, "photo").cameras
    assert 60 < rough.azimuth.mean() < 78
    assert 1 < rough.azimuth.std() < 10
    exact = u3d.estimate_camera(run, read_photo(view, 60, 20, angle_error=0))
    torch.testing.assert_close(exact.cameras.pose[0], view.cameras.pose)
    assert compute_iou(u3d.cast(SOLID, exact.cameras).mask[None] > 0.5, exact.mask[None] > 0.5) > 0.99


@pytest.mark.parametrize("border", [(0, 0), (60, 60), (2000, 0)])
def test_an_object_keeps_its_pixels_however_small_it_is_in_the_photo(read_photo, border):
    view = render_views(1)[0]
    photo = read_photo(view, edit=lambda image: ImageOps.expand(image, border))
    assert photo.mask.sum() == view.mask.sum()


def test_an_inverted_mask_is_refused(run, tmp_path):
    image = to_rgba_image(render_views(1)[0])
    image.convert("RGB").save(tmp_path / "photo.png")
    ImageOps.invert(image.getchannel("A")).save(tmp_path / "mask.png")
    with pytest.raises(u3d.InputError, match=r"photo\.png: its mask covers the border"):
        u3d.read_picture(tmp_path / "photo.png", run.domain, mask=tmp_path / "mask.png")


def test_canvases_from_other_cameras_are_aligned_with_the_first():
    cameras = u3d.Camera.orbit(torch.tensor([30.0, 120]), 0)
    framing = torch.tensor([[0, 0, 0], [0, -0.125, 0]])  # The second camera sees the object one cell higher.
    canvases = torch.stack([SOLID, SOLID.rot90(1, (0, 1)).roll(1, 2)]).float()[..., None]
    torch.testing.assert_close(align_canvases(canvases, Poses(cameras, framing)), canvases[[0, 0]], atol=1e-4, rtol=0)
    doubled = Poses(cameras[[0, 0]], torch.tensor([[0, 0, 0], [0, 0, torch.tensor(2).log()]]))
    assert align_canvases(torch.ones(2, 16, 16, 16, 1), doubled)[1].sum() == 8**3


def test_samples_show_the_uncertainty_of_the_pose_and_the_best_shape_has_one_camera(run, read_photo):
    photo = read_photo(render_views(1)[0], edit=crop_tightly)
    shapes, modal = (u3d.reconstruct(run, views, 4) for views in (photo, u3d.estimate_camera(run, photo)))
    assert torch.equal(shapes.occupancy, modal.occupancy)
    assert shapes.canvases.std(0).mean() > 2 * modal.canvases.std(0).mean()


def test_command_needs_no_angles(run, read_photo, run_command, tmp_path):
    read_photo(render_views(1)[0], edit=crop_tightly)
    replace(run).save(tmp_path / "run")
    run_command("reconstruct run photo.png --out shapes --samples 3 --formats obj --device cuda")
    assert (tmp_path / "shapes/photo/summary.png").exists()


def test_a_directory_of_photos_reads_as_each_does_alone(run, tmp_path):
    paths = tmp_path / "a.png", tmp_path / os.fsdecode(b"caf\xe9.png" if sys.platform == "linux" else b"b.png")
    for path in paths:
        to_rgba_image(render_views(1)[0]).save(path)
    for path, actual in zip(paths, u3d.read_objects(tmp_path, run.domain), strict=True):
        expected = u3d.read_picture(path, run.domain)
        assert actual.name.encode() == expected.name.encode()
        assert isinstance(actual.views, u3d.Photo) and torch.equal(actual.views.mask, expected.views.mask)
    with pytest.raises(u3d.InputError, match="a photo takes no --up"):
        next(u3d.read_objects(tmp_path, run.domain, placement=u3d.Placement("y")))


def test_photo_with_no_camera_is_refused_where_none_is_inferred(run, read_photo):
    photo = read_photo(render_views(1)[0])
    with pytest.raises(u3d.InputError, match="estimate_camera"):
        run.admit(u3d.Batch(photo[None]), "photo")
    untrained = u3d.Run.initialise(run.config, run.domain, {})
    with pytest.raises(u3d.InputError, match=r"has not learned poses.*--azimuth"):
        u3d.reconstruct(untrained, photo)
    assert len(u3d.reconstruct(untrained, read_photo(render_views(1)[0], 10, 20), 2).samples) == 2


def test_misfit_names_a_silhouette_that_the_canvas_does_not_explain(run):
    view = u3d.cast(SOLID, u3d.Camera.orbit(torch.tensor([60.0]), 20))
    canvas, two_parts = SOLID.float()[..., None], torch.zeros_like(view.mask)
    two_parts[:, 5:15, 5:15] = two_parts[:, 30:38, 30:38] = 1
    assert describe_misfit(run, canvas, view) is None
    assert "IoU of 0." in describe_misfit(run, canvas.flip(2), view)
    assert "2 separate parts" in describe_misfit(run, canvas, replace(view, mask=two_parts))
