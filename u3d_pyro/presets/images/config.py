"""The config of `images`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from u3d_pyro.presets.base import ImagePreset, Preset
from u3d_pyro.utils import require


@dataclass(frozen=True, kw_only=True)
class Config(ImagePreset):
    """Learn 3D shape from posed images alone."""

    name = "images"
    build_module = "u3d_pyro.presets.images.build"
    supports_cuda_graphs = True

    architecture: Literal["multiscale", "slabs"] = "multiscale"
    """multiscale writes from coarse to fine and cuts definite solids. slabs writes at one scale, and cuts at 0.5."""
    surface: Literal["auto", "smooth", "voxels"] = "auto"
    """smooth interpolates the canvas. auto keeps voxels only for images that `data render` made from voxel grids."""
    latent_cameras: bool = True
    """Give each view a latent correction of its camera, if the masks show that the cameras are rough."""
    context_views: tuple[float, ...] = (0.05, 0.68, 0.08, 0.08, 0.03, 0, 0.03, 0, 0.02, 0, 0, 0.03)
    observed_views: tuple[int, int] = (4, 6)
    occlusion: float = 0.05
    pixel_stride: int | None = None
    augment: Literal["auto", "on", "off"] = "auto"
    guide_delay: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.surface != "smooth" or self.supports_smooth_surface,
            "surface can be smooth only for multiscale networks and the preset object",
        )

    @property
    def is_multiscale(self) -> bool:
        """Whether the networks have the default architecture."""
        return self.architecture == "multiscale"

    @property
    def supports_smooth_surface(self) -> bool:
        """Whether the networks can write a canvas that is interpolated."""
        return self.is_multiscale

    def has_smooth_surface(self, is_voxelised: bool) -> bool:
        is_requested = not is_voxelised if self.surface == "auto" else self.surface == "smooth"
        return is_requested and self.supports_smooth_surface

    @property
    def corrects_cameras(self) -> bool:
        return self.latent_cameras and self.is_multiscale

    @property
    def estimates_poses(self) -> bool:
        return self.is_multiscale and any(self.context_views[1:])

    @property
    def slab_count(self) -> int:
        """Slabs of the feature canvas, over all three axes."""
        return 3 * self.resolution // 4

    @property
    def has_level_field(self) -> bool:
        """Whether z_T sets the level at which the canvas is cut, in place of writing to the canvas."""
        return self.is_multiscale and self.latents > 0 and self.writes > 1

    def resolve_preset(self, object_count: int, overrides: Mapping[str, Any]) -> Preset:
        """Amortized inference cannot be learned from one object, so `object` replaces `images` there."""
        from u3d_pyro.presets.single_object.config import ObjectConfig  # It subclasses this class.

        return ObjectConfig(**overrides) if object_count == 1 and type(self) is Config else self


@dataclass(frozen=True, kw_only=True)
class SlabConfig(Config):
    """The base of the other presets on images, whose canvases the multiscale networks cannot write."""

    supports_cuda_graphs = False

    architecture: Literal["multiscale", "slabs"] = "slabs"
    """Only slabs suits this preset."""
    writes: int = 2
    guide_delay: float | None = 0.0
    pixel_stride: int | None = 2
    augment: Literal["auto", "on", "off"] = "off"
    context_views: tuple[float, ...] = ImagePreset.context_views
    observed_views: tuple[int, int] = ImagePreset.observed_views

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.is_multiscale, f"architecture must be slabs for the preset {self.name}")
