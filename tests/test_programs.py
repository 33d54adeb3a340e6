"""The model and the guide behave as plain Pyro programs."""

import copy
import gc
import pickle
import weakref

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import ROOT, SMALL, TINY, build_tiny_pair, flatten_weights, make_random_views
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.inspect import get_model_relations

import u3d_pyro as u3d
from u3d_pyro.presets.registry import PRESETS
from u3d_pyro.programs.parameters import freeze_parameters
from u3d_pyro.training.module import TrainingModule

CONFIG = u3d.Config(**TINY)


@pytest.fixture
def batch():
    views = make_random_views(2, 3)
    return u3d.Batch(views[:, :1], views[:, 1:])


def take_steps(model, guide, optimiser, batch, steps):
    for step in steps:
        torch.manual_seed(step)
        SVI(model, guide, optimiser, Trace_ELBO()).step(batch)


def take_fused_adam_step(model, batch):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()


def edit_through_data(model, batch):
    for parameter in model.parameters():
        parameter.data.mul_(1.5)


def assign_from_vector(model, batch):
    torch.nn.utils.vector_to_parameters(1.5 * flatten_weights(model), model.parameters())


def edit_batch_in_place(model, batch):
    batch.context.mask.copy_(1 - batch.context.mask)


@pytest.mark.parametrize("change", [take_fused_adam_step, edit_through_data, assign_from_vector, edit_batch_in_place])
def test_a_change_after_the_guide_reaches_the_model(batch, change):
    model, guide = build_tiny_pair()
    before = copy.deepcopy(model), copy.deepcopy(batch)
    trace = poutine.trace(guide).get_trace(batch)
    change(model, batch)
    canvas = poutine.replay(model, trace)(batch)
    assert torch.equal(canvas, poutine.replay(copy.deepcopy(model), trace)(batch))
    assert not torch.equal(canvas, poutine.replay(before[0], trace)(before[1]))


@pytest.mark.parametrize("objective", [Trace_ELBO(), u3d.AnalyticELBO()])
def test_freezing_the_model_during_the_guide_keeps_the_models_gradients(batch, objective):
    model, guide = build_tiny_pair()
    objective.differentiable_loss(model, freeze_parameters(model)(guide), batch).backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


def test_only_a_forward_cache_skips_the_models_steps_and_it_changes_no_gradient(batch):
    (model, guide), writes, results = build_tiny_pair(), [], []
    model.writer.register_forward_hook(lambda *_: writes.append(None))
    for compute_loss in (
        Trace_ELBO().differentiable_loss,
        lambda *arguments: u3d.ForwardCache()(Trace_ELBO().differentiable_loss)(*arguments),
    ):
        torch.manual_seed(0)
        loss = compute_loss(model, guide, batch)
        results.append((loss, torch.autograd.grad(loss, [*model.parameters(), *guide.parameters()])))
    assert len(writes) == 2 * 4 + 4  # Each run has two writes for its draft, and two for its sample.
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


class NoisyWriter(u3d.VolumeWriter):
    def forward(self, t, hidden, z, canvas):
        gain = pyro.sample(f"gain_{t}", dist.LogNormal(hidden.new_zeros(()), 0.1))
        return gain[..., None, None, None, None] * super().forward(t, hidden, z, canvas)


class NoisyModel(u3d.Model):
    def __init__(self, config, modalities):
        super().__init__(**u3d.default_parts(config, modalities) | {"writer": NoisyWriter(config, modalities)})


def test_a_site_in_a_writer_is_in_the_models_trace_also_in_training(data):
    run = u3d.create_run(data, CONFIG, model=NoisyModel)
    module, batch = TrainingModule(run), next(run.batches(data, size=2))
    assert {"gain_1", "gain_2"} <= u3d.infer(run, batch, 2).latents.keys()
    module.compute_loss(batch)
    assert module.objective.terms["kl_gain_2"].abs().max() < 1e-6  # The guide samples it from the prior.


def test_pyros_save_and_load_restore_weights_and_optimiser_state(batch, tmp_path):
    (model, guide), optimiser, store = build_tiny_pair(), pyro.optim.Adam({"lr": 1e-2}), pyro.get_param_store()
    take_steps(model, guide, optimiser, batch, range(2))
    assert set(store) == {
        name for role, each in (("model", model), ("guide", guide)) for name, _ in each.named_parameters(role)
    }
    store.save(tmp_path / "params.pt")
    optimiser.save(tmp_path / "optimiser.pt")
    take_steps(model, guide, optimiser, batch, range(2, 4))

    pyro.clear_param_store()
    restored, optimiser = build_tiny_pair(seed=1), pyro.optim.Adam({"lr": 1e-2})
    store.load(tmp_path / "params.pt")
    optimiser.load(tmp_path / "optimiser.pt")
    take_steps(*restored, optimiser, batch, range(2, 4))
    torch.testing.assert_close(*([flatten_weights(each) for each in pair] for pair in (restored, (model, guide))))


