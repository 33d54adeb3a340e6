"""The parts of `learned-camera`."""

from u3d_pyro.interfaces import Parts
from u3d_pyro.presets.images.hull_reader import HullReader
from u3d_pyro.presets.images.view_reader import ViewReader
from u3d_pyro.presets.learned_camera.config import LearnedCameraConfig
from u3d_pyro.presets.learned_camera.likelihood import LearnedCameraLikelihood
from u3d_pyro.presets.learned_camera.projection import LearnedCamera
from u3d_pyro.presets.learned_camera.writer import FeatureWriter
from u3d_pyro.presets.parts import build_core
from u3d_pyro.representations.base import Representation
from u3d_pyro.representations.features import FeatureGrid
from u3d_pyro.structures import Modalities

build_guide_reader = HullReader


def build_parts(config: LearnedCameraConfig, modalities: Modalities) -> Parts:
    reader, writer = ViewReader(config, modalities), FeatureWriter(config, modalities)
    core = build_core(config, reader, writer)
    projection, likelihood = LearnedCamera(config), LearnedCameraLikelihood(modalities)
    return Parts(reader=reader, core=core, writer=writer, projection=projection, likelihood=likelihood)


def build_representation(config: LearnedCameraConfig) -> Representation:
    return FeatureGrid()
