"""Subprocess tests: distributed training, termination by signals, and write failures."""

import multiprocessing
import os
import resource
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import filelock
import numpy as np
import pytest
import torch
from helpers import SMALL, TINY, TINY_FLAGS, flatten_weights, hide_gpus

import u3d_pyro as u3d
from u3d_pyro.data.samplers.factory import create_sampler
from u3d_pyro.presets.registry import PRESETS
from u3d_pyro.training.module import TrainingModule
from u3d_pyro.utils.seeding import fork_seeded_rng

pytestmark = pytest.mark.usefixtures("two_threads")
U3D_COMMAND = [sys.executable, "-m", "u3d_pyro"]
STEP_COUNT = 30  # total steps of each run that is interrupted and resumed
DISTRIBUTED_CASES = {
    "elbo": ("images", TINY | {"guide_delay": 0}),
    "iwae": ("images", TINY | {"guide_delay": 0, "objective": "iwae"}),
    "minutes": ("images", TINY | {"steps": None, "minutes": 0.02}),
    "uneven": ("volumes", SMALL | {"steps": 8, "batch_size": 2}),  # The number of writes differs by rank.
    "black-box": ("mesh-opengl", SMALL | {"resolution": 16, "level": 1, "steps": 3, "batch_size": 2, "copies": 4}),
}


@pytest.fixture(scope="module", autouse=True)
def _hide_gpus():
    with hide_gpus():
        yield


def start_process(target, *arguments):
    """Start `target` in a fork of a server that has imported the package, since importing Lightning takes seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["u3d_pyro.training.train"])
    (process := context.Process(target=target, args=arguments)).start()
    return process


def wait_for_exit_status(process, timeout):
    process.join(timeout)
    return process.exitcode


def train_as_node(rank, port, data, directory):
    """Train every case in torchrun's environment for two nodes, and save the first gradients and the final weights."""
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "RANK": rank, "GROUP_RANK": rank}
    os.environ |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    torch.set_num_threads(1)
    clip, gradients = torch.nn.utils.clip_grad_norm_, []

    def record_and_clip(parameters, *arguments):
        gradients.append([None if p.grad is None else p.grad.clone() for p in parameters])
        return clip(parameters, *arguments)

    torch.nn.utils.clip_grad_norm_ = record_and_clip
    for name, (preset, settings) in DISTRIBUTED_CASES.items():
        gradients.clear()
        run = u3d.train(data, directory / rank / name, PRESETS[preset](**settings))
        weights = [parameter.data for parameter in run.networks.parameters()]
        torch.save((gradients[0], weights, run.progress.steps), directory / f"{name}-{rank}.pt")


@pytest.fixture(scope="module")
def two_nodes(data, opengl, tmp_path_factory):
    """Run two ranks, each with its own output directory."""
    directory = tmp_path_factory.mktemp("nodes")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    nodes = [start_process(train_as_node, rank, port, data, directory) for rank in "01"]
    try:
        assert [wait_for_exit_status(node, 300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    return directory


@pytest.mark.parametrize("name", DISTRIBUTED_CASES)
def test_ranks_end_with_equal_weights_and_only_rank_zero_saves(two_nodes, name):
    (_, weights, steps), (_, other_weights, other_steps) = (
        torch.load(two_nodes / f"{name}-{rank}.pt") for rank in "01"
    )
    saved = u3d.load(two_nodes / "0" / name)
    assert steps == other_steps == saved.progress.steps > 0
    assert all(map(torch.equal, weights, other_weights))
    assert all(map(torch.equal, weights, saved.networks.parameters()))
    assert not (two_nodes / "1").exists()


@pytest.mark.parametrize("name", ["elbo", "iwae", "black-box"])
def test_distributed_gradient_equals_the_sum_over_both_shards(two_nodes, data, name):
    saved = u3d.load(two_nodes / "0" / name)
    run = u3d.Run.initialise(saved.config, saved.domain, {})
    for rank in range(2):
        batch = create_sampler(u3d.Dataset(data), "train", run.config, run.domain).shard(rank, 2)[0]
        with fork_seeded_rng(run.config.seed, rank):
            TrainingModule(run).compute_loss(batch).backward()
        if run.pose_estimator and batch.context:
            run.pose_estimator.compute_loss(batch.context).backward()
    actual, expected = torch.load(two_nodes / f"{name}-1.pt")[0], [p.grad for p in run.networks.parameters()]
    assert [gradient is None for gradient in actual] == [gradient is None for gradient in expected]
    actual, expected = (
        torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])
        for gradients in (actual, expected)
    )
    assert (actual - expected).norm() < 2e-3 * expected.norm()


