"""The sections of a config. Each declares and validates the fields that one component reads.

A preset inherits its sections, so its fields stay flat: each is a keyword and a flag.
No config module imports torch, so that `--help` is fast.
"""

import math
from dataclasses import dataclass, fields
from typing import Literal, get_args, get_origin

from u3d_pyro.utils import require

DEFAULT_MINUTES = 20.0
DEFAULT_GUIDE_DELAY = 0.8


def require_positive(**values: float | None) -> None:
    for name, value in values.items():
        require(value is None or 0 < value < math.inf, f"{name} must be positive, not {value}")


def require_non_negative(**values: float) -> None:
    for name, value in values.items():
        require(0 <= value < math.inf, f"{name} must be zero or more, not {value}")


def require_fraction(**values: float) -> None:
    for name, value in values.items():
        require(0 <= value <= 1, f"{name} must be a fraction from 0 to 1, not {value}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of every section."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if get_origin(field.type) is Literal:
                value, choices = getattr(self, field.name), get_args(field.type)
                require(value in choices, f"{field.name} must be one of {choices}, not {value!r}")


class TrainingSettings(Settings):
    """The base of the sections that a trained model does not depend on, and that `--frozen` may therefore change."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """The sizes of the model, and the inputs that it reads."""

    writes: int = 4
    """T, the number of steps in which the canvas is written."""
    latents: int = 4
    """Latent channels at each step: per slab or cell if the latents are spatial. Zero gives the deterministic twin."""
    state: int = 128
    """Hidden size of the LSTM."""
    width: int = 32
    """Channels of the feature canvas; the other networks scale with it."""
    depth: bool = True
    """Use depth images, if the data has them."""
    colour: bool = True
    """Use grey or colour images, if the data has them."""
    context_views: tuple[float, ...] = (0.06, 0.7, 0.12, 0.12)
    """Relative frequencies of training steps with 0, 1, 2, ... context views."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(writes=self.writes, state=self.state, width=self.width)
        require_non_negative(latents=self.latents)
        require(self.width % 4 == 0, f"width must be a multiple of 4, not {self.width}")
        require(
            sum(self.context_views) > 0 and min(self.context_views) >= 0,
            f"context_views must be non-negative with a positive sum, not {self.context_views}",
        )


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(TrainingSettings):
    """The training loss."""

    objective: Literal["elbo", "analytic", "iwae"] = "elbo"
    """Pyro's Trace_ELBO, the same with KL terms in closed form, or the importance-weighted bound."""
    particles: int | None = None
    """Samples of the latents for each object in a step: by default 1, or 4 for iwae."""
    kl_weight: float = 1.0
    """Weight of the KL term in training. Reported bounds use 1."""
    kl_warm_up: float = 0.0
    """Fraction of the budget over which that weight rises geometrically. iwae ignores it."""
    initial_kl_factor: float = 0.01
    """Multiplier of that weight at the start of the warm-up."""
    early_stops: float = 0.0
    """Fraction of steps that score the canvas after fewer writes, so that the first writes determine the shape."""
    unguided: float = 0.0
    """Fraction of steps with a context that skip the guide and hold the latents at their prior mean."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(particles=self.particles, kl_weight=self.kl_weight, initial_kl_factor=self.initial_kl_factor)
        require_fraction(kl_warm_up=self.kl_warm_up, early_stops=self.early_stops, unguided=self.unguided)
        require(self.objective != "iwae" or self.kl_weight == 1, "kl_weight must be 1 for iwae, which has no KL term")


@dataclass(frozen=True, kw_only=True)
class OptimiserSettings(TrainingSettings):
    """The optimiser."""

    learning_rate: float = 3e-3
    """Peak learning rate: it warms up, stays constant, and decays to zero at the end of the budget."""
    weight_decay: float = 0.05
    """Decoupled weight decay of the matrices."""
    guide_delay: float | None = 0.0
    """Fraction of the budget before the guide starts to train. None is 0.8, or 0 for fine-tuning."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(learning_rate=self.learning_rate)
        require_non_negative(weight_decay=self.weight_decay)
        delay = self.guide_delay or 0
        require(0 <= delay < 1, f"guide_delay must be at least 0 and below 1, not {delay}")


@dataclass(frozen=True, kw_only=True)
class LoopSettings(TrainingSettings):
    """The training loop: its budget, its seed and its global batch."""

    minutes: float | None = None
    """Wall-clock budget. With no budget given, 20 minutes."""
    steps: int | None = None
    """Budget in optimiser steps, instead of minutes."""
    seed: int = 0
    """Seed of the weights, the batches and the latents."""
    batch_size: int = 8
    """Objects in a step, on each device."""
    devices: int = 1
    """Data-parallel processes: one for each GPU, or else on the CPU."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.minutes is None or self.steps is None, "give a budget in minutes or in steps, not both")
        require_positive(minutes=self.minutes, steps=self.steps, batch_size=self.batch_size, devices=self.devices)
        require_non_negative(seed=self.seed)

    def get_budget_fraction(self, steps: int, seconds: float) -> float:
        """The fraction of the budget that `steps` optimiser steps in `seconds` use."""
        return steps / self.steps if self.steps else seconds / (60 * (self.minutes or DEFAULT_MINUTES))


@dataclass(frozen=True, kw_only=True)
class RuntimeSettings(TrainingSettings):
    """Settings that affect the result by rounding and random numbers at most, which `--resume` may therefore change."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a CUDA device if there is one."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """Of the convolutional networks in training. bfloat16 is meant for large batches on a GPU."""
    cuda_graphs: bool = False
    """Replay the steps of images as CUDA graphs. A replay skips all Python code, including a variant's."""
    workers: int = 0
    """Processes that load batches. On a GPU, 0 keeps images there if they fit, and otherwise starts four."""
    checkpoint_seconds: float = 60.0
    """Interval between checkpoints."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_non_negative(workers=self.workers)
        require_positive(checkpoint_seconds=self.checkpoint_seconds)


@dataclass(frozen=True, kw_only=True)
class ViewSamplerSettings(TrainingSettings):
    """The batches of a model that observes images."""

    observed_views: tuple[int, int] = (2, 8)
    """Minimum and maximum number of views scored in a step, including the context."""
    fixed_context: bool = False
    """The context is always an object's first views, and only the others are scored."""
    occlusion: float = 0.0
    """Fraction of steps in which part of each context image is masked out."""
    pixel_stride: int | None = 2
    """Training scores every n-th row and column. None leaves about one for each cell, and at most every second."""
    augment: Literal["auto", "on", "off"] = "off"
    """Mirror objects and rotate them about z. auto: up to 2,000 smooth objects, unrotated if they are aligned."""

    def __post_init__(self) -> None:
        super().__post_init__()
        minimum, maximum = self.observed_views
        require(1 <= minimum <= maximum, f"observed_views must be a range from 1 up, not {minimum} to {maximum}")
        require_fraction(occlusion=self.occlusion)
        require_positive(pixel_stride=self.pixel_stride)


@dataclass(frozen=True, kw_only=True)
class VolumeContextSettings(Settings):
    """The contexts, other than views, of a model that observes volumes."""

    labelled: float = 0.0
    """Relative frequency of steps whose context is the class label, on the scale of context_views."""
    incomplete: float = 0.0
    """Relative frequency of steps whose context is a part of the volume, for complete."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_non_negative(labelled=self.labelled, incomplete=self.incomplete)


@dataclass(frozen=True, kw_only=True)
class VolumeSamplerSettings(TrainingSettings):
    """The noise and augmentation of training volumes."""

    noisy: float = 0.0
    """Relative frequency of steps with no context and some flipped voxels, for denoise."""
    rotate: Literal["none", "upright", "any"] = "none"
    """Rotate training volumes by random multiples of 90°: about z, or about any axis."""
    mirror: bool = False
    """Mirror training volumes at random, in x and in y."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_non_negative(noisy=self.noisy)
