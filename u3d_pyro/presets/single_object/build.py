"""The parts of `object`."""

from u3d_pyro.interfaces import Parts
from u3d_pyro.likelihoods.pixels import PixelLikelihood
from u3d_pyro.presets.parts import build_core
from u3d_pyro.presets.single_object.config import ObjectConfig
from u3d_pyro.presets.single_object.networks import LogitGridWriter, NullContextEncoder, NullEncoder
from u3d_pyro.renderers.march import march, march_smooth
from u3d_pyro.representations.base import Representation
from u3d_pyro.representations.voxels import OccupancyGrid
from u3d_pyro.structures import Modalities

build_guide_reader = NullEncoder


def build_parts(config: ObjectConfig, modalities: Modalities) -> Parts:
    reader, writer = NullContextEncoder(config, modalities), LogitGridWriter(config, modalities)
    core = build_core(config, reader, writer).requires_grad_(False)  # The writer does not read the state.
    likelihood = PixelLikelihood(modalities, 0, config.least_noise, colour_weight=1)
    projection = march_smooth if modalities.smooth else march
    return Parts(reader=reader, core=core, writer=writer, projection=projection, likelihood=likelihood)


def build_representation(config: ObjectConfig) -> Representation:
    return OccupancyGrid(fill="sealed")  # Many views also constrain concavities that are enclosed along the axes.
