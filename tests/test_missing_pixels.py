from dataclasses import replace

import pytest
import torch
from helpers import SMALL, TINY, rewrite_dataset

import u3d_pyro as u3d


def hide_lower_half(item):
    """Mark the lower half of the images as missing, in objects with an odd index."""
    known = (torch.arange(24) < 12)[:, None].expand_as(item.views.mask)
    return replace(item, views=replace(item.views, known=known)) if item.identity % 2 else item


@pytest.fixture
def partial_data(data, tmp_path):
    return rewrite_dataset(data, tmp_path / "partial.h5", hide_lower_half)


def test_missing_pixels_are_stored_among_complete_objects(data, partial_data):
    complete, dataset = u3d.Dataset(data), u3d.Dataset(partial_data)
    assert not complete.has_missing_pixels
    for index in range(4):
        expected, actual = hide_lower_half(complete.item(index)).views, dataset.item(index).views
        assert actual.known.sum() == 6 * 24 * (12 if index % 2 else 24)
        assert torch.equal(actual.pixels("mask"), expected.pixels("mask"))


def test_datasets_with_missing_pixels_train_and_evaluate(partial_data, tmp_path, run_command):
    run = u3d.train(partial_data, tmp_path / "run", u3d.Config(**TINY))
    assert "nan" not in run_command(f"evaluate {run.path} --data {partial_data} --objects 2")
    with pytest.raises(u3d.InputError, match="--occlusion"):
        u3d.create_run(partial_data, u3d.MeshConfig(**SMALL))


def test_predictive_statistics_count_only_known_pixels(trained, data):
    from u3d_pyro.evaluation.posterior_predictive import build_input_batch, prepare_views, sample_predictive

    run = u3d.load(trained)
    views = prepare_views(run, hide_lower_half(u3d.Dataset(data).item(1)).views, "")
    samples = sample_predictive(run, build_input_batch(run, views, 1), views.cameras, 4, known=views.known)
    assert samples.mask_probability[:, :12].any()
    assert not samples.mask_probability[:, 12:].any()
