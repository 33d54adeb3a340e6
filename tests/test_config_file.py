import json
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, TINY

import u3d_pyro as u3d

YAML = "# Größe\nlearning-rate: 2e-3\nsteps: 7\ncontext_views: [0, 1]\ndepth: no\nparticles: null\n"
EXPECTED = u3d.Config(learning_rate=2e-3, steps=7, context_views=(0, 1), depth=False)
JSON = json.dumps(EXPECTED.get_overrides(), indent="\t")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("c.yaml", YAML), ("c.JSON", JSON)])
def test_yaml_and_json_give_the_config_in_any_usual_encoding(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert u3d.read_config(tmp_path / name) == EXPECTED


def test_a_budget_override_replaces_the_files_budget_of_the_other_unit(tmp_path):
    (tmp_path / "c.yaml").write_text(YAML, "utf-8")
    assert u3d.read_config(tmp_path / "c.yaml", minutes=2) == replace(EXPECTED, steps=None, minutes=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes: 3", "stpes is not a field"),
        ("name: mesh", "name is not a field"),
        ("steps: 2.5", "steps must be of type"),
        ("steps: true", "steps must be of type"),
        ("learning_rate: fast", "learning_rate must be of type float, not 'fast'"),
        ("observed_views: [1, 2, 3]", "observed_views must be of type"),
        ("objective: best", "objective must be one of"),
        ("width: 6", "multiple of 4"),
        ("preset: mesh", "preset mesh, not of images"),
        ("- 1", "must map field names"),
        ("steps: [", "cannot be read as a config"),
    ],
)
def test_an_invalid_config_is_refused_with_its_file_and_cause(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(u3d.InputError, match=f"c.yaml: .*{message}"):
        u3d.read_config(tmp_path / "c.yaml")


def test_flags_override_the_file_and_a_run_is_a_config(run_command, data):
    Path("c.json").write_text(json.dumps(TINY | {"steps": 1, "seed": 5, "prior_scale": 2}))
    run_command(f"train images --data {data} --out first --model template --config c.json --seed 0")
    first = u3d.load("first", model="template").config
    assert (first.seed, first.width, first.prior_scale) == (0, 8, 2)
    run_command(f"train images --data {data} --out second --model template --config first/run.json --steps 2")
    assert u3d.load("second", model="template").config == replace(first, steps=2)
    assert "prior_scale is not a field" in run_command(f"train images --data {data} --out third --config first", 1)
    assert "2 steps" in run_command(f"train images --data {data} --out second --model template --resume")


def test_a_released_run_gives_its_own_settings():
    stored = next(path for path in (ROOT / "tests/stored").rglob("run.json") if '"images"' in path.read_text())
    assert u3d.read_config(stored).architecture == "slabs"


def test_yaml_booleans_serve_as_on_and_off(tmp_path):
    (tmp_path / "c.yaml").write_text("augment: off")
    assert u3d.read_config(tmp_path / "c.yaml").augment == "off"


def test_the_pretrained_run_is_a_config():
    assert u3d.read_config("pretrained") == u3d.load("pretrained").config
