"""`train`: create or resume a run, and train it in one process or in several."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import filelock
import torch
from lightning.fabric.loggers import Logger

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.presets.base import Preset
from u3d_pyro.presets.variants import VariantArgument, read_variants
from u3d_pyro.programs.parameters import (
    bypass_param_store,
    evaluation_mode,
    freeze_parameters,
    supersede_loaded_parameters,
)
from u3d_pyro.runs.checkpoint import read_checkpoint
from u3d_pyro.runs.creation import create_default_config, create_run, resume_run
from u3d_pyro.runs.description import DESCRIPTION_FILE
from u3d_pyro.runs.run import Run, load
from u3d_pyro.training.callbacks import Callback
from u3d_pyro.training.distributed import SINGLE_PROCESS, DistributedContext
from u3d_pyro.training.launch import launch_workers
from u3d_pyro.training.loggers import LoggerCallback
from u3d_pyro.training.loop import TrainingLoop
from u3d_pyro.training.module import TrainingModule
from u3d_pyro.utils import STAGING_PREFIX, InputError, PathLike, require


@bypass_param_store()
def train(
    data: PathLike | Dataset,
    out: PathLike,
    config: Preset | None = None,
    *,
    model: VariantArgument = None,
    guide: VariantArgument = None,
    frozen: PathLike | None = None,
    init_from: PathLike | None = None,
    resume: bool = False,
    loggers: Sequence[Logger] = (),
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Train a model and its guide. Ctrl-C and SIGTERM take effect after the current step and a checkpoint.

    Args:
        data: The dataset, or its file.
        out: The run's directory. An existing run is never overwritten.
        config: The preset and its settings; by default `images`, which never reads volumes or labels.
        model: A file that defines `Model(config, modalities)`, or such a class, in place of the preset's.
        guide: A file that defines `Guide(model, config, modalities)`, or such a class.
        frozen: The directory of an earlier run. Its model stays fixed, and only a new guide is trained.
        init_from: The directory of an earlier run to fine-tune. It gives the initial weights and the networks' sizes.
        resume: Continue from the checkpoint in `out`, to the end of the budget that the run began with.
        loggers: Lightning loggers that get the config and the metrics, as TensorBoard always does.
        callbacks: Hooks into the loop.

    Returns:
        The trained run, on the CPU.
    """
    dataset, directory, launched = Dataset(data), Path(out), DistributedContext.from_environment()
    distributed = launched or SINGLE_PROCESS
    is_writer, callbacks = distributed.rank == 0, [*map(LoggerCallback, loggers), *callbacks]
    if not (resume or config):
        config = create_default_config(init_from, read_variants(model, guide))
    if launched and config and config.devices == 1:
        config = replace(config, devices=launched.world_size)
    if resume:
        require((directory / DESCRIPTION_FILE).exists(), f"{out}: not a run, since it has no {DESCRIPTION_FILE}")
        run = resume_run(load(out, model=model, guide=guide), dataset, config, is_fine_tuned=bool(init_from))
        require(run.frozen or frozen is None, f"{out}: began with no frozen model, which resuming cannot change")
    else:
        is_taken = is_writer and (directory / DESCRIPTION_FILE).exists()
        require(not is_taken, f"{out}: already holds a run; --resume continues it")
        run = create_run(dataset, config, model=model, guide=guide, frozen=frozen, init_from=init_from)
        supersede_loaded_parameters(run.model, run.guide)
    _check_devices(run.config, launched, has_objects=any([callable(model), callable(guide), *callbacks]))
    run.path = directory
    if is_writer and not resume:
        replace(run).save(directory)  # A copy saves, so that a later `run.save(out)` cannot replace the checkpoint.
    if run.config.devices > 1 and not launched:
        with _lock_run(directory):  # Only to fail early: the first worker holds the lock while it trains.
            pass
        if run.budget_fraction < 1:
            launch_workers(run, dataset.path)
        run.progress, _ = read_checkpoint(directory, **run.networks)
        return run
    with (
        _lock_run(directory) if is_writer else nullcontext(),
        freeze_parameters(*[run.model] * run.frozen),
        evaluation_mode(run.model) if run.frozen else nullcontext(),  # Batch normalisation has running statistics.
    ):
        module = TrainingModule(run, distributed)
        if resume:  # It is read again under the lock, since another process may have trained since `load`.
            run.progress, optimiser_state = read_checkpoint(directory, **run.networks)
            module.optimiser.set_state(optimiser_state)
        if run.budget_fraction < 1:
            if is_writer:
                run.description.write(directory)  # The next checkpoint is in the current format.
                run.training_objects.write(directory)
                for staging_directory in directory.glob(f"{STAGING_PREFIX}*"):  # left by a killed process
                    shutil.rmtree(staging_directory)
            TrainingLoop(module, directory if is_writer else None, callbacks).fit(dataset)
    return run


def _check_devices(config: Preset, launched: DistributedContext | None, has_objects: bool) -> None:
    count = config.devices
    local_count = launched.local_world_size if launched else count
    gpu_count = torch.cuda.device_count() * (config.device != "cpu" and torch.cuda.is_available())
    require(
        not launched or launched.world_size == count,
        f"devices is {count}, and a launcher started another number of processes",
    )
    require(
        not gpu_count or local_count <= gpu_count,
        f"{local_count} processes are to run on this machine, and it has {gpu_count} CUDA devices",
    )
    require(
        count == 1 or launched or not has_objects,
        f"devices is {count}, and other processes cannot import a class, a logger or a callback: "
        "give files, or run the script with torchrun",
    )


@contextmanager
def _lock_run(directory: Path) -> Iterator[None]:
    try:
        with filelock.FileLock(directory / ".lock", blocking=False):
            yield
    except filelock.Timeout:
        raise InputError(f"{directory}: another process is training this run") from None
