import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
import trimesh
from helpers import (
    ROOT,
    SMALL,
    SMALL_FLAGS,
    assert_bounds_match_pyro_traces,
    flatten_weights,
    make_irregular_cameras,
    make_random_meshes,
)
from PIL import Image
from torch.distributions import Normal

import u3d_pyro as u3d
from u3d_pyro.distributions.mixture import GaussianMixture
from u3d_pyro.distributions.reinforce import compute_reinforce_surrogate
from u3d_pyro.evaluation.solid_scores import compute_best_sphere_ious, compute_solid_iou
from u3d_pyro.geometry.rotation import rotation_from_6d
from u3d_pyro.geometry.solids import Solid
from u3d_pyro.likelihoods.scoring import compute_log_likelihood
from u3d_pyro.presets.mesh.likelihood import MeshLikelihood
from u3d_pyro.presets.mesh.prior import SmoothnessPrior
from u3d_pyro.presets.mesh.projection import MeshRendering
from u3d_pyro.renderers.painted import STUDIO_LIGHTS

PAINTED_MODALITIES = u3d.Modalities(colours=3, posed=False, painted=True)
TRAIN_FLAGS = f"{SMALL_FLAGS} --level 1 --resolution 16 --steps 3 --batch-size 2"


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    return u3d.make_painted(tmp_path_factory.mktemp("painted") / "painted.h5", objects=600, size=48)


@pytest.fixture(scope="module")
def run(painted):
    config = u3d.MeshConfig(level=2, width=16, state=48, steps=500, batch_size=16, learning_rate=6e-3)
    return u3d.train(painted.path, painted.path.with_name("run"), config)


def to_image_on_black(item):
    return Image.fromarray((255 * item.views.colour[0]).round().byte().numpy())


@pytest.mark.parametrize("form", ["offsets", "radii"])
@pytest.mark.parametrize(
    "modalities", [u3d.Modalities(), u3d.Modalities(True, 3), u3d.Modalities(True, 1, posed=False), PAINTED_MODALITIES]
)
def test_each_form_satisfies_the_contract_with_given_and_latent_poses(form, modalities):
    u3d.verify(config=u3d.MeshConfig(**SMALL, level=1, resolution=16, form=form), modalities=modalities)


@pytest.mark.parametrize("guide", ["flow", "mean_field", "canvas_error"])
def test_guide_variants_satisfy_the_contract_on_meshes(guide):
    variant_paths = {"guide": ROOT / f"guides/{guide}.py"}
    u3d.verify(**variant_paths, preset="mesh")
    if guide != "canvas_error":
        u3d.verify(**variant_paths, config=u3d.MeshConfig(**SMALL, level=1), modalities=PAINTED_MODALITIES)


def test_radii_form_has_162_vertices_on_fixed_rays():
    model, _ = u3d.build(u3d.MeshConfig(level=2, form="radii", writes=1), PAINTED_MODALITIES)
    trace = pyro.poutine.trace(model).get_trace(u3d.Batch(size=3))
    local_vertices = trace.nodes["canvas"]["value"][..., :3] @ rotation_from_6d(trace.nodes["z_1"]["value"][:, -6:])
    torch.testing.assert_close(
        local_vertices / local_vertices.norm(dim=-1, keepdim=True), u3d.Icosphere(2).directions.expand(3, 162, 3)
    )
    assert local_vertices.norm(dim=-1).std() > 0


def test_smoothness_prior_matches_trimesh_dihedral_angles():
    mesh = make_random_meshes()
    expected = -0.7 * (1 - np.cos(u3d.to_mesh(mesh).face_adjacency_angles)).sum()
    assert SmoothnessPrior(2, 0.7)(mesh.vertices).item() == pytest.approx(expected, rel=1e-3)


def test_gaussian_mixture_is_normalised_and_has_an_unbiased_gradient():
    loc, scale = torch.tensor([[-3.0], [0.5], [4]], requires_grad=True), torch.tensor([[0.5], [1], [0.2]])
    mixture, grid = GaussianMixture(loc, scale), torch.linspace(-9, 9, 3601)[:, None]
    masses, samples = mixture.log_prob(grid).exp() * 0.005, mixture.expand([60_000]).rsample()
    assert masses.sum().item() == pytest.approx(1, abs=1e-3)
    estimate, exact = samples.square().mean(), masses @ grid.square()[:, 0]
    gradients = [torch.autograd.grad(moment, loc)[0] for moment in (estimate, exact)]
    torch.testing.assert_close((estimate, gradients[0]), (exact, gradients[1]), atol=0.1, rtol=0)


