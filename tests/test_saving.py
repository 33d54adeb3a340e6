"""Runs from a user's own loop, with variants as classes and with hyperparameters of their own."""

import json
import runpy
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pyro
import pytest
import torch
from helpers import ROOT, TINY, TINY_FLAGS, flatten_weights

import u3d_pyro as u3d
from u3d_pyro.presets.variants import FileVariant

CONFIG = u3d.Config(**TINY)
SOURCE = """
from dataclasses import dataclass
import pyro.distributions as dist
import u3d_pyro as u3d

@dataclass(frozen=True)
class Config(u3d.Config):
    prior_scale: float = 2.0
    "Standard deviation of the prior."
    state: int = 24

class Model(u3d.Model):
    def __init__(self, config, modalities):
        super().__init__(**u3d.default_parts(config, modalities))
        self.scale = config.prior_scale

    def prior(self, t, state):
        return dist.Normal(state.hidden.new_zeros(self.core.latents_at(t)), self.scale).to_event(1)
"""
GUIDE_SOURCE = """
from dataclasses import dataclass
import u3d_pyro as u3d

@dataclass(frozen=True)
class Config(u3d.Preset):
    temperature: float = 1.0

class Guide(u3d.Guide):
    def __init__(self, model, config, modalities):
        super().__init__(model, u3d.default_reader(model.core, config, modalities))
        self.temperature = config.temperature
"""


@dataclass(frozen=True)
class GainConfig(u3d.Config):
    gains: tuple[float, ...] = (1.0, 1.0)


def apply_gain(gain, z):
    return gain * z


class GainModel(u3d.Model):
    def __init__(self, config, modalities):
        super().__init__(**u3d.default_parts(config, modalities))
        self.gains = config.gains

    def step(self, t, state, z):
        return super().step(t, state, apply_gain(self.gains[t - 1], z))


class ClassGuide(u3d.Guide):
    def __init__(self, model, config, modalities):
        super().__init__(model, u3d.default_reader(model.core, config, modalities))


@pytest.fixture
def variant_files(run_command):
    Path("mine.py").write_text(SOURCE)
    Path("guide.py").write_text(GUIDE_SOURCE)


def train_with_svi(run, data):
    svi = pyro.infer.SVI(run.model, run.guide, pyro.optim.Adam({"lr": 1e-2}), pyro.infer.Trace_ELBO())
    for batch in run.batches(data, size=16):
        svi.step(batch)


def test_every_command_takes_a_run_from_stock_svi(data, run_command, scene):
    run = u3d.create_run(u3d.Dataset(data), CONFIG)
    untrained = flatten_weights(run.networks)
    assert sorted(path.name for path in Path().iterdir()) == ["chair"]
    train_with_svi(run, data)
    run.save("run")
    assert torch.equal(flatten_weights(u3d.load("run").networks), flatten_weights(run.networks))
    assert not torch.equal(flatten_weights(run.networks), untrained)
    assert "IoU" in run_command(f"evaluate run --data {data} --samples 2 --particles 2 --objects 1")
    assert "log score" in run_command(f"check run --data {data} --out check --objects 1 --draws 19")
    assert "16 shapes" in run_command("sample run --out samples --formats obj")
    assert "Objects written: 1" in run_command(f"reconstruct run {data} --objects 1 --out shapes --formats obj")
    assert "6 steps" in run_command(f"train images --data {data} --out run --resume")


