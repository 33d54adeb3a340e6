"""A plain VAE: all the latents are drawn at once. The writer keeps its depth, so only the steps are taken away."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

import u3d_pyro as u3d


class DeepWriter(u3d.VolumeWriter):
    def __init__(self, config: u3d.Config, modalities: u3d.Modalities) -> None:
        super().__init__(replace(config, writes=1, latents=config.writes * config.latents), modalities)
        self.blocks = nn.ModuleList(u3d.Mixer(config.width) for _ in range(config.writes - 1))

    def develop(self, canvas: Tensor, context: Any) -> Tensor:
        for block in self.blocks:
            canvas = canvas + block(nn.functional.layer_norm(canvas, canvas.shape[-1:]))
        return super().develop(canvas, context)


class Model(u3d.Model):
    def __init__(self, config: u3d.Config, modalities: u3d.Modalities) -> None:
        if config.name != "images":
            raise u3d.InputError(f"{__file__}: is for the preset images, not {config.name}")
        super().__init__(**u3d.default_parts(config, modalities))
        self.writer = DeepWriter(config, modalities)
        self.core = u3d.Core(steps=1, latents=self.writer.latents, read=self.reader.size, size=config.state)
