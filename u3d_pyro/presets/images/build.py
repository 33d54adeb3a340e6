"""The parts of `images`."""

from u3d_pyro.interfaces import Parts
from u3d_pyro.likelihoods.pixels import PixelLikelihood
from u3d_pyro.nn.camera_noise import CameraNoise
from u3d_pyro.nn.level_field import LevelField
from u3d_pyro.presets.images.config import Config
from u3d_pyro.presets.images.hull_reader import HullReader
from u3d_pyro.presets.images.view_reader import ViewReader
from u3d_pyro.presets.images.writers import VolumeWriter
from u3d_pyro.presets.parts import build_core
from u3d_pyro.renderers.march import march, march_smooth
from u3d_pyro.representations.base import Representation
from u3d_pyro.representations.voxels import OccupancyGrid
from u3d_pyro.structures import Modalities

build_guide_reader = HullReader


def build_parts(config: Config, modalities: Modalities) -> Parts:
    reader, writer = ViewReader(config, modalities), VolumeWriter(config, modalities)
    core = build_core(config, reader, writer)
    likelihood = PixelLikelihood(modalities, None) if config.is_multiscale else PixelLikelihood(modalities)
    projection = march_smooth if modalities.smooth else march
    parts = Parts(reader=reader, core=core, writer=writer, projection=projection, likelihood=likelihood)
    if modalities.camera_errors:
        parts["camera_noise"] = CameraNoise(*modalities.camera_errors)
    if config.has_level_field:
        parts["level_field"] = LevelField(config.resolution, core.latents)
    return parts


def build_representation(config: Config) -> Representation:
    return OccupancyGrid(fill="enclosed")
