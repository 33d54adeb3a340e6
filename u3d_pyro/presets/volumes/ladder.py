"""The `volumes` preset's writer and its guide's reader, which run from coarse to fine, as in a ladder VAE.

Each z_t has global latents, which the LSTM reads. Later steps add latents for each slab and for each cell.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.likelihoods.voxels import to_chance
from u3d_pyro.nn.core import MIN_SCALE, Core, State, to_posterior_scale
from u3d_pyro.nn.layers import SlabLinear, Upsample, broadcast_slabs, compute_slab_means, normalise, scatter_blocks
from u3d_pyro.presets.base import Preset
from u3d_pyro.presets.volumes.config import VolumeViewsConfig
from u3d_pyro.presets.volumes.pyramid import BottleneckBlock, PyramidEncoder, PyramidEncoding
from u3d_pyro.presets.volumes.refiner import VoxelRefiner
from u3d_pyro.presets.volumes.scales import Pyramid, crop_volume, get_pyramid_sides, get_pyramid_widths
from u3d_pyro.presets.volumes.symmetry import SYMMETRY_FEATURE_COUNT
from u3d_pyro.structures import Batch, Modalities

INITIAL_LOGIT, LOGIT_SCALE = -4.0, 6.0
# The steps that write when the context is a partial volume. The finer latents would override that context.
COMPLETION_STEP_COUNT = 2


class LevelSpec(NamedTuple):
    """The pyramid level that one step writes, and the step's latent counts."""

    level: int  # 0 is the coarsest
    side: int
    width: int
    global_latents: int
    latents_per_slab: int
    latents_per_cell: int

    @property
    def latent_counts(self) -> list[int]:
        return [self.global_latents, 3 * self.side * self.latents_per_slab, self.side**3 * self.latents_per_cell]


def create_level_specs(config: Preset, resolution: int) -> list[LevelSpec]:
    """Plan the steps: two global ones, one with slab latents, and the rest with cell latents too.

    With fewer than four steps, the second global step is dropped first, and then the slab step.
    """
    count, step_count = config.latents, config.writes
    sides, widths = get_pyramid_sides(resolution), get_pyramid_widths(config)
    global_step, slab_step, cell_step = (0, 0, 0), (1, count, 0), (1, count, count)
    steps = [global_step, *[global_step, slab_step][max(0, 4 - step_count) :], *[cell_step] * step_count]
    return [LevelSpec(level, sides[level], widths[level], 3 * count, *local) for level, *local in steps[:step_count]]


def create_collapsed_gaussian(
    context: PyramidEncoding, latent_count: int
) -> tuple[Float[Tensor, "objects latents"], Float[Tensor, "objects latents"]]:
    """Return the location 0 and the minimum scale, which disable z_1 when the context is views or a partial volume.

    Otherwise z_1 would encode the entire object in training, and the writer would ignore the context.
    """
    zero = context.summary.new_zeros(len(context.summary), latent_count)
    return zero, zero + MIN_SCALE


class PyramidCanvas(NamedTuple):
    levels: Pyramid  # from the level that is written next to the finest
    last_step: int


