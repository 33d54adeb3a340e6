"""A run: a model and its guide, with their config and a description of their training data."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.domain import Domain
from u3d_pyro.data.samplers.factory import create_sampler
from u3d_pyro.guide import Guide
from u3d_pyro.model import Model
from u3d_pyro.presets.base import ImagePreset, Preset
from u3d_pyro.presets.build import build_pose_estimator, build_programs
from u3d_pyro.presets.images.pose_estimator import PoseEstimator
from u3d_pyro.presets.variants import VariantArgument, Variants, read_variants
from u3d_pyro.runs.checkpoint import Progress, read_checkpoint, write_checkpoint
from u3d_pyro.runs.description import Description, locate_run, write_variant_copies
from u3d_pyro.runs.training_objects import TrainingObjects
from u3d_pyro.structures import Batch, Context, Views, Voxels
from u3d_pyro.utils import PathLike, require, select_device_type, stage_output


@dataclass(eq=False, repr=False)
class Run:
    """A model and its guide, as `create_run`, `train` and `load` return them.

    Attributes:
        config: The preset and its settings.
        domain: The kind of data that the run is for.
        model: The Pyro model.
        guide: Its guide.
        variants: The user's files or classes that replace the preset's model or guide.
        frozen: Whether the model comes from an earlier run, so that only the guide is trained.
        progress: The steps and seconds that `train` has spent.
        path: The run's directory; None until it is saved.
        training_objects: Digests of the objects that it was trained on, which `evaluate` and `check` leave out.
        pose_estimator: The network that infers the camera of a photo, if the preset has one.
    """

    config: Preset
    domain: Domain
    model: Model
    guide: Guide
    variants: Variants = field(default_factory=dict)
    frozen: bool = False
    progress: Progress = field(default_factory=Progress)
    path: Path | None = None
    training_objects: TrainingObjects = field(default_factory=TrainingObjects)
    pose_estimator: PoseEstimator | None = None
    _saved_directories: set[Path] = field(default_factory=set, init=False)

    @staticmethod
    def initialise(config: Preset, domain: Domain, variants: Variants, frozen: bool = False) -> "Run":
        """An untrained run, with none of the checks of `create_run`."""
        estimator = build_pose_estimator(config, domain.modalities) if domain.estimates_poses else None
        programs = build_programs(config, domain.modalities, variants)
        return Run(config, domain, *programs, variants, frozen, pose_estimator=estimator)

    @property
    def name(self) -> str:
        """How messages name the run."""
        return str(self.path or "the unsaved run")

    @property
    def networks(self) -> nn.ModuleDict:
        """The model, the guide and any pose estimator as one module, for `.parameters()` and `.to(device)`."""
        estimators = {"pose_estimator": self.pose_estimator} if self.pose_estimator else {}
        return nn.ModuleDict({"model": self.model, "guide": self.guide, **estimators})

    @property
    def description(self) -> Description:
        """The content of `run.json`."""
        return Description.create(self.config, self.domain, self.variants, self.frozen)

    @property
    def budget_fraction(self) -> float:
        """The fraction of the training budget that is spent."""
        return self.config.get_budget_fraction(self.progress.steps, self.progress.seconds)

    @property
    def device(self) -> torch.device:
        """The device of the model's parameters."""
        return next(self.model.parameters()).device

    @property
    def resolution(self) -> int:
        """Cells along each side of the occupancy grid."""
        return self.config.get_resolution(self.domain.modalities)

    @property
    def observes_images(self) -> bool:
        """Whether the likelihood scores images, as opposed to volumes."""
        return isinstance(self.config, ImagePreset)

    @property
    def has_shapes(self) -> bool:
        """Whether the canvas is a shape, as opposed to learned features."""
        return self.model.representation.has_shape

    @property
    def has_unconditional_prior(self) -> bool:
        """Whether some training steps have no context."""
        return bool(self.config.context_views[0]) or not self.domain.posed

    def batches(self, data: PathLike | Dataset, split: str = "train", size: int = 32) -> Iterator[Batch]:
        """Iterate once over a split, with contexts sampled as in training. Each call shuffles differently.

        Args:
            data: A dataset, or its file.
            split: train, val or test. The objects of `train` are recorded as training objects.
            size: Objects in a batch.

        Returns:
            The batches, on the run's device.
        """
        config = replace(self.config, batch_size=size, seed=int(torch.randint(2**31, ())))
        dataset = Dataset(data)
        sampler = create_sampler(dataset, split, config, self.domain)
        if split == "train" and dataset.fingerprint != self.domain.fingerprint:
            self.training_objects = self.training_objects.add(dataset)
        return (self.admit(sampler[step], dataset.path) for step in range(sampler.steps_per_epoch))

    def admit(self, batch: Batch, source: object) -> Batch:
        """Validate a batch against the training data.

        Args:
            batch: The input.
            source: How an error names it.

        Returns:
            The batch on the run's device, with only the kinds of image that the model reads.

        Raises:
            InputError: If the run was not trained for such input.
        """
        if isinstance(batch.context, Views):
            reads_views = self.domain.size[0] and (any(self.config.context_views[1:]) or not self.domain.posed)
            require(reads_views, f"{self.name}: was never trained to read views")
        if batch.query or isinstance(batch.observed, Views):
            self.require_images("scoring or rendering views")
        inputs = batch.context if self.domain.posed else batch.observed
        if isinstance(inputs, Views) and inputs.known is not None and not self.config.accepts_missing_pixels:
            require(
                torch.equal(inputs.known.any((-2, -1)), inputs.known.all((-2, -1))),
                f"{source}: has missing pixels, and {self.name} was trained with no --occlusion",
            )
        context, observed = self._admit_part(batch.context, source), self._admit_part(batch.observed, source)
        return replace(batch, context=context, observed=observed).to(self.device)

    def save(self, output_directory: PathLike) -> None:
        """Write the run with its current weights, for `load` and every command.

        Args:
            output_directory: A new or empty directory; or one that this object has saved to, whose weights it replaces.

        Raises:
            InputError: If the directory is in use, a weight is not finite, or `load` would build other networks.
        """
        self.guide.adopt_loaded_parameters()
        invalid = [name for name, weight in self.networks.state_dict().items() if not weight.isfinite().all()]
        require(not invalid, f"{output_directory}: not written, since {', '.join(invalid[:3])} is not finite")
        rebuilt = Run.initialise(self.description.create_config(self.variants), self.domain, self.variants)
        changed = sorted({name for name, _ in _get_structure(self.networks) ^ _get_structure(rebuilt.networks)})
        require(
            not changed,
            f"{output_directory}: not written, since `load` would not rebuild {', '.join(changed[:3])}; "
            "make that change in a class, and give it to create_run as model= or guide=",
        )
        if (directory := Path(output_directory).resolve()) in self._saved_directories and directory.exists():
            self.description.write(directory)
            self.training_objects.write(directory)
            write_checkpoint(directory, self.networks, self.progress, {})
        else:
            with stage_output(output_directory) as staged_directory:
                staged_directory.mkdir()
                self.description.write(staged_directory)
                self.training_objects.write(staged_directory)
                write_variant_copies(staged_directory, self.variants)
                write_checkpoint(staged_directory, self.networks, self.progress, {})
        self._saved_directories.add(directory)
        self.path = Path(output_directory)

    def create_inference_batch(self, views: Views) -> Batch:
        """The batch that infers from `[objects, views]`: the context, or with latent poses the observation."""
        return Batch(views) if self.domain.posed else Batch(observed=views)

    def require_images(self, operation: str) -> None:
        """Refuse `operation` unless the run observes images."""
        require(self.observes_images, f"{self.name}: learned from volumes, and {operation} needs a run on images")

    def require_shapes(self) -> None:
        """Refuse a run whose canvas is no shape."""
        require(
            self.has_shapes,
            f"{self.name}: has a learned camera, whose canvas is no shape; `u3d reconstruct` renders its new views",
        )

    def _admit_part(self, part: Context | None, source: object) -> Context | None:
        if isinstance(part, Voxels):
            self.domain.require_volumes(part.solid.shape[-1], source)
        return self.domain.admit(part, source) if isinstance(part, Views) else part

    def __repr__(self) -> str:
        return f"<Run of {self.config.name}: {self.name}>"


