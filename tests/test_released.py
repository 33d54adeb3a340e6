"""Files that commit 995b589 wrote, and values that it computed."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ROOT

import u3d_pyro as u3d
from u3d_pyro.data.domain import Domain
from u3d_pyro.data.samplers.factory import create_sampler
from u3d_pyro.presets.registry import PRESETS
from u3d_pyro.runs.weight_names import migrate_weight_name
from u3d_pyro.training.module import TrainingModule
from u3d_pyro.utils.seeding import fork_seeded_rng

STORED = ROOT / "tests/stored"
LOSSES = json.loads((STORED / "losses.json").read_text())
RELEASED_MESH_DEFAULTS = {"displacement": False, "writes": 2, "posed_kl_factor": 5.0}
RELEASED_IMAGES_DEFAULTS = {
    "architecture": "slabs",
    "writes": 2,
    "learning_rate": 4e-3,
    "unguided": 0.6,
    "context_views": (0.06, 0.7, 0.12, 0.12),
    "observed_views": (2, 8),
}
RELEASED_DEFAULTS = {
    "images": RELEASED_IMAGES_DEFAULTS,
    "mesh": RELEASED_MESH_DEFAULTS,
    "mesh-opengl": RELEASED_MESH_DEFAULTS,
    "object": {"surface": "voxels", "least_noise": 0.1},
    "volumes": {"completion_kl_factor": 8.0},
}


def summarise_gradient(gradient):
    """Its norm, and its product with a fixed vector that tells permutations and signs apart."""
    return [gradient.norm().item(), (gradient.flatten() @ torch.arange(gradient.numel()).cos()).item()]


@pytest.mark.parametrize("case", LOSSES)
def test_each_preset_has_the_released_loss_and_gradients(case, request):
    (preset, file), expected = case.split(), LOSSES[case]
    if preset == "mesh-opengl":
        request.getfixturevalue("opengl")
    dataset, config = u3d.Dataset(STORED / f"{file}.h5"), PRESETS[preset](**expected["settings"])
    config = replace(config, **RELEASED_DEFAULTS.get(preset, {}) | expected["settings"])
    run = u3d.Run.initialise(config, Domain.from_dataset(dataset, config), {})
    with fork_seeded_rng(1):
        for parameter in run.networks.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)
    sampler = create_sampler(dataset, "train", config, run.domain)
    for index, expected_loss in zip(expected["batches"], expected["losses"], strict=True):
        with fork_seeded_rng(2, index):
            (loss := TrainingModule(run).compute_loss(sampler[index])).backward()
        assert loss.item() == pytest.approx(expected_loss, rel=1e-4)
    networks = dict(run.networks.items())
    summaries = {migrate_weight_name(name, networks): values for name, values in expected["gradients"].items()}
    gradients = {name: weight.grad for name, weight in run.networks.named_parameters() if weight.grad is not None}
    assert gradients.keys() == summaries.keys()
    for name, summary in summaries.items():
        assert summarise_gradient(gradients[name]) == pytest.approx(summary, abs=0.01 * summary[0] + 1e-3), name


def test_a_dataset_of_format_3_is_read_whole():
    item = u3d.Dataset(STORED / "meshes.h5").item(0)
    assert torch.equal(u3d.solidify(item.mesh, 16), item.volume)
    assert (item.label, item.to_user[0, 0]) == ("ell", 4)


@pytest.mark.parametrize(
    ("preset", "file", "attribute"),
    [("images", "meshes", "occupancy"), ("mesh", "painted", "canvases"), ("volumes-views", "views", "canvases")],
)
def test_a_run_of_format_5_gives_the_released_shapes(preset, file, attribute):
    shapes = u3d.reconstruct(u3d.load(STORED / preset), u3d.Dataset(STORED / f"{file}.h5").item(0).views[:1], 2)
    np.testing.assert_allclose(getattr(shapes, attribute), np.load(STORED / f"{preset}.npy"), atol=2e-3)


def test_a_run_of_format_5_resumes(tmp_path):
    path = shutil.copytree(STORED / "images", tmp_path / "run")
    assert u3d.load(path).progress.steps == 30
    u3d.train(STORED / "meshes.h5", path, resume=True)
    assert u3d.load(path).progress.steps == 40


def test_a_u3z_file_of_format_1_decodes(tmp_path):
    dataset = u3d.Dataset(STORED / "views.h5")
    u3d.decompress(u3d.load(STORED / "volumes-codec"), STORED / "views.u3z", tmp_path / "volumes.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "volumes.npy"), dataset.volumes(range(len(dataset))))


def test_migration_keeps_a_variants_own_attribute_names():
    model, _ = u3d.build(u3d.Config(resolution=16, width=8, state=16), u3d.Modalities())
    model.writer.place = torch.nn.Linear(2, 2)
    for old, expected in [
        ("model.writer.place.weight", "model.writer.place.weight"),
        ("model.reader.place", "model.reader.position_embedding"),
        ("optimiser.model.reader.place.exp_avg", "optimiser.model.reader.position_embedding.exp_avg"),
        ("model.writer.writes.0.place.weight", "model.writer.writes.0.latent_embedding.weight"),
    ]:
        assert migrate_weight_name(old, {"model": model}) == expected
