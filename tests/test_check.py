import itertools
import json
import re
from dataclasses import replace
from pathlib import Path

import arviz as az
import numpy as np
import pytest
import torch
import xarray as xr
from helpers import ROOT, SMALL, TINY, make_asymmetric_solid, rewrite_dataset
from scipy import stats

import u3d_pyro as u3d
from u3d_pyro.data.domain import Domain
from u3d_pyro.evaluation.check import estimate_pareto_k
from u3d_pyro.evaluation.image_statistics import DEFAULT_STATISTICS, compute_statistics
from u3d_pyro.evaluation.predictive_statistics import compute_p_value, is_covered
from u3d_pyro.utils import parallel, use_one_thread
from u3d_pyro.visualization.plots import PLOTS


@pytest.fixture(scope="module")
def check(trained, data):
    return u3d.check(u3d.load(trained), data, draws=25, replicates=21)


def test_statistics_of_a_rectangle():
    mask = torch.zeros(1, 8, 9)
    mask[0, 2:6, 1:7] = 1
    views = u3d.Views(u3d.Camera.orbit(torch.zeros(1), 0, (8, 9)), mask, mask * torch.arange(9.0))
    statistics = compute_statistics(DEFAULT_STATISTICS, views)
    assert {name: value.item() for name, value in statistics.items()} == {"area": 24, "depth": 3.5, "outline": 20}


@pytest.mark.parametrize("draws", [19, 100])
def test_p_values_are_uniform_for_an_exchangeable_observation(draws):
    values = torch.poisson(torch.full((draws + 1, 20000), 3.0))
    p = compute_p_value(values[1:], values[0])
    assert stats.kstest(p, "uniform").statistic < 0.012
    assert is_covered(p).float().mean() == pytest.approx(0.9, abs=0.01)
    assert compute_p_value(values[1:] + 20, values[0]).min() > 0.9
    assert not is_covered(compute_p_value(values[1:] * torch.nan, values[0])).any()


@pytest.mark.parametrize("k", [0.3, 1.2])
def test_pareto_k_recovers_the_shape_parameter(k):
    weights = stats.genpareto(k).rvs(40000, random_state=0)
    assert estimate_pareto_k(torch.from_numpy(np.log(weights)) - 5000) == pytest.approx(k, abs=0.15)


def test_the_file_opens_in_arviz_with_named_dimensions(check, tmp_path):
    u3d.write_check(check, tmp_path / "out")
    saved = az.from_netcdf(tmp_path / "out/check.nc")
    assert saved.posterior["z_1"].sizes == {"chain": 1, "draw": 25, "object": 4, "z_1_dim_0": 36}
    assert saved.prior["z_2"].dims == ("chain", "draw", "object", "z_2_dim_0")
    assert (
        saved.posterior_predictive["area"].dims
        == saved.log_likelihood["image"].dims
        == ("chain", "draw", "object", "view")
    )
    assert saved.observed_data["area"]["view"].values.tolist() == [3, 4, 5]
    assert len(az.summary(saved, var_names="z_1", kind="stats")) == 4 * 36
    assert (saved.posterior_predictive["area"].std("draw") > 0).all()
    xr.testing.assert_identical(u3d.open_check(tmp_path / "out"), check)


def test_observed_data_and_log_likelihood_are_of_the_held_out_views(check, trained, data):
    dataset, run = u3d.Dataset(data), u3d.load(trained)
    views = dataset.item(dataset.split("test")[1]).views
    assert check["observed_data"]["area"][1].values.tolist() == views.mask[3:].sum((1, 2)).tolist()
    fixed = {name: torch.tensor(z.values[0, 23, 1]) for name, z in check["posterior"].items()}
    trace = u3d.infer(run, u3d.Batch(views[None, :1], views[None, 4:5]), fixed=fixed).model_trace
    expected = trace.log_prob_sum(lambda name, _: name.startswith("x_")).item()
    assert check["log_likelihood"]["image"][0, 23, 1].sel(view=4) == pytest.approx(expected, abs=0.05)