def _get_structure(networks: nn.Module) -> set[tuple[str, object]]:
    structure: set[tuple[str, object]] = {(name, tensor.shape) for name, tensor in networks.state_dict().items()}
    for name, module in networks.named_modules():
        functions = {f"{name}.{key}": value for key, value in vars(module).items() if inspect.isroutine(value)}
        structure |= {(key, value.__qualname__) for key, value in (functions | {name: type(module)}).items()}
    return structure


def load(path: PathLike, *, model: VariantArgument = None, guide: VariantArgument = None, device: str = "cpu") -> Run:
    """Open a run at its last checkpoint. Nothing in its directory is executed.

    Args:
        path: The run's directory, or `pretrained` for the run that ships with the package.
        model: The model file or class that it was trained with, if any. A class may be given as a file that defines it.
        guide: Likewise for the guide.
        device: cpu, cuda or auto. The last two take the CPU if there is no CUDA device.

    Returns:
        The run.
    """
    description = Description.read(path := locate_run(path))
    variants = description.match_variants(path, read_variants(model, guide), ("model", "guide"))
    run = Run.initialise(description.create_config(variants), description.domain, variants, description.frozen)
    run.progress, _ = read_checkpoint(path, **run.networks)
    run.path, run.training_objects = Path(path), TrainingObjects.read(path)
    run.networks.to(select_device_type(device))
    return run
