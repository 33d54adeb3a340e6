"""The configs of `paper-volumes`, `paper-images` and `paper-camera`."""

from dataclasses import dataclass
from typing import ClassVar

from u3d_pyro.presets.images.config import SlabConfig
from u3d_pyro.presets.learned_camera.config import LearnedCameraConfig
from u3d_pyro.presets.settings import Settings, require_positive
from u3d_pyro.presets.volumes.config import VolumesConfig


@dataclass(frozen=True, kw_only=True)
class PaperSettings(Settings):
    """The paper's sizes, and its spatial transformer."""

    build_module: ClassVar[str] = "u3d_pyro.presets.paper.build"

    writes: int = 12
    latents: int = 10
    state: int = 300
    patch: int = 8
    """Cells along each side of the patch that a step writes, and of a glimpse."""
    affine: bool = False
    """Warp each patch by a full affine map, instead of a scale and a shift. It is much slower."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(patch=self.patch)


@dataclass(frozen=True, kw_only=True)
class PaperVolumesConfig(PaperSettings, VolumesConfig):
    """The paper's own architecture, on volumes."""

    name = "paper-volumes"

    batch_size: int = 32
    early_stops: float = 0.0
    completion_kl_factor: float = 8.0
    learning_rate: float = 2e-3


@dataclass(frozen=True, kw_only=True)
class PaperImagesConfig(PaperSettings, SlabConfig):
    """The paper's own architecture, on posed images through the ray marcher."""

    name = "paper-images"

    batch_size: int = 32
    learning_rate: float = 2e-3
    observed_views: tuple[int, int] = (3, 3)


@dataclass(frozen=True, kw_only=True)
class PaperCameraConfig(PaperSettings, LearnedCameraConfig):
    """The paper's own architecture, on depth images."""

    name = "paper-camera"

    learning_rate: float = 2e-3
