"""The parts of the `paper-*` presets."""

from torch import nn

from u3d_pyro.interfaces import Parts
from u3d_pyro.likelihoods.pixels import PixelLikelihood
from u3d_pyro.likelihoods.voxels import VoxelLikelihood
from u3d_pyro.presets.learned_camera.likelihood import LearnedCameraLikelihood
from u3d_pyro.presets.learned_camera.projection import LearnedCamera
from u3d_pyro.presets.paper.config import PaperCameraConfig, PaperImagesConfig, PaperVolumesConfig
from u3d_pyro.presets.paper.readers import AttentiveContextReader, AttentiveObservationReader
from u3d_pyro.presets.paper.writer import PatchWriter
from u3d_pyro.presets.parts import build_core
from u3d_pyro.renderers.march import march
from u3d_pyro.representations.base import Representation
from u3d_pyro.representations.features import FeatureGrid
from u3d_pyro.representations.voxels import OccupancyGrid
from u3d_pyro.structures import Modalities

PaperConfig = PaperVolumesConfig | PaperImagesConfig | PaperCameraConfig
build_guide_reader = AttentiveObservationReader


def build_parts(config: PaperConfig, modalities: Modalities) -> Parts:
    reader, writer = AttentiveContextReader(config, modalities), PatchWriter(config, modalities)
    core = build_core(config, reader, writer)
    if isinstance(config, PaperVolumesConfig):
        return Parts(reader=reader, core=core, writer=writer, projection=nn.Identity(), likelihood=VoxelLikelihood())
    if isinstance(config, PaperImagesConfig):
        return Parts(reader=reader, core=core, writer=writer, projection=march, likelihood=PixelLikelihood(modalities))
    projection, likelihood = LearnedCamera(config), LearnedCameraLikelihood(modalities)
    return Parts(reader=reader, core=core, writer=writer, projection=projection, likelihood=likelihood)


def build_representation(config: PaperConfig) -> Representation:
    if isinstance(config, PaperCameraConfig):
        return FeatureGrid()
    return OccupancyGrid(fill="enclosed" if isinstance(config, PaperImagesConfig) else "none")
