"""The config of `object`."""

from dataclasses import dataclass

from u3d_pyro.presets.images.config import SlabConfig
from u3d_pyro.presets.settings import require_positive
from u3d_pyro.utils import require


@dataclass(frozen=True, kw_only=True)
class ObjectConfig(SlabConfig):
    """Learn one object, in detail, from many posed images."""

    name = "object"
    build_module = "u3d_pyro.presets.single_object.build"
    single_object = True

    resolution: int = 96
    latents: int = 6
    """Latents along each side of a step's random field."""
    state: int = 4
    least_noise: float = 0.2
    """Minimum scale of the learned colour noise. Below it, floaters that fit the colours outweigh the masks."""
    learning_rate: float = 2e-2
    observed_views: tuple[int, int] = (8, 8)
    occlusion: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(least_noise=self.least_noise)
        require(self.devices == 1, "devices must be 1 for the preset object, since one object cannot be sharded")

    @property
    def supports_smooth_surface(self) -> bool:
        return True
