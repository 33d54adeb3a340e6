from pathlib import Path

import pytest
import torch
from helpers import flatten_weights

import u3d_pyro as u3d


@pytest.fixture(scope="module")
def other_data(tmp_path_factory):
    solids = tmp_path_factory.mktemp("other") / "solids.h5"
    u3d.make_primitives(solids, objects=20, resolution=16, sides=(5, 8), shift=1, seed=3)
    return u3d.render_dataset(solids, solids.with_name("views.h5"), views=4, size=32).path


def test_a_fine_tuned_run_starts_from_all_weights_and_describes_the_new_data(trained, other_data):
    source, run = u3d.load(trained), u3d.create_run(other_data, u3d.Config(context_views=(0, 1)), init_from=trained)
    assert torch.equal(flatten_weights(run.networks), flatten_weights(source.networks))
    assert (run.domain.size, run.domain.depth, run.progress.steps) == ((32, 32), False, 0)
    assert (run.config.width, run.config.context_views, run.config.guide_delay) == (16, (0, 1), 0)
    assert u3d.create_run(other_data, u3d.Config(guide_delay=0.6), init_from=trained).config.guide_delay == 0.6


def test_fine_tuning_trains_both_networks_resumes_and_knows_the_earlier_objects(run_command, trained, data, other_data):
    command = f"train images --data {other_data} --out tuned --init-from {trained} --steps 1"
    run_command(command)
    assert "1 steps" in run_command(f"{command.replace(str(trained), 'deleted')} --resume")
    tuned = u3d.train(other_data, "tuned", u3d.Config(steps=1), init_from=trained, resume=True)
    source = u3d.load(trained)
    for name in "model", "guide":
        assert 0 < (flatten_weights(tuned.networks[name]) - flatten_weights(source.networks[name])).abs().max() < 0.01
    assert set(source.training_objects.digests) < set(tuned.training_objects.digests)


def test_another_guide_starts_untrained(trained, other_data, capsys):
    run, source = u3d.create_run(other_data, guide="flow", init_from=trained), u3d.load(trained)
    assert torch.equal(flatten_weights(run.model), flatten_weights(source.model))
    assert not torch.equal(flatten_weights(run.guide.reader), flatten_weights(source.guide.reader))
    assert "starts untrained" in capsys.readouterr().err


def test_a_model_variant_starts_from_the_weights_that_match(trained, other_data, capsys):
    run, source = u3d.create_run(other_data, model="learned_prior", init_from=trained), u3d.load(trained)
    assert torch.equal(flatten_weights(run.model.writer), flatten_weights(source.model.writer))
    assert "model.heads.0" in capsys.readouterr().err


def test_a_colour_run_is_fine_tuned_on_grey_images(other_data):
    run = u3d.create_run(other_data, u3d.Config(batch_size=1, context_views=(0, 1)), init_from="pretrained")
    colour = next(u3d.training_batches(other_data, run.config, run.domain)).observed.colour
    assert run.domain.colours == colour.shape[-1] == 3
    assert torch.equal(colour[..., 0], colour[..., 2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("images --data {data} --width 8", "width = 16, which a trained model cannot change to 8"),
        ("mesh --data {data}", "is a run of the preset images, not of mesh"),
        ("images --data {data} --frozen {run}", "give frozen"),
        ("images --data {data} --resolution 32", "resolution = 16, which a trained model cannot change to 32"),
        ("images --data {data} --config default.yaml", "writes = 2, which a trained model cannot change to 4"),
        ("images --data masks.h5", "masks.h5: has colours = 0"),
    ],
)
def test_an_incompatible_fine_tuning_is_refused(arguments, message, run_command, trained, data):
    views = u3d.Dataset(data).item(0).views
    u3d.write_dataset("masks.h5", [u3d.Item("a", views=u3d.Views(views.cameras, views.mask))])
    Path("default.yaml").write_text("writes: 4")
    command = f"train {arguments.format(data=data, run=trained)} --out tuned --init-from {trained}"
    assert message in run_command(command, 1)
