"""The training loop."""

import itertools
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import rich.progress
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.samplers.base import BatchSampler
from u3d_pyro.data.samplers.factory import create_sampler
from u3d_pyro.data.samplers.views import ViewSampler
from u3d_pyro.inference.bounds import bounds
from u3d_pyro.presets.hyperparameters import to_base_preset
from u3d_pyro.runs.checkpoint import write_checkpoint
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch
from u3d_pyro.training.callbacks import Callback
from u3d_pyro.training.distributed import DistributedContext
from u3d_pyro.training.interrupts import DeferredSignals, ignore_signals
from u3d_pyro.training.loggers import TensorBoardCallback
from u3d_pyro.training.metrics import MetricsLogger
from u3d_pyro.training.module import TrainingModule
from u3d_pyro.utils import InputError, console, fork_seeded_rng, require, select_device_type

# Importing Lightning sets this, which makes `torch.cuda.is_available` accept a GPU whose driver is too old.
os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)

LOG_INTERVAL = 50  # steps
MAX_CONSECUTIVE_SKIPS = 20
MAX_VALIDATION_COUNT = 10  # over the whole budget
MIN_VALIDATION_INTERVAL = 5  # steps, since a validation takes as long as several
MAX_VALIDATION_OBJECTS = 96
MAX_PRELOADED_FRACTION = 0.25  # of a GPU's free memory. Loading takes twice as much for a moment.
PREFETCH_WORKER_COUNT = 4
MALLOC_PRIMER_BYTES = 31 * 2**20  # glibc's threshold adapts up to 32 MiB


