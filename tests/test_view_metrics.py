import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import u3d_pyro as u3d
from u3d_pyro.evaluation.surface_scores import MAX_DISTANCE, compute_surface_scores


def test_surface_scores_of_two_plates_follow_from_their_offset():
    plates = torch.zeros(3, 64, 64, 64, dtype=torch.bool)
    plates[0, 10], plates[1, 11], plates[2, 30] = True, True, True
    near, far = (compute_surface_scores(plate, plates[0]) for plate in plates[1:])
    assert (near["surface_f_score"], far["surface_f_score"]) == (pytest.approx(1, abs=0.02), 0)
    assert far["chamfer_distance"] == pytest.approx(19.5 * 2 / 64, abs=0.005)  # to the nearer of two faces
    empty = compute_surface_scores(torch.zeros_like(plates[0]), plates[0])
    assert (empty["surface_f_score"], empty["chamfer_distance"]) == (0, pytest.approx(MAX_DISTANCE))


def test_saved_views_give_the_reported_psnr_and_ssim(run_command, trained, data):
    command = f"evaluate {trained} --data {data} --objects 1 --particles 1 --context 4 1 --all-views --save-views views"
    summary = json.loads(run_command(f"{command} --json"))
    (directory,) = Path("views").iterdir()
    names = sorted(path.name for path in (directory / "true").iterdir())
    assert names == [f"00000{index}.png" for index in (0, 2, 3, 5)]
    pairs = [[np.array(Image.open(directory / kind / name)) for kind in ("true", "predicted")] for name in names]
    assert summary["view_psnr"] == pytest.approx(np.mean([peak_signal_noise_ratio(*pair) for pair in pairs]), abs=0.05)
    expected = np.mean([structural_similarity(*pair, channel_axis=-1) for pair in pairs])
    assert summary["ssim"] == pytest.approx(expected, abs=0.005)


def test_a_context_file_chooses_each_objects_view(trained, data, tmp_path):
    run, options = u3d.load(trained), {"objects": 2, "particles": 1, "samples": 2}
    first, last = (u3d.evaluate(run, data, context=[index], **options) for index in (0, 5))
    (tmp_path / "views.txt").write_text(f"cat {first.names[0]} 0\r\n\r\ncat {first.names[1]} 5\r\n")
    listed = u3d.evaluate(run, data, context=tmp_path / "views.txt", **options)
    for name in "ssim", "iou", "retrieval_iou":
        assert listed.scores[name].tolist() == [first.scores[name][0], last.scores[name][1]]
    assert first.scores["ssim"][1] != last.scores["ssim"][1]
    torch.testing.assert_close(u3d.evaluate(run, data, **options).scores, first.scores, equal_nan=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--context 6", "has 6 views"),
        ("--context 1 1", "different indices"),
        ("--context 1 --views 1", "or as context"),
        ("--context-file views.txt", "views.txt: has no row for the object"),
        ("--out scores --save-views scores/views", "must lie outside --out"),
    ],
)
def test_an_invalid_choice_of_views_is_refused(flags, message, run_command, trained, data):
    Path("views.txt").write_text("cat other 1")
    assert message in run_command(f"evaluate {trained} --data {data} {flags}", 1)


def test_objects_with_distant_cameras_or_too_few_views_are_counted(trained, data, tmp_path):
    dataset = u3d.Dataset(data)
    items = [dataset.item(index) for index in dataset.split("train")[:3]]
    cameras = items[0].views.cameras
    distant = replace(cameras, pose=cameras.pose * torch.tensor([1, 1, 1, 3]))
    items[:2] = (
        replace(items[0], views=replace(items[0].views, cameras=distant)),
        replace(items[1], views=items[1].views[:1]),
    )
    path = u3d.write_dataset(tmp_path / "d.h5", [*items, dataset.item(dataset.split("val")[0])]).path
    evaluation = u3d.evaluate(u3d.load(trained), path, "train", samples=2, particles=1)
    assert evaluation.names == [item.name for item in items[1:]]
    assert [evaluation.summary()[key] for key in ("out_of_range", "without_held_out_views")] == [1, 1]
    assert u3d.summarise_check(u3d.check(u3d.load(trained), path, "train", draws=19))["out_of_range"] == 1


def test_the_comparison_figure_shows_the_chosen_context(trained, data, tmp_path):
    run = u3d.load(trained)
    for index in (0, 5):
        evaluation = u3d.evaluate(run, data, context=np.array([index]), objects=1, samples=1, particles=1)
        u3d.write_evaluation(run, data, evaluation, tmp_path / str(index))
    assert (tmp_path / "0/comparison.png").read_bytes() != (tmp_path / "5/comparison.png").read_bytes()
