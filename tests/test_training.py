import json
import shutil
from dataclasses import replace

import filelock
import numpy as np
import pyro
import pytest
import torch
from helpers import TINY, flatten_weights

import u3d_pyro as u3d
from u3d_pyro.data.samplers.views import ViewSampler
from u3d_pyro.runs.checkpoint import Progress, write_checkpoint
from u3d_pyro.training.module import TrainingModule
from u3d_pyro.training.optimiser import Muon, compute_orthogonalisers, get_learning_rate_factor

pytestmark = pytest.mark.usefixtures("two_threads")
CONFIG = u3d.Config(**TINY)


def read_metrics(run_directory):
    return [json.loads(row) for row in (run_directory / "metrics.jsonl").read_text().splitlines()]


def inject_nan_gradients(monkeypatch, predicate):
    """Keep the loss finite but make its gradient NaN at each step for which `predicate(step)` is true."""
    original_loss = TrainingModule.compute_loss

    def compute_loss(module, *arguments):
        nan_gradient_term = (
            (0 * module.run.model.core.gates.bias).sqrt().sum() if predicate(module.run.progress.steps) else 0
        )
        return original_loss(module, *arguments) + nan_gradient_term

    monkeypatch.setattr(TrainingModule, "compute_loss", compute_loss)


def test_loss_and_gradients_match_stock_svi(trained, data):
    run = u3d.load(trained)
    batch = next(batch for batch in run.batches(data, size=5) if batch.context)
    torch.manual_seed(3)
    loss = TrainingModule(run).compute_loss(batch)
    parameters = [*run.model.parameters(), *run.guide.parameters()]
    gradients = torch.autograd.grad(loss, parameters)
    initial_parameters = [parameter.detach().clone() for parameter in parameters]
    torch.manual_seed(3)
    svi_loss = pyro.infer.SVI(run.model, run.guide, pyro.optim.SGD({"lr": 1.0}), pyro.infer.Trace_ELBO()).step(batch)
    assert loss.item() == pytest.approx(svi_loss, rel=1e-6)
    for old, new, gradient in zip(initial_parameters, parameters, gradients, strict=True):
        torch.testing.assert_close(old - new, gradient, atol=1e-3, rtol=1e-3)


def test_unguided_loss_is_the_nll_at_zero_latents_and_has_no_guide_gradient(trained, data):
    run = u3d.load(trained)
    batch = next(batch for batch in run.batches(data, size=5) if batch.context)
    (loss := TrainingModule(run).compute_loss(batch, unguided=True)).backward()
    zero_latents = {name: torch.zeros_like(z) for name, z in u3d.infer(run, batch).latents.items()}
    trace = u3d.infer(run, batch, fixed=zero_latents).model_trace
    assert loss.item() == pytest.approx(-trace.log_prob_sum(lambda name, _: name.startswith("x_")).item(), rel=1e-5)
    assert all(parameter.grad is None for parameter in run.guide.parameters())


def test_kl_weight_scales_the_training_loss_but_not_the_reported_elbo(trained, data):
    run = u3d.load(trained)
    run.config = replace(run.config, kl_weight=7.0)
    for parameter in run.guide.parameters():  # Perturb the guide, so that the KL is well above the tolerance.
        parameter.data += 0.2 * torch.randn_like(parameter)
    batch, module = next(run.batches(data, size=3)), TrainingModule(run)
    torch.manual_seed(3)
    stock_loss = pyro.infer.Trace_ELBO().loss(run.model, run.guide, batch)
    torch.manual_seed(3)
    assert u3d.bounds(run, batch, 1)["neg_elbo"].sum().item() == pytest.approx(stock_loss, rel=1e-4)
    torch.manual_seed(3)
    weighted_loss = module.compute_loss(batch).item()
    kl = sum(term.sum().item() for name, term in module.objective.terms.items() if name.startswith("kl_"))
    assert weighted_loss == pytest.approx(stock_loss + 6 * kl, rel=1e-4)
    assert weighted_loss != pytest.approx(stock_loss, rel=1e-2)


@pytest.mark.parametrize(("objective", "particles"), [("elbo", 3), ("analytic", None), ("iwae", None)])
def test_training_reduces_the_validation_loss_with_every_objective(data, tmp_path, objective, particles):
    config = replace(CONFIG, steps=20, objective=objective, particles=particles, learning_rate=1e-2)
    first, *_, last = (
        row for row in read_metrics(u3d.train(data, tmp_path / "run", config).path) if row["split"] == "val"
    )
    assert last["neg_elbo"] < 0.9 * first["neg_elbo"]
    assert u3d.load(tmp_path / "run").config == config


