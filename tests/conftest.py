import gc
import os
from dataclasses import replace
from pathlib import Path

import filelock
import pyro
import pytest
import torch
from helpers import TINY, hide_gpus, make_asymmetric_solid, make_irregular_cameras, make_random_meshes, write_object
from triton_dispatch import INTERPRETER_BLOCK_SIZES, TritonDispatch

import u3d_pyro as u3d
from u3d_pyro.cli.main import main
from u3d_pyro.utils import tune_process

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.

SLOW_FILES = ["meshes", "representations", "volumes", "processes", "check", "learning", "docs", "variants", "devices"]


def pytest_collection_modifyitems(items):
    """Schedule the slow files first, so that parallel workers finish at about the same time."""
    ranks = {f"test_{name}": rank for rank, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_collection_finish():
    """Use the command's allocator settings, and keep the imported modules out of every later garbage collection."""
    tune_process()
    gc.freeze()


@pytest.fixture(autouse=True)
def _reset_global_state():
    pyro.clear_param_store()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _check_thread_count():
    """Fail a test that changes the thread count, which sets the summation order and so the rounding of results."""
    thread_count = torch.get_num_threads()
    yield
    assert torch.get_num_threads() == thread_count


@pytest.fixture(scope="module")
def two_threads():
    """Use two threads here and in subprocesses, to expose data races and dependence on summation order."""
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "2")
        yield
    torch.set_num_threads(original_thread_count)


@pytest.fixture(params=["numba", "triton"])
def each_kernel(request, monkeypatch):
    """Run a test on CPU tensors with the Numba kernels, and again with the Triton kernels."""
    if request.param == "numba":
        yield
        return
    builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
    if not torch.cuda.is_available():
        # The checks take a third of the time, and their assertions are off outside debug mode.
        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        for name, size in INTERPRETER_BLOCK_SIZES.items():
            monkeypatch.setattr(f"u3d_pyro.ops.{name}", size)
    with TritonDispatch() as dispatch:
        yield
    assert dispatch.call_count


@pytest.fixture
def no_gpu():
    with hide_gpus():
        yield


@pytest.fixture(scope="session")
def real_data():
    if "U3D_DATA" not in os.environ:
        pytest.skip("U3D_DATA does not name a directory of real data")
    return Path(os.environ["U3D_DATA"])


@pytest.fixture(scope="session")
def opengl():
    try:
        u3d.render_opengl(make_random_meshes(), make_irregular_cameras(1))
    except u3d.InputError as error:
        if "U3D_OPENGL" in os.environ:
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def pytorch3d():
    pytest.importorskip("pytorch3d.renderer")
    return pytest.importorskip("pytorch3d")


@pytest.fixture(scope="session")
def solids(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "solids.h5"
    u3d.make_primitives(path, objects=40, resolution=16, sides=(7, 12), shift=2)
    return path


@pytest.fixture(scope="session")
def data(solids):
    return u3d.render_dataset(solids, solids.with_name("views.h5"), views=6, size=24).path


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory, worker_id):
    """The directory of a run trained for 250 steps on shaded images, without depth. Parallel workers share it."""
    directory = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    config = u3d.Config(**TINY | {"steps": 250, "depth": False, "width": 16, "learning_rate": 1e-2, "pixel_stride": 1})
    with filelock.FileLock(directory / "run.lock"):
        return directory / "run" if (directory / "run").exists() else u3d.train(data, directory / "run", config).path


@pytest.fixture
def scene(tmp_path):
    """One object's directory, and the views stored in it."""
    views = u3d.cast(
        make_asymmetric_solid(),
        u3d.Camera.orbit(torch.tensor([20.0, 130, 250]), torch.tensor([10.0, 35, -5]), (24, 24)),
    )
    return write_object(tmp_path / "chair", views), views


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Run a command in an empty directory; return its stdout, or its stderr if `status` is non-zero."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        capsys.readouterr()
        assert main(command.split()) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run
