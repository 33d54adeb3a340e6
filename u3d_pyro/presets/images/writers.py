"""Writers whose canvas is a grid of features."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.nn.layers import (
    CoarseMixer,
    DenseSlabLinear,
    Mixer,
    SlabLinear,
    Upsample,
    broadcast_slabs,
    normalise,
    scatter_blocks,
)
from u3d_pyro.nn.precision import allow_bfloat16
from u3d_pyro.presets.images.colours import ColourDecoder
from u3d_pyro.presets.images.config import Config
from u3d_pyro.presets.images.view_reader import ViewEncoding
from u3d_pyro.structures import Modalities
from u3d_pyro.utils import require

INITIAL_LOGIT = -1.5
LOGIT_SCALE = 6  # Large, because occupancy must change from empty to solid within one cell.
MULTISCALE_LATENT_GAIN = 0.1  # Small, so that the writer learns to read the context before it relies on latents.


class SlabWrite(nn.Module):
    """One write step: adds each slab's latents to the canvas, and a `mixer`'s residual that the state modulates."""

    def __init__(self, config: Config, mixer_class: Callable[[int], nn.Module], has_latents: bool = True) -> None:
        super().__init__()
        self.slab_count, self.latents_per_slab = config.slab_count, config.latents
        self.modulation = nn.Linear(config.state, (1 + self.slab_count) * config.width)
        gain = MULTISCALE_LATENT_GAIN if config.is_multiscale else 0.3
        self.latent_embedding = SlabLinear(config.latents, config.width, gain) if has_latents else None
        self.mixer = mixer_class(config.width)

    def forward(
        self,
        hidden: Float[Tensor, "*batch state"],
        z: Float[Tensor, "*batch latents"],
        canvas: Float[Tensor, "*#batch x y z width"],
    ) -> Float[Tensor, "*batch x y z width"]:
        modulation = self.modulation(hidden).unflatten(-1, (1 + self.slab_count, -1))
        gain, bias = modulation.split([1, self.slab_count], -2)
        skip = canvas
        if self.latent_embedding:
            embedded = self.latent_embedding(z.unflatten(-1, (self.slab_count, self.latents_per_slab)))
            skip, bias = canvas + broadcast_slabs(embedded), bias + embedded
        return skip + self.mixer(torch.addcmul(broadcast_slabs(bias), normalise(canvas), 1 + gain[..., None, None, :]))


class GlobalWrite(nn.Module):
    """The coarsest write: the state and all the latents together give an offset for each slab."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.slab_count, self.latents_per_slab = config.slab_count, config.latents
        self.modulation = nn.Linear(config.state, self.slab_count * config.width)
        self.latent_embedding = DenseSlabLinear(self.slab_count, config.latents, config.width, MULTISCALE_LATENT_GAIN)

    def forward(
        self,
        hidden: Float[Tensor, "*batch state"],
        z: Float[Tensor, "*batch latents"],
        canvas: Float[Tensor, "*#batch x y z width"],
    ) -> Float[Tensor, "*batch x y z width"]:
        embedded = self.latent_embedding(z.unflatten(-1, (self.slab_count, self.latents_per_slab)))
        return canvas + broadcast_slabs(embedded + self.modulation(hidden).unflatten(-1, (self.slab_count, -1)))


def create_writes(config: Config) -> Sequence[nn.Module]:
    """Multiscale writes are global, at an eighth of the resolution, and then all at a quarter."""
    if not config.is_multiscale:
        latent_step_count = config.writes - config.has_level_field
        return [SlabWrite(config, Mixer, has_latents=t < latent_step_count) for t in range(config.writes)]
    coarse = ([GlobalWrite(config)] if config.writes > 2 else []) + [SlabWrite(config, CoarseMixer)]
    fine_steps = range(len(coarse) + 1, config.writes + 1)
    return coarse + [SlabWrite(config, Mixer, has_latents=t < config.writes) for t in fine_steps]  # z_T is the level's.


