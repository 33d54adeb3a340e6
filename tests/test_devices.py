"""Host-device synchronisation, tested on the meta device, which rejects value reads and inputs left on the CPU."""

import sys
from dataclasses import replace

import pytest
import torch
from helpers import SMALL, TINY, assert_same_views, flatten_weights
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import u3d_pyro as u3d
from u3d_pyro.data.domain import Domain
from u3d_pyro.data.samplers.factory import create_sampler
from u3d_pyro.presets.codec.neighbourhood import get_neighbour_layout
from u3d_pyro.presets.registry import PRESETS
from u3d_pyro.training.module import TrainingModule
from u3d_pyro.utils.devices import select_indices
from u3d_pyro.utils.seeding import fork_seeded_rng

DEVICE_CASES = [("images", "analytic"), ("images", "iwae")]
DEVICE_CASES += [(name, "elbo") for name in PRESETS]


def create_run_and_batches(data, preset, objective):
    """Return an untrained run, and one batch for each type of context."""
    config, dataset = PRESETS[preset](**SMALL, objective=objective, batch_size=2, steps=10), u3d.Dataset(data)
    config = replace(config, resolution=16) if isinstance(config, u3d.Config) else config
    run = u3d.Run.initialise(config, Domain.from_dataset(dataset, config), {})
    for parameter in run.networks.parameters():  # Zero-initialised layers would block gradients to earlier layers.
        parameter.data += 0.02 * torch.randn_like(parameter)
    batches = map(create_sampler(dataset, "train", config, run.domain).__getitem__, range(12))
    return run, list({(type(batch.context), batch.observed.known is None): batch for batch in batches}.values())


def compute_loss_and_gradient(run, batch):
    run.networks.zero_grad()
    with fork_seeded_rng(0):
        (loss := TrainingModule(run).compute_loss(batch.to(run.device))).backward()
    return loss.item(), torch.cat([p.grad.flatten().cpu() for p in run.networks.parameters() if p.grad is not None])


class SyncRecorder(TorchFunctionMode):
    """Records device-to-host reads, for which it returns placeholder values, and blocking host-to-device copies."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options, first_argument = function.__name__, options or {}, arguments[0] if arguments else None
        on_device = torch.is_tensor(first_argument) and first_argument.is_meta
        if on_device and name in ("item", "__bool__", "__float__", "__int__"):
            self.operations.append(name)
            return function(torch.ones((), dtype=first_argument.dtype))
        if on_device and name == "repeat_interleave" and len(arguments) == 1:  # The output size is data-dependent.
            self.operations.append(name)
            return first_argument.new_zeros(7)
        if on_device and name == "cpu":
            self.operations.append(name)
            return torch.rand(first_argument.shape, dtype=first_argument.dtype)
        result = function(*arguments, **options)
        is_host_copy = name in ("new_tensor", "tensor") or (name in ("to", "as_tensor") and not on_device)
        if name == "__getitem__":
            indices = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:]
            is_host_copy = any(isinstance(k, list) or (torch.is_tensor(k) and not k.is_meta) for k in indices)
        if name in ("linalg_eigh", "linalg_solve", "linalg_inv", "linalg_svd"):  # These read a status code.
            self.operations.append(name)
        if is_host_copy and result.is_meta and not options.get("non_blocking"):
            self.operations.append(name)
        return result


@pytest.fixture
def _fused_adam_on_meta(monkeypatch):
    for name in ("torch.optim.adam", "torch.optim.adamw"):  # Which of them checks depends on torch's version.
        monkeypatch.setattr(sys.modules[name], "_device_dtype_check_for_fused", lambda _: None, raising=False)
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *_, **__: None)  # Meta lacks its form with a tensor's rate.


@pytest.mark.parametrize(("preset", "objective"), DEVICE_CASES)
@pytest.mark.usefixtures("_fused_adam_on_meta")
def test_training_step_synchronises_only_once_for_mesh_rendering(data, preset, objective, request):
    if preset == "mesh-opengl":
        request.getfixturevalue("opengl")
    run, batches = create_run_and_batches(data, preset, objective)
    run.networks.to("meta")
    module = TrainingModule(run)
    if preset == "volumes-codec":  # Fill the lookup table's cache, which needs a one-time copy.
        get_neighbour_layout(run.resolution, run.device)
    for batch in batches:
        with SyncRecorder() as recorder:
            module.train_step(batch)
        assert recorder.operations == {"mesh": ["repeat_interleave"], "mesh-opengl": ["cpu"]}.get(preset, [])


@pytest.mark.parametrize("preset", ["mesh", "mesh-opengl", "volumes-codec"])
def test_gpu_code_path_matches_cpu_loss_and_gradient(data, preset, monkeypatch, request):
    if preset == "mesh-opengl":
        request.getfixturevalue("opengl")
    run, batches = create_run_and_batches(data, preset, "elbo")
    expected = compute_loss_and_gradient(run, batches[0])
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert len(select_indices(torch.eye(2).bool())[0]) == 4
    torch.testing.assert_close(compute_loss_and_gradient(run, batches[0]), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("displacement", [False, True])
def test_the_faces_of_mesh_shapes_stay_on_the_cpu(displacement):
    model, _ = u3d.build(u3d.MeshConfig(**SMALL, level=1, displacement=displacement), u3d.Modalities())
    assert model.to("meta").representation.to_shapes(torch.zeros(1, 42, 3)).faces.is_cpu


def describe_argument(value):
    """A tensor's `repr` is slow, and on the meta device has no more than these."""
    return (value.shape, value.dtype) if torch.is_tensor(value) and value.is_meta else repr(value)


