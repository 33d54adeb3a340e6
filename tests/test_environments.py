"""Installs, disks, threads, schedulers and platforms that differ from a developer's."""

import importlib
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch
from helpers import TINY, flatten_weights, make_irregular_cameras, make_random_meshes
from torch.autograd import forward_ad

import u3d_pyro as u3d
from u3d_pyro.ops.log_normaliser import compute_log_normalisers
from u3d_pyro.utils import cached_kernel

CONFIG = u3d.Config(**TINY)
KERNEL_MODULE = """
from helper import OFFSET, scale
from u3d_pyro.utils import cached_kernel

@cached_kernel()
def kernel(x):
    return scale(x) + OFFSET

print(kernel(1), sum(kernel.stats.cache_hits.values()))
"""


def test_check_on_a_full_disk_names_the_output(trained, data, tmp_path):
    check, limits = u3d.check(u3d.load(trained), data, objects=1, draws=19), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*report"):
            u3d.write_check(check, tmp_path / "report")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["check", "evaluate"])
def test_an_unwritable_output_is_refused_before_the_run_is_opened(command, run_command):
    Path("file").touch()
    assert "file/out: cannot be written" in run_command(f"{command} no-run --data no-data --out file/out", 1)


def test_a_kernel_runs_with_no_writable_cache_directory(monkeypatch):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(lambda x: x + 1)
    assert cached_kernel()(lambda x: x + 1)(2) == 3


def test_a_cached_kernel_follows_a_helper_and_a_constant_in_another_file(tmp_path, monkeypatch, capsys):
    (tmp_path / "kernel_module.py").write_text(KERNEL_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for factor, offset in ((2, 0), (2, 0), (3, 0), (3, 10)):
        helper = f"import numba\nOFFSET = {offset}\n@numba.njit\ndef scale(x):\n    return {factor} * x\n"
        (tmp_path / "helper.py").write_text(helper)
        importlib.import_module("kernel_module")
        del sys.modules["kernel_module"], sys.modules["helper"]  # The next import has only the cache on disk.
    assert capsys.readouterr().out.splitlines() == ["2 0", "2 1", "3 0", "13 0"]


def create_operator_case(name):
    """A scalar function through one operator, which is not linear in its input, and a point to evaluate it at."""
    cameras, meshes = make_irregular_cameras(2, size=(6, 7)), make_random_meshes(level=0)
    windows = 0.5 + torch.rand(1, 2), 0.2 * torch.randn(1, 2)
    operator, point = {
        "march": (lambda x: u3d.march(x, cameras).hit, torch.rand(3, 3, 3, 1)),
        "lift": (lambda x: u3d.lift(x, cameras.map(lambda tensor: tensor.to(x)), 3), torch.rand(2, 1, 3, 4)),
        "warp": (lambda x: u3d.warp_separable(x, *(each.to(x) for each in windows), 4), torch.rand(1, 3, 3, 1)),
        "rasterise": (lambda x: u3d.soft_masks(u3d.Meshes(x, meshes.faces), cameras), meshes.vertices),
        "log_normaliser": (lambda x: compute_log_normalisers(x, x.new_tensor([0.5, 2])), torch.rand(2, 5)),
    }[name]
    return lambda x: operator(x).square().sum(), point


@pytest.mark.parametrize("name", ["march", "lift", "warp", "rasterise", "log_normaliser"])
def test_higher_derivatives_equal_the_references_or_raise(name):
    function, point = create_operator_case(name)
    tangent, gradient = torch.randn_like(point), torch.autograd.functional.jacobian(function, point)

    def compute_dual_tangent():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(point, tangent))).tangent

    def compute_reference_product():
        return torch.autograd.functional.vhp(function, point.double(), tangent.double())[1].float()

    for compute, compute_expected in (
        (lambda: torch.func.jvp(function, (point,), (tangent,))[1], lambda: (gradient * tangent).sum()),
        (compute_dual_tangent, lambda: (gradient * tangent).sum()),
        (lambda: torch.autograd.functional.vhp(function, point, tangent)[1], compute_reference_product),
    ):
        try:
            actual = compute()
        except NotImplementedError:
            continue
        assert actual.any()
        torch.testing.assert_close(actual, compute_expected(), rtol=1e-2, atol=1e-3)
    if name != "lift":  # Torch's `grid_sample`, in its reference, has no forward-mode rule.
        assert torch.func.jvp(function, (point,), (tangent,))[1] != 0


def test_threads_get_the_serial_results(trained, data):
    run, dataset = u3d.load(trained), u3d.Dataset(data)
    views = [dataset.item(index).views[:1] for index in range(24)]

    def reconstruct(index):
        return u3d.reconstruct(run, views[index], 2, seed=index, refine=index % 2).canvases

    expected = list(map(reconstruct, range(24)))
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(reconstruct, range(24))), expected, atol=1e-3, rtol=0)
    assert all(parameter.requires_grad for parameter in run.networks.parameters())


def test_a_slurm_job_and_its_checkpoint_change_nothing(data, tmp_path, monkeypatch, no_gpu):
    monkeypatch.chdir(tmp_path)
    expected = flatten_weights(u3d.train(data, "plain", CONFIG).networks)
    Path("hpc_ckpt_1.ckpt").write_text("not a checkpoint")
    for name, value in {"NTASKS": "2", "JOB_NAME": "job", "JOB_ID": "7", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert torch.equal(flatten_weights(u3d.train(data, "slurm", CONFIG).networks), expected)


def test_an_incomplete_launch_environment_is_refused(data, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(u3d.InputError, match="but not LOCAL_WORLD_SIZE"):
        u3d.train(data, tmp_path / "run", CONFIG)


def test_reconstruct_works_with_the_file_system_calls_of_windows(trained, data, run_command, monkeypatch):
    def is_mount(self):
        raise NotImplementedError

    def replace(source, target):
        if Path(target).is_dir():
            raise PermissionError(target)
        os.rename(source, target)  # noqa: PTH104

    monkeypatch.setattr(Path, "is_mount", is_mount)
    monkeypatch.setattr(os, "replace", replace)
    Path("shapes").mkdir()
    run_command(f"reconstruct {trained} {data} --objects 1 --samples 2 --formats obj --out shapes")
    assert len(list(Path("shapes").glob("*/shape.obj"))) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="it mocks an unusable GPU")
def test_a_gpu_whose_driver_is_too_old_is_ignored(data, tmp_path, monkeypatch):
    train = u3d.train  # This imports Lightning, which needs torch's true build flags.
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # NVML counts it, and every CUDA call fails.
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0, raising=False)
    train(data, tmp_path / "run", CONFIG)
    assert u3d.sample(u3d.load(tmp_path / "run"), 2).samples.shape == (2, 16, 16, 16)
