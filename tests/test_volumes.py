import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
import trimesh
from helpers import ROOT, SMALL, SMALL_FLAGS, assert_bounds_match_pyro_traces, flatten_weights, make_irregular_cameras

import u3d_pyro as u3d
from u3d_pyro.evaluation.metrics import compute_iou
from u3d_pyro.geometry.grid import measure_largest_component
from u3d_pyro.likelihoods.voxels import VoxelLikelihood, compute_clean_posterior
from u3d_pyro.presets.learned_camera.projection import LearnedCamera
from u3d_pyro.presets.registry import PRESETS

RESOLUTION = 12
LOW_X_MASK = (torch.arange(RESOLUTION) < RESOLUTION // 2)[:, None, None].expand(RESOLUTION, RESOLUTION, RESOLUTION)


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    """Tall and flat boxes, each mirror-symmetric in x."""
    rng, items = np.random.default_rng(0), []
    for index in range(240):
        solid, is_tall = torch.zeros(RESOLUTION, RESOLUTION, RESOLUTION, dtype=torch.bool), index % 2
        x, y, depth = rng.integers((1, 0, 4), (5, 5, 8))
        solid[x:-x, y : y + depth, 1 : 11 if is_tall else 4] = True
        items.append(
            u3d.Item(
                f"box{index}", "train" if index < 230 else "test", ("flat", "tall")[is_tall], solid, identity=index
            )
        )
    return u3d.write_dataset(tmp_path_factory.mktemp("boxes") / "boxes.h5", items)


@pytest.fixture(scope="module")
def run(boxes):
    config = u3d.VolumesConfig(**SMALL | {"width": 32, "writes": 2}, steps=500, learning_rate=8e-3, noisy=0.15)
    return u3d.train(boxes.path, boxes.path.with_name("run"), config)


@pytest.mark.parametrize("preset", list(PRESETS))
def test_each_preset_satisfies_the_contract(preset, request):
    if "opengl" in preset:
        request.getfixturevalue("opengl")
    u3d.verify(preset=preset)


@pytest.mark.parametrize(
    "preset", [name for name in PRESETS if name not in ("images", "object") and "mesh" not in name]
)
def test_each_preset_trains_resumes_and_evaluates(preset, run_command, data):
    has_learned_camera, uses_images = "camera" in preset, issubclass(PRESETS[preset], u3d.Config)
    train_command = f"train {preset} --data {data} --out run"
    run_command(f"{train_command} {SMALL_FLAGS} --steps 3 --batch-size 2" + " --resolution 16" * uses_images)
    assert "3 steps" in run_command(f"{train_command} --resume")
    assert f"of the preset {preset}" in run_command(f"train images --data {data} --out run --resume", 1)
    scores = json.loads(
        run_command(f"evaluate run --data {data} --objects 2 --samples 2 --particles 3 --json --out scores")
    )
    assert scores["neg_iwae"] < scores["neg_elbo"]  # They are equal if --particles is ignored.
    saved_run = u3d.load("run")
    assert_bounds_match_pyro_traces(saved_run, next(saved_run.batches(data, size=2)))
    assert ("mask_iou" in scores, "iou" in scores) == (uses_images, uses_images and not has_learned_camera)
    if has_learned_camera:
        run_command(f"reconstruct run {data} --objects 1 --views 3 --samples 2 --out views")
        assert {file.name for file in Path("views").glob("*/*")} == {"depth.npy", "summary.png"}
        assert "no shape" in run_command("sample run --out shapes", 1)
    else:
        run_command("sample run --out shapes --samples 2")
        assert np.load("shapes/samples.npy").shape == (2, 16, 16, 16)
        assert uses_images or "learned from volumes" in run_command(f"check run --data {data} --out check", 1)


@pytest.mark.parametrize("preset", ["volumes", "paper-volumes"])
def test_volume_run_conditions_on_views_labels_and_partial_volumes(preset, run_command, data):
    run_command(f"train {preset} --data {data} --out run {SMALL_FLAGS} --steps 12 --batch-size 2 --rotate any --mirror")
    evaluate_command = f"evaluate run --data {data} --objects 2 --samples 2 --particles 2 --json"
    bounds = [
        json.loads(run_command(f"{evaluate_command} {context}"))["neg_elbo"]
        for context in ("", "--labelled", "--views 3")
    ]
    assert len(set(bounds)) == 3
    for command, options in {"reconstruct": "", "complete": "--missing low-x", "denoise": ""}.items():
        run_command(f"{command} run {data} --objects 1 --samples 2 --out {command} {options}")
        assert np.load(f"{command}/solid_00000/occupancy.npy").shape == (16, 16, 16)


def test_stock_svi_trains_the_model_and_the_guide(run, boxes):
    model, guide = u3d.build(run.config, run.domain.modalities)
    initial_weights = flatten_weights(model), flatten_weights(guide)
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())
    for batch in run.batches(boxes.path, size=16):
        svi.step(batch)
    assert all(
        (flatten_weights(module) != weights).float().mean() > 0.5
        for module, weights in zip((model, guide), initial_weights, strict=True)
    )


