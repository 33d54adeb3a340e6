"""A canvas means what its representation says."""

from functools import partial

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from helpers import ROOT, TINY, make_asymmetric_solid

import u3d_pyro as u3d
from u3d_pyro.evaluation.baselines import compute_visual_hull
from u3d_pyro.evaluation.metrics import compute_iou


def to_distance(canvas):
    return torch.cat([-canvas[..., :1].logit(1e-6), canvas[..., 1:]], -1)


def from_distance(canvas, sign=-1, offset=0):
    return torch.cat([(sign * canvas[..., :1] + offset).sigmoid(), canvas[..., 1:]], -1)


def invert(canvas):
    return torch.cat([1 - canvas[..., :1], canvas[..., 1:]], -1)


def swap_axes(canvas):
    return canvas.transpose(-4, -2)


def define_model(encode, decode, to_occupancy=None):
    """The default model with a reparameterised canvas, and so with the same ELBO."""

    class Declared(u3d.Representation):
        def to_occupancy(self, canvas):
            return to_occupancy(canvas)

    class Model(u3d.Model):
        def __init__(self, config, modalities):
            on_images = isinstance(config, u3d.Config)
            projection = (lambda canvas, cameras: u3d.march(decode(canvas), cameras)) if on_images else decode
            super().__init__(**u3d.default_parts(config, modalities) | {"projection": projection})
            if to_occupancy:
                self.representation = Declared()

        def develop(self, state):
            return encode(super().develop(state))

    return Model


def with_weights_of(source, data, model):
    run = u3d.create_run(data, source.config, model=model)
    run.networks.load_state_dict(source.networks.state_dict())
    return run


def test_a_signed_distance_canvas_scores_as_the_equivalent_occupancy(trained, data):
    default, model = u3d.load(trained), define_model(to_distance, from_distance, from_distance)
    u3d.verify(model=model)
    runs = default, with_weights_of(default, data, model)
    expected, actual = (u3d.evaluate(run, data, samples=4, particles=2).summary() for run in runs)
    assert expected["iou"] > 0.3
    for key in ("iou", "f_score", "neg_elbo", "hidden_brier"):
        assert actual[key] == pytest.approx(expected[key], rel=1e-3)
    views = u3d.Dataset(data).item(0).views[:1]
    torch.testing.assert_close(
        *(u3d.reconstruct(run, views, 2).get_mesh(0).vertices for run in runs), atol=1e-3, rtol=0
    )
    torch.testing.assert_close(
        *(u3d.infer(run, u3d.Batch(), fixed=dict.fromkeys(("z_1", "z_2"), torch.ones(36))).occupancy for run in runs)
    )


@pytest.mark.parametrize(
    ("model", "preset", "message"),
    [
        (define_model(to_distance, from_distance), "images", "not within 0 to 1"),
        (define_model(to_distance, from_distance), "volumes", "not within 0 to 1"),
        (define_model(invert, invert), "images", "is inverted"),
        (define_model(invert, invert), "volumes", "is inverted"),
        (define_model(to_distance, from_distance, partial(from_distance, sign=1)), "images", "is inverted"),
        (define_model(to_distance, from_distance, partial(from_distance, offset=1)), "images", "another occupancy"),
        (define_model(to_distance, from_distance, lambda canvas: 0.45 * from_distance(canvas)), "images", "another"),
        (define_model(to_distance, from_distance, lambda canvas: from_distance(canvas).flip(-2)), "images", "another"),
        (define_model(swap_axes, swap_axes), "images", "another occupancy"),
        (define_model(to_distance, from_distance, lambda canvas: canvas[..., 0].sigmoid()), "images", "gives shape"),
    ],
)
def test_verify_refuses_a_canvas_that_is_not_what_its_representation_says(model, preset, message):
    with pytest.raises(u3d.InputError, match=f"Model: the representation .*{message}"):
        u3d.verify(model=model, preset=preset)


def test_training_refuses_it_too(data, tmp_path):
    with pytest.raises(u3d.InputError, match="give the model a Representation"):
        u3d.train(data, tmp_path / "run", u3d.Config(**TINY), model=define_model(to_distance, from_distance))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("config", "is_filled"), [(u3d.Config(**TINY), True), (u3d.VolumesConfig(width=8), False)])