def test_metrics_log_has_the_elbo_and_per_latent_kl(trained):
    validation_rows = [row for row in read_metrics(trained) if row["split"] == "val"]
    assert [row["step"] for row in validation_rows] == list(range(25, 251, 25))
    assert validation_rows[-1]["neg_elbo"] < 0.5 * validation_rows[0]["neg_elbo"]
    assert all({"kl_z_1", "kl_z_2", "nll_x_mask"} <= row.keys() for row in read_metrics(trained))


def test_resumed_run_equals_uninterrupted_run(data, tmp_path, monkeypatch, no_gpu):
    config = replace(CONFIG, checkpoint_seconds=1e-9)
    uninterrupted = u3d.train(data, tmp_path / "uninterrupted", config)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        inject_nan_gradients(patch, lambda step: 1 / (3 - step) < 0)
        u3d.train(data, tmp_path / "interrupted", config)
    assert u3d.load(tmp_path / "interrupted").progress.steps == 3
    with (tmp_path / "interrupted/metrics.jsonl").open("a") as log:
        log.write('{"split": "tr')
    u3d.train(data, tmp_path / "interrupted", resume=True)
    assert torch.equal(
        flatten_weights(u3d.load(tmp_path / "interrupted").networks), flatten_weights(uninterrupted.networks)
    )
    assert [row["step"] for row in read_metrics(tmp_path / "interrupted")] == [
        row["step"] for row in read_metrics(uninterrupted.path)
    ]


def test_image_training_ignores_volumes_and_labels(solids, data, tmp_path, no_gpu):
    views_only = u3d.render_dataset(solids, tmp_path / "views_only.h5", views=6, size=24, volumes=False)
    assert (views_only.resolution, set(views_only.labels)) == (0, {""})
    runs = [u3d.train(file, tmp_path / file.stem, CONFIG) for file in (data, views_only.path)]
    assert torch.equal(*(flatten_weights(run.networks) for run in runs))


def test_time_limited_run_uses_its_budget_and_ends_with_validation(data, tmp_path):
    run = u3d.train(data, tmp_path / "run", replace(CONFIG, steps=None, minutes=0.01))
    assert run.progress.seconds >= 0.6
    assert read_metrics(run.path)[-1]["split"] == "val"
    assert u3d.train(data, run.path, resume=True).progress == run.progress


def test_a_run_is_never_overwritten(trained, data, solids, tmp_path):
    checkpoint_bytes = (trained / "checkpoint.safetensors").read_bytes()
    with pytest.raises(u3d.InputError, match="already holds a run"):
        u3d.train(data, trained, CONFIG)
    with pytest.raises(u3d.InputError, match="cannot change"):
        u3d.train(data, trained, CONFIG, resume=True)
    with pytest.raises(u3d.InputError, match="not the data"):
        u3d.train(
            u3d.render_dataset(solids, tmp_path / "other.h5", views=6, size=24, seed=1).path, trained, resume=True
        )
    with filelock.FileLock(trained / ".lock"), pytest.raises(u3d.InputError, match="another process"):
        u3d.train(data, trained, resume=True)
    with pytest.raises(u3d.InputError, match="already exists"):
        u3d.train(data, tmp_path, CONFIG)
    assert (trained / "checkpoint.safetensors").read_bytes() == checkpoint_bytes


def test_a_nan_gradient_is_skipped_and_counted(data, tmp_path, monkeypatch):
    inject_nan_gradients(monkeypatch, lambda step: step in (1, 4))
    u3d.train(data, tmp_path / "run", CONFIG)
    progress = u3d.load(tmp_path / "run").progress
    assert (progress.steps, progress.skipped) == (6, 2)
    assert all(np.isfinite(value) for row in read_metrics(tmp_path / "run") for value in list(row.values())[1:])


@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
def test_skipped_step_leaves_weights_and_optimiser_state_bitwise_unchanged(trained, data, non_finite_value):
    module = TrainingModule(replace(u3d.load(trained), progress=Progress(steps=20)))
    batch = next(batch for batch in module.run.batches(data, size=2) if batch.context)

    def run_steps_and_get_state(step_count, expect_finite):
        assert all(module.train_step(batch).is_finite == expect_finite for _ in range(step_count))
        return torch.cat(
            [flatten_weights(module.run.networks), *map(torch.flatten, module.optimiser.get_state().values())]
        )

    before = run_steps_and_get_state(8, True)
    with module.run.model.core.gates.weight.register_hook(lambda gradient: gradient + non_finite_value):
        assert torch.equal(run_steps_and_get_state(2, False), before)
    after = run_steps_and_get_state(1, True)
    assert after.isfinite().all() and not torch.equal(after, before)