def test_corrupting_held_out_views_does_not_change_the_predictions(check, trained, data, tmp_path):
    def corrupt_views(item):
        mask = torch.cat([item.views.mask[:3], item.views.mask[3:].roll(7, 1) * (torch.arange(24) > 10)])
        return replace(item, views=replace(item.views, mask=mask))

    corrupted = u3d.check(u3d.load(trained), rewrite_dataset(data, tmp_path / "c.h5", corrupt_views), draws=25)
    for group in ("posterior", "prior", "posterior_predictive", "prior_predictive"):
        xr.testing.assert_equal(corrupted[group].to_dataset(), check[group].to_dataset())
    assert u3d.summarise_check(corrupted)["flagged"]


def test_an_undertrained_run_is_flagged_and_has_the_lower_log_score(check, data, tmp_path):
    undertrained = u3d.check(u3d.train(data, tmp_path / "run", u3d.Config(**TINY, depth=False)), data, draws=25)
    assert u3d.summarise_check(undertrained)["flagged"]
    comparison = u3d.compare(undertrained, check)
    differences = (undertrained["scores"]["log_score"] - check["scores"]["log_score"]).values
    assert (comparison["difference"], comparison["difference_se"]) == pytest.approx(
        (differences.mean(), stats.sem(differences))
    )
    assert (comparison["better"], u3d.compare(check, check)["better"]) == ("second", None)


def test_the_true_model_is_calibrated_and_is_flagged_only_on_other_data(data, tmp_path, monkeypatch):
    views = [u3d.cast(make_asymmetric_solid(), u3d.Camera.orbit(360 * torch.rand(9), 20, (24, 24))) for _ in range(12)]
    dataset = u3d.write_dataset(
        tmp_path / "matched.h5", [u3d.Item(str(k), "test", views=v) for k, v in enumerate(views)]
    )
    config = u3d.Config(**TINY | {"latents": 0}, depth=False, colour=False)
    run = u3d.Run.initialise(config, Domain.from_dataset(u3d.Dataset(data), config), {})
    run.model.likelihood.raw_soft_edge_logit.detach().fill_(-0.3)  # as if trained on anti-aliased images
    canvas = make_asymmetric_solid().float()[..., None]
    monkeypatch.setattr(run.model, "develop", lambda state: canvas.repeat(*state.hidden.shape[:-1], 1, 1, 1, 1))
    matched, mismatched = (u3d.summarise_check(u3d.check(run, file, draws=19)) for file in (dataset.path, data))
    assert (matched["flags"], matched["skill"]) == ([], pytest.approx(1))
    assert matched["area_coverage"] == pytest.approx(0.9, abs=0.1)
    assert len(mismatched["flags"]) >= 2


def test_replicates_are_exact_images_of_the_sampled_solids(check, trained, data):
    dataset, run = u3d.Dataset(data), u3d.load(trained)
    views = dataset.item(dataset.split("test")[2]).views
    fixed = {name: torch.tensor(z.values[0, 20, 2]) for name, z in check["posterior"].items()}
    shapes = u3d.infer(run, u3d.Batch(views[None, :1]), fixed=fixed).to_shapes()
    expected = u3d.cast(shapes.samples[0], views.cameras[3:])
    replicates = check["replicates"].to_dataset().isel(chain=0, object=2)
    assert replicates["mask"].sizes == {"draw": 21, "view": 3, "row": 24, "column": 24}
    np.testing.assert_array_equal(replicates["mask"][20], expected.mask)
    np.testing.assert_allclose(replicates["depth"][20], expected.depth, atol=1e-5)
    np.testing.assert_array_equal(replicates["observed_mask"], views.mask[3:])
    np.testing.assert_array_equal(check["posterior_predictive"]["area"][0, 20, 2], expected.mask.sum((1, 2)))