def test_a_new_guide_trains_against_a_frozen_single_write_model(boxes, tmp_path):
    config = u3d.VolumesConfig(**SMALL | {"writes": 1}, steps=8, incomplete=1)
    first = u3d.train(boxes.path, tmp_path / "first", config)
    # With the same seed, a model that was not frozen would also end with the first run's weights.
    second = u3d.train(boxes.path, tmp_path / "second", replace(config, seed=1), frozen=first.path)
    assert torch.equal(flatten_weights(first.model), flatten_weights(second.model))
    assert not torch.equal(flatten_weights(first.guide), flatten_weights(second.guide))


def test_ray_casting_in_loader_workers_gives_identical_weights(data, tmp_path, no_gpu):
    settings = SMALL | {"steps": 3, "batch_size": 2, "mirror": True, "context_views": (0, 1)}
    without_workers, with_workers = (
        u3d.train(data, tmp_path / str(k), u3d.VolumeViewsConfig(**settings, workers=k)) for k in (0, 1)
    )
    assert torch.equal(flatten_weights(without_workers.model), flatten_weights(with_workers.model))


def test_learned_prior_variant_satisfies_the_contract_on_volumes():
    u3d.verify(model=ROOT / "models/learned_prior.py", preset="volumes")


def test_the_noisy_likelihood_and_its_posterior_match_enumeration():
    occupancy, flip_probability = torch.rand(2, 2, 2), 0.2
    volumes = torch.tensor(list(itertools.product((0.0, 1.0), repeat=8))).view(-1, 2, 2, 2)
    noisy = volumes[77]
    prior = torch.where(volumes > 0, occupancy, 1 - occupancy).flatten(1).prod(1)
    joint = prior * torch.where(volumes == noisy, 1 - flip_probability, flip_probability).flatten(1).prod(1)
    torch.testing.assert_close(
        VoxelLikelihood()(occupancy[..., None], None, flip_probability).log_prob(noisy), joint.sum().log()
    )
    torch.testing.assert_close(
        compute_clean_posterior(occupancy, noisy.bool(), flip_probability),
        torch.tensordot(joint / joint.sum(), volumes, 1),
    )


def test_elbo_ignores_unknown_voxels(run, boxes):
    solid, known = boxes.volumes([0]), ~LOW_X_MASK[None]
    original_loss, altered_loss = (
        torch.manual_seed(0) and u3d.bounds(run, u3d.Batch(observed=u3d.Voxels(volume, known)), 2)["neg_elbo"]
        for volume in (solid, solid ^ ~known)
    )
    assert original_loss == altered_loss


def test_class_conditional_samples_have_the_class_height(run):
    heights = {name: u3d.sample(run, 16, label=name).samples.any(1).any(1).sum(1).median() for name in ("flat", "tall")}
    assert heights["flat"] <= 5 < 8 <= heights["tall"]
    with pytest.raises(u3d.InputError, match="'round' is not a label of this run; it knows flat, tall"):
        u3d.sample(run, label="round")


