import itertools

import numpy as np
import pytest
import torch
from helpers import make_asymmetric_solid, make_irregular_cameras
from scipy import stats
from scipy.spatial.distance import jaccard

import u3d_pyro as u3d
from u3d_pyro.evaluation.calibration import SOLID_STATISTICS, compute_solid_statistics
from u3d_pyro.evaluation.solid_depth import render_solid_depth

POSE_ON_X_AXIS = torch.tensor([[[0.0, 1, 0, 0], [0, 0, -1, 0], [-1, 0, 0, 4]]])


def sample_boxes(generator, count, max_margin=4):
    boxes = torch.zeros(count, 12, 12, 12, dtype=torch.bool)
    for box in boxes:
        box[tuple(slice(low, 12 - high) for low, high in generator.integers(0, max_margin + 1, (3, 2)))] = True
    return boxes


@pytest.mark.parametrize(
    "cameras",
    [
        lambda: make_irregular_cameras(2),
        lambda: u3d.Camera(torch.tensor([[15.1, 17.3, 7.5, 7.5]]), POSE_ON_X_AXIS, (15, 15)),
    ],
    ids=["irregular", "rays parallel to the axes"],
)
def test_depth_of_more_solids_than_one_word_holds_equals_cast(cameras):
    cameras, solids = cameras(), make_asymmetric_solid(11) ^ (torch.rand(67, 11, 11, 11) < 0.02)
    expected = torch.stack([u3d.cast(solid, cameras).depth for solid in solids])
    torch.testing.assert_close(render_solid_depth(solids, cameras), expected)


def test_statistics_of_a_box_that_touches_the_boundary():
    box = np.zeros((1, 8, 8, 8), bool)
    box[0, 5:, 2:6, 4:6] = True  # Its face at x = 1 spans 1 × 0.5, which is 10 × 5 pixels at a depth of 3.
    camera = u3d.Camera.facing_centre(torch.tensor([[4.0, 0, 0]]), 30.0, (32, 32))
    statistics = {name: values.item() for name, values in compute_solid_statistics(box, camera).items()}
    assert statistics == pytest.approx(dict(zip(SOLID_STATISTICS, (24, 4.5, 52, 50, 3, 30), strict=True)))


def test_the_energy_score_matches_scipys_jaccard_distance():
    generator = np.random.default_rng(0)
    samples, truth = torch.rand(5, 7, 7, 7) < 0.4, torch.zeros(7, 7, 7, dtype=torch.bool)
    truth[:2] = truth[4:, 3:] = True
    error = np.mean([jaccard(sample.flatten(), truth.flatten()) for sample in samples])
    distance = np.mean([jaccard(*pair) for pair in itertools.combinations(samples.flatten(1), 2)])
    scores = u3d.score_solids(samples, truth, generator)
    assert scores["energy_score"] == pytest.approx(error - distance / 2)
    assert scores["majority_iou"] == pytest.approx(1 - jaccard(samples.sum(0).flatten() >= 3, truth.flatten()))
    assert scores["true_components"] == 2
    assert u3d.score_solids(samples & False, truth, generator)["energy_score"] == 0.5
    with pytest.raises(u3d.InputError, match=r"not \[1, 7, 7, 7\]"):
        u3d.score_solids(samples[:1], truth, generator)


def test_exchangeable_samples_are_calibrated_and_score_better_than_oversized_ones():
    generator = np.random.default_rng(0)
    rows, oversized_rows = (
        [
            u3d.score_solids(sample_boxes(generator, 19, margin), truth, generator)
            for truth in sample_boxes(generator, 200)
        ]
        for margin in (4, 1)
    )
    calibrated, oversized = map(u3d.summarise_solid_scores, (rows, oversized_rows))
    for name in SOLID_STATISTICS:
        assert stats.kstest([row[f"{name}_rank"] for row in rows], "uniform").pvalue > 0.005
        assert calibrated[f"{name}_coverage"] == pytest.approx(0.9, abs=0.06)
    assert calibrated["energy_score_se"] == pytest.approx(stats.sem([row["energy_score"] for row in rows]))
    assert abs(calibrated["spread_ratio"] - 1) < 3 * calibrated["spread_ratio_se"] < 0.05
    assert calibrated["energy_score"] < oversized["energy_score"]
    assert max(oversized["volume_rank"], oversized["volume_coverage"]) < 0.1
