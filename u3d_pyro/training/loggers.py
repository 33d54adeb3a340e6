"""Callbacks that write to TensorBoard and to other Lightning loggers."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
from lightning.fabric.loggers import Logger, TensorBoardLogger

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.runs.run import Run
from u3d_pyro.training.callbacks import Callback
from u3d_pyro.utils import InputError, subsample_evenly, translate_write_errors
from u3d_pyro.visualization.figures import render_comparison_figure

TENSORBOARD_DIRECTORY = "tensorboard"
IMAGE_OBJECT_COUNT = 4
MIN_IMAGE_INTERVAL = 10.0  # seconds of training, so that images take a small fraction of a short run


class LoggerCallback(Callback):
    """Sends the config and each row of metrics to a Lightning logger."""

    def __init__(self, logger: Logger) -> None:
        self.logger = logger

    def on_train_start(self, run: Run) -> None:
        self.logger.log_hyperparams({"preset": run.config.name} | asdict(run.config))

    def on_metrics(self, run: Run, split: str, metrics: Mapping[str, float]) -> None:
        self.logger.log_metrics({f"{split}/{name}": value for name, value in metrics.items()}, run.progress.steps)

    def on_train_end(self, run: Run) -> None:
        self.logger.finalize("success")


class TensorBoardCallback(LoggerCallback):
    """Writes curves, and images of validation objects, to the directory `tensorboard` of a run."""

    logger: TensorBoardLogger

    def __init__(self, run: Run, directory: Path, dataset: Dataset) -> None:
        purge_step = run.progress.steps + 1  # It hides the steps that were logged after the checkpoint.
        options = {"default_hp_metric": False, "purge_step": purge_step, "flush_secs": 10}
        super().__init__(TensorBoardLogger(directory, TENSORBOARD_DIRECTORY, "", **options))  # type: ignore[arg-type]
        self.dataset, self.image_seconds = dataset, run.progress.seconds
        self.indices = subsample_evenly(np.flatnonzero(dataset.splits == "val"), IMAGE_OBJECT_COUNT)

    def on_train_start(self, run: Run) -> None:
        with translate_write_errors(self.logger.log_dir):
            super().on_train_start(run)

    def on_metrics(self, run: Run, split: str, metrics: Mapping[str, float]) -> None:
        with translate_write_errors(self.logger.log_dir):
            super().on_metrics(run, split, metrics)
            if split == "val" and run.progress.seconds >= self.image_seconds + MIN_IMAGE_INTERVAL:
                self.image_seconds = run.progress.seconds
                with suppress(InputError):  # A run may refuse a validation object's cameras, which must not stop it.
                    self._log_image(run)

    def _log_image(self, run: Run) -> None:
        view_count = run.config.scoring_views if any(run.domain.size) else 0
        image = render_comparison_figure(run, map(self.dataset.item, self.indices), view_count)
        self.logger.experiment.add_image("val/objects", np.array(image), run.progress.steps, dataformats="HWC")
