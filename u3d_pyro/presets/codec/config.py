"""The config of `volumes-codec`."""

from dataclasses import dataclass

from u3d_pyro.presets.volumes.config import VolumesConfig
from u3d_pyro.utils import require


@dataclass(frozen=True, kw_only=True)
class CodecConfig(VolumesConfig):
    """Learn from volumes, to compress them losslessly."""

    name = "volumes-codec"
    build_module = "u3d_pyro.presets.codec.build"
    has_independent_voxels = False

    writes: int = 2
    width: int = 160
    early_stops: float = 0.0
    batch_size: int = 4
    context_views: tuple[float, ...] = (1,)
    labelled: float = 0.0
    incomplete: float = 0.0
    noisy: float = 0.0
    mirror: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        other_tasks = *self.context_views[1:], self.labelled, self.incomplete, self.noisy
        require(not any(other_tasks), "a codec learns from whole, clean volumes with no context")