class TrainingLoop:
    """Trains until the budget is spent or a signal arrives. Only the process with a `run_directory` writes."""

    def __init__(self, module: TrainingModule, run_directory: Path | None, callbacks: Sequence[Callback] = ()) -> None:
        self.module, self.run, self.run_directory = module, module.run, run_directory
        self.logger = MetricsLogger(self.run.progress, run_directory)
        self.callbacks = list(callbacks) if run_directory else []

    def fit(self, dataset: Dataset) -> None:
        run, distributed = self.run, self.module.distributed
        # glibc keeps freed blocks up to the largest size that it has freed, so steps need not fault theirs in again.
        torch.empty(MALLOC_PRIMER_BYTES, dtype=torch.uint8)
        sampler = create_sampler(dataset, "train", to_base_preset(run.config), run.domain)
        sampler.shard(distributed.rank, distributed.world_size)
        held_out = ((dataset.splits == "val") & ~dataset.leaked).nonzero()[0]
        validation_batches = sampler.create_validation_batches(held_out[:: len(held_out) // MAX_VALIDATION_OBJECTS + 1])
        self.logger.discard_rows_after_checkpoint()
        if self.run_directory:
            self.callbacks.append(TensorBoardCallback(run, self.run_directory, dataset))
        with DeferredSignals() as signals, _use_accelerator(self.module):
            try:
                self._call_hook("on_train_start")
                self._train(create_loader(sampler, run), validation_batches, signals)
                self._call_hook("on_train_end")
            except InputError:
                self._write_checkpoint()  # It is raised between updates, so the weights are consistent.
                raise

    def _train(self, batches: Iterable[Batch], validation_batches: Sequence[Batch], signals: DeferredSignals) -> None:
        run, distributed = self.run, self.module.distributed
        validation_count = min(MAX_VALIDATION_COUNT, (run.config.steps or sys.maxsize) // MIN_VALIDATION_INTERVAL)
        is_visible = console.is_terminal and self.run_directory
        with rich.progress.Progress(console=console, disable=not is_visible, refresh_per_second=2) as progress_bar:
            task = progress_bar.add_task("Training", total=1.0)
            step_time = checkpoint_time = time.monotonic()
            for batch in batches:
                validations_done = int(run.budget_fraction * validation_count)
                self.logger.pending_outputs.append(self.module.train_step(batch))
                self._call_hook("on_step_end", batch)
                previous_time, step_time = step_time, time.monotonic()
                # All processes must have the same learning rate and the same last step.
                stops = any(callback.should_stop for callback in self.callbacks)
                seconds, signal, stop = distributed.all_reduce_max(step_time - previous_time, signals.received, stops)
                run.progress.seconds += seconds
                signals.received = int(signal) or signals.received
                is_done = run.budget_fraction >= 1
                if run.progress.steps % LOG_INTERVAL == 0 or is_done:
                    self._log_training()
                if is_done or signal or stop or step_time - checkpoint_time >= run.config.checkpoint_seconds:
                    self._write_checkpoint()
                    checkpoint_time = time.monotonic()
                if is_done or int(run.budget_fraction * validation_count) > validations_done:
                    self._validate(validation_batches)
                progress_bar.update(task, completed=run.budget_fraction, description=f"Step {run.progress.steps}")
                if is_done or signal or stop:
                    distributed.all_reduce_max(0)  # No process exits before the checkpoint is written.
                    if signal and self.run_directory and not is_done:
                        console.print(
                            f"{run.name}: stopped and saved at step {run.progress.steps}; --resume continues."
                        )
                    return

    def _call_hook(self, name: str, *arguments: object) -> None:
        try:
            for callback in self.callbacks:
                getattr(callback, name)(self.run, *arguments)
        except Exception:
            self._write_checkpoint()  # A fault in a callback loses no training.
            raise

    def _log_training(self) -> None:
        self._call_hook("on_metrics", "train", self.logger.log_training())
        require(
            self.logger.consecutive_skips < MAX_CONSECUTIVE_SKIPS,
            f"{self.run.name}: {self.logger.consecutive_skips} consecutive gradients were not finite, so training "
            "stopped at the last valid weights; try a lower learning rate",
        )

    def _write_checkpoint(self) -> None:
        self.logger.synchronise()
        if self.run_directory:
            write_checkpoint(
                self.run_directory, self.run.networks, self.run.progress, self.module.optimiser.get_state()
            )

    def _validate(self, batches: Sequence[Batch]) -> None:
        run, terms = self.run, []
        if not (batches and self.run_directory):
            return
        for index, batch in enumerate(batches):
            with fork_seeded_rng(run.config.seed, index):
                terms.append(bounds(run, batch.to(run.device), particles=1))
        means = self.logger.log("val", terms)
        self._call_hook("on_metrics", "val", means)
        kl_terms = " ".join(f"{value:.1f}" for name, value in means.items() if name.startswith("kl_"))
        console.print(
            f"{min(run.budget_fraction, 1):4.0%}  step {run.progress.steps}  {run.progress.seconds:.0f} s  "
            f"val -ELBO {means['neg_elbo']:.0f}  KL by step {kl_terms}"
        )


def create_loader(sampler: BatchSampler, run: Run) -> Iterable[Batch]:
    """The batches from the run's next step on. For a GPU, images stay on it if they fit, and others are prefetched."""
    steps, worker_count, is_cuda = itertools.count(run.progress.steps), run.config.workers, run.device.type == "cuda"
    if is_cuda and not worker_count and isinstance(sampler, ViewSampler):
        max_bytes = int(MAX_PRELOADED_FRACTION * torch.cuda.mem_get_info(run.device)[0])
        if preloaded := sampler.dataset.preload_views(run.device, max_bytes):
            sampler.dataset = preloaded
            return map(sampler.__getitem__, steps)
        worker_count = PREFETCH_WORKER_COUNT
    return torch.utils.data.DataLoader(
        sampler,
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        pin_memory=is_cuda,
        worker_init_fn=ignore_signals,
        multiprocessing_context="spawn" if worker_count and not sampler.is_fork_safe else None,
        generator=torch.Generator(),
    )


@contextmanager
def _use_accelerator(module: TrainingModule) -> Iterator[None]:
    """Join the process group, and keep the networks and the optimiser's state on this process's device."""
    networks = module.run.networks
    networks.to(_launch_fabric(module.distributed, select_device_type(module.run.config.device)).device)
    module.optimiser.move_state_to_parameters()
    module.distributed.broadcast_state(networks)
    try:
        yield
    finally:
        module.graphs = None
        networks.cpu()


def _launch_fabric(distributed: DistributedContext, accelerator: str) -> Fabric:
    is_distributed = distributed.world_size > 1
    levels = {logger: logger.level for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))}
    for logger in levels:
        logger.setLevel(logging.WARNING)  # This hides Lightning's banner.
    try:
        fabric = Fabric(
            accelerator=accelerator,
            strategy="ddp" if is_distributed else "auto",
            devices=distributed.local_world_size,
            num_nodes=distributed.world_size // distributed.local_world_size,
            # Without an explicit environment, a SLURM job's variables would be taken for a launch.
            plugins=[TorchElasticEnvironment() if is_distributed else LightningEnvironment()],
        )
        fabric.launch()
        return fabric
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