def test_a_loaded_store_reaches_prediction_and_save_but_not_a_run_that_is_trained_or_loaded_later(
    batch, data, tmp_path, no_gpu
):
    source, store = u3d.create_run(data, CONFIG), pyro.get_param_store()
    expected = flatten_weights(u3d.train(data, tmp_path / "before", CONFIG).networks)
    take_steps(source.model, source.guide, pyro.optim.Adam({"lr": 1e-2}), batch, range(1))
    store.save(tmp_path / "params.pt")
    for use in (torch.no_grad()(lambda run: run.guide(batch)), lambda run: run.save(tmp_path / "saved")):
        store.load(tmp_path / "params.pt")
        use(run := u3d.create_run(data, CONFIG))
        assert torch.equal(flatten_weights(run.networks), flatten_weights(source.networks))
    store.load(tmp_path / "params.pt")
    assert torch.equal(flatten_weights(u3d.train(data, tmp_path / "after", CONFIG).networks), expected)
    for run in (u3d.train(data, tmp_path / "last", CONFIG), u3d.load(tmp_path / "before")):
        u3d.sample(run, 1)
        assert torch.equal(flatten_weights(run.networks), expected)
    with pytest.raises(u3d.InputError, match=r"model\.reader.* has shape .* in Pyro's param store"):
        build_tiny_pair(width=16)[0](batch)


def test_a_displaced_model_keeps_the_names_of_its_optimiser_state(batch):
    first, second, optimiser = build_tiny_pair(), build_tiny_pair(seed=1), pyro.optim.Adam({"lr": 1e-2})
    take_steps(*first, optimiser, batch, range(1))
    take_steps(*second, pyro.optim.Adam({"lr": 1e-2}), batch, range(1))
    assert optimiser.get_state().keys() == set(pyro.get_param_store())


def test_a_prefix_keeps_two_models_in_one_store(batch):
    (first, _), (second, _) = build_tiny_pair(), build_tiny_pair(seed=1)
    second.param_prefix = "baseline"
    first(batch), second(batch)
    assert pyro.param("model.core.gates.weight") is first.core.gates.weight
    assert pyro.param("baseline.core.gates.weight") is second.core.gates.weight


def test_dropped_models_are_freed_and_do_not_initialise_the_next(batch):
    references, store = [], pyro.get_param_store()
    for _ in range(3):
        model, guide = build_tiny_pair()
        initial = flatten_weights(model)
        model(batch)
        assert torch.equal(flatten_weights(model), initial)
        take_steps(model, guide, pyro.optim.Adam({"lr": 1e-2}), batch, range(1))
        references += map(weakref.ref, [model, *model.parameters(), *guide.parameters()])
        last_weight = model.core.gates.weight.detach().clone()
        del model, guide
        gc.collect()
    assert not any(reference() is not None for reference in references)
    assert len(store._param_to_name) == len(store)
    assert torch.equal(store["model.core.gates.weight"], last_weight)


PRESET_CASES = [(name, "views") for name in PRESETS if name != "object"] + [("mesh", "painted")]


@pytest.mark.parametrize(("preset", "file"), PRESET_CASES)
def test_every_preset_renders_its_graph_and_pickles_after_training(preset, file, request):
    if preset == "mesh-opengl":
        request.getfixturevalue("opengl")
    data, size = ROOT / f"tests/stored/{file}.h5", {"resolution": 16} if issubclass(PRESETS[preset], u3d.Config) else {}
    run = u3d.create_run(data, PRESETS[preset](**SMALL, **size, batch_size=2))
    batch = next(u3d.training_batches(data, run.config))
    take_steps(run.model, run.guide, pyro.optim.Adam({"lr": 1e-3}), batch, range(1))
    parents = get_model_relations(run.model, (batch,))["sample_sample"]
    assert all(name in parents["x" if "x" in parents else "x_mask"] for name in ("z_1", "z_2"))
    assert all("z_3" in pyro.render_model(program, (batch,)).source for program in (run.model, run.guide))
    model, guide = pickle.loads(pickle.dumps((run.model, run.guide)))
    assert guide.model is model
    losses = []
    for programs in ((model, guide), (run.model, run.guide)):
        torch.manual_seed(0)
        losses.append(Trace_ELBO().loss(*programs, batch))
    assert losses[0] == losses[1]


def define_mixture_model(site_name):
    class Model(u3d.Model):
        def __init__(self, config, modalities):
            super().__init__(**u3d.default_parts(config, modalities))
            self.embedding = torch.nn.Embedding(3, config.state)

        def start(self, batch):
            index = pyro.sample(site_name, dist.Categorical(logits=self.embedding.weight.new_zeros(3)))
            return super().start(batch)._replace(hidden=self.embedding(index))

    return Model


def test_a_sites_name_does_not_change_training(data, tmp_path, no_gpu):
    runs = [u3d.train(data, tmp_path / name, CONFIG, model=define_mixture_model(name)) for name in ("k", "z_class")]
    assert torch.equal(*(flatten_weights(run.networks) for run in runs))
    assert not torch.equal(
        runs[0].model.embedding.weight,
        u3d.create_run(data, CONFIG, model=define_mixture_model("k")).model.embedding.weight,
    )
    pair = u3d.Batch(
        observed=u3d.Dataset(data).views(*map(torch.Tensor.numpy, (torch.arange(2), torch.arange(2)[None])))
    )
    assert u3d.interpolate(runs[1], pair, 3).shape == (3, 16, 16, 16, 2)
