"""The paper's writer, which adds patches to the canvas through a volumetric spatial transformer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.likelihoods.voxels import to_chance
from u3d_pyro.nn.step_linear import StepLinear
from u3d_pyro.nn.transformer import warp_affine, warp_separable
from u3d_pyro.presets.paper.config import PaperCameraConfig, PaperImagesConfig
from u3d_pyro.presets.paper.readers import AnyPaperConfig, AttentiveEncoding
from u3d_pyro.presets.paper.window import decode_window
from u3d_pyro.structures import Modalities

INITIAL_VOLUME_LOGIT, INITIAL_MARCHED_LOGIT, LOGIT_SCALE = -5.0, -3.0, 8.0


class PatchWriter(nn.Module):
    """Each state predicts a patch and its affine map, and the canvas is the sum of the warped patches.

    h_t is stored as the tuple of states s_1 .. s_t, so that `develop` warps all patches in one call.
    """

    event_dim = 4
    local: Sequence[int] = ()

    def __init__(self, config: AnyPaperConfig, modalities: Modalities) -> None:
        super().__init__()
        self.latents, self.patch_size = config.latents, config.patch
        self.config_class = type(config)
        self.side, channels = modalities.resolution, 1
        if isinstance(config, PaperImagesConfig):
            self.side, channels = config.resolution, 1 + modalities.colours
        elif isinstance(config, PaperCameraConfig):
            self.side, channels = config.resolution // 2, config.features
        self.patch_head = StepLinear(config.state, self.patch_size**3 * channels)
        self.window_head = nn.Linear(config.state, 6)
        self.shear_head = nn.Linear(config.state, 9) if config.affine else None

    def start(self, context: AttentiveEncoding) -> tuple[Tensor, ...]:
        return ()

    def forward(self, t: int, hidden: Tensor, z: Tensor, canvas: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return *canvas, hidden

    def develop(self, canvas: tuple[Tensor, ...], context: AttentiveEncoding) -> Float[Tensor, "*batch x y z channels"]:
        states, writes_features = torch.stack(canvas, -2), self.config_class is PaperCameraConfig
        gain = 1 if writes_features else LOGIT_SCALE
        patches = (gain * self.patch_head(states)).unflatten(-1, (*[self.patch_size] * 3, -1))
        half_extent, centre = decode_window(self.window_head(states))
        if self.shear_head is None:
            total = warp_separable(patches, 1 / half_extent, -centre / half_extent, self.side)
        else:
            linear = (1 / half_extent).diag_embed() + 0.3 * self.shear_head(states).unflatten(-1, (3, 3))
            affine = torch.cat([linear, -linear @ centre[..., None]], -1)
            total = warp_affine(patches, affine.unsqueeze(-3), self.side).sum((-6, -5))
        if self.config_class is PaperImagesConfig:
            return total.add_(F.pad(total.new_full([1], INITIAL_MARCHED_LOGIT), (0, total.shape[-1] - 1))).sigmoid_()
        return total if writes_features else to_chance(INITIAL_VOLUME_LOGIT + total, context.voxels)
