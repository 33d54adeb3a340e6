"""One training step.

A step waits for a GPU only to render meshes, and then once. `torch.compile` is not used, since on a CPU it saved at
most 4% of a step.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import pyro
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from u3d_pyro.inference.objectives import LatentsAtPriorMean, RecordingELBO, WeightedKL, build_objective
from u3d_pyro.nn.precision import use_bfloat16
from u3d_pyro.programs.parameters import bypass_param_store, freeze_parameters
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch, Views, Voxels
from u3d_pyro.training.cuda_graphs import GraphCache
from u3d_pyro.training.distributed import SINGLE_PROCESS, DistributedContext
from u3d_pyro.training.optimiser import Muon
from u3d_pyro.utils import copy_to_device, create_generator, fork_seeded_rng, has_kernel


class StepOutput(NamedTuple):
    """It stays on the device, so that a step does not wait for a GPU."""

    is_finite: Bool[Tensor, ""]  # False if the step was skipped
    terms: dict[str, Float[Tensor, ""]]  # of the negative ELBO, per object; none if the guide did not run


class TrainingModule:
    """A run, with its objective and its optimiser."""

    def __init__(self, run: Run, distributed: DistributedContext = SINGLE_PROCESS) -> None:
        self.run, self.distributed, self.objective = run, distributed, build_objective(run.config)
        self.parameters = list(run.networks.parameters())
        self.optimiser = Muon(run.networks.named_parameters(), run.config)
        self.graphs: GraphCache | None = None

    def compute_loss(self, batch: Batch, unguided: bool = False) -> Float[Tensor, ""]:
        """The objective's loss, summed over the batch as in `SVI`.

        The guide passes the writer information that the context also has, so `unguided` steps learn to read it sooner.
        """
        model, guide = self.run.model, self.run.guide
        with pyro.validation_enabled(False), bypass_param_store(), WeightedKL(self._get_kl_weight(batch)):
            if unguided:
                return RecordingELBO().differentiable_loss(LatentsAtPriorMean()(model), lambda batch: None, batch)
            return self.objective.differentiable_loss(model, guide, batch)

    def train_step(self, batch: Batch) -> StepOutput:
        """Update the weights, unless the gradient is not finite."""
        run, config, step = self.run, self.run.config, self.run.progress.steps
        batch = batch.map(lambda tensor: copy_to_device(tensor, run.device))
        uniform = create_generator(config.seed, 2, step).random()  # the same in every process
        unguided = uniform < config.unguided and batch.context is not None and not run.frozen
        self.optimiser.schedule(run.budget_fraction)
        with fork_seeded_rng(config.seed, step * self.distributed.world_size + self.distributed.rank):
            settings = unguided, self._sample_write_count(), run.budget_fraction < self.optimiser.guide_delay
            if self._uses_graphs():
                self.graphs = self.graphs or GraphCache(run.device)
                output = self.graphs.call(partial(self._update, *settings), batch, settings)
            else:
                output = self._update(*settings, batch)
        run.progress.steps += 1
        return output

    def _update(self, unguided: bool, write_count: int, is_guide_delayed: bool, batch: Batch) -> StepOutput:
        run = self.run
        for parameter in self.parameters:
            parameter.grad = None
        with (
            use_bfloat16(run.device.type if run.config.precision == "bfloat16" else None),
            run.model.core.limit_steps(write_count),
            self._delay_guide() if is_guide_delayed else nullcontext(),
        ):
            loss = self.compute_loss(batch, unguided)
            if run.pose_estimator and isinstance(batch.context, Views) and not run.frozen:
                loss = loss + run.pose_estimator.compute_loss(batch.context)
            if loss.requires_grad:  # With a frozen model, the guide has no parameters to train for some contexts.
                loss.backward()
        self.distributed.all_reduce_gradients(self.parameters)
        terms = {} if unguided else self.objective.terms
        return StepOutput(self.optimiser.clip_and_step(), {name: term.mean() for name, term in terms.items()})

    @contextmanager
    def _delay_guide(self) -> Iterator[None]:
        self.run.guide.is_delayed = True
        try:
            with freeze_parameters(*self.optimiser.delayed_parameters):
                yield
        finally:
            self.run.guide.is_delayed = False

    def _uses_graphs(self) -> bool:
        run, config = self.run, self.run.config
        # A graph would fix the KL weight, and cannot hold the host's part of a gradient reduction.
        is_static = run.budget_fraction >= config.kl_warm_up and self.distributed.world_size == 1
        weight = self.parameters[0]
        return (
            config.cuda_graphs and config.supports_cuda_graphs and is_static and weight.is_cuda and has_kernel(weight)
        )

    def _get_kl_weight(self, batch: Batch) -> float:
        config, spent = self.run.config, self.run.budget_fraction
        if config.objective == "iwae":
            return 1
        warm_up = config.initial_kl_factor ** (1 - spent / config.kl_warm_up) if spent < config.kl_warm_up else 1
        factor = config.get_kl_factor(self.run.domain.modalities, is_completion=isinstance(batch.context, Voxels))
        return config.kl_weight * (warm_up * factor)

    def _sample_write_count(self) -> int:
        """T, or for an early stop a count t with probability proportional to 1 / t."""
        write_count, probability = len(self.run.model.core.steps), self.run.config.early_stops
        if not probability or write_count < 2 or self.run.frozen or torch.rand(()) >= probability:
            return write_count
        return 1 + int((1 / torch.arange(1, write_count)).multinomial(1))
