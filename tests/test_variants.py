import ast
import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, TINY_FLAGS, flatten_weights, make_random_views

import u3d_pyro as u3d
from u3d_pyro.data.domain import Domain
from u3d_pyro.data.synthetic.furniture import make_furniture

VARIANT_FILES = [(role, path) for role in ("model", "guide") for path in sorted((ROOT / f"{role}s").glob("*.py"))]
VOLUME_VARIANTS = {"convnet"}
CONFIG = u3d.Config(**TINY)
CLASS_HEADERS = {
    "model": """
class Model(u3d.Model):
    def __init__(self, config, modalities):
        super().__init__(**u3d.default_parts(config, modalities))
""",
    "guide": """
class Guide(u3d.Guide):
    def __init__(self, model, config, modalities):
        super().__init__(model, u3d.HullReader(model.core, config, modalities))
""",
}


def write_variant(directory, role, body=""):
    path = directory / f"my {role}.py"
    path.write_text(
        f"import pyro, torch, pyro.distributions as dist, u3d_pyro as u3d\n{CLASS_HEADERS[role]}    {body}\n"
    )
    return path


@pytest.mark.parametrize(("role", "path"), VARIANT_FILES, ids=[path.stem for _, path in VARIANT_FILES])
class TestVariantFile:
    def test_satisfies_the_contract(self, role, path):
        u3d.verify(**{role: path}, preset="volumes" if path.stem in VOLUME_VARIANTS else "images")

    def test_uses_only_the_public_api(self, role, path):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        used_names = {
            node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "u3d"
        }
        assert used_names <= set(u3d.__all__)
        assert "u3d_pyro." not in path.read_text()

    def test_works_in_every_command(self, role, path, run_command, data, scene):
        shutil.copy(path, "variant.py")
        uses_images = path.stem not in VOLUME_VARIANTS
        preset = f"images {TINY_FLAGS}" if uses_images else "volumes --width 8 --steps 6"
        for command in (
            f"train {preset} --data {data} --out run --no-depth --objective iwae --particles 2",
            f"evaluate run --data {data} --samples 2 --particles 3 --objects 1 --views 1",
            f"reconstruct run chair --out shapes --samples 2 --refine {2 * uses_images} --views 1",
            "sample run --out samples --samples 2",
        ):
            run_command(f"{command} --{role} variant.py")
        if uses_images:
            run = u3d.load("run", **{role: "variant.py"})
            assert u3d.check(run, data, objects=1, draws=19)["log_likelihood"]["image"].notnull().all()


@pytest.mark.parametrize(
    ("role", "body", "message"),
    [
        ("model", "def sensor(self): pyro.sample('tilt', dist.Normal(0, 1)); return self.likelihood", "model's tilt"),
        ("guide", "def sensor(self, batch): pyro.sample('z_9', dist.Normal(0, 1))", "no latent site z_9"),
        ("guide", "def posterior(self, t, x, s): return dist.Normal(torch.zeros(5), 1).to_event(1)", r"z_1 .* \(5,\)"),
        ("model", "def sensor(self): pyro.param('gain', torch.ones(())); return self.likelihood", "Parameter for gain"),
        (
            "model",
            "def start(self, batch): return super().start(u3d.Batch(batch.observed, size=batch.size))",
            "only the",
        ),
        ("model", "def develop(self, s): return super().develop(s._replace(canvas=s.canvas.flip(-5)))", "scored alone"),
        ("model", "def observe(self, l, canvas, views): super().observe(l, canvas / 2, views)", "model.sensor"),
        (
            "guide",
            "def encode(self, batch, start): return super().encode(batch, start).detach()",
            "gradient for guide.reader",
        ),
    ],
)
def test_verify_reports_each_contract_violation(tmp_path, role, body, message):
    with pytest.raises(u3d.InputError, match=f"my {role}.py: .*{message}"):
        u3d.verify(**{role: write_variant(tmp_path, role, body)})