def test_likelihood_noise_does_not_change_the_statistics(trained, data):
    run = u3d.load(trained)
    # The residual would make the shapes themselves depend on the likelihood.
    run.model.reader.drafts = []
    original = u3d.check(run, data, objects=1, draws=19)
    for parameter in run.model.likelihood.parameters():
        parameter.detach().add_(0.5)
    noisy = u3d.check(run, data, objects=1, draws=19)
    xr.testing.assert_equal(noisy["prior_predictive"].to_dataset(), original["prior_predictive"].to_dataset())
    assert noisy["scores"]["log_score"] != original["scores"]["log_score"]


def test_a_black_box_without_depth_is_checked_by_its_mesh(data):
    def render_masks(meshes, cameras, lights):
        return replace(u3d.rasterise(meshes, cameras, lights, blur=0), depth=None)

    run = u3d.create_run(data, u3d.OpenGLMeshConfig(**SMALL, depth=False, renderer="soft"))
    run.model.projection = u3d.BlackBox(render_masks, run.config, run.domain.modalities)
    check = u3d.check(run, data, objects=1, draws=19, replicates=1)
    views = u3d.Dataset(data).item(u3d.Dataset(data).names.tolist().index(check["scores"]["object"].item())).views
    fixed = {name: torch.tensor(z.values[0, 0, 0]) for name, z in check["posterior"].items()}
    shapes = u3d.infer(run, run.admit(u3d.Batch(views[None, :1]), data), fixed=fixed).to_shapes()
    expected = u3d.rasterise(shapes.meshes[0], views.cameras[3:], blur=0)
    assert expected.mask.any()
    np.testing.assert_allclose(check["replicates"]["depth"][0, 0, 0], expected.depth, atol=1e-4)


def test_a_learned_camera_is_checked_by_its_thresholded_masks(data, tmp_path):
    run = u3d.create_run(data, u3d.LearnedCameraConfig(**SMALL, resolution=16))
    run.model.projection.image_decoder[-2].bias.detach()[:16] = 2.5  # a hit probability of about 0.9
    u3d.write_check(check := u3d.check(run, data, objects=1, draws=19), tmp_path / "out")
    area = check["posterior_predictive"]["area"]
    assert area.min() == area.max() > 0
    assert check["posterior_predictive"]["depth"].notnull().all()


def test_a_users_statistics_come_from_a_mapping_or_a_file(run_command, trained, data, capsys):
    statistics = {
        "erased_area": lambda views: views.mask.zero_().sum((1, 2)),
        "doubled_area": lambda views: 2 * views.mask.numpy().sum((1, 2)),
        "undefined": lambda views: torch.full([len(views.mask)], torch.nan),
    }
    check = u3d.check(u3d.load(trained), data, objects=1, draws=19, held_out_views=2, statistics=statistics)
    assert "The statistic undefined is NaN" in capsys.readouterr().err
    dataset = u3d.Dataset(data)
    expected = dataset.item(dataset.split("test")[0]).views.mask[[3, 5]].sum((1, 2))
    np.testing.assert_array_equal(check["observed_data"]["area"][0], expected)
    for group in ("observed_data", "prior_predictive", "posterior_predictive", "spread"):
        np.testing.assert_allclose(check[group]["doubled_area"], 2 * check[group]["area"])
    command = f"check {trained} --data {data} --objects 1 --draws 19 --out a --statistics"
    Path("empty.py").touch()
    assert "empty.py: STATISTICS must be a mapping" in run_command(f"{command} empty.py", status=1)
    assert "  height  " in run_command(f"{command} {ROOT}/examples/predictive_checks.py --replicates 2")
    saved = az.from_netcdf("a/check.nc")
    heights = saved.replicates["mask"].any("column").sum("row")
    np.testing.assert_array_equal(saved.posterior_predictive["height"][:, :2], heights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"statistics": {"total": lambda views: views.mask.sum()}}, r"total must return one value per image"),
        ({"statistics": {"nothing": lambda views: None}}, "nothing returned None"),
        ({"statistics": {"mask": len}}, "'mask' is reserved"),
        ({"statistics": {"a/b": len}}, "not an identifier"),
        ({"statistics": "missing.py"}, "missing.py: no such file"),
        ({"replicates": 40}, "replicates must be 0 to draws, which is 39"),
    ],
)
def test_invalid_statistics_and_replicate_counts_are_rejected(trained, data, options, message):
    with pytest.raises(u3d.InputError, match=message):
        u3d.check(u3d.load(trained), data, objects=1, **options)


