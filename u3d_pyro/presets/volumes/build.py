"""The parts of `volumes` and `volumes-views`."""

from torch import nn

from u3d_pyro.interfaces import Parts
from u3d_pyro.likelihoods.voxels import VoxelLikelihood
from u3d_pyro.presets.parts import build_core
from u3d_pyro.presets.volumes.config import VolumesConfig
from u3d_pyro.presets.volumes.ladder import LadderReader, LadderWriter
from u3d_pyro.presets.volumes.prior import AutoregressivePrior
from u3d_pyro.presets.volumes.pyramid import PyramidReader
from u3d_pyro.representations.base import Representation
from u3d_pyro.representations.voxels import OccupancyGrid
from u3d_pyro.structures import Modalities

build_guide_reader = LadderReader


def build_parts(config: VolumesConfig, modalities: Modalities) -> Parts:
    reader, writer = PyramidReader(config, modalities), LadderWriter(config, modalities)
    core = build_core(config, reader, writer)
    parts = Parts(reader=reader, core=core, writer=writer, projection=nn.Identity(), likelihood=VoxelLikelihood())
    if config.latents:
        parts["first_prior"] = AutoregressivePrior(core.latents_at(1), reader.size)
    return parts


def build_representation(config: VolumesConfig) -> Representation:
    return OccupancyGrid(fill="none")