def test_shards_are_disjoint_and_their_losses_sum_to_the_joint_loss(trained, data):
    run, dataset = u3d.load(trained), u3d.Dataset(data)
    shards = [create_sampler(dataset, "train", run.config, run.domain).shard(rank, 2) for rank in range(2)]
    index_by_pose = {float(x): k for k in range(len(dataset)) for x in dataset.item(k).views.cameras.pose[:, 1, 0]}
    batches = [shard[step] for step in range(shards[0].steps_per_epoch) for shard in shards]
    visited_indices = [index_by_pose[float(x)] for batch in batches for x in batch.observed.cameras.pose[:, 0, 1, 0]]
    assert sorted(visited_indices) == dataset.split("train").tolist()
    pair = next(pair for pair in zip(batches[::2], batches[1::2], strict=True) if pair[0].context)
    joint = u3d.Batch(*(u3d.Views.join([getattr(batch, field) for batch in pair]) for field in ("context", "observed")))
    losses = [TrainingModule(run).compute_loss(batch, unguided=True).item() for batch in (*pair, joint)]
    assert losses[0] + losses[1] == pytest.approx(losses[2], rel=1e-4)


def run_in_new_session(arguments):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)  # The default, as in a new interpreter.
    sys.argv[1:] = map(str, arguments)
    runpy.run_module("u3d_pyro", run_name="__main__")


def start_training(data, run_directory, *flags):
    flags = [*TINY_FLAGS.split(), "--steps", STEP_COUNT, *flags]
    return start_process(run_in_new_session, ["train", "images", "--data", data, "--out", run_directory, *flags])


def wait_for_new_metrics(process, run_directory, previous_row_count=0):
    """Wait until metrics.jsonl has more than `previous_row_count` rows."""
    deadline, log_path = time.monotonic() + 200, run_directory / "metrics.jsonl"
    while not (log_path.exists() and log_path.read_text().count("\n") > previous_row_count):
        assert process.is_alive()
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module")
def uninterrupted_run(data, tmp_path_factory):
    return u3d.train(data, tmp_path_factory.mktemp("uninterrupted") / "run", u3d.Config(**TINY | {"steps": STEP_COUNT}))


def test_resume_after_sigint_sigterm_and_sigkill_is_bitwise_exact(data, uninterrupted_run, tmp_path):
    run_directory, saved_steps, row_count = tmp_path / "run", 0, 0
    for signal_number, exit_status in ((signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        flags = (
            ["--workers", "1"]
            + ["--resume"] * run_directory.exists()
            + ["--checkpoint-seconds", "1e-6"] * (signal_number == signal.SIGKILL)
        )
        process = start_training(data, run_directory, *flags)
        wait_for_new_metrics(process, run_directory, row_count)
        # Signal the process group, including the data loader's worker, as a terminal or a scheduler does.
        os.killpg(process.pid, signal_number)
        assert wait_for_exit_status(process, 100) == exit_status
        previous_steps, saved_steps = saved_steps, u3d.load(run_directory).progress.steps
        assert previous_steps < saved_steps < STEP_COUNT or signal_number == signal.SIGKILL
        row_count = (run_directory / "metrics.jsonl").read_text().count("\n")
    (run_directory / ".partial-stale").mkdir(exist_ok=True)
    assert wait_for_exit_status(start_training(data, run_directory, "--resume"), 200) == 0
    assert torch.equal(flatten_weights(u3d.load(run_directory).networks), flatten_weights(uninterrupted_run.networks))
    assert not list(run_directory.glob(".partial*"))


def test_checkpoint_write_error_names_the_file_and_the_run_stays_resumable(data, uninterrupted_run, tmp_path):
    config, run_directory = replace(uninterrupted_run.config, checkpoint_seconds=1e-6), tmp_path / "run"
    u3d.create_run(data, config).save(run_directory)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, ((run_directory / "checkpoint.safetensors").stat().st_size + 100, limits[1])
    )
    try:
        with pytest.raises(OSError, match=r"checkpoint\.safetensors"):
            u3d.train(data, run_directory, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.equal(
        flatten_weights(u3d.train(data, run_directory, resume=True).networks),
        flatten_weights(uninterrupted_run.networks),
    )


def test_dataset_write_error_leaves_no_partial_file(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    command = [*U3D_COMMAND, "data", "make", "primitives", "--objects", "400", "--out", tmp_path / "v.h5"]
    result = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert (result.returncode, "v.h5" in result.stderr, "Traceback" in result.stderr) == (1, True, False), result.stderr
    assert not list(tmp_path.iterdir())


def test_ranks_exit_with_their_parent_process_and_the_run_resumes(data, tmp_path):
    process = start_training(data, run_directory := tmp_path / "run", "--devices", "2")
    wait_for_new_metrics(process, run_directory)
    with pytest.raises(u3d.InputError, match="another process"):
        u3d.train(data, run_directory, resume=True)
    process.kill()
    with filelock.FileLock(run_directory / ".lock", timeout=100):
        assert 0 < u3d.load(run_directory).progress.steps < STEP_COUNT
    assert u3d.train(data, run_directory, resume=True).progress.steps == STEP_COUNT


def test_a_flipped_bit_in_a_checkpoint_is_detected(trained, tmp_path):
    path = shutil.copytree(trained, tmp_path / "run") / "checkpoint.safetensors"
    content = np.fromfile(path, np.uint8)
    content[-4000] ^= 1
    content.tofile(path)
    with pytest.raises(u3d.InputError, match="is damaged"):
        u3d.load(path.parent)