def test_repeated_nan_gradients_abort_training_with_finite_weights_saved(data, tmp_path, monkeypatch):
    inject_nan_gradients(monkeypatch, lambda step: step >= 2)
    with pytest.raises(u3d.InputError, match="not finite"):
        u3d.train(data, tmp_path / "run", replace(CONFIG, steps=100))
    run = u3d.load(tmp_path / "run")
    assert (run.progress.steps, run.progress.skipped) == (50, 48)
    assert flatten_weights(run.networks).isfinite().all()
    assert not torch.equal(flatten_weights(run.model), flatten_weights(u3d.build(CONFIG, run.domain.modalities)[0]))


def test_failed_save_preserves_the_previous_checkpoint(trained, tmp_path, monkeypatch):
    run = u3d.load(shutil.copytree(trained, tmp_path / "run"))
    run.progress.steps += 1
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_checkpoint(run.path, run.networks, run.progress, {})
    assert u3d.load(run.path).progress == u3d.load(trained).progress
    assert not list(run.path.glob(".partial*"))


def test_batches_do_not_depend_on_the_worker_count(data):
    sampler = ViewSampler(u3d.Dataset(data), "train", CONFIG, ("mask", "depth"))
    # Open the dataset file and start the kernel's thread pool before the loader forks.
    u3d.march(torch.ones(2, 2, 2, 1), sampler[0].observed.cameras)
    loaders = [
        torch.utils.data.DataLoader(sampler, None, sampler=range(12), num_workers=worker_count)
        for worker_count in (0, 2)
    ]
    for expected, actual in zip(*loaders, strict=True):
        assert torch.equal(expected.observed.depth, actual.observed.depth)


def test_an_epoch_visits_each_training_object_once(trained, data):
    dataset = u3d.Dataset(data)
    index_by_pose = {float(x): k for k in range(len(dataset)) for x in dataset.item(k).views.cameras.pose[:, 1, 0]}
    visited_indices = [
        index_by_pose[float(x)]
        for batch in u3d.load(trained).batches(data, size=7)
        for x in batch.observed.cameras.pose[:, 0, 1, 0]
    ]
    assert sorted(visited_indices) == dataset.split("train").tolist()


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("checkpoint.safetensors", lambda content: content[:-100], "checkpoint.safetensors: cannot be read"),
        ("run.json", lambda content: content[:-10], "run.json: cannot be read"),
        ("run.json", lambda content: content.replace(b'"version": 6', b'"version": 99'), "newer"),
        ("run.json", lambda content: content.replace(b'"width": 16', b'"width": 8'), "cannot be read as a checkpoint"),
    ],
)
def test_corrupt_runs_are_rejected(trained, tmp_path, file_name, corrupt, message):
    path = shutil.copytree(trained, tmp_path / "run") / file_name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(u3d.InputError, match=message):
        u3d.load(path.parent)


def test_load_does_not_use_pickle(trained, monkeypatch):
    for name in ("pickle.load", "pickle.loads", "torch.load"):
        monkeypatch.delattr(name)
    assert u3d.load(trained).progress.steps == 250


def test_schedule_warms_up_and_ends_at_zero():
    assert 0 < get_learning_rate_factor(0) < get_learning_rate_factor(0.01) < get_learning_rate_factor(0.2) == 1
    assert 1 > get_learning_rate_factor(0.8) > get_learning_rate_factor(1) == 0


def test_orthogonalisation_brings_singular_values_close_to_one():
    matrix = torch.randn(20, 90) * torch.logspace(0, -1.3, 20)[:, None]
    result = compute_orthogonalisers([matrix[None]])[0][0] @ matrix
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(left.T @ result @ right.T, torch.eye(20), atol=0.35, rtol=0)


def test_muon_orthogonalises_each_row_block_independently():
    layer = torch.nn.Conv2d(10, 40, 3, bias=True)
    layer.weight.grad, initial_weight = torch.randn_like(layer.weight), layer.weight.detach().clone()
    layer.weight.grad[32:] *= 100
    Muon(layer.named_parameters(), u3d.Config(learning_rate=0.1, weight_decay=0.5)).step(is_finite=torch.tensor(True))
    updates = (0.95 * initial_weight - layer.weight).flatten(1) / (0.1 * 0.2 * 90**0.5)
    for update, gradient in zip(updates.split(32), layer.weight.grad.flatten(1).split(32), strict=True):
        left, _, right = torch.linalg.svd(gradient, full_matrices=False)
        torch.testing.assert_close(left.T @ update @ right.T, torch.eye(len(update)), atol=0.35, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 5, "minutes": 1},
        {"minutes": float("nan")},
        {"resolution": 30},
        {"latents": -1},
        {"kl_weight": 2, "objective": "iwae"},
        {"particles": 0},
    ],
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(u3d.InputError, match=next(iter(settings))):
        u3d.Config(**settings)