class LadderWrite(nn.Module):
    """One write step, at one level."""

    def __init__(self, state_size: int, spec: LevelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.global_embedding = nn.Linear(state_size + spec.global_latents, 3 * spec.side * spec.width)
        if spec.latents_per_slab:
            self.slab_embedding = SlabLinear(spec.latents_per_slab, spec.width, gain=0.3)
        if spec.latents_per_cell:
            self.cell_gate = nn.Linear(spec.width, spec.latents_per_cell)
            self.cell_embedding = nn.Linear(spec.latents_per_cell, spec.width, bias=False)
        self.block = BottleneckBlock(spec.width)

    def forward(
        self, hidden: Float[Tensor, "*batch state"], z: Float[Tensor, "*batch latents"], canvas: Tensor
    ) -> Float[Tensor, "*batch x y z width"]:
        side, (global_z, slab_z, cell_z) = self.spec.side, z.split(self.spec.latent_counts, -1)
        slabs = self.global_embedding(torch.cat([hidden, global_z], -1)).unflatten(-1, (3 * side, -1))
        if self.spec.latents_per_slab:
            slabs = slabs + self.slab_embedding(slab_z.unflatten(-1, (3 * side, -1)))
        updated = canvas + broadcast_slabs(slabs)
        if self.spec.latents_per_cell:
            # Gating each cell's latents by the canvas has the effect of a learned prior scale.
            gated_z = cell_z.unflatten(-1, (side, side, side, -1)) * self.cell_gate(canvas).sigmoid()
            updated = updated + self.cell_embedding(gated_z)
        return self.block(updated)


class LadderWriter(nn.Module):
    """The canvas is a feature pyramid. Each level is written, then upsampled and added to the next."""

    event_dim = 4

    def __init__(self, config: Preset, modalities: Modalities) -> None:
        super().__init__()
        self.resolution, (coarse, middle, fine) = modalities.resolution, get_pyramid_widths(config)
        self.specs = create_level_specs(config, self.resolution)
        self.writes = nn.ModuleList(LadderWrite(config.state, spec) for spec in self.specs)
        self.latents, self.local = self.specs[0].global_latents, [sum(spec.latent_counts[1:]) for spec in self.specs]
        self.position_embedding = nn.Parameter(0.1 * torch.randn(*[self.specs[0].side] * 3, coarse))
        self.up_layers = nn.ModuleList([Upsample(coarse, middle), Upsample(middle, fine)])
        self.final_block, self.refine = BottleneckBlock(middle), nn.Linear(fine, 2 * fine)
        self.out, self.symmetry_gate = nn.Linear(2 * fine, 8), nn.Linear(2 * fine, SYMMETRY_FEATURE_COUNT)
        self.voxel_refiner = VoxelRefiner(self.resolution) if isinstance(config, VolumeViewsConfig) else nn.Identity()
        with torch.no_grad():
            self.out.bias.fill_(INITIAL_LOGIT / LOGIT_SCALE)
            self.out.weight.mul_(0.1)
            self.symmetry_gate.weight.mul_(0.1)
            self.symmetry_gate.bias.fill_(0.3 / LOGIT_SCALE)

    def start(self, context: PyramidEncoding) -> PyramidCanvas:
        zero = self.position_embedding.new_zeros(len(context.summary), 1, 1, 1, 1)
        coarse, *finer = context.pyramid or [zero] * 3
        last_step = min(len(self.specs), COMPLETION_STEP_COUNT) if context.voxels else len(self.specs)
        return PyramidCanvas((coarse + self.position_embedding, *finer), last_step)

    def forward(
        self, t: int, hidden: Float[Tensor, "*batch state"], z: Float[Tensor, "*batch latents"], canvas: PyramidCanvas
    ) -> PyramidCanvas:
        levels, last_step = canvas
        if t > last_step:
            return canvas
        levels = self.writes[t - 1](hidden, z, levels[0]), *levels[1:]
        return PyramidCanvas(self._upsample_to(self.specs[t].level, levels) if t < last_step else levels, last_step)

    def develop(self, canvas: PyramidCanvas, context: PyramidEncoding) -> Float[Tensor, "*batch x y z 1"]:
        middle, fine = self._upsample_to(1, canvas.levels)
        (fine,) = self._upsample_to(2, (self.final_block(middle), fine))
        fine = self.refine(fine).relu_()
        logits = self.out(fine)
        if context.symmetry_features is not None:
            predictions = context.symmetry_features.unflatten(-1, (8, SYMMETRY_FEATURE_COUNT))
            logits = logits + (predictions * self.symmetry_gate(fine)[..., None, :]).sum(-1)
        logits = crop_volume(scatter_blocks(LOGIT_SCALE * logits), self.resolution)
        return to_chance(self.voxel_refiner(logits), context.voxels)

    def _upsample_to(self, level: int, levels: Pyramid) -> Pyramid:
        """Merge the coarser levels into `level`."""
        for up in self.up_layers[3 - len(levels) : level]:
            levels = up(normalise(levels[0])) + levels[1], *levels[2:]
        return levels


class LadderRead(nn.Module):
    """One read step, at one level."""

    def __init__(self, spec: LevelSpec, raw_scale_offset: float) -> None:
        super().__init__()
        self.spec, self.raw_scale_offset, width = spec, raw_scale_offset, spec.width
        self.observation_linear, self.canvas_linear = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.hidden_linear = nn.Linear(width, width)
        self.global_head = nn.Linear(3 * spec.side * width, 2 * spec.global_latents)
        if spec.latents_per_slab:
            self.slab_head = SlabLinear(width, 2 * spec.latents_per_slab, gain=0.35)
        if spec.latents_per_cell:
            self.cell_head = nn.Linear(width, 2 * spec.latents_per_cell)

    def forward(self, x: Tensor, canvas: Tensor) -> tuple[Tensor, Tensor]:
        cells = self.hidden_linear((self.observation_linear(x) + self.canvas_linear(normalise(canvas))).relu_()).relu_()
        slabs = 2 * compute_slab_means(cells)
        outputs = [self.global_head(slabs.flatten(-2))]
        if self.spec.latents_per_slab:
            outputs.append(self.slab_head(slabs))
        if self.spec.latents_per_cell:
            outputs.append(self.cell_head(cells))
        loc, raw_scale = torch.cat([output.reshape(*cells.shape[:-4], -1, 2) for output in outputs], -2).unbind(-1)
        return loc, to_posterior_scale(raw_scale + self.raw_scale_offset)


class LadderReader(nn.Module):
    """The guide's reader. Each step compares the observed volume with the current canvas, at that step's level."""

    def __init__(self, core: Core, config: Preset, modalities: Modalities) -> None:
        super().__init__()
        self.encoder = PyramidEncoder(config, 2)
        # A KL warm-up keeps more cell latents active, but only if their posteriors start with a smaller scale.
        raw_scale_offset = -2 if config.kl_warm_up else 0
        self.specs = create_level_specs(config, modalities.resolution)
        self.reads = nn.ModuleList(LadderRead(spec, raw_scale_offset) for spec in self.specs)

    def encode(self, batch: Batch, context: PyramidEncoding) -> Callable[[], Pyramid]:
        """Encode lazily, since a training step that stops after a collapsed z_1 needs no encoding."""
        x = batch.observed
        assert x

        @functools.cache
        def encode_observation() -> Pyramid:
            return tuple(map(normalise, self.encoder(torch.stack([x.values, x.uncertainty], -1))[:2]))

        return encode_observation

    def forward(self, t: int, x: Callable[[], Pyramid], state: State) -> tuple[Tensor, Tensor]:
        read, spec = self.reads[t - 1], self.specs[t - 1]
        if t == 1 and state.context.pyramid:
            return create_collapsed_gaussian(state.context, spec.global_latents)
        if t > state.canvas.last_step:
            zero = state.hidden.new_zeros(sum(spec.latent_counts))
            return zero, zero + 1
        return read(x()[spec.level], state.canvas.levels[0])