def test_best_mesh_does_not_average_over_distinct_pose_modes(run, painted):
    run, views = u3d.load(run.path), painted.item(598).views[:1]
    unimodal_radius = u3d.reconstruct(run, views).best.vertices.norm(dim=-1).mean()
    with torch.no_grad():
        for parameter in run.guide.reader.hypothesis_head.parameters():  # Rotate two of the four poses by 180°.
            parameter.unflatten(0, (4, -1))[2:, 4:10] *= -1
    shapes = u3d.reconstruct(run, views, 100)
    similarity = (shapes.meshes.vertices * shapes.best.vertices).sum((1, 2)) / shapes.best.vertices.square().sum()
    assert 0.2 < (similarity < 0.3).float().mean() < 0.8
    assert shapes.best.vertices.norm(dim=-1).mean() == pytest.approx(unimodal_radius, rel=0.25)


@pytest.mark.parametrize(("kind", "factor"), [("mask", 0.995), ("depth", 0.994), ("colour", 0.93)])
def test_mesh_likelihood_log_prob_matches_its_sampler(kind, factor):
    views, likelihood = (
        u3d.rasterise(make_random_meshes(1), make_irregular_cameras(1)),
        MeshLikelihood(u3d.MeshConfig(), u3d.Modalities(True, 3)),
    )
    previous_images = {"mask": views.mask.roll(3, -1)}
    distribution = likelihood(kind, MeshRendering(views), previous_images)
    perturbed = likelihood(kind, MeshRendering(replace(views, **{kind: views.images[kind] * factor})), previous_images)
    samples = distribution.sample([3000])
    ratios = (perturbed.log_prob(samples) - distribution.log_prob(samples)).exp()
    assert ratios.std() > 0.1
    assert ratios.mean().item() == pytest.approx(1, abs=4 * ratios.std().item() / 3000**0.5)


def test_reinforce_is_unbiased_for_a_step_function_and_invariant_to_reward_offsets():
    mean, noise = torch.tensor(0.3, requires_grad=True), torch.randn(3, 100_000)
    rewards = (mean + noise > 0).double()
    gradients = [
        torch.autograd.grad(compute_reinforce_surrogate(rewards + offset, noise * mean).mean(), mean)[0]
        for offset in (0, 1000)
    ]
    assert gradients[0].item() == pytest.approx(Normal(0, 1).log_prob(mean).exp().item(), abs=0.005)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("posed", [False, True])
def test_black_box_gradient_matches_autograd_for_a_differentiable_renderer(posed):
    """Backpropagating the same perturbations through a differentiable renderer gives the expected gradient."""
    mesh, cameras, rendered_canvases = make_random_meshes(1, level=0), make_irregular_cameras(1, size=(10, 12)), []
    basis = u3d.Icosphere(0).sh_basis
    projector = basis @ basis.pinverse()  # The estimator covers only the span of the spherical harmonics.
    mesh = replace(mesh, vertices=projector @ mesh.vertices)
    modalities = u3d.Modalities(colours=3, posed=posed, painted=not posed)
    likelihood = MeshLikelihood(u3d.MeshConfig(), modalities)

    config = u3d.MeshConfig(level=0, copies=8, jitter=0.1, pixel_stride=2)

    def render_gaussians(meshes, cameras, lights):
        """Render each vertex as a Gaussian, which unlike rasterisation is differentiable at occlusion boundaries."""
        rendered_canvases.append(torch.cat([meshes.vertices, meshes.albedo], -1))
        offsets = meshes.vertices[..., None, None, None, :, :] - cameras.position[:, None, None, None]
        rays = cameras.unit_directions().movedim(1, -1)[..., None, :]
        blend_weights = (-4 * (offsets.square().sum(-1) - (offsets * rays).sum(-1).square())).exp()
        colour = blend_weights @ meshes.albedo[..., None, None, :, :] / 3
        return u3d.Views(cameras.expand(*blend_weights.shape[:-3]), 0.01 + blend_weights.mean(-1), colour=colour)

    black_box, target = (
        u3d.BlackBox(render_gaussians, config, modalities),
        u3d.rasterise(make_random_meshes(level=0), cameras),
    )
    canvas, channel_count = torch.cat([mesh.vertices, mesh.albedo], -1).requires_grad_(), 6 if posed else 3
    estimates, exact = [], []
    for _ in range(40):
        canvases = canvas.expand(150, -1, -1)
        estimate = compute_log_likelihood(likelihood, modalities.kinds, black_box(canvases, cameras), target).mean()
        estimates.append(torch.autograd.grad(estimate, canvas)[0])
        copies = u3d.Meshes.from_canvas(canvas + (rendered_canvases[-1][0] - canvas).detach(), mesh.faces)
        mean = compute_log_likelihood(
            likelihood, modalities.kinds, MeshRendering(render_gaussians(copies, cameras, None)), target
        ).mean()
        exact.append(projector @ torch.autograd.grad(mean, canvas)[0])
    errors, exact = (
        (torch.stack(estimates) - torch.stack(exact))[..., :channel_count],
        torch.stack(exact).mean(0)[..., :channel_count],
    )
    assert (errors.mean(0).abs() < 4.5 * errors.std(0) / 40**0.5).all()
    assert errors.mean(0).norm() < 0.25 * exact.norm()


