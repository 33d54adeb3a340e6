"""The config of `learned-camera`."""

from dataclasses import dataclass

from u3d_pyro.presets.images.config import SlabConfig
from u3d_pyro.presets.settings import require_positive
from u3d_pyro.utils import require


@dataclass(frozen=True, kw_only=True)
class LearnedCameraConfig(SlabConfig):
    """Learn to render new depth images, through a learned projection."""

    name = "learned-camera"
    build_module = "u3d_pyro.presets.learned_camera.build"

    features: int = 8
    """Channels of the canvas, which has half the resolution."""
    writes: int = 4
    learning_rate: float = 3e-3
    colour: bool = False
    batch_size: int = 4
    context_views: tuple[float, ...] = (0, 0, 0, 1)
    observed_views: tuple[int, int] = (10, 10)
    fixed_context: bool = True
    occlusion: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(features=self.features)
        require(not self.colour, "colour must be False: the learned camera renders only masks and depth")
