from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import TINY, make_asymmetric_solid, rewrite_dataset

import u3d_pyro as u3d
from u3d_pyro.cli.main import main
from u3d_pyro.data.domain import Domain
from u3d_pyro.evaluation import baselines
from u3d_pyro.evaluation.metrics import compute_f_score, compute_iou, compute_mean_and_error
from u3d_pyro.evaluation.scores import compute_view_scores, compute_volume_scores
from u3d_pyro.geometry.grid import fill_enclosed


def test_metrics_match_closed_forms():
    slab = torch.zeros(8, 8, 8, dtype=torch.bool)
    slab[:, :4, 2] = True
    assert compute_iou(slab, slab.roll(2, 1)) == pytest.approx(1 / 3)
    assert compute_f_score(slab, slab.roll(2, 1)) == pytest.approx(3 / 4)
    assert (
        compute_f_score(slab, slab.roll(1, 2)),
        compute_f_score(slab, slab.roll(2, 2)),
        compute_f_score(slab & False, slab),
    ) == (1, 0, 0)
    assert compute_mean_and_error("x", torch.tensor([1, 3, torch.nan])) == {"x": 2, "x_se": pytest.approx(1)}


def test_disagreement_is_scored_separately_on_visible_and_occluded_cells():
    target = torch.zeros(16, 16, 16, dtype=torch.bool)
    target[4:12, 4:12, 4:12] = True
    without_back_face = target.clone()
    without_back_face[4] = False
    shapes = u3d.Shapes(torch.stack([target, without_back_face]).float()[..., None])
    front, back = (compute_volume_scores(shapes, target, u3d.Camera.orbit(torch.tensor([a]), 0)) for a in (0.0, 180.0))
    assert (front["seen_disagreement"], back["seen_disagreement"], back["hidden_disagreement"]) == (0, 1, 0)
    assert front["hidden_disagreement"] == pytest.approx(64 / (8**3 - 6**3 - 64))
    assert front["hidden_solid_brier"] == pytest.approx(0.25 * 64 / (8**3 - 64))


def test_log_score_is_that_of_the_mixture_of_samples():
    model, _ = u3d.build(u3d.Config(), u3d.Modalities())
    views = u3d.cast(make_asymmetric_solid(), u3d.Camera.orbit(torch.tensor([10.0, 100]), 20))
    correct, mirrored = make_asymmetric_solid().float()[..., None], make_asymmetric_solid().flip(2).float()[..., None]
    single, mixture = (
        compute_view_scores(model, u3d.Shapes(torch.stack(c)), views) for c in ([correct], [correct, mirrored])
    )
    assert single["mask_iou"] == 1
    assert (single["log_score"] - mixture["log_score"]).item() == pytest.approx(np.log(2), abs=1e-3)


def test_a_short_run_learns_shape_from_images(trained, data):
    summary = u3d.evaluate(u3d.load(trained), data, samples=4).summary()
    assert summary["iou"] > max(summary["visual_hull_iou"], 0.3)
    assert summary["mask_iou"] > 0.5
    assert all(0 < summary[f"{baseline}_iou"] < 1 for baseline in ("mean_shape", "retrieval"))


def test_the_energy_score_and_coverages_are_of_the_sampled_solids(trained, data, monkeypatch):
    dataset, run = u3d.Dataset(data), u3d.load(trained)
    full = u3d.Shapes(torch.ones(19, 16, 16, 16, 2))
    monkeypatch.setattr(u3d.OccupancyGrid, "to_level_sets", lambda self, x, _: u3d.Shapes(full.canvases[: len(x)]))
    evaluation = u3d.evaluate(run, data, particles=1)
    summary, filled_fractions = evaluation.summary(), dataset.volumes(dataset.split("test")).float().mean((1, 2, 3))
    torch.testing.assert_close(evaluation.scores["energy_score"], 1 - filled_fractions)
    assert (summary["volume_coverage"], summary["spread_ratio"]) == (0, 0)
    assert summary["volume_rank"] < 0.05
    assert "outline length    0.0% ± 0.0%" in u3d.describe_scores(summary)
    few_samples = u3d.evaluate(run, data, samples=2, particles=1, objects=1).scores
    assert ("energy_score" in few_samples, "volume_coverage" in few_samples) == (True, False)


def test_the_baseline_scores_match_a_direct_computation(trained, data):
    def compute_ious(first, second):
        return (first & second).sum((1, 2, 3)) / (first | second).sum((1, 2, 3))

    dataset, scores = u3d.Dataset(data), u3d.evaluate(u3d.load(trained), data, samples=1, particles=1).scores
    train, test = (dataset.volumes(dataset.split(split)).numpy() for split in ("train", "test"))
    candidates = [train.mean(0) > threshold for threshold in torch.linspace(0.05, 0.95, 19).tolist()]
    mean_shape = max(candidates, key=lambda candidate: compute_ious(candidate, train).mean())
    np.testing.assert_allclose(scores["mean_shape_iou"], compute_ious(mean_shape, test), atol=1e-6)
    for target, score in zip(test, scores["retrieval_iou"].tolist(), strict=True):
        assert np.abs(compute_ious(target, train) - score).min() < 1e-6


