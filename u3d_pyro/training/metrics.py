"""A run's `metrics.jsonl`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from u3d_pyro.runs.checkpoint import Progress
from u3d_pyro.training.module import StepOutput
from u3d_pyro.utils import copy_to_host, stage_output, translate_write_errors

METRICS_FILE = "metrics.jsonl"


class MetricsLogger:
    """Averages the terms of the loss, and counts skipped steps. With no `run_directory`, it writes nothing."""

    def __init__(self, progress: Progress, run_directory: Path | None) -> None:
        self.progress, self.file = progress, run_directory / METRICS_FILE if run_directory else None
        self.pending_outputs: list[StepOutput] = []  # still on the device
        self.training_terms: list[Mapping[str, Tensor]] = []
        self.consecutive_skips = 0

    def discard_rows_after_checkpoint(self) -> None:
        """Remove the rows of steps that will be repeated, and a last row that a crash truncated."""
        if self.file and self.file.exists():
            rows = [
                row for row in self.file.read_text().split("\n")[:-1] if json.loads(row)["step"] <= self.progress.steps
            ]
            with stage_output(self.file, replace=True) as staged_file:
                staged_file.write_text("".join(f"{row}\n" for row in rows))

    def synchronise(self) -> None:
        """Count the pending steps that were skipped, and keep the terms of the others. It waits for the device."""
        outputs, self.pending_outputs = self.pending_outputs, []
        for is_finite, output in zip(copy_to_host(*(output.is_finite for output in outputs)), outputs, strict=True):
            self.consecutive_skips = 0 if is_finite else self.consecutive_skips + 1
            self.progress.skipped += not is_finite
            if is_finite:
                self.training_terms.append(output.terms)

    def log_training(self) -> dict[str, float]:
        """Write and return the means over the steps since the last training row."""
        self.synchronise()
        terms, self.training_terms = self.training_terms, []
        return self.log("train", terms)

    def log(self, split: str, terms_by_batch: Iterable[Mapping[str, Tensor]]) -> dict[str, float]:
        """Write a row with the mean of each term, and return those means."""
        self.synchronise()
        columns = defaultdict(list)
        for terms in terms_by_batch:
            for name, term in terms.items():
                columns[name].append(term.flatten())
        values = copy_to_host(*(torch.cat(column).mean() for column in columns.values()))
        means = {name: value.item() for name, value in zip(columns, values, strict=True)}
        if self.file:
            progress = self.progress
            row = {"split": split, "step": progress.steps, "seconds": progress.seconds, "skipped": progress.skipped}
            with translate_write_errors(self.file), self.file.open("a") as file:
                file.write(json.dumps(row | means) + "\n")
        return means