def test_opengl_black_box_fits_ellipsoid_extents_to_images(opengl):
    sphere, cameras = u3d.Icosphere(2), u3d.Camera.orbit(torch.tensor([0, 90]), 0, (32, 32))
    black_box, likelihood = (
        u3d.BlackBox(u3d.render_opengl, u3d.OpenGLMeshConfig(), PAINTED_MODALITIES),
        MeshLikelihood(u3d.MeshConfig(), PAINTED_MODALITIES),
    )
    expected_extents, extents = torch.tensor([0.5, 1.1, 0.8]), torch.full([3], 0.7, requires_grad=True)
    target = u3d.rasterise(
        u3d.Meshes(sphere.directions * expected_extents, sphere.faces, torch.ones(162, 3)), cameras, STUDIO_LIGHTS
    )
    optimiser = torch.optim.Adam([extents], 0.02)
    for _ in range(60):
        optimiser.zero_grad()
        rendering = black_box(torch.cat([sphere.directions * extents, torch.ones(162, 3)], 1), cameras)
        compute_log_likelihood(likelihood, PAINTED_MODALITIES.kinds, rendering, target).sum().neg().backward()
        optimiser.step()
    torch.testing.assert_close(extents, expected_extents, atol=0.12, rtol=0)


def test_painted_data_follows_its_protocol(painted):
    items = [painted.item(index) for index in range(0, 600, 3)]
    extents = torch.stack([item.solid.extents for item in items])
    assert (0.3 <= extents.min() < 0.32) & (0.78 < extents.max() <= 0.8)
    assert {(item.split, len(item.views.mask)) for item in items} == {("train", 1), ("val", 6), ("test", 6)}
    assert {item.solid.kind for item in items} == {"box", "cylinder", "ellipsoid"}
    assert all(torch.equal(item.views.mask > 0, item.views.colour.any(-1)) for item in items)
    assert all(torch.equal(item.views.cameras.pose[0], items[0].views.cameras.pose[0]) for item in items)


def test_training_ignores_ground_truth_solids_and_labels(painted, tmp_path, no_gpu):
    items = [painted.item(index) for index in range(8)]
    unannotated_items = [replace(item, solid=None, label="") for item in items]
    config, runs = u3d.MeshConfig(**SMALL, level=1, steps=3), []
    for name, dataset_items in (("annotated", items), ("unannotated", unannotated_items)):
        runs.append(u3d.train(u3d.write_dataset(tmp_path / f"{name}.h5", dataset_items).path, tmp_path / name, config))
    assert torch.equal(*(flatten_weights(run.networks) for run in runs))


