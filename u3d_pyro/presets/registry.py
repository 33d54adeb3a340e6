"""Every preset, by name. A new one needs only its directory and an entry here."""

from u3d_pyro.presets.base import Preset
from u3d_pyro.presets.codec.config import CodecConfig
from u3d_pyro.presets.images.config import Config
from u3d_pyro.presets.learned_camera.config import LearnedCameraConfig
from u3d_pyro.presets.mesh.config import MeshConfig, OpenGLMeshConfig
from u3d_pyro.presets.paper.config import PaperCameraConfig, PaperImagesConfig, PaperVolumesConfig
from u3d_pyro.presets.single_object.config import ObjectConfig
from u3d_pyro.presets.volumes.config import VolumesConfig, VolumeViewsConfig

PRESETS: dict[str, type[Preset]] = {
    preset.name: preset
    for preset in (
        Config,
        ObjectConfig,
        VolumesConfig,
        VolumeViewsConfig,
        CodecConfig,
        LearnedCameraConfig,
        MeshConfig,
        OpenGLMeshConfig,
        PaperVolumesConfig,
        PaperImagesConfig,
        PaperCameraConfig,
    )
}
DEFAULT_PRESET: type[Preset] = Config