class KernelRecorder(TorchDispatchMode):
    """Records what a CUDA graph would fix: each device operation, with its shapes and the values from the host."""

    def __init__(self):
        super().__init__()
        self.operations, self.host_copies = [], []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result, inputs = operator(*arguments, **(options or {})), tree_leaves([arguments, options])
        if any(torch.is_tensor(leaf) and leaf.is_meta for leaf in tree_leaves([inputs, result])):
            host_tensors = [leaf for leaf in inputs if torch.is_tensor(leaf) and leaf.is_cpu]
            self.host_copies += [operator] * (bool(host_tensors) and "copy" in operator.name())
            self.operations.append([operator, *map(describe_argument, inputs)])
        return result


@pytest.mark.usefixtures("_fused_adam_on_meta")
def test_steps_on_batches_of_one_shape_are_the_same_kernels_so_a_graph_can_replay_them(data):
    settings = {"context_views": (0, 0, 1), "observed_views": (3, 3), "occlusion": 0, "guide_delay": 0}
    config, dataset = u3d.Config(**SMALL | settings, resolution=16, steps=10, surface="smooth"), u3d.Dataset(data)
    run = u3d.Run.initialise(config, replace(Domain.from_dataset(dataset, config), camera_errors=(0.1, 0.1)), {})
    run.networks.to("meta")
    module, sampler, recorders = TrainingModule(run), create_sampler(dataset, "train", config, run.domain), []
    for step in range(3):
        batch = sampler[step].to("meta")
        module.optimiser.schedule(0.3 * step)
        with KernelRecorder() as recorder:
            module._update(False, config.writes, False, batch)
        recorders.append(recorder)
    assert recorders[1].operations == recorders[2].operations
    assert recorders[0].host_copies
    assert recorders[2].host_copies == []


def test_preloaded_views_give_the_same_batches_unless_they_do_not_fit(data):
    config, dataset = u3d.Config(augment="on", occlusion=1), u3d.Dataset(data)
    assert dataset.preload_views(torch.device("cpu"), 1000) is None
    domain, preloaded = Domain.from_dataset(dataset, config), dataset.preload_views(torch.device("cpu"), 10**8)
    expected, actual = (create_sampler(each, "train", config, domain)[1] for each in (dataset, preloaded))
    assert_same_views(actual.observed, expected.observed)
    on_device = create_sampler(dataset.preload_views(torch.device("meta"), 10**8), "train", config, domain)[1]
    assert on_device.context.known.is_meta and on_device.observed.cameras.pose.is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_cuda_graphs_train_as_eager_steps_do(data, tmp_path):
    config = u3d.Config(**TINY | {"steps": 12, "latents": 0}, context_views=(0, 1), observed_views=(3, 3), occlusion=0)
    initial = flatten_weights(u3d.create_run(data, config).model)
    eager, replayed = (
        flatten_weights(u3d.train(data, tmp_path / str(flag), replace(config, cuda_graphs=flag)).model) - initial
        for flag in (False, True)
    )
    assert (replayed - eager).norm() < 0.05 * eager.norm()
