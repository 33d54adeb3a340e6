"""Smooth surfaces in the model, latent cameras, and the colours of the input views."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, make_asymmetric_solid, make_irregular_cameras, make_random_views, rewrite_dataset
from PIL import Image
from pyro import poutine
from scipy.spatial.transform import Rotation

import u3d_pyro as u3d
from u3d_pyro.data.camera_error import estimate_camera_errors
from u3d_pyro.data.domain import Domain
from u3d_pyro.data.samplers.augmentation import mirror_views, rotate_views
from u3d_pyro.evaluation.posterior_predictive import sample_predictive
from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.nn.camera_noise import CameraNoise, CameraReader
from u3d_pyro.presets.images.view_reader import stack_image_channels
from u3d_pyro.training.module import TrainingModule


def perturb_cameras(item, error):
    cameras = item.views.cameras
    pose = cameras.pose.clone()
    pose[:, :2, 3] += error * torch.randn(len(pose), 2)
    return replace(item, views=replace(item.views, cameras=replace(cameras, pose=pose)), voxelised=False)


def add_stripes(item):
    stripes = (torch.arange(item.views.mask.shape[-1]) % 2)[:, None] * torch.tensor([0.4, 0.0, -0.2])
    return replace(item, views=replace(item.views, colour=(0.3 + stripes).expand(*item.views.mask.shape, 3)))


@pytest.fixture(scope="module")
def rough_data(data):
    torch.manual_seed(0)
    return rewrite_dataset(data, data.with_name("rough.h5"), lambda item: add_stripes(perturb_cameras(item, 0.2)))


@pytest.fixture(scope="module")
def rough_run(rough_data):
    config = u3d.Config(**TINY | {"steps": 40, "depth": False, "learning_rate": 1e-2})
    return u3d.load(u3d.train(rough_data, rough_data.with_name("rough-run"), config).path)


@pytest.mark.parametrize(("voxelised", "surface", "is_smooth"), [(1, "auto", 0), (0, "auto", 1), (0, "voxels", 0)])
def test_surface_follows_the_data_and_exact_cameras_get_no_site(data, tmp_path, voxelised, surface, is_smooth):
    data = rewrite_dataset(data, tmp_path / "data.h5", lambda item: replace(item, voxelised=bool(voxelised)))
    run = u3d.create_run(data, u3d.Config(**TINY, surface=surface))
    trace = poutine.trace(run.model).get_trace(next(run.batches(data, size=2)))
    rendering = run.model.projection(trace.nodes["canvas"]["value"], make_irregular_cameras(2, 1))
    assert (rendering.normals is not None) == ("light" in trace) == is_smooth
    assert "camera" not in trace


@pytest.mark.parametrize("error", [0, 0.05, 0.15])
def test_camera_error_is_measured_from_the_masks(tmp_path, error):
    cameras = u3d.Camera.orbit(360 * torch.rand(16, 6), 70 * torch.rand(16, 6) - 20, (64, 64), 6, 36)
    items = [u3d.Item(str(k), views=u3d.cast(make_asymmetric_solid(), cameras[k])) for k in range(16)]
    dataset = u3d.write_dataset(tmp_path / "data.h5", (perturb_cameras(item, error) for item in items))
    errors = estimate_camera_errors(dataset, np.arange(16))
    assert errors[:1] == pytest.approx((error,) if error else (), rel=0.25)
    assert not errors or errors[1] < 0.4 * errors[0]


def test_camera_correction_is_a_rotation_about_the_origin_a_shift_and_a_zoom():
    noise, cameras, z = CameraNoise(0.02, 0.02), make_irregular_cameras(3), torch.randn(3, 6)
    corrected, (vector, shift, log_zoom) = noise(cameras, z), (noise.scales * z).detach().split([3, 2, 1], -1)
    expected = torch.from_numpy(Rotation.from_rotvec(vector.numpy()).as_matrix()).float() @ cameras.pose[..., :3]
    assert corrected.is_rigid
    torch.testing.assert_close(corrected.pose[..., :3], expected, atol=3e-4, rtol=0)
    torch.testing.assert_close(corrected.pose[:, :2, 3], cameras.pose[:, :2, 3] + shift)
    torch.testing.assert_close(corrected.intrinsics[:, :2], cameras.intrinsics[:, :2] * log_zoom.exp())


def test_untrained_camera_reader_recovers_most_of_a_shift():
    noise, cameras, z = (
        CameraNoise(0.1, 0.03),
        make_irregular_cameras(1, 4, size=(40, 48), distance=5),
        torch.zeros(1, 4, 6),
    )
    z[..., 3:5] = torch.randn(4, 2)
    canvas = make_asymmetric_solid().float()[None, ..., None]
    views = u3d.Views(cameras, u3d.march(canvas, noise(cameras, z), smooth=True).hit.detach())

    def score(views, cameras):
        return -(u3d.march(canvas, cameras, smooth=True).hit - views.mask).square().sum()

    hit, reference = u3d.march(canvas, cameras, smooth=True).hit, make_irregular_cameras(1, 1)
    posterior = CameraReader()(noise, views, hit, score, reference)
    assert (posterior.mean - z)[..., 3:5].norm() < 0.4 * z.norm()


@pytest.mark.parametrize(
    ("context", "expected"), [([1], [False, True, False]), ([3], [False] * 3), ([], [True, False, False])]
)
def test_only_the_first_context_view_is_left_uncorrected(rough_run, rough_data, context, expected):
    views = rough_run.admit(u3d.Batch(u3d.Dataset(rough_data).item(0).views[None]), "the views").context
    z = u3d.infer(rough_run, u3d.Batch(views[:, context] if context else None, views[:, :3])).latents["camera"]
    assert (z[0, 0].abs().amax(-1) < 0.01).tolist() == expected


@pytest.mark.parametrize("guide", [None, "mean_field"])
def test_smooth_model_with_latent_cameras_keeps_the_contract(guide):
    u3d.verify(guide=guide, modalities=u3d.Modalities(True, 3, smooth=True, camera_errors=(0.05, 0.02)))


def test_guide_that_lacks_the_camera_site_is_told_what_to_do(rough_data, tmp_path):
    source = (ROOT / "guides/mean_field.py").read_text()
    (tmp_path / "mine.py").write_text(source.replace("self.sample_cameras(batch, state)", "pass"))
    with pytest.raises(u3d.InputError, match=r"sample_cameras.*--no-latent-cameras"):
        u3d.create_run(rough_data, u3d.Config(**TINY), guide=tmp_path / "mine.py")
    run = u3d.create_run(rough_data, u3d.Config(**TINY, latent_cameras=False), guide=tmp_path / "mine.py")
    assert run.model.camera_noise is None


def test_camera_scales_are_learned_and_fine_tuning_on_exact_cameras_drops_them(rough_run, data, tmp_path):
    assert rough_run.model.camera_noise.raw_scales.abs().min() > 0
    exact = rewrite_dataset(data, tmp_path / "exact.h5", add_stripes)
    tuned = u3d.create_run(exact, init_from=rough_run.path)
    assert tuned.model.camera_noise is None
    assert torch.equal(tuned.model.writer.out.weight, rough_run.model.writer.out.weight)
    assert torch.equal(tuned.pose_estimator.head.weight, rough_run.pose_estimator.head.weight)


def test_inference_and_checks_work_with_latent_cameras(rough_run, rough_data):
    views = u3d.Dataset(rough_data).item(0).views
    assert u3d.reconstruct(rough_run, views[:3], 2, refine=2).occupancy.isfinite().all()
    assert u3d.interpolate(rough_run, u3d.Batch(observed=u3d.Views.join([views[None]] * 2)), 3).isfinite().all()
    check = u3d.check(rough_run, rough_data, "train", objects=2, draws=19)
    assert "camera" not in check.posterior
    assert u3d.describe_check(u3d.summarise_check(check))


def test_input_view_is_rendered_back_with_detail_finer_than_a_cell(rough_run, rough_data):
    views = u3d.Dataset(rough_data).item(1).views[:1]
    shapes = u3d.reconstruct(rough_run, views)
    errors = [
        (u3d.expected_views(rough_run, each, views.cameras).colour - views.colour)[views.mask > 0]
        for each in (shapes, replace(shapes, detail=None))
    ]
    assert errors[0].abs().mean() < 0.3 * errors[1].abs().mean()


def test_detail_is_added_only_to_surfaces_that_the_view_sees():
    from u3d_pyro.representations.detail import ViewDetail

    voxels = torch.full((16, 16, 16, 4), 0.4)
    voxels[..., 0] = torch.nn.functional.pad(torch.ones(10, 8, 6), (5, 5, 4, 4, 3, 3))
    detail = ViewDetail(u3d.Camera.orbit(torch.zeros(1), 0), torch.full((1, 3, 64, 64), 0.25))
    mesh = u3d.Shapes(voxels[None], is_smooth=True, detail=detail).get_mesh()
    front, back = (mesh.albedo[sign * mesh.vertices[:, 0] > 0.6] for sign in (1, -1))
    assert (front.min(), back.max()) == pytest.approx((0.75, 0.5), abs=0.02)


def test_augmented_views_show_the_mirrored_or_rotated_solid():
    views, solid = make_random_views(1, 3), make_asymmetric_solid()
    mirrored = mirror_views(views)[0]
    assert mirrored.cameras.is_rigid
    torch.testing.assert_close(u3d.cast(solid.flip(0), mirrored.cameras).depth, mirrored.depth)
    rotated = rotate_views(u3d.Views.join([views] * 12), np.random.default_rng(0))
    solids = [solid.rot90(k, (0, 1)) for k in range(4)]
    matches = torch.tensor(
        [[torch.equal(u3d.cast(each, rotated.cameras[k]).mask, views.mask[0]) for each in solids] for k in range(12)]
    )
    assert matches.sum(1).tolist() == [1] * 12
    assert matches.any(0).all()


def test_bfloat16_changes_the_loss_only_by_rounding(data):
    losses = []
    for precision in ("float32", "bfloat16"):
        run = u3d.create_run(data, u3d.Config(**TINY, precision=precision))
        batch = next(batch for batch in u3d.training_batches(data, run.config) if batch.context)
        losses.append(TrainingModule(run).train_step(batch).terms["nll_x_mask"].item())
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.01)


@pytest.mark.parametrize("factor", [2, 3])
def test_a_downscaled_input_equals_the_pooled_input(factor):
    views = make_random_views(2, 3, colours=3)
    views, modalities = replace(views, known=torch.rand_like(views.mask) < 0.8), u3d.Modalities(True, 3)
    expected = torch.nn.functional.avg_pool2d(stack_image_channels(views, modalities).flatten(0, 1), factor)
    torch.testing.assert_close(stack_image_channels(views, modalities, factor).flatten(0, 1), expected)


@pytest.mark.parametrize(("surface", "weight"), [("smooth", 0.1), ("voxels", 1)])
@pytest.mark.parametrize("objective", ["elbo", "iwae"])
def test_colour_of_a_smooth_surface_is_scaled_in_the_loss_but_not_in_its_term(rough_data, surface, weight, objective):
    run = u3d.create_run(rough_data, u3d.Config(**TINY, surface=surface, objective=objective, particles=1))
    module = TrainingModule(run)
    loss = module.compute_loss(next(run.batches(rough_data, size=2))).item()
    terms = {name: term.sum().item() for name, term in module.objective.terms.items()}
    assert loss == pytest.approx(sum(terms.values()) - (1 - weight) * terms["nll_x_colour"], rel=1e-4)


def test_model_reuses_the_canvas_that_the_guide_decoded_for_its_cameras(rough_data):
    run, calls = u3d.create_run(rough_data, u3d.Config(**TINY)), []
    run.model.writer.up.register_forward_hook(lambda *_: calls.append(None))
    batch = replace(next(run.batches(rough_data, size=2)), context=None)
    for encodings_only, expected_count in (False, 1), (True, 2):
        calls.clear()
        with u3d.ForwardCache(encodings_only=encodings_only):
            poutine.replay(run.model, poutine.trace(run.guide).get_trace(batch))(batch)
        assert len(calls) == expected_count


@pytest.mark.parametrize(("angle_range", "is_aligned"), [(0, True), (360, False)])
def test_auto_augmentation_rotates_only_objects_with_no_shared_orientation(tmp_path, angle_range, is_aligned):
    bar = torch.nn.functional.pad(torch.ones(12, 4, 6, dtype=torch.bool), (5, 5, 6, 6, 2, 2))
    angles = 10 + 60 * torch.arange(6.0)
    cameras = u3d.Camera.orbit(angles, 20, (24, 24))
    views = (u3d.cast(bar, u3d.Camera.orbit(angles + angle_range * torch.rand(()), 20, (24, 24))) for _ in range(40))
    items = (u3d.Item(str(k), views=replace(each, cameras=cameras), identity=k) for k, each in enumerate(views))
    dataset = u3d.write_dataset(tmp_path / "data.h5", items)
    for augment in ("auto", "on"):
        batches = itertools.islice(u3d.training_batches(dataset, u3d.Config(**TINY, augment=augment)), 8)
        azimuths = torch.cat([batch.observed.cameras.azimuth.flatten() for batch in batches]).round() % 60
        expected = {10, 50} if is_aligned and augment == "auto" else {10, 20, 40, 50}  # Mirroring negates an azimuth.
        assert set(azimuths.tolist()) == expected


def test_replicates_of_a_run_with_rough_cameras_have_a_camera_each(rough_run, rough_data, monkeypatch):
    solid = make_asymmetric_solid().float()[..., None]
    monkeypatch.setattr(u3d.OccupancyGrid, "cut", lambda self, canvas, level: solid.expand(len(canvas), *solid.shape))
    views = rough_run.admit(u3d.Batch(u3d.Dataset(rough_data).item(0).views[None]), "views").context
    masks = sample_predictive(rough_run, u3d.Batch(views[:, :1]), views.cameras[0, 1:], 60, kept_count=60).images[
        "mask"
    ]
    columns = (masks.sum(-2) * torch.arange(masks.shape[-1])).sum(-1) / masks.sum((-2, -1))
    pixel_size = views.cameras.position.norm(dim=-1).mean() / views.cameras.intrinsics[..., 0].mean()
    assert columns.std(0).mean() * pixel_size == pytest.approx(rough_run.model.camera_noise.scales[3].item(), rel=0.25)


def test_new_views_are_centred_only_if_the_training_photos_are(rough_run, rough_data, tmp_path, monkeypatch):
    def centre_images(item):
        masks = item.views.mask
        boxes = np.array([Image.fromarray(mask.numpy() > 0).getbbox() for mask in masks])
        shifts = (masks.shape[-1] - boxes[:, 1::-1] - boxes[:, :1:-1]) // 2
        masks = torch.stack([mask.roll(shift.tolist(), (0, 1)) for mask, shift in zip(masks, shifts, strict=True)])
        return replace(item, views=u3d.Views(item.views.cameras, masks))

    centred_data = rewrite_dataset(rough_data, tmp_path / "centred.h5", centre_images)
    assert Domain.from_dataset(u3d.Dataset(centred_data), rough_run.config).centred
    assert not rough_run.domain.centred
    canvases = torch.zeros(1, 16, 16, 16, 4)
    canvases[:, 8:14, 3:8, 9:13] = 1
    shapes, cameras = u3d.Shapes(canvases), u3d.Camera.orbit(torch.tensor([0.0, 100]), 20, (40, 48))
    original = u3d.expected_views(rough_run, shapes, cameras)
    monkeypatch.setattr(rough_run, "domain", replace(rough_run.domain, centred=True))
    assert torch.equal(u3d.expected_views(rough_run, shapes, cameras, exact_cameras=True).mask, original.mask)
    for views, is_centred in ((original, False), (u3d.expected_views(rough_run, shapes, cameras), True)):
        boxes = np.array([Image.fromarray(mask.numpy() > 0.5).getbbox() for mask in views.mask])
        assert (abs(boxes[:, :2] + boxes[:, 2:] - (48, 40)).max() <= 2) == is_centred


def test_samples_of_any_size_have_the_colour_that_images_show():
    radius = get_cell_centres(32).norm(dim=0).view(32, 32, 32, 1)
    occupancy = (25 * (0.6 - radius)).sigmoid()
    canvas = torch.cat([occupancy, 0.8 * occupancy, 0.8 * (1 - occupancy), torch.full_like(radius, 0.4)], -1)
    representation = u3d.OccupancyGrid()
    representation.is_smooth = True
    levels = torch.tensor([0.2, 0.8]).view(2, 1, 1, 1).expand(2, 32, 32, 32)
    shapes = representation.to_level_sets(torch.stack([canvas] * 2), levels)
    for index in (0, 1):  # At its own surface, each sample's red and green differ by 0.6.
        assert shapes.get_mesh(index).albedo.mean(0).tolist() == pytest.approx([0.5] * 3, abs=0.1)
