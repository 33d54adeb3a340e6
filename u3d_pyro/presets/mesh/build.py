"""The parts of `mesh` and `mesh-opengl`."""

from functools import partial

from u3d_pyro.geometry.icosphere import get_icosphere
from u3d_pyro.interfaces import ObservationReader, Parts
from u3d_pyro.nn.core import Core
from u3d_pyro.nn.level_field import LevelField
from u3d_pyro.nn.no_context import NoContext
from u3d_pyro.presets.images.hull_reader import HullReader
from u3d_pyro.presets.images.view_reader import ViewReader
from u3d_pyro.presets.mesh.black_box import BlackBox
from u3d_pyro.presets.mesh.config import MeshConfig
from u3d_pyro.presets.mesh.displacement import FIELD_RESOLUTION, DisplacedMeshVertices
from u3d_pyro.presets.mesh.likelihood import MeshLikelihood
from u3d_pyro.presets.mesh.pose_reader import PoseReader
from u3d_pyro.presets.mesh.prior import SmoothnessPrior
from u3d_pyro.presets.mesh.projection import MeshProjection
from u3d_pyro.presets.mesh.writers import LatentPoseWriter, MeshWriter
from u3d_pyro.presets.parts import build_core
from u3d_pyro.renderers.opengl import render_opengl
from u3d_pyro.renderers.pytorch3d import render_pytorch3d
from u3d_pyro.renderers.rasteriser import Renderer, rasterise
from u3d_pyro.representations.base import Representation
from u3d_pyro.representations.meshes import MeshVertices
from u3d_pyro.structures import Modalities
from u3d_pyro.utils import require

RENDERERS: dict[str, tuple[type[MeshProjection], Renderer]] = {
    "soft": (MeshProjection, rasterise),
    "pytorch3d": (MeshProjection, render_pytorch3d),
    "opengl": (BlackBox, partial(render_opengl, closed=True)),
}


def build_parts(config: MeshConfig, modalities: Modalities) -> Parts:
    require(modalities.posed or config.latents, "a latent pose needs latents for the shape too, so at least 1")
    reader = ViewReader(config, modalities) if modalities.posed else NoContext(config, modalities)
    writer = MeshWriter(config, modalities) if modalities.posed else LatentPoseWriter(config, modalities)
    projection_class, render = RENDERERS[config.renderer]
    core, likelihood = build_core(config, reader, writer), MeshLikelihood(config, modalities)
    projection, shape_prior = (
        projection_class(render, config, modalities),
        SmoothnessPrior(config.level, config.smoothness),
    )
    parts = Parts(
        reader=reader, core=core, writer=writer, projection=projection, likelihood=likelihood, shape_prior=shape_prior
    )
    if config.has_level_field:
        parts["representation"] = vertices = DisplacedMeshVertices(get_icosphere(config.level).faces, config.resolution)
        parts["level_field"] = LevelField(FIELD_RESOLUTION, core.latents_at(config.writes))
        likelihood.blur = vertices.blur
    return parts


def build_representation(config: MeshConfig) -> Representation:
    return MeshVertices(get_icosphere(config.level).faces, config.resolution)


def build_guide_reader(core: Core, config: MeshConfig, modalities: Modalities) -> ObservationReader:
    return HullReader(core, config, modalities) if modalities.posed else PoseReader(core, config, modalities)