class GridWriter(nn.Module):
    """Writes features at a quarter of the resolution. A subclass decodes them in `develop`."""

    local: Sequence[int] = ()

    def __init__(self, config: Config, modalities: Modalities) -> None:
        super().__init__()
        require(isinstance(config, Config), f"this writer is for presets that learn from images, not {config.name}")
        self.latents = config.slab_count * config.latents
        self.writes = nn.ModuleList(create_writes(config))

    def start(self, context: ViewEncoding) -> Float[Tensor, "objects x y z width"]:
        """Create the initial canvas.

        Args:
            context: The output of `ViewReader.encode`.

        Returns:
            h_0: the context's coarse features.
        """
        return context.coarse

    def forward(
        self,
        t: int,
        hidden: Float[Tensor, "*batch state"],
        z: Float[Tensor, "*batch latents"],
        canvas: Float[Tensor, "*#batch x y z width"],
    ) -> Float[Tensor, "*batch x y z width"]:
        """Apply one write.

        Args:
            t: The step, from 1.
            hidden: The LSTM state s_t.
            z: The latents z_t.
            canvas: The features h_{t-1}.

        Returns:
            The features h_t.
        """
        return self.writes[t - 1](hidden, z, canvas)


class VolumeWriter(GridWriter):
    """Writes features at a quarter of the resolution, and decodes them to occupancy and albedo.

    Args:
        config: Sets the `resolution`, the feature `width`, the `state` size, the number of `writes`, and the `latents`
            for each slab at each step.
        modalities: Its `colours` is the number of albedo channels.

    Raises:
        InputError: If the preset does not learn from images.
    """

    event_dim = 4

    def __init__(self, config: Config, modalities: Modalities) -> None:
        super().__init__(config, modalities)
        width, fine_width = config.width, config.width // 2
        self.up = Upsample(width, fine_width)
        self.refine = nn.Linear(fine_width, fine_width)
        self.out = nn.Linear(fine_width, 8 * (1 + modalities.colours))
        self.colour_decoder = ColourDecoder(width) if modalities.smooth and modalities.colours else None
        with torch.no_grad():
            self.out.bias.view(8, -1).zero_()[:, 0] = INITIAL_LOGIT / LOGIT_SCALE
            self.out.weight.mul_(0.1)

    def develop(
        self, canvas: Float[Tensor, "*batch x y z width"], context: ViewEncoding
    ) -> Float[Tensor, "*batch 4*x 4*y 4*z channels"]:
        """Decode the features to a volume.

        Args:
            canvas: The features h_t.
            context: The output of `ViewReader.encode`.

        Returns:
            Occupancy and then any albedo channels, from 0 to 1, at the full resolution.
        """
        return self.compute_logits(canvas, context).sigmoid()

    def compute_logits(self, canvas: Tensor, context: ViewEncoding) -> Float[Tensor, "*batch 4*x 4*y 4*z channels"]:
        """Return the logits of occupancy and albedo, from h_t (`canvas`) and the reader's encoding (`context`)."""
        features = self.features(canvas, context)
        blocks = F.linear(features, LOGIT_SCALE * self.out.weight, LOGIT_SCALE * self.out.bias)
        if self.colour_decoder:
            blocks = self.colour_decoder(blocks, features, canvas, context.colours)
        return scatter_blocks(blocks)

    def compute_light(self, canvas: Float[Tensor, "*batch x y z width"]) -> Float[Tensor, "*batch 3"] | None:
        """Return the direction of the object's light times its contrast, from h_t; None if nothing is shaded."""
        return self.colour_decoder.compute_light(canvas) if self.colour_decoder else None

    @allow_bfloat16
    def features(self, canvas: Tensor, context: ViewEncoding) -> Float[Tensor, "*batch 2*x 2*y 2*z fine_width"]:
        """Compute the input of `develop`'s last layer.

        Args:
            canvas: The features h_t, of shape `[*batch, x, y, z, width]`.
            context: The output of `ViewReader.encode`, whose `fine` features are a skip connection.

        Returns:
            `width // 2` channels at half of the resolution.
        """
        features = self.up(normalise(canvas)) + context.fine
        return F.relu(features + self.refine(F.relu(features)))
