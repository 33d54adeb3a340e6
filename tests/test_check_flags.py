import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from helpers import TINY

import u3d_pyro as u3d
from u3d_pyro.evaluation.flags import find_miscalibrated_statistics
from u3d_pyro.evaluation.predictive_statistics import compute_p_value


def find_flags(object_count, loc=0.0, scale=1.0, view_correlation=0.7):
    """Judge draws of N(`loc`, `scale`²) against standard normal truths, which an object's views share in part."""
    shared, own = torch.randn(20, object_count, 3, 1), torch.randn(20, object_count, 3, 9)
    values = view_correlation**0.5 * shared + (1 - view_correlation) ** 0.5 * own
    p_value = compute_p_value(loc + scale * values[1:], values[0])
    p_values = {"area": xr.DataArray(p_value.numpy(), {"given": [1, 2, 3]}, ("object", "given", "view"))}
    return [finding.label for finding in find_miscalibrated_statistics(p_values) if finding.is_significant]


@pytest.mark.parametrize("object_count", [1, 3, 10, 100])
def test_calibrated_draws_are_seldom_flagged_even_if_all_views_are_identical(object_count):
    assert np.mean([bool(find_flags(object_count, view_correlation=1)) for _ in range(60)]) <= 0.05


@pytest.mark.parametrize(
    ("loc", "scale", "expected"),
    [
        (0, 0, ["too narrow"]),
        (0, 0.5, ["too narrow"]),
        (0, 2, ["too wide"]),
        (1.5, 1, ["biased high"]),
        (-1.5, 1, ["biased low"]),
        (0.7, 0.1, ["too narrow", "biased high"]),
    ],
)
def test_a_flag_names_the_statistic_and_the_direction(loc, scale, expected):
    assert find_flags(100, loc, scale) == [f"area is {direction}" for direction in expected]


def test_few_objects_suffice_to_flag_intervals_that_always_miss():
    assert (find_flags(2, loc=9), find_flags(3, loc=9)) == ([], ["area is biased high"])


def test_a_small_error_is_not_flagged_on_many_objects():
    assert find_flags(5000, loc=0.15, scale=0.9) == []


def create_boxes(z):
    """Return boxes whose extents along y and z increase with the two values of `z`."""
    half_sides = torch.cat([torch.full_like(z[..., :1], 3), 1.5 + 7 * dist.Normal(0, 1).cdf(z)], -1)
    x, y, z = ((torch.arange(16) - 7.5).abs() < half_sides[..., None]).unbind(-2)
    return x[..., :, None, None] & y[..., None, :, None] & z[..., None, None, :]


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    torch.manual_seed(0)
    views = [
        u3d.cast(box, u3d.Camera.orbit(360 * torch.rand(5), 20, (24, 24))) for box in create_boxes(torch.randn(40, 2))
    ]
    items = [u3d.Item(str(k), "test" if k >= 10 else "train", views=v) for k, v in enumerate(views)]
    return u3d.write_dataset(tmp_path_factory.mktemp("boxes") / "boxes.h5", items)


def check_box_model(boxes, scale):
    """Check a model that ignores its views, and is calibrated if `scale` is 1. Only `informed` has a KL."""
    run = u3d.create_run(boxes, u3d.Config(**TINY, depth=False, colour=False))

    def sample_sites(batch, informed_loc):
        with pyro.plate("objects", batch.size, dim=-1):
            pyro.sample("informed", dist.Normal(informed_loc, 1))
            pyro.sample("unused", dist.Normal(0.0, 1))
            return pyro.sample("noise", dist.Normal(torch.zeros(2), 1).to_event(1))

    def model(batch):
        canvas = create_boxes(scale * sample_sites(batch, 0.0)).float()[..., None]
        return pyro.deterministic("canvas", canvas, event_dim=4)

    run.model.forward, run.guide.forward = model, lambda batch: sample_sites(batch, 3.0 * scale)
    return u3d.summarise_check(u3d.check(run, boxes, draws=19))


def get_labels(findings):
    return {finding.partition(":")[0] for finding in findings}


def test_only_a_site_with_neither_kl_nor_effect_has_collapsed(boxes):
    summary = check_box_model(boxes, scale=1.0)
    assert get_labels(summary["flags"]) - {"skill is low"} == {"unused has collapsed"}
    assert (summary["kl_informed"], summary["kl_noise"]) == (pytest.approx(4.5, abs=0.4), 0)
    assert summary["effect_informed"] == summary["effect_unused"] == 0
    assert summary["effect_noise"] > 0.3
    assert abs(summary["diversity"] - 1) < 3 * summary["diversity_se"] < 0.3


def test_nearly_identical_samples_are_flagged_as_collapsed_and_too_narrow(boxes):
    labels = get_labels(check_box_model(boxes, scale=0.02)["flags"])
    assert {"the samples have collapsed", "the guide has collapsed to the prior", "area is too narrow"} <= labels
    assert "mask probabilities are miscalibrated" in labels


@pytest.mark.parametrize(("differences", "expected"), [([1.0, 2], None), ([1.0, 2] * 4, "first")])
def test_a_comparison_allows_for_the_few_objects_behind_its_standard_error(differences, expected):
    def create_check(scores):
        attrs = {"run": "run", "fingerprint": "", "kinds": "mask", "colours": 0}
        groups = {"posterior": "draw", "log_likelihood": "view", "scores": "object"}
        datasets = {group: xr.Dataset({"log_score": (dimension, scores)}) for group, dimension in groups.items()}
        return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs)} | datasets)

    assert u3d.compare(create_check(differences), create_check([0.0] * len(differences)))["better"] == expected
