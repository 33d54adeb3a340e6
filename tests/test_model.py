import copy
from dataclasses import replace

import pyro
import pytest
import torch
from helpers import build_tiny_pair, flatten_weights, make_irregular_cameras, make_random_views
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO

import u3d_pyro as u3d

pytestmark = pytest.mark.usefixtures("two_threads")


def make_batch(object_count=2, context_count=1, colours=1):
    views = make_random_views(object_count, context_count + 2, colours)
    return u3d.Batch(context=views[:, :context_count] if context_count else None, observed=views[:, context_count:])


def compute_log_weights(model, guide, batch, latents):
    traces = [poutine.trace(poutine.condition(program, latents)).get_trace(batch) for program in (model, guide)]
    for trace in traces:
        trace.compute_log_prob()
    log_p, log_q = (
        sum(site["log_prob"] for name, site in trace.nodes.items() if name[:2] in ("z_", "x_")) for trace in traces
    )
    return log_p - log_q


def compute_loss(model, guide, batch):
    torch.manual_seed(1)
    return Trace_ELBO().differentiable_loss(model, guide, batch)


@pytest.mark.parametrize(
    ("depth", "colours", "image_sites"), [(False, 0, ["x"]), (True, 3, ["x_mask", "x_depth", "x_colour"])]
)
def test_sites_have_the_paper_names_and_are_inside_the_objects_plate(depth, colours, image_sites):
    model, _ = build_tiny_pair(depth, colours)
    trace = poutine.util.prune_subsample_sites(poutine.trace(model).get_trace(make_batch(colours=colours)))
    sites = {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}
    assert list(sites) == ["z_1", "z_2", "canvas", "level", *image_sites]
    assert all([frame.name for frame in site["cond_indep_stack"]] == ["objects"] for site in sites.values())


@pytest.mark.parametrize("context_count", [0, 2])
@pytest.mark.parametrize("object_count", [1, 3])
@pytest.mark.parametrize("particle_count", [1, 3])
def test_vectorised_and_looped_log_weights_agree(particle_count, object_count, context_count):
    (model, guide), batch = build_tiny_pair(), make_batch(object_count, context_count)
    latents = {name: torch.randn(particle_count, object_count, model.core.latents) for name in ("z_1", "z_2")}
    plate = pyro.plate("particles", particle_count, dim=-2)
    looped = [
        compute_log_weights(model, guide, batch, {name: z[k] for name, z in latents.items()})
        for k in range(particle_count)
    ]
    torch.testing.assert_close(
        compute_log_weights(plate(model), plate(guide), batch, latents), torch.stack(looped), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("elbo_options", [{}, {"num_particles": 2}, {"num_particles": 3, "vectorize_particles": True}])
def test_stock_svi_updates_every_parameter(elbo_options):
    (model, guide), batch = build_tiny_pair(colours=3), make_batch(colours=3)
    initial_parameters = copy.deepcopy([*model.parameters(), *guide.parameters()])
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 3e-3}), Trace_ELBO(**elbo_options))
    losses = [svi.step(batch) for _ in range(12)]
    assert losses[-1] < 0.9 * losses[0]
    pairs = zip([*model.named_parameters(), *guide.named_parameters()], initial_parameters, strict=True)
    unchanged = [name for (name, new), old in pairs if torch.equal(new, old)]
    assert unchanged == ["reader.reads.0.state_linear.weight"]  # s_0 is 0


def test_interleaved_training_of_two_models_matches_separate_training():
    batch = make_batch()

    def train_models(seeds):
        pyro.clear_param_store()
        pairs = [build_tiny_pair(seed=seed) for seed in seeds]
        optimiser = pyro.optim.Adam({"lr": 1e-2})
        for step in range(3):
            for model, guide in pairs:
                torch.manual_seed(step)
                SVI(model, guide, optimiser, Trace_ELBO()).step(batch)
        return [flatten_weights(model) for model, _ in pairs]

    interleaved = train_models([1, 2])
    assert all(map(torch.equal, interleaved, train_models([1]) + train_models([2])))
    assert not torch.equal(interleaved[1], flatten_weights(build_tiny_pair(seed=2)[0]))


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("guided", [False, True])
def test_stock_predictive_samples_distinct_query_views(parallel, guided):
    model, guide = build_tiny_pair()
    batch = replace(make_batch(3), query=make_irregular_cameras(3, 4, size=(10, 12)))
    samples = Predictive(model, guide=guide if guided else None, num_samples=5, parallel=parallel)(batch)
    assert samples["canvas"].shape == (5, 3, 16, 16, 16, 2)
    assert samples["query_colour"].shape == (5, 3, 4, 10, 12, 1)
    for site in ("canvas", "query_mask", "query_depth", "query_colour"):
        assert not torch.equal(samples[site][0], samples[site][1])
    assert torch.equal(samples["query_depth"] != 0, samples["query_mask"] >= 0.5)


def test_uncondition_samples_replicates_of_the_observation():
    (model, _), batch = build_tiny_pair(), make_batch()
    sites = poutine.trace(poutine.uncondition(model)).get_trace(batch).nodes
    assert sites["x_mask"]["value"].shape == batch.observed.mask.shape
    assert not torch.equal(sites["x_mask"]["value"], batch.observed.mask)
    assert torch.equal(sites["x_depth"]["value"] != 0, sites["x_mask"]["value"] >= 0.5)