def test_scores_against_solids_match_closed_forms():
    sphere = u3d.Icosphere(4)
    box, ball = (Solid(kind, torch.full([3], 0.8), rotation_from_6d(torch.randn(6))) for kind in ("box", "ellipsoid"))
    assert compute_solid_iou(u3d.Meshes(0.8 * sphere.directions, sphere.faces), box) == pytest.approx(
        np.pi / 6, abs=0.01
    )
    small_ball = ball._replace(extents=ball.extents / 2)
    assert compute_best_sphere_ious([ball, ball, small_ball]).tolist() == pytest.approx([1, 1, 1 / 8], abs=0.02)


def test_shape_and_pose_are_learned_from_unposed_images(run, painted):
    scores = u3d.evaluate(run, painted.path, samples=4, particles=2).summary()
    assert scores["iou"] > scores["sphere_iou"] + 0.04
    assert scores["median_rotation_error"] < 45  # The median for random rotations is 132°.


def test_refining_on_more_views_improves_the_mesh(run, painted):
    items = [painted.item(index) for index in range(594, 600)]
    amortized_iou, refined_iou = (
        np.mean(
            [
                compute_solid_iou(u3d.reconstruct(run, item.views[:view_count], refine=steps).best, item.solid)
                for item in items
            ]
        )
        for view_count, steps in ((1, 0), (6, 40))
    )
    assert refined_iou > amortized_iou + 0.02


def test_mesh_run_rejects_unsupported_inputs(run, painted):
    views = painted.item(0).views
    with pytest.raises(u3d.InputError, match="no --occlusion"):
        u3d.reconstruct(run, replace(views, known=torch.rand(views.mask.shape) < 0.5))
    with pytest.raises(u3d.InputError, match="takes no context"):
        u3d.infer(run, u3d.Batch(views[None]))
    with pytest.raises(u3d.InputError, match="posed=False"):
        u3d.build(u3d.MeshConfig(pose="latent"), u3d.Modalities())


def test_inferred_pose_is_equivariant_to_camera_rotation(run, painted):
    views = painted.item(599).views[:1]
    rotated_views = replace(views, cameras=views.cameras[0].rotated_about_z(torch.tensor([70.0])))
    poses = []
    for observed in (views, rotated_views):
        loc, _ = run.guide.reader.predict_hypotheses(run.guide.reader.encode(u3d.Batch(observed=observed[None]), None))
        poses.append(observed.cameras.pose[..., :3] @ rotation_from_6d(loc[0, :, -6:]))
    torch.testing.assert_close(*poses, atol=1e-3, rtol=0)


@pytest.mark.parametrize("file_name", ["a.png", "b.JPG", "palette.png", "large.jpeg"])
def test_reconstruct_exports_meshes_from_an_image_on_a_black_background(run, painted, run_command, file_name):
    item = painted.item(598)
    image = to_image_on_black(item).resize([48 * (5 if file_name == "large.jpeg" else 1)] * 2, Image.Resampling.NEAREST)
    (image.quantize(200) if file_name == "palette.png" else image).save(file_name)
    actual_mask, expected_mask = u3d.read_picture(file_name, run.domain).views.mask > 0.5, item.views.mask[:1] > 0
    assert (actual_mask & expected_mask).sum() > 0.9 * (actual_mask | expected_mask).sum()
    run_command(f"reconstruct {run.path} {file_name} --out out --samples 3")
    output_directory = Path("out", Path(file_name).stem)
    obj, glb = (
        trimesh.load_scene(output_directory / f"shape.{extension}", process=False).dump()[0]
        for extension in ("obj", "glb")
    )
    assert obj.is_volume
    np.testing.assert_allclose(obj.vertices[:, [0, 2, 1]] * [1, 1, -1], glb.vertices, atol=1e-6)
    (primitive,) = trimesh.load_scene(output_directory / "shape.glb", process=False).geometry.values()
    assert len(np.unique(primitive.visual.vertex_attributes["color"], axis=0)) >= 6
    assert np.load(output_directory / "samples.npy").mean() * 8 == pytest.approx(obj.volume, rel=0.4)
    assert {"sample_2.obj", "summary.png", "steps.png"} <= {file.name for file in output_directory.iterdir()}


