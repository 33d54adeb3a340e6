"""The parts of `volumes-codec`."""

from torch import nn

from u3d_pyro.interfaces import Parts
from u3d_pyro.nn.no_context import NoContext
from u3d_pyro.presets.codec.config import CodecConfig
from u3d_pyro.presets.codec.likelihood import NeighbourLikelihood
from u3d_pyro.presets.codec.networks import ProfileReader, ProfileWriter
from u3d_pyro.presets.parts import build_core
from u3d_pyro.representations.base import Representation
from u3d_pyro.representations.voxels import SampledVolume
from u3d_pyro.structures import Modalities

build_guide_reader = ProfileReader


def build_parts(config: CodecConfig, modalities: Modalities) -> Parts:
    reader, writer = NoContext(config, modalities), ProfileWriter(config, modalities)
    core = build_core(config, reader, writer)
    likelihood = NeighbourLikelihood(config.width, modalities.resolution)
    return Parts(reader=reader, core=core, writer=writer, projection=nn.Identity(), likelihood=likelihood)


def build_representation(config: CodecConfig) -> Representation:
    return SampledVolume(fill="none")