def test_query_cameras_do_not_change_the_elbo():
    (model, guide), batch = build_tiny_pair(), make_batch()
    assert compute_loss(model, guide, batch) == compute_loss(
        model, guide, replace(batch, query=make_irregular_cameras(2, 1))
    )


def test_guide_equals_the_prior_without_observations():
    model, guide = build_tiny_pair()
    assert compute_loss(model, guide, u3d.Batch(context=make_random_views(2, 1))).item() == pytest.approx(0, abs=1e-5)
    assert model(u3d.Batch(size=3)).shape == (3, 16, 16, 16, 2)


def test_loss_is_invariant_to_view_order():
    (model, guide), batch = build_tiny_pair(), make_batch(context_count=3)
    shuffled = u3d.Batch(batch.context[:, [2, 0, 1]], batch.observed[:, [1, 0]])
    assert compute_loss(model, guide, shuffled).item() == pytest.approx(
        compute_loss(model, guide, batch).item(), rel=1e-4
    )


def test_loss_ignores_colour_and_depth_where_the_mask_is_zero():
    (model, guide), batch = build_tiny_pair(), make_batch()

    def add_background_noise(views):
        noise = torch.rand_like(views.mask) * (views.mask == 0)
        return replace(views, colour=views.colour + noise[..., None], depth=views.depth + noise)

    assert compute_loss(model, guide, batch) == compute_loss(
        model, guide, u3d.Batch(add_background_noise(batch.context), add_background_noise(batch.observed))
    )


def test_a_fully_masked_view_is_equivalent_to_an_omitted_view():
    (model, guide), batch = build_tiny_pair(), make_batch(context_count=2)

    def mask_second_view(views):
        known = torch.ones_like(views.mask, dtype=torch.bool)
        known[:, 1] = False
        return replace(views, known=known, mask=views.mask.where(known, torch.nan), depth=views.depth.where(known, 7))

    masked_loss = compute_loss(
        model, guide, u3d.Batch(mask_second_view(batch.context), mask_second_view(batch.observed))
    )
    omitted_loss = compute_loss(model, guide, u3d.Batch(batch.context[:, :1], batch.observed[:, :1]))
    assert masked_loss.item() == pytest.approx(omitted_loss.item(), rel=1e-4)
    vectorised = Trace_ELBO(num_particles=3, vectorize_particles=True)
    assert vectorised.loss(model, guide, u3d.Batch(observed=mask_second_view(batch.observed))) < 2 * omitted_loss.item()


def test_every_step_records_each_intermediate_canvas():
    sites = poutine.trace(build_tiny_pair(writes=3)[0]).get_trace(make_batch(), every_step=True).nodes
    first, second, last, canvas = (sites[name]["value"] for name in ("canvas_1", "canvas_2", "canvas_3", "canvas"))
    assert torch.equal(last, canvas)
    assert not torch.equal(first, second)
    assert not torch.equal(second, last)


def test_model_without_latents_is_deterministic():
    (model, guide), batch = build_tiny_pair(latents=0), make_batch()
    assert torch.equal(model(batch), model(batch))
    assert compute_loss(model, guide, batch).isfinite()


def test_custom_projection_and_likelihood_train():
    class SilhouetteLikelihood(torch.nn.Module):
        kinds = ("mask",)

        def forward(self, kind, hit, previous_images, known):
            return pyro.distributions.Normal(hit, 0.3).to_event(2)

    default_model, guide = build_tiny_pair()
    model = u3d.Model(
        default_model.reader,
        default_model.core,
        default_model.writer,
        lambda *scene: u3d.march(*scene).hit,
        SilhouetteLikelihood(),
    )
    svi, batch = SVI(model, u3d.Guide(model, guide.reader), pyro.optim.Adam({"lr": 5e-3}), Trace_ELBO()), make_batch()
    losses = [svi.step(batch) for _ in range(15)]
    assert losses[-1] < 0.5 * losses[0]


def test_malformed_batches_are_rejected():
    views = make_random_views(2, 2)
    with pytest.raises(u3d.InputError, match="objects, views"):
        u3d.Batch(context=views[0])
    with pytest.raises(u3d.InputError, match="same objects"):
        u3d.Batch(context=views, observed=views[:1])
    with pytest.raises(u3d.InputError, match="depth has shape"):
        replace(views, depth=views.depth[..., 1:])
    with pytest.raises(u3d.InputError, match="no depth"):
        build_tiny_pair()[0](u3d.Batch(context=replace(views, depth=None)))


def test_forward_and_backward_run_on_the_meta_device():
    """An operation on the meta device raises an error if one of its inputs is still on the CPU."""
    model, guide = (module.to("meta") for module in build_tiny_pair(colours=3))
    batch = make_batch(colours=3).to("meta")
    with pyro.validation_enabled(False):
        trace, _ = pyro.infer.enum.get_importance_trace("flat", 1, model, guide, (batch,), {})
    trace.log_prob_sum().backward()
    assert model.reader.image_encoder.global_conv.weight.grad.device.type == "meta"