@pytest.mark.parametrize("kind", ["given", "latent", "painted"])
@pytest.mark.parametrize("preset", ["mesh", "mesh-opengl"])
def test_every_command_works_on_meshes(preset, kind, request, run_command, data, painted):
    if "opengl" in preset:
        request.getfixturevalue("opengl")
    source, pose = (painted.path, "auto") if kind == "painted" else (data, kind)
    train_command = f"train {preset} --data {source} --out run"
    run_command(f"{train_command} {TRAIN_FLAGS} --pose {pose} --objective iwae --particles 2")
    assert "3 steps" in run_command(f"{train_command} --resume")
    assert u3d.load("run").domain.posed == (kind == "given")
    scores = json.loads(
        run_command(f"evaluate run --data {source} --objects 2 --samples 2 --particles 3 --json --out scores")
    )
    assert scores["neg_iwae"] < scores["neg_elbo"]  # They are equal if --particles is ignored.
    saved_run = u3d.load("run")
    assert_bounds_match_pyro_traces(saved_run, next(saved_run.batches(source, size=2)))
    assert 0 < scores["iou"] < 1
    assert "IoU" in run_command(f"evaluate run --data {source} --objects 1 --samples 2 --particles 2")
    formats = "--formats obj" * (preset == "mesh-opengl")  # The other files do not depend on the renderer.
    run_command(f"reconstruct run {source} --objects 1 --views 1 --samples 2 --refine 2 --out shapes {formats}")
    run_command(f"sample run --out samples --samples 2 {formats}")
    assert trimesh.load("samples/sample_1.obj").is_watertight
    if preset == "mesh":  # Neither does the report.
        summary = json.loads(run_command(f"check run --data {source} --out check --objects 2 --draws 19 --json"))
    else:
        summary = u3d.summarise_check(u3d.check(saved_run, source, objects=2, draws=19))
    assert np.isfinite(summary["log_score"])
    assert summary["views_read"] == (3 if kind == "given" else 1)


def test_documented_black_box_satisfies_the_contract(tmp_path):
    (tmp_path / "model.py").write_text((ROOT / "docs/variants.md").read_text().split("```python")[-1].split("```")[0])
    u3d.verify(model=tmp_path / "model.py", preset="mesh-opengl")


def test_stock_svi_trains_through_a_non_differentiable_renderer(run, painted):
    def render_silhouettes(meshes, cameras, lights):
        assert not meshes.vertices.requires_grad
        return u3d.rasterise(meshes, cameras, lights, blur=0)

    model, guide = u3d.build(u3d.MeshConfig(**SMALL, level=1, smoothness=0), PAINTED_MODALITIES)
    model.projection = u3d.BlackBox(render_silhouettes, u3d.MeshConfig(level=1, copies=3), PAINTED_MODALITIES)
    initial_weights, svi = (
        flatten_weights(model.writer),
        pyro.infer.SVI(model, guide, pyro.optim.SGD({"lr": 1e-4}), pyro.infer.Trace_ELBO()),
    )
    svi.step(next(run.batches(painted.path, size=4)))
    assert (flatten_weights(model.writer) != initial_weights).float().mean() > 0.5


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train images --data {painted} --out out", "its images have no poses"),
        ("train mesh --pose given --data {painted} --out out", "its images have no poses"),
        ("train mesh --latents 0 --data {painted} --out out", "needs latents"),
        (f"train mesh --guide {ROOT}/guides/canvas_error.py --data {{painted}} --out out", "needs given poses"),
        ("evaluate {run} --data {painted} --views 3", "infers poses from one view"),
        ("reconstruct {run} {painted} --split test --views 2 --out out", "only refining can use 2"),
        (f"train mesh --model {ROOT}/models/pixel_noise.py --data {{painted}} --out out", "for the preset images"),
        ("evaluate {images} --data {painted}", "has no poses"),
        ("reconstruct {images} {painted} --out out", "has no poses"),
        ("reconstruct {run} white.png --out out", "white.png: has no mask, and no object was found"),
        ("reconstruct {run} black.png --out out", "black.png: has no mask, and no object was found"),
    ],
)
def test_invalid_commands_report_the_cause_and_write_nothing(command, message, run, painted, trained, run_command):
    for colour in ("white", "black"):
        Image.new("RGB", (48, 48), colour).save(f"{colour}.png")
    assert message in run_command(command.format(run=run.path, painted=painted.path, images=trained), 1)
    assert not Path("out").exists()
