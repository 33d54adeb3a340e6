"""The configs of `volumes` and `volumes-views`.

Half of the steps of `volumes` stop after fewer writes, since otherwise the cells' latents carry everything and samples
are blobs. `volumes-views` adds a voxel refiner and a KL warm-up, which suit free poses but did worse on upright
furniture.
"""

from dataclasses import dataclass
from typing import Literal

from u3d_pyro.presets.base import VolumePreset


@dataclass(frozen=True, kw_only=True)
class VolumesConfig(VolumePreset):
    """Learn from volumes, to sample, complete and denoise them."""

    name = "volumes"
    build_module = "u3d_pyro.presets.volumes.build"

    state: int = 64
    width: int = 48
    early_stops: float = 0.5
    objective: Literal["elbo", "analytic", "iwae"] = "analytic"
    context_views: tuple[float, ...] = (0.25, 0.1, 0.1, 0.3)
    labelled: float = 0.2
    incomplete: float = 0.5
    noisy: float = 0.07
    completion_kl_factor: float = 100.0


@dataclass(frozen=True, kw_only=True)
class VolumeViewsConfig(VolumesConfig):
    """Learn freely posed volumes given no view or a few, with no labels, completion or denoising."""

    name = "volumes-views"

    writes: int = 6
    latents: int = 3
    batch_size: int = 6
    kl_warm_up: float = 0.1
    early_stops: float = 0.15
    context_views: tuple[float, ...] = (0.55, 0.1, 0.1, 0.25)
    labelled: float = 0.0
    incomplete: float = 0.0
    noisy: float = 0.0