def test_save_replaces_only_its_own_output(data, trained, tmp_path):
    run = u3d.create_run(data, CONFIG)
    run.save(tmp_path / "run")
    train_with_svi(run, data)
    run.save(tmp_path / "run")
    assert torch.equal(flatten_weights(u3d.load(tmp_path / "run").networks), flatten_weights(run.networks))
    for other in (u3d.load(tmp_path / "run"), u3d.train(data, tmp_path / "trained", CONFIG)):
        with pytest.raises(u3d.InputError, match="already exists"):
            other.save(other.path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: run.model.core.gates.bias.data.fill_(torch.nan), r"core\.gates\.bias is not finite"),
        (lambda run: setattr(run.model, "projection", lambda *_: None), r"would not rebuild model\.projection"),
        (lambda run: setattr(run.model, "head", torch.nn.Linear(2, 2)), r"would not rebuild model\.head"),
        (lambda run: setattr(run, "guide", ClassGuide(run.model, CONFIG, run.domain.modalities)), "rebuild guide"),
    ],
)
def test_save_refuses_a_run_that_load_could_not_restore(data, tmp_path, change, message):
    change(run := u3d.create_run(data, CONFIG))
    with pytest.raises(u3d.InputError, match=message):
        run.save(tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_tied_weights_and_transposed_or_bfloat16_buffers_are_saved(data, tmp_path):
    class Model(u3d.Model):
        def __init__(self, config, modalities):
            super().__init__(**u3d.default_parts(config, modalities))
            self.tied = self.core.gates
            self.transposed = torch.nn.Buffer(torch.randn(2, 3).T)
            self.low_precision = torch.nn.Buffer(torch.randn(3).bfloat16())

    run = u3d.train(data, tmp_path / "run", CONFIG, model=Model)
    run.model.transposed += 1
    run.model.low_precision += 1
    run.save(tmp_path / "copy")
    loaded = u3d.load(tmp_path / "copy", model=Model)
    torch.testing.assert_close(loaded.model.state_dict(), run.model.state_dict(), rtol=0, atol=0)


def test_a_config_subclass_alone_gives_a_run_that_loads(data, tmp_path):
    u3d.train(data, tmp_path / "run", GainConfig(**TINY, gains=(3.0,)))
    assert u3d.load(tmp_path / "run").config.gains == (3.0,)


def test_classes_train_resume_and_load_from_their_file(data, run_command):
    config = GainConfig(**TINY, gains=(0.5, 2.0))
    run = u3d.train(u3d.Dataset(data), "run", config, model=GainModel, guide=ClassGuide)
    assert u3d.train(data, "run", config, model=GainModel, guide=ClassGuide, resume=True).config == config
    loaded = u3d.load("run", model=__file__)
    assert (loaded.model.gains, type(loaded.guide).__name__) == ((0.5, 2.0), "ClassGuide")
    assert torch.equal(flatten_weights(loaded.networks), flatten_weights(run.networks))
    assert "2 shapes" in run_command(f"sample run --model {__file__} --out samples --samples 2 --formats obj")
    assert "needs the model class GainModel" in run_command("sample run --out other", 1)
    Path("edited.py").write_text(Path(__file__).read_text().replace("gain * z", "gain + z"))
    assert "is not the model" in run_command("sample run --model edited.py --out other", 1)
    with pytest.raises(u3d.InputError, match=r"needs the model class GainModel, .* not ClassGuide"):
        u3d.load("run", model=ClassGuide)


def test_a_class_with_no_source_as_in_a_notebook(data, tmp_path):
    namespace = {"__name__": "__main__"}
    exec(SOURCE, namespace)
    u3d.train(data, tmp_path / "run", namespace["Config"](**TINY, prior_scale=3.0), model=namespace["Model"])
    (tmp_path / "mine.py").write_text(SOURCE)
    assert [
        u3d.load(tmp_path / "run", model=each).model.scale for each in (namespace["Model"], tmp_path / "mine.py")
    ] == [3, 3]


def test_hyperparameters_of_files_are_flags_and_are_saved(data, run_command, variant_files, capsys):
    train = f"train images --data {data} --model mine.py --guide guide.py"
    run_command(f"{train} --out run {TINY_FLAGS} --prior-scale 0.5 --temperature 3")
    run = u3d.load("run", model="mine.py", guide="guide.py")
    assert (run.model.scale, run.guide.temperature, run.config.occlusion) == (0.5, 3, 0.05)
    assert json.loads(Path("run/run.json").read_text())["config"]["prior_scale"] == 0.5
    assert "6 steps" in run_command(f"{train} --out run --resume")
    assert "began with prior_scale = 0.5" in run_command(f"{train} --out run --resume --prior-scale 2", 1)
    run_command(f"{train} --out second --frozen run --steps 2 --temperature 4")
    second = u3d.load("second", model="mine.py", guide="guide.py")
    assert (second.model.scale, second.guide.temperature) == (0.5, 4)
    for scale in (2, 4):  # The first is the default.
        error = run_command(f"{train} --out third --frozen run --prior-scale {scale}", 1)
        assert "trained model cannot change" in error
    with pytest.raises(SystemExit):
        run_command(f"{train} --help")
    assert "Standard deviation of the prior" in capsys.readouterr().out


def test_a_files_config_keeps_the_defaults_of_the_preset_that_it_is_used_with(data, run_command, variant_files):
    run_command(f"train mesh --data {data} --out run --model mine.py --level 1 --width 8 --steps 1")
    config = u3d.load("run", model="mine.py").config
    assert (config.name, config.level, config.state, config.prior_scale) == ("mesh", 1, 24, 2)
    assert (config.batch_size, config.unguided) == (u3d.MeshConfig().batch_size, 0)
    imported = runpy.run_path("mine.py")["Config"](**TINY, prior_scale=7.0)
    assert u3d.create_run(data, imported, model="mine.py").model.scale == 7
    with pytest.raises(u3d.InputError, match=r"mine\.py: its config extends Config, unlike volumes"):
        u3d.create_run(data, u3d.VolumesConfig(), model="mine.py")


def test_a_config_object_keeps_its_values_and_the_files_defaults_apply_without_one(data, variant_files):
    @dataclass(frozen=True, kw_only=True)
    class SmallConfig(u3d.Config):
        width: int = 8
        required: int

    config = u3d.create_run(data, SmallConfig(state=128, required=3), model="mine.py").config
    assert (config.width, config.state, config.required, config.prior_scale) == (8, 128, 3, 2)
    assert u3d.create_run(data, model="mine.py").config.state == 24
    assert u3d.create_run(data, SmallConfig(required=3)).config.required == 3


def test_scores_use_evaluation_mode(data):
    class Model(u3d.Model):
        def __init__(self, config, modalities):
            super().__init__(**u3d.default_parts(config, modalities))
            self.dropout = torch.nn.Dropout(0.5)

        def develop(self, state):
            return super().develop(state._replace(canvas=self.dropout(state.canvas)))

    runs = u3d.create_run(data, CONFIG), u3d.create_run(data, CONFIG, model=Model)
    expected, actual = (u3d.evaluate(run, data, objects=1, samples=2, particles=2).summary() for run in runs)
    assert actual == expected
    assert runs[1].model.dropout.training


def test_a_files_config_works_with_spawned_loader_workers(data, run_command, variant_files):
    run_command(f"train volumes --data {data} --out run --guide guide.py --width 8 --steps 2 --workers 1")
    assert u3d.load("run", guide="guide.py").progress.steps == 2


def test_configs_that_cannot_be_saved_are_refused_before_training(data, run_command, variant_files):
    with pytest.raises(u3d.InputError, match=r"gains = .* cannot be saved"):
        u3d.create_run(data, GainConfig(gains=Path("gains.npy")))
    Path("mine.py").write_text(SOURCE.replace("@dataclass(frozen=True)", ""))
    with pytest.raises(u3d.InputError, match="needs the decorator"):
        u3d.create_run(data, CONFIG, model="mine.py")
    Path("mine.py").write_text(SOURCE.replace("state: int", "state"))
    with pytest.raises(u3d.InputError, match="default for state needs a type annotation"):
        u3d.create_run(data, CONFIG, model="mine.py")
    Path("mine.py").write_text(SOURCE.replace("state: int", "frozen: int"))
    assert "frozen has the name of a flag" in run_command("train images --model mine.py", 1)
    with pytest.raises(u3d.InputError, match="cannot import a class"):
        u3d.train(data, "run", replace(GainConfig(**TINY), devices=2), model=GainModel)
    assert not Path("run").exists()


@pytest.mark.parametrize(("preset", "factor"), [("mesh", "posed_kl_factor"), ("volumes", "completion_kl_factor")])
def test_run_json_records_the_loss_weights(data, run_command, preset, factor):
    run_command(f"train {preset} --data {data} --out run --width 8 --steps 1 --{factor.replace('_', '-')} 2.5")
    assert json.loads(Path("run/run.json").read_text())["config"][factor] == 2.5


def test_the_manuals_variant_trains_by_stock_svi_and_is_checked(data, run_command):
    page = (ROOT / "docs/variants.md").read_text()
    variant, loop = (
        page.split(heading)[1].split("```python")[1].split("```")[0]
        for heading in ("## A new canvas", "## Your own loop")
    )
    Path("canvas.py").write_text(variant)
    Path("views.h5").symlink_to(data)
    exec(loop.replace("range(1000)", "range(2)"), {})
    assert "log score" in run_command(
        "check runs/own-loop --model canvas.py --data views.h5 --out check --objects 1 --draws 19"
    )


NORMALISED_SOURCE = """
import torch
import u3d_pyro as u3d

GAIN = 1.0


class Model(u3d.Model):
    def __init__(self, config, modalities):
        super().__init__(**u3d.default_parts(config, modalities))
        self.norm = torch.nn.BatchNorm1d(1, affine=False)

    def step(self, t, state, z):
        return super().step(t, state, GAIN * self.norm(z.reshape(-1, 1)).view_as(z))
"""


@pytest.fixture
def normalised_file(tmp_path):
    (path := tmp_path / "normalised.py").write_text(NORMALISED_SOURCE)
    return path


def test_a_frozen_model_keeps_its_running_statistics(data, tmp_path, normalised_file):
    u3d.create_run(data, config := u3d.Config(**TINY | {"steps": 2}), model=normalised_file).save(tmp_path / "first")
    first = u3d.load(tmp_path / "first", model=normalised_file)
    second = u3d.train(data, tmp_path / "second", config, model=normalised_file, frozen=first.path)
    assert torch.equal(second.model.norm.running_mean, first.model.norm.running_mean)


def test_a_changed_constant_of_a_class_is_refused(data, tmp_path, normalised_file):
    model_class = FileVariant.read(normalised_file).get_definition("Model")
    u3d.create_run(data, u3d.Config(**TINY), model=model_class).save(tmp_path / "run")
    sys.modules[model_class.__module__].GAIN = 2.0
    with pytest.raises(u3d.InputError, match="is not the model"):
        u3d.load(tmp_path / "run", model=model_class)


def test_a_fault_in_the_guides_gradient_is_raised_before_training(data):
    class Guide(ClassGuide):
        def posterior(self, t, x, state):
            loc, scale = self.reader(t, x, state)
            return pyro.distributions.Normal(loc.exp().add_(1), scale).to_event(1)

    with pytest.raises(RuntimeError, match="inplace operation"):
        u3d.create_run(data, u3d.Config(**TINY), guide=Guide)


def test_the_working_directory_is_not_replaced(trained, run_command):
    assert "is the working directory" in run_command(f"sample {trained} --out .", 1)


def test_a_variant_that_imports_a_missing_module_is_told_what_to_do(run_command):
    Path("mine.py").write_text("import sibling_module")
    assert "mine.py: No module named 'sibling_module'; install it" in run_command("verify --guide mine.py", 1)