def test_mismatched_model_and_guide_are_rejected_before_the_run_is_created(data, tmp_path):
    with pytest.raises(u3d.InputError, match=r"do not match.*noise"):
        u3d.train(data, tmp_path / "run", CONFIG, model=ROOT / "models/pixel_noise.py", guide=ROOT / "guides/flow.py")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no such file"),
        ("class Model(", "cannot be read as Python"),
        ("", "defines no Model"),
        ("Model = lambda *_: 3", "Model.*must give"),
    ],
)
def test_invalid_variant_files_are_rejected(tmp_path, source, message):
    path = tmp_path / "x.py"
    if source is not None:
        path.write_text(source)
    with pytest.raises(u3d.InputError, match=f"x.py: {message}"):
        u3d.verify(model=path)


def test_load_requires_the_variant_file_and_never_executes_the_stored_copy(data, tmp_path):
    path, run_directory = write_variant(tmp_path, "guide"), tmp_path / "run"
    run = u3d.train(data, run_directory, CONFIG, guide=path)
    path.write_bytes(b"\xef\xbb\xbf# BOM and CRLF line endings\r\n" + path.read_bytes().replace(b"\n", b"\r\n"))
    for equivalent_path in (path, run_directory / "guide.py"):
        assert torch.equal(
            flatten_weights(u3d.load(run_directory, guide=equivalent_path).guide), flatten_weights(run.guide)
        )
    with pytest.raises(u3d.InputError, match="takes none"):
        u3d.load(run_directory, guide=path, model=path)
    (run_directory / "guide.py").write_text("1 / 0")
    with pytest.raises(u3d.InputError, match="needs the --guide file"):
        u3d.load(run_directory)
    with pytest.raises(u3d.InputError, match="is not the guide"):
        u3d.load(run_directory, guide=path)


def test_a_new_guide_trains_against_a_frozen_model(trained, data, tmp_path):
    base = u3d.load(trained)
    base.model.writer.writes[0].latent_embedding.weight.detach().normal_(std=10)  # So the prior is a poor guide.
    base.save(tmp_path / "base")
    guide, config = ROOT / "guides/flow.py", u3d.Config(steps=30, batch_size=4, learning_rate=1e-2)
    u3d.train(data, tmp_path / "run", config, guide=guide, frozen=base.path)
    run = u3d.train(data, tmp_path / "run", config, guide=guide, frozen=base.path, resume=True)
    assert torch.equal(flatten_weights(run.model), flatten_weights(base.model))
    assert all(parameter.requires_grad for parameter in run.model.parameters())
    rows = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    first, *_, last = (row["neg_elbo"] for row in rows if row["split"] == "val")
    assert last < first
    with pytest.raises(u3d.InputError, match="width = 16, which a trained model cannot change to 8"):
        u3d.train(data, tmp_path / "other", replace(config, width=8), frozen=base.path)


def test_only_the_mean_field_guide_is_independent_of_earlier_latents():
    views, config = make_random_views(1, 2), replace(CONFIG, writes=3)
    for guide_path, independent in ((None, False), (ROOT / "guides/mean_field.py", True)):
        run = u3d.Run(config, Domain([], ""), *u3d.build(config, u3d.Modalities(), guide=guide_path))
        loc = u3d.infer(run, u3d.Batch(observed=views), 2).guide_trace.nodes["z_2"]["fn"].mean
        assert torch.equal(loc[0], loc[1]) == independent


@pytest.fixture(scope="module")
def furniture(tmp_path_factory):
    directory = tmp_path_factory.mktemp("furniture")
    make_furniture(directory / "solids.h5", 30)
    return u3d.render_dataset(directory / "solids.h5", directory / "views.h5", views=4, size=24).path


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_examples_run(path, trained, data, furniture, tmp_path, monkeypatch, capsys):
    arguments, expected_output = {
        "bare_svi": (f"{data} --out out --steps 2 --objects 1", "Held-out log score"),
        "custom_variant": (f"{data} out --steps 2", "negative ELBO"),
        "iwae": (f"{trained} {data} --steps 2 --particles 30", "30 particles"),
        "conditioning": (f"{trained} {data} out --steps 3", "nuts: "),
        "predictive_checks": (f"{trained} {data} out --objects 2 --draws 20", "True areas"),
        "chaining": (f"{trained} {furniture} --steps 2", "Accuracy"),
    }[path.stem]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [path.name, *arguments.split()])
    runpy.run_path(str(path), run_name="__main__")
    assert expected_output in capsys.readouterr().out
    assert Path("out").exists() == (" out " in arguments)