def test_worker_processes_check_a_variant_file_as_one_process_does(data, tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "MIN_SAVED_SECONDS", -float("inf"))
    run = u3d.create_run(data, u3d.Config(**TINY), model="pixel_noise")
    (statistics := tmp_path / "statistics.py").write_text(
        "import os\ndef get_ids(views): return [os.getpid()] * len(views.mask)\nSTATISTICS = {'process': get_ids}"
    )
    options = {"objects": 4, "draws": 19, "held_out_views": 1, "statistics": statistics}
    with use_one_thread():
        expected, actual = (u3d.check(run, data, "train", workers=count, **options) for count in (1, 2))
    assert len(np.unique(actual["observed_data"]["process"])) == 2
    for group in ("posterior", "log_likelihood", "scores"):
        xr.testing.assert_identical(actual[group].to_dataset(), expected[group].to_dataset())


def test_a_released_check_opens_whole(tmp_path):
    path, expected = ROOT / "tests/stored/check.nc", json.loads((ROOT / "tests/stored/check.json").read_text())
    check = u3d.open_check(path)
    summary = u3d.summarise_check(check)
    del expected["flags"], expected["flagged"]
    assert summary["statistics"] == expected.pop("statistics")
    assert {key: summary[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert summary["flags"][0].startswith("outline is biased high")
    assert "format 1" in u3d.describe_check(summary)
    u3d.write_check(check, tmp_path / "out")
    xr.testing.assert_identical(u3d.open_check(tmp_path / "out"), check)
    current = u3d.check(u3d.load(path.with_name("images")), path.with_name("meshes.h5"), "train", draws=19)
    comparison = u3d.compare(path, current)
    assert (comparison["first"], comparison["second"]) == pytest.approx([expected["log_score"]] * 2, abs=1)


def test_objects_may_differ_in_views_and_lack_depth(trained, data, tmp_path):
    def truncate_views(item):
        return replace(item, views=replace(item.views, depth=None)[: 3 + int(item.name[-1]) % 4])

    ragged = u3d.check(
        u3d.load(trained), rewrite_dataset(data, tmp_path / "s.h5", truncate_views), draws=19, replicates=1
    )
    assert sorted(ragged["observed_data"]["area"].notnull().sum("view").values) == [1, 2, 3]
    assert sorted(ragged["replicates"]["observed_mask"].any(("row", "column")).sum("view").values) == [1, 2, 3]
    summary = u3d.summarise_check(ragged)
    assert (summary["too_few_views"], summary["statistics"]) == (1, ["area", "outline"])
    u3d.write_check(ragged, tmp_path / "out")
    assert "no depth" in (tmp_path / "out/report.html").read_text()


def test_the_commands_write_a_self_contained_report_with_escaped_names(run_command, trained, data):
    rewrite_dataset(data, "markup.h5", lambda item: replace(item, name=f"<script>é$\\x$/{item.name}"))
    summary = json.loads(run_command(f"check {trained} --data markup.h5 --out a --draws 19 --json"))
    assert {"area_coverage", "area_coverage_se", "depth_coverage_1", "log_score", "flagged"} <= summary.keys()
    page = Path("a/report.html").read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;é" in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert "SD of area" in run_command(f"check {trained} --data markup.h5 --out b --draws 19 --objects 1")
    assert "not significant" in run_command("compare a a/check.nc")
    assert "different objects" in run_command("compare a b", status=1)
    assert "markup.h5: not written by u3d check" in run_command("compare a markup.h5", status=1)


def test_wrong_colours_are_not_covered_with_a_chunk_size_of_two(trained, data, monkeypatch):
    run = u3d.load(trained)
    run.model.likelihood.raw_noise_scale.detach().fill_(-9)
    run.model.writer.out.bias.detach().view(8, 2)[:, 1] = -50  # black
    monkeypatch.setattr("u3d_pyro.inference.draws.MAX_CHUNK_CELLS", 2 * 16**3)
    summary = u3d.summarise_check(u3d.check(run, data, objects=2, draws=19))
    assert summary["foreground_colour_coverage"] < 0.05
    assert any("foreground colours" in flag for flag in summary["flags"])


def test_a_model_without_latents_can_be_checked(data, tmp_path):
    run = u3d.train(data, tmp_path / "run", u3d.Config(**TINY | {"latents": 0}))
    contexts = []
    run.model.register_forward_pre_hook(lambda _, batch: contexts.append(batch[0].context.cameras.shape[1]))
    u3d.write_check(u3d.check(run, data, objects=2, draws=19), tmp_path / "out")
    assert contexts[:3] == [1, 2, 3]
    summary = u3d.summarise_check(u3d.open_check(tmp_path / "out"))
    assert (summary["unreliable_weights"], summary["diversity"], summary["area_spread"]) == (0, 0, 0)
    assert "collapsed" not in u3d.describe_check(summary)


EXTRA_SITES_VARIANT = """
import pyro
import pyro.distributions as dist
import torch

import u3d_pyro as u3d


def sample_extra_sites(probabilities):
    for offset, name in enumerate({names}):
        pyro.sample(name, dist.Normal(torch.full((2,), 100.0 * offset), 1).to_event(1))
    pyro.sample("z_class", dist.Categorical(torch.tensor(probabilities)))


class Model(u3d.Model):
    def __init__(self, config, modalities):
        super().__init__(**u3d.default_parts(config, modalities))

    def sensor(self):
        sample_extra_sites([0.5, 0.25, 0.25])
        return self.likelihood


class Guide(u3d.Guide):
    def __init__(self, model, config, modalities):
        super().__init__(model, u3d.default_reader(model.core, config, modalities))

    def sensor(self, batch):
        sample_extra_sites([0.0, 0.5, 0.5])
"""


def test_latent_sites_may_have_any_name_and_integer_values(data, tmp_path):
    variables = {name: name for name in ("view", "a_b", "log_weight", "é $^$")} | {"a/b": "a_b_"}
    variables |= {name: f"{name}_" for name in ("object", "draw", "chain", "z_1_dim_0")}
    (variant := tmp_path / "variant.py").write_text(EXTRA_SITES_VARIANT.format(names=list(variables)), encoding="utf-8")
    run = u3d.train(data, tmp_path / "run", u3d.Config(**TINY), model=variant)
    u3d.write_check(check := u3d.check(run, data, objects=2, draws=19), tmp_path / "out")
    xr.testing.assert_identical(u3d.open_check(tmp_path / "out"), check)
    posterior, summary = az.from_netcdf(tmp_path / "out/check.nc").posterior, u3d.summarise_check(check)
    for offset, (site, variable) in enumerate(variables.items()):
        assert posterior[variable].sizes == {"chain": 1, "draw": 19, "object": 2, f"{variable}_dim_0": 2}
        assert posterior[variable].attrs.get("long_name", variable) == site
        assert posterior[variable].mean().item() == pytest.approx(100 * offset, abs=1)
        assert summary[f"kl_{site}"] == 0
    assert (posterior["z_class"].dtype, np.unique(posterior["z_class"]).tolist()) == (np.int64, [1, 2])
    assert summary["kl_z_class"] == pytest.approx(np.log(2), abs=1e-5)
    assert "a/b" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_pareto_k_is_infinite_when_one_weight_dominates():
    assert estimate_pareto_k(-1000 * torch.arange(19.0)) == float("inf")


def test_no_panel_of_a_plot_overlaps_another_or_the_edge(check):
    summary = u3d.summarise_check(check)
    summary["statistics"] = [*summary["statistics"], "area"]  # A fourth statistic starts a second row.
    for plot in PLOTS.values():
        (figure := plot(check, summary)).draw_without_rendering()
        boxes = [axes.get_tightbbox() for axes in figure.axes]
        assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
        assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