def test_a_custom_representation_fills_hidden_cells_as_its_preset_does(data, config, is_filled):
    run = u3d.create_run(data, config, model=define_model(to_distance, from_distance, from_distance))
    shell = torch.zeros(1, 16, 16, 16, 1)
    shell[0, 2:9, 3:12, 4:10] = 1
    shell[0, 3:8, 4:11, 5:9] = 0
    assert run.model.representation.to_shapes(to_distance(shell)).samples[0, 5, 6, 7] == is_filled


def test_a_model_from_five_parts_gets_its_presets_representation(data):
    def build_model(config, modalities):
        parts = u3d.default_parts(config, modalities)
        return u3d.Model(*(parts[name] for name in ("reader", "core", "writer", "projection", "likelihood")))

    run = u3d.create_run(data, u3d.MeshConfig(level=1, width=8), model=build_model)
    assert isinstance(u3d.sample(run, 2), u3d.MeshShapes)


def test_exported_samples_come_from_to_mesh(tmp_path):
    sphere = u3d.Icosphere(0)

    class Spheres(u3d.Representation):
        def to_occupancy(self, canvas):
            return canvas

        def to_mesh(self, canvas, voxels):
            return u3d.Meshes(sphere.directions, sphere.faces)

    shapes = Spheres().to_shapes(make_asymmetric_solid().float()[None, ..., None])
    u3d.export(shapes, torch.eye(4).numpy(), tmp_path / "out", ["obj"])
    assert (tmp_path / "out/sample_0.obj").read_text().count("v ") == 12


def test_new_views_come_from_the_models_sensor(trained, data):
    class Model(u3d.Model):
        def __init__(self, config, modalities):
            super().__init__(**u3d.default_parts(config, modalities))

        def sensor(self):
            def darken(kind, projected, earlier, known):
                distribution = self.likelihood(kind, projected, earlier, known)
                return dist.Normal(distribution.mean / 2, 0.1).to_event(3) if kind == "colour" else distribution

            return darken

    default, views = u3d.load(trained), u3d.Dataset(data).item(0).views
    runs, shapes = (default, with_weights_of(default, data, Model)), u3d.reconstruct(default, views[:1], 2)
    bright, dark = (u3d.expected_views(run, shapes, views.cameras).pixels("colour") for run in runs)
    assert bright.max() > 0.5
    torch.testing.assert_close(dark, bright / 2, atol=0.02, rtol=0)
    bright_psnr, dark_psnr = (
        u3d.evaluate(run, data, samples=2, particles=1).summary()["foreground_psnr"] for run in runs
    )
    assert dark_psnr < bright_psnr - 1


def score_training_objects(run, data):
    """The mean IoU from the first view. `evaluate` would spend most of its time on other scores."""
    dataset = u3d.Dataset(data)
    items = map(dataset.item, dataset.split("train"))
    return torch.stack([compute_iou(u3d.reconstruct(run, x.views[:1], 4).best, x.volume) for x in items]).mean()


@pytest.fixture(scope="module")
def min_iou(trained, data):
    """The larger of 80% of the default canvas's IoU, and the visual hull's."""
    dataset = u3d.Dataset(data)
    indices = dataset.split("train")
    hulls = compute_visual_hull(dataset.views(indices, np.zeros((1, 1), int), ["mask"]), dataset.resolution)
    hull_iou = compute_iou(hulls, dataset.volumes(indices)).mean()
    return max(0.8 * score_training_objects(u3d.load(trained), data), hull_iou)


@pytest.mark.parametrize("name", ["sdf", "triplane"])
def test_the_shipped_canvases_are_short_and_learn_as_the_default_does(name, trained, min_iou, data, tmp_path):
    path = ROOT / f"models/{name}.py"
    assert len(path.read_text().splitlines()) < 80
    run = u3d.train(data, tmp_path / "run", u3d.load(trained).config, model=path)
    assert score_training_objects(run, data) > min_iou
