import re
import shutil
from pathlib import Path

import pyro
import pytest
import torch
from helpers import ROOT, TINY, TINY_FLAGS, build_tiny_pair, make_random_views, to_rgba_image, write_object

import u3d_pyro as u3d


def read_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


def test_the_readmes_generative_process_is_the_models():
    exec(read_blocks("README.md")[0], namespace := {})
    (model, _), views, log_probs = build_tiny_pair(), make_random_views(2, 3), []
    for program in model, lambda batch: namespace["model"](model, batch):
        torch.manual_seed(0)
        log_probs.append(pyro.poutine.trace(program).get_trace(u3d.Batch(views[:, :1], views[:, 1:])).log_prob_sum())
    torch.testing.assert_close(*log_probs)


def test_every_command_and_snippet_of_the_readme_runs(run_command, data):
    dataset = u3d.Dataset(data)
    for index in range(5):
        write_object(Path(f"my-objects/{index}"), dataset.item(index).views)
    to_rgba_image(u3d.cast(dataset.item(6).volume, u3d.Camera.orbit(torch.tensor([30.0]), 20))[0]).save("photo.png")
    commands = [line for block in read_blocks("README.md", "sh") for line in block.splitlines()]
    assert [command.split()[:2] for command in commands[:2]] == [["make", "demo"], ["make", "test"]]
    for command in commands[2:]:
        output = run_command(command.removeprefix("u3d ") + f" {TINY_FLAGS}" * command.startswith("u3d train"))
    assert "log score" in output
    assert Path("shapes/photo/summary.png").exists()
    exec(read_blocks("README.md")[1], namespace := {})
    assert hasattr(namespace["mesh"], "faces")


def test_the_demo_serves_the_models_example(run_command, capsys):
    assert "IoU from one image" in run_command("demo --minutes 0.01 --objects 20")
    assert Path("runs/demo/demo.png").exists()
    assert u3d.Dataset("runs/demo/images.h5").resolution == 0
    exec(*read_blocks("docs/model.md"), {})
    assert "[5, 1, 3, 64, 64, 1]" in capsys.readouterr().out


def test_the_tutorial_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "tutorial"}
    for block in read_blocks("docs/tutorial.md"):
        exec(block, namespace)
    assert int(re.search(r"Coverage: (\d+)%", capsys.readouterr().out)[1]) > 50


def test_the_documented_guide_satisfies_the_contract(run_command):
    Path("variant.py").write_text(read_blocks("docs/variants.md")[0])
    assert "satisfy the contract" in run_command("verify --guide variant.py")


def test_the_documented_callback_and_logger_run(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(data, "views.h5")
    (program,) = read_blocks("docs/training.md")
    exec(program.replace("loggers=[", "config=config, loggers=["), {"config": u3d.Config(**TINY)})
    assert list(Path("logs").rglob("metrics.csv"))


def test_every_public_name_has_a_docstring():
    assert [name for name in u3d.__all__ if not getattr(u3d, name).__doc__] == []


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_manual_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text("utf-8")):
        assert (ROOT / file).exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (ROOT / file).read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