@pytest.mark.parametrize("method", ["condition", "chain"])
def test_completion_preserves_known_voxels_and_ignores_unknown_values(run, boxes, method):
    solid, known = boxes.volumes([235])[0], torch.rand(RESOLUTION, RESOLUTION, RESOLUTION) < 0.05
    first, second = (u3d.complete(run, volume, known, 6, method=method, rounds=3) for volume in (solid, solid ^ ~known))
    assert torch.equal(first.canvases, second.canvases)
    assert (first.samples == solid)[:, known].all()
    assert len(first.samples.flatten(1).unique(dim=0)) > 1


def test_completions_fill_each_voxel_about_as_often_as_its_probability(boxes):
    run = u3d.create_run(boxes, u3d.VolumesConfig(**SMALL))
    run.model.writer.out.bias.detach().fill_(-0.1)  # Every missing voxel is then uncertain.
    shapes = u3d.complete(run, u3d.Dataset(boxes).item(0).volume, ~LOW_X_MASK, 400)
    is_uncertain = (shapes.occupancy - 0.5).abs() < 0.4
    assert is_uncertain.any()
    thresholded = (shapes.canvases[..., 0] > 0.5).float().mean(0)
    error, thresholded_error = (
        (frequency - shapes.occupancy)[is_uncertain].abs().mean()
        for frequency in (shapes.samples.float().mean(0), thresholded)
    )
    assert error < 0.6 * thresholded_error


def test_completion_recovers_the_missing_half(run, boxes):
    solids = boxes.volumes(boxes.split("test"))
    completed = torch.stack([u3d.complete(run, solid, ~LOW_X_MASK).occupancy > 0.5 for solid in solids])
    assert compute_iou(completed & LOW_X_MASK, solids & LOW_X_MASK).mean() > 0.75


@pytest.mark.parametrize("flip", [0.1, None])
def test_denoising_restores_the_shape(run, boxes, flip):
    solids = boxes.volumes(boxes.split("test"))
    noisy = solids ^ (torch.rand(solids.shape) < 0.1)
    denoised = torch.stack([u3d.denoise(run, volume, flip=flip).occupancy > 0.5 for volume in noisy])
    assert compute_iou(denoised, solids).mean() > max(0.8, compute_iou(noisy, solids).mean() + 0.2)


def test_mask_file_and_named_half_agree_even_with_nan_in_masked_voxels(run, boxes, run_command):
    np.save("box.npy", boxes.volumes([235])[0])
    np.save("mask.npy", ~LOW_X_MASK.movedim(0, 2))
    run_command(f"complete {run.path} box.npy --missing high-z --samples 2 --out named")
    np.save("box.npy", np.where(np.load("mask.npy"), np.nan, np.load("box.npy")))
    run_command(f"complete {run.path} box.npy --missing mask.npy --samples 2 --out file")
    np.testing.assert_array_equal(np.load("named/box/occupancy.npy"), np.load("file/box/occupancy.npy"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            "complete {run} big.npy --missing low-x --out out",
            "big.npy, object big: is 16³, and this run was trained on 12³",
        ),
        ("complete {run} box.npy --missing big.npy --out out", "big.npy, object big: is 16³"),
        ("complete {run} box.npy --missing left --out out", "left: is neither a half"),
        ("denoise {run} box.npy --flip 0.6 --out out", "flip must lie between"),
        ("denoise {images} box.npy --out out", "needs a run that learned from volumes"),
        ("sample {images} --label cube --out out", "it was trained with none"),
        ("compress {run} box.npy --out out", "is not a run of the preset volumes-codec"),
        ("evaluate {run} --data {boxes} --views 2", "has volumes but no images"),
        ("train learned-camera --data {data} --no-depth --out out", "needs depth images"),
        (
            f"train volumes --data {{data}} --guide {ROOT}/guides/mean_field.py --steps 1 --out out",
            "presets that learn from images",
        ),
    ],
)
def test_invalid_commands_report_the_cause_and_write_nothing(command, message, run, boxes, trained, data, run_command):
    np.save("box.npy", boxes.volumes([0])[0])
    np.save("big.npy", np.ones((16, 16, 16)))
    assert message in run_command(command.format(run=run.path, images=trained, boxes=boxes.path, data=data), 1)
    assert not Path("out").exists()


