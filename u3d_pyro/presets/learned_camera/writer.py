"""The writer of a feature canvas."""

from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.presets.images.view_reader import ViewEncoding
from u3d_pyro.presets.images.writers import VolumeWriter
from u3d_pyro.presets.learned_camera.config import LearnedCameraConfig
from u3d_pyro.structures import Modalities


class FeatureWriter(VolumeWriter):
    """A `VolumeWriter` that decodes to features at half of the resolution, for the learned camera."""

    def __init__(self, config: LearnedCameraConfig, modalities: Modalities) -> None:
        super().__init__(config, modalities)
        self.out = nn.Linear(config.width // 2, config.features)

    def develop(self, canvas: Tensor, context: ViewEncoding) -> Float[Tensor, "*batch 2*x 2*y 2*z features"]:
        return self.out(self.features(canvas, context))
