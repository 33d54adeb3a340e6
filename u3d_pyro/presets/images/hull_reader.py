"""The guide's reader, which compares the visual hull and the pixels of all views with the current canvas."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.nn.core import Core, State, create_standard_gaussian, to_posterior_scale
from u3d_pyro.nn.layers import DenseSlabLinear, Mixer, SlabLinear, compute_slab_means, gather_blocks, normalise
from u3d_pyro.nn.lift import carve, lift
from u3d_pyro.presets.images.config import Config
from u3d_pyro.presets.images.view_reader import (
    COVERAGE_AXES,
    ViewEncoding,
    compute_view_coverage,
    count_input_channels,
    create_input_images,
)
from u3d_pyro.structures import Batch, Modalities, Views
from u3d_pyro.utils import require

PIXEL_FEATURE_COUNT = 16


class SlabRead(nn.Module):
    """One read step, which compares each cell with the canvas. Its `head` maps the slabs' means to their latents."""

    def __init__(self, width: int, state_size: int, create_head: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.observation_linear = nn.Linear(width, width)
        self.canvas_linear = nn.Linear(width, width)
        self.state_linear = nn.Linear(state_size, width)
        self.head = create_head()

    def forward(
        self, x: Float[Tensor, "*#batch x y z width"], state: State
    ) -> tuple[Float[Tensor, "*batch latents"], Float[Tensor, "*batch latents"]]:
        state_bias = self.state_linear(state.hidden)[..., None, None, None, :]
        cells = F.relu(self.observation_linear(x) + self.canvas_linear(normalise(state.canvas)) + state_bias)
        loc, raw_scale = (part.flatten(-2) for part in self.head(2 * compute_slab_means(cells)).chunk(2, -1))
        return loc, raw_scale


def _create_head(slab_count: int, width: int, outputs: int, is_dense: bool) -> nn.Module:
    """A multiscale read's head. Without its normalisation, training lowers the KL term by killing every ReLU."""
    linear = DenseSlabLinear(slab_count, width, outputs, gain=0.1) if is_dense else SlabLinear(width, outputs, gain=0.1)
    return nn.Sequential(nn.LayerNorm(width, elementwise_affine=False), linear)


class PixelEncoder(nn.Module):
    """Lifts shallow features of every observed pixel. It is small, since it runs on all the views of every step."""

    def __init__(self, config: Config, modalities: Modalities) -> None:
        super().__init__()
        self.resolution, self.modalities = config.resolution, modalities
        self.conv = nn.Conv2d(count_input_channels(modalities), PIXEL_FEATURE_COUNT, 4, 2, 1)
        self.out = nn.Linear(PIXEL_FEATURE_COUNT, config.width)

    def forward(self, views: Views) -> Float[Tensor, "objects x y z width"]:
        images, cameras = create_input_images(views, self.modalities, self.resolution * 3 // 4)
        images = images.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        features = F.relu(self.conv(images)).unflatten(0, cameras.shape)
        return self.out(lift(features * views.view_weights[..., None, None, None], cameras, self.resolution // 4))


class HullReader(nn.Module):
    """The guide's reader for posed images. With the architecture `slabs` it reads masks and depth, but no colour.

    Args:
        core: The model's core, which sets the step count, the state size and the latent count.
        config: Sets the canvas `resolution` and the feature `width`.
        modalities: Selects whether depth is read. Poses must be given.

    Raises:
        InputError: If the preset does not learn from images, or poses are latent.
    """

    def __init__(self, core: Core, config: Config, modalities: Modalities) -> None:
        super().__init__()
        require(isinstance(config, Config), f"HullReader is for presets that learn from images, not {config.name}")
        require(modalities.posed, "HullReader needs given poses; u3d.default_reader gives a reader for latent ones")
        self.resolution, self.use_depth, width = config.resolution, modalities.depth, config.width
        self.carving_embedding = nn.Linear(4**3 * (1 + modalities.depth), width)
        self.coverage_embedding = nn.Linear(len(COVERAGE_AXES), width)
        self.context_embedding = nn.Linear(width, width)
        slab_count = config.slab_count
        outputs = 2 * core.latents // slab_count
        read_count = core.step_count - (config.has_level_field and core.step_count > 1)
        self.latents, self.raw_scale_offset, self.pixel_encoder = core.latents, 0.0, None
        heads: list[Callable[[], nn.Module]]
        if config.is_multiscale:
            self.raw_scale_offset = 1.04  # Scales start at 1, so that only the latents that are useful come into use.
            self.pixel_encoder = PixelEncoder(config, modalities)
            self.mixer: nn.Module = nn.Sequential(nn.ReLU(), nn.Linear(width, width))
            heads = [partial(_create_head, slab_count, width, outputs, t == 0) for t in range(read_count)]
        else:
            self.mixer = Mixer(width)
            heads = [partial(SlabLinear, width, outputs, gain=0.35)] * read_count
        self.reads = nn.ModuleList(SlabRead(width, core.size, head) for head in heads)

    def encode(self, batch: Batch, context: ViewEncoding) -> Float[Tensor, "objects x y z width"]:
        """Encode the observation, once for all steps.

        Args:
            batch: Its `observed` views are read.
            context: The model's encoding of the context.

        Returns:
            Features at a quarter of the canvas resolution.
        """
        assert batch.observed
        # The multiscale reader has the context only through its encoding, which saves carving it again.
        view_sets = [batch.context, batch.observed] if batch.context and not self.pixel_encoder else [batch.observed]
        carving = torch.stack([carve(views, self.resolution, self.use_depth) for views in view_sets]).amax(0)
        carving[..., 0] = 1 - carving[..., 0]
        coverage = 4 * torch.stack([compute_view_coverage(views) for views in view_sets]).amax(0) - 2
        x = 2 * self.carving_embedding(gather_blocks(carving, 4)) + self.context_embedding(normalise(context.coarse))
        x = x + self.coverage_embedding(coverage)[:, None, None, None]
        if self.pixel_encoder:
            x = x + self.pixel_encoder(batch.observed)
        return normalise(x + self.mixer(x))

    def forward(
        self, t: int, x: Float[Tensor, "*#batch x y z width"], state: State
    ) -> tuple[Float[Tensor, "*batch latents"], Float[Tensor, "*batch latents"]]:
        """Predict the posterior of z_t.

        Args:
            t: The step, from 1.
            x: The output of `encode`.
            state: The state after step `t - 1`.

        Returns:
            The location and the scale of z_t.
        """
        if t > len(self.reads):  # The likelihood marginalises the level field, so its posterior is its prior.
            return create_standard_gaussian(state, self.latents)
        loc, raw_scale = self.reads[t - 1](x, state)
        return loc, to_posterior_scale(raw_scale + self.raw_scale_offset)