def test_learned_camera_is_consistent_across_intrinsics():
    camera, canvas = LearnedCamera(u3d.LearnedCameraConfig(resolution=16, width=8)), torch.randn(2, 8, 8, 8, 8)
    cameras = make_irregular_cameras(2, 3)
    full, strided = camera(canvas, cameras), camera(canvas, cameras.strided(2, 1, 0))
    assert full.hit_logits.std() > 0
    for name in ("hit_logits", "depth_loc"):
        torch.testing.assert_close(getattr(strided, name), getattr(full, name)[..., 1::2, ::2], atol=1e-3, rtol=0)


def test_sample_metrics_distinguish_iid_samples_from_copies_and_mode_collapse():
    real = torch.rand(200, 4, 4, 4) < 0.5
    assert 0.35 < u3d.nearest_neighbour_accuracy(real[:100], real[100:]) < 0.65
    assert u3d.nearest_neighbour_accuracy(real, real) == 0
    assert u3d.nearest_neighbour_accuracy(real[:1].expand(200, 4, 4, 4) ^ True, real[1:]) > 0.9
    assert (u3d.coverage(real, real), u3d.coverage(real[:1].expand(9, 4, 4, 4), real)) == (1, 1 / 200)


def test_samples_more_fragmented_than_the_training_shapes_are_replaced(run, monkeypatch):
    solids = torch.zeros(3, RESOLUTION, RESOLUTION, RESOLUTION, dtype=torch.bool)
    solids[1:, :3, :2, :2] = solids[1, 3, 2, 2] = solids[2, 8:, 8, 8] = True
    assert measure_largest_component(solids).tolist() == [0, 1, 0.75]
    assert run.domain.min_component_fraction == 0.95

    def develop_at_random(canvas, context):
        return solids[torch.randint(1, 3, canvas.levels[0].shape[:-4]), ..., None].float()

    monkeypatch.setattr(run.model.writer, "develop", develop_at_random)
    prior, truncated = (u3d.sample(run, 30, rounds=rounds).samples[:, 8, 8, 8] for rounds in (0, None))
    assert truncated.sum() < prior.sum() / 3
    monkeypatch.setattr(run, "domain", replace(run.domain, min_component_fraction=0))  # as in a released run
    assert torch.equal(u3d.sample(run, 30).samples[:, 8, 8, 8], prior)


@pytest.mark.parametrize(("half", "is_reported"), [("low-z", False), ("low-y", True)])
def test_a_fragment_that_lacks_another_half_is_reported(run, tmp_path, capsys, half, is_reported):
    fragment = np.zeros((RESOLUTION, RESOLUTION, RESOLUTION - 2))
    fragment[2:10, 6:9, 2:8], fragment[:, :6] = 1, 0 if is_reported else np.nan
    np.save(tmp_path / "y_up.npy", fragment)
    missing = u3d.read_missing(half, run.domain)
    (item,) = u3d.read_objects(tmp_path / "y_up.npy", run.domain, missing=missing, placement=u3d.Placement("y"))
    assert item.volume.sum() == 8 * 3 * (3 if is_reported else 6)
    assert ("half low-z is empty" in " ".join(capsys.readouterr().err.split())) == is_reported


def test_a_mesh_gets_the_margin_of_the_training_volumes(run, tmp_path):
    trimesh.creation.box((1, 2, 4)).export(tmp_path / "box.stl")
    (item,) = u3d.read_objects(tmp_path / "box.stl", run.domain)
    assert run.domain.volume_extent == 10 / RESOLUTION
    assert item.mesh.vertices.max().item() == pytest.approx(10 / RESOLUTION)
