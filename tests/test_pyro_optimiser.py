from dataclasses import replace

import pyro
import pytest
import torch
from helpers import TINY, flatten_weights
from pyro.infer import SVI, Trace_ELBO

import u3d_pyro as u3d
from u3d_pyro.training.module import TrainingModule
from u3d_pyro.utils.seeding import fork_seeded_rng

CONFIG = u3d.Config(**TINY | {"steps": 4}, context_views=(0, 1))


def take_svi_steps(run, data, optimiser, steps):
    svi = SVI(run.model, run.guide, optimiser, Trace_ELBO())
    for step, batch in zip(range(steps.stop), u3d.training_batches(data, CONFIG), strict=False):
        if step in steps:
            with fork_seeded_rng(CONFIG.seed, step):
                svi.step(batch)


def test_stock_svi_takes_the_same_steps_as_train(data):
    def get_weights(run):  # Stock SVI does not train the pose estimator.
        return torch.cat([flatten_weights(run.model), flatten_weights(run.guide)])

    config = replace(CONFIG, guide_delay=0)  # During a delay, `train` takes the prior for the untrained guide.
    expected, actual = u3d.create_run(data, config), u3d.create_run(data, config)
    initial_weights, module = get_weights(expected), TrainingModule(expected)
    for _, batch in zip(range(4), u3d.training_batches(data, config), strict=False):
        module.train_step(batch)
    take_svi_steps(actual, data, u3d.ScheduledMuon(config), range(4))
    expected_change, actual_change = (get_weights(run) - initial_weights for run in (expected, actual))
    assert (actual_change - expected_change).norm() < 0.02 * expected_change.norm()


@pytest.mark.parametrize(
    ("settings", "frozen", "first_step"),
    [
        ({"guide_delay": 0.5}, False, 2),
        ({"guide_delay": 0}, False, 0),
        ({"context_views": (1,)}, False, 0),
        ({}, True, 0),
    ],
)
def test_the_guide_waits_only_while_the_model_learns_a_context(settings, frozen, first_step, data):
    run = u3d.create_run(data, replace(CONFIG, **settings))
    run.model.requires_grad_(not frozen)
    initial_weights, module, has_changed = flatten_weights(run.guide), TrainingModule(run), []
    for _, batch in zip(range(4), u3d.training_batches(data, run.config), strict=False):
        assert "kl_z_1" in module.train_step(batch).terms
        has_changed.append(not torch.equal(flatten_weights(run.guide), initial_weights))
    assert has_changed == [step >= first_step for step in range(4)]


def test_a_saved_optimiser_continues_its_momentum_and_schedule(data, tmp_path):
    expected, actual = u3d.create_run(data, CONFIG), u3d.create_run(data, CONFIG)
    take_svi_steps(expected, data, u3d.ScheduledMuon(CONFIG), range(4))
    first, second = u3d.ScheduledMuon(CONFIG), u3d.ScheduledMuon(CONFIG)
    take_svi_steps(actual, data, first, range(2))
    first.save(tmp_path / "optimiser")
    second.load(tmp_path / "optimiser")
    take_svi_steps(actual, data, second, range(2, 4))
    torch.testing.assert_close(flatten_weights(actual.networks), flatten_weights(expected.networks))
    with pytest.raises(u3d.InputError, match="zero after the config's 4 steps"):
        take_svi_steps(actual, data, second, range(4, 5))


def test_a_non_finite_gradient_changes_no_weight_and_a_new_parameter_is_refused():
    weight, optimiser = pyro.param("layer.weight", torch.ones(3, 3)), u3d.ScheduledMuon(CONFIG)
    weight.grad = torch.full((3, 3), torch.nan)
    optimiser([weight])
    assert (weight == 1).all()
    with pytest.raises(u3d.InputError, match="began without bias"):
        optimiser([weight, pyro.param("bias", torch.ones(3))])
    with pytest.raises(u3d.InputError, match="budget in steps"):
        u3d.ScheduledMuon(u3d.Config(minutes=1))


def test_delayed_parameters_run_through_the_whole_schedule_after_their_delay(data):
    run = u3d.create_run(data, replace(CONFIG, guide_delay=0.5))
    optimiser = TrainingModule(run).optimiser
    names = {id(parameter): name for name, parameter in run.networks.named_parameters()}
    delayed_names = {names[id(parameter)] for parameter in optimiser.delayed_parameters}
    assert (
        {name for name in delayed_names if name.startswith("model.")}
        == {name for name in names.values() if "latent_embedding" in name}
        != set()
    )
    # The rate is constant from 2% to 40% of a schedule, and then falls linearly.
    for budget_fraction, expected_factors in ((0.55, [0.75, 1]), (0.85, [0.25, 0.5])):
        optimiser.schedule(budget_fraction)
        factors = [group["lr"] / CONFIG.learning_rate for group in optimiser.param_groups]
        assert factors == pytest.approx(expected_factors)
