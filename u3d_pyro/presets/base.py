"""The base classes of all configs, with the queries that other packages make in place of testing the preset."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, Self

from u3d_pyro.presets.settings import (
    LoopSettings,
    ModelSettings,
    ObjectiveSettings,
    OptimiserSettings,
    RuntimeSettings,
    TrainingSettings,
    ViewSamplerSettings,
    VolumeContextSettings,
    VolumeSamplerSettings,
    require_positive,
)
from u3d_pyro.structures import Modalities
from u3d_pyro.utils import require


@dataclass(frozen=True, kw_only=True)
class Preset(RuntimeSettings, OptimiserSettings, ObjectiveSettings, ModelSettings, LoopSettings):
    """The config that every preset extends. A subclass's own fields are hyperparameters of the model."""

    name: ClassVar[str]
    build_module: ClassVar[str]  # defines `build_parts` and `build_guide_reader`
    single_object: ClassVar[bool] = False  # whether the weights store one object, so that nothing is inferred
    supports_cuda_graphs: ClassVar[bool] = False  # whether a step's kernels depend only on the shapes in its batch
    has_independent_voxels: ClassVar[bool] = False  # whether x is a volume, of voxels independent given the canvas

    @classmethod
    def get_model_fields(cls) -> list[str]:
        """The names of the fields that a trained model depends on: all but those of the training sections."""
        sections = [base for base in cls.__mro__ if TrainingSettings in base.__bases__]
        excluded = {field.name for section in sections for field in fields(section)}
        return [field.name for field in fields(cls) if field.name not in excluded]

    @classmethod
    def create_tiny(cls) -> Self:
        """The preset at the size that `verify` tests."""
        return cls(writes=2, latents=2, state=16, width=8)

    def get_overrides(self) -> dict[str, Any]:
        """The fields that differ from this preset's defaults."""
        return {name: value for name, value in asdict(self).items() if value != self.__dataclass_fields__[name].default}

    def resolve_preset(self, object_count: int, overrides: Mapping[str, Any]) -> "Preset":
        """The config to train on `object_count` objects. Another preset takes only the user's `overrides`."""
        return self

    def infers_poses(self, has_poses: bool) -> bool:
        """Whether each object's rotation is latent, on a dataset that does or does not have poses."""
        return False

    def has_smooth_surface(self, is_voxelised: bool) -> bool:
        """Whether the canvas is interpolated, on a dataset whose images do or do not show voxel grids."""
        return False

    @property
    def corrects_cameras(self) -> bool:
        """Whether rough cameras get latent corrections, given a smooth surface."""
        return False

    @property
    def estimates_poses(self) -> bool:
        """Whether a run also learns to infer the camera of a photo."""
        return False

    def get_resolution(self, modalities: Modalities) -> int:
        """Cells along each side of the occupancy grid."""
        return modalities.resolution

    def get_pixel_stride(self, size: tuple[int, int]) -> int:
        """Training scores every n-th row and column of images of this `size`."""
        return 1

    def get_kl_factor(self, modalities: Modalities, is_completion: bool) -> float:
        """The multiplier of `kl_weight`. `is_completion` is whether the batch's context is a part of the volume."""
        return 1.0

    @property
    def accepts_missing_pixels(self) -> bool:
        """Whether the model can read views in which only some pixels are known."""
        return True

    @property
    def scoring_views(self) -> int:
        """The number of context views for held-out scores: the minimum that training uses."""
        return next(count for count, frequency in enumerate(self.context_views) if frequency)


@dataclass(frozen=True, kw_only=True)
class ImagePreset(ViewSamplerSettings, Preset):
    """The base of the presets that observe images."""

    resolution: int = 32
    """Voxels along each side of the occupancy grid: a multiple of 16."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.resolution in range(16, 129, 16), f"resolution must be 16, 32, ... 128, not {self.resolution}")

    @classmethod
    def create_tiny(cls) -> Self:
        return replace(super().create_tiny(), resolution=16)

    def get_resolution(self, modalities: Modalities) -> int:
        return self.resolution

    def get_pixel_stride(self, size: tuple[int, int]) -> int:
        return min(self.pixel_stride or max(2, min(size) // self.resolution), *size)

    @property
    def scoring_views(self) -> int:
        return max(1, super().scoring_views) if self.fixed_context else 1


@dataclass(frozen=True, kw_only=True)
class CompletionLossSettings(TrainingSettings):
    """The loss of the steps whose context is a part of the volume."""

    completion_kl_factor: float = 8.0
    """Multiplier of kl_weight for completion. At 1 the latents duplicate the context, and samples contradict it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(completion_kl_factor=self.completion_kl_factor)


@dataclass(frozen=True, kw_only=True)
class VolumePreset(CompletionLossSettings, VolumeSamplerSettings, VolumeContextSettings, Preset):
    """The base of the presets that observe volumes."""

    has_independent_voxels = True

    def get_kl_factor(self, modalities: Modalities, is_completion: bool) -> float:
        return self.completion_kl_factor if is_completion else 1.0
