"""Hooks into the training loop."""

from collections.abc import Mapping

from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch


class Callback:
    """Override any of the hooks, and give an instance to `train`. They run in the first process only.

    Attributes:
        should_stop: Set it to end training after the current step, with a checkpoint that can be resumed.
    """

    should_stop = False

    def on_train_start(self, run: Run) -> None:
        """Called before the first step, also of a resumed run. `run` is on its training device."""

    def on_step_end(self, run: Run, batch: Batch) -> None:
        """Called after each update of the weights by `batch`. `run.progress.steps` counts that update."""

    def on_metrics(self, run: Run, split: str, metrics: Mapping[str, float]) -> None:
        """Called with each row of `metrics.jsonl`. `split` is train or val, and `metrics` are in nats per object."""

    def on_train_end(self, run: Run) -> None:
        """Called after the last checkpoint, unless an exception ends training."""