def test_held_out_views_and_volumes_affect_only_the_scores(trained, data, tmp_path, monkeypatch):
    def corrupt_item(item):
        mask = torch.cat([item.views.mask[:1], item.views.mask[1:].flip(1)])
        return replace(item, volume=item.volume.flip(0), views=replace(item.views, mask=mask))

    canvases, to_shapes = [], u3d.OccupancyGrid.to_shapes
    monkeypatch.setattr(u3d.OccupancyGrid, "to_shapes", lambda self, x: canvases.append(x) or to_shapes(self, x))
    clean, corrupted = (
        u3d.evaluate(u3d.load(trained), file, samples=2)
        for file in (data, rewrite_dataset(data, tmp_path / "c.h5", corrupt_item))
    )
    assert torch.equal(*torch.stack(canvases).chunk(2))
    assert clean.summary()["log_score"] > corrupted.summary()["log_score"]


def test_duplicates_of_training_objects_are_skipped_and_counted(trained, data, tmp_path):
    first = int(u3d.Dataset(data).split("train")[0])
    path = rewrite_dataset(
        data, tmp_path / "r.h5", lambda item: replace(item, identity=first) if item.name == "solid_00039" else item
    )
    evaluation = u3d.evaluate(u3d.load(trained), path, samples=2)
    assert (len(evaluation.names), evaluation.repeats) == (3, 1)


def test_scores_are_omitted_without_volumes_or_held_out_views(trained, data, tmp_path):
    run = u3d.load(trained)
    views_only = u3d.evaluate(
        run, rewrite_dataset(data, tmp_path / "a.h5", lambda item: replace(item, volume=None)), samples=2
    ).summary()
    assert "iou" not in views_only
    assert np.isfinite([views_only["neg_elbo"], views_only["foreground_psnr"]]).all()
    one_view = u3d.evaluate(
        run, rewrite_dataset(data, tmp_path / "b.h5", lambda item: replace(item, views=item.views[:1])), samples=2
    ).summary()
    assert one_view["log_score"] is None
    assert one_view["iou"] > 0


def test_retrieval_finds_an_object_from_its_own_images(data):
    dataset = u3d.Dataset(data)
    indices = dataset.split("train")[::5]
    contexts = np.tile([3, 0], (len(indices), 1))
    nearest = baselines.find_nearest_training_objects(dataset, indices, contexts, ("mask", "colour"))
    assert nearest.tolist() == indices.tolist()


def test_seeded_reconstruction_is_reproducible_and_preserves_the_random_state(trained, scene):
    run, state = u3d.load(trained), torch.get_rng_state()
    first, repeated, other = (u3d.reconstruct(run, scene[1], samples=3, seed=seed).canvases for seed in (1, 1, 2))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda v: replace(v, colour=None), "no colour"),
        (lambda v: replace(v, colour=v.colour * torch.tensor([1, 0.5, 0.2])), "in colour"),
        (lambda v: replace(v, colour=v.colour * 255), "colour runs from"),
        (lambda v: replace(v, mask=v.mask * torch.nan), "NaN"),
        (lambda v: replace(v, mask=v.mask * 0), "empty"),
        (lambda v: replace(v, mask=torch.ones_like(v.mask)), "miss the cube"),
        (lambda v: u3d.cast(make_asymmetric_solid(), u3d.Camera.orbit(torch.zeros(1), -70)), "elevation of -70"),
        (
            lambda v: u3d.cast(make_asymmetric_solid(), u3d.Camera.orbit(torch.zeros(1), 10, distance=20)),
            "distance of 20",
        ),
    ],
)
def test_views_outside_the_training_domain_are_rejected(trained, scene, transform, message):
    with pytest.raises(u3d.InputError, match=message):
        u3d.reconstruct(u3d.load(trained), transform(scene[1]))


def test_enclosed_cavities_are_filled_and_open_ones_are_not():
    block = torch.zeros(8, 8, 8)
    block[1:7, 2:7, 1:6] = 0.9
    shell, cup = block.clone(), block.clone()
    shell[2:6, 3:6, 2:5] = cup[2:6, 3:6, 2:] = 0
    assert torch.equal(fill_enclosed(torch.stack([shell, cup])), torch.stack([block, cup]))


def test_an_azimuth_far_from_the_training_cameras_is_rejected(tmp_path):
    def to_camera_frames(*azimuths):
        return u3d.cast(make_asymmetric_solid(), u3d.Camera.orbit(torch.tensor(azimuths), 20))

    dataset = u3d.write_dataset(tmp_path / "d.h5", [u3d.Item("a", views=to_camera_frames(150.0, 175.0))])
    domain = Domain.from_dataset(dataset, u3d.Config())
    domain.admit(to_camera_frames(-170.0), "near")
    with pytest.raises(u3d.InputError, match="far: a camera has an azimuth of 10, 140° from"):
        domain.admit(to_camera_frames(160.0, 10.0), "far")


def test_an_approximate_pose_of_an_object_that_fills_the_cube_is_accepted(trained):
    views = u3d.cast(torch.ones(4, 4, 4, dtype=torch.bool), u3d.Camera.orbit(torch.tensor([15.0]), 15))
    approximate = replace(views, cameras=u3d.Camera.orbit(torch.zeros(1), 0))
    assert u3d.reconstruct(u3d.load(trained), approximate, samples=1).occupancy.shape == (16, 16, 16)


@pytest.mark.parametrize("step_count", [3, 6])
def test_the_command_says_that_a_run_is_unfinished(data, tmp_path, capsys, step_count):
    run = u3d.create_run(data, u3d.Config(**TINY))
    run.progress.steps = step_count
    run.save(tmp_path / "run")
    assert main(f"evaluate {run.path} --data {data} --split train --objects 1 --samples 1 --particles 1".split()) == 0
    assert ("of its budget" in capsys.readouterr().err) == (step_count < TINY["steps"])
