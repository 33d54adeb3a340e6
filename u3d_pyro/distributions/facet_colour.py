"""The distribution of a ray-marched colour pixel."""

import torch
from jaxtyping import Bool, Float
from pyro.distributions import constraints
from torch import Tensor

from u3d_pyro.distributions.pixels import PixelDistribution


class FacetColour(PixelDistribution):
    """The colour of a ray that hits: a Laplace mixture over the three axes of a voxel's face normals.

    Outside `foreground` the colour is 0.
    """

    support = constraints.real_vector

    def __init__(
        self,
        weights: Float[Tensor, "*views 3 height width"],
        colours: Float[Tensor, "*views 3 channels height width"],
        scale: Float[Tensor, "*#views #height #width"],
        foreground: Bool[Tensor, "*#views height width"],
    ) -> None:
        self.weights, self.colours, self.foreground = weights, colours, foreground
        self.scale = torch.atleast_2d(scale)
        super().__init__(weights[..., 0, :, :].shape, (colours.shape[-3],))

    @property
    def mean(self) -> Float[Tensor, "*views height width channels"]:
        return (self.weights.unsqueeze(-3) * self.colours).sum(-4).movedim(-3, -1).where(self.foreground[..., None], 0)

    def log_prob(self, value: Tensor) -> Tensor:
        error = (self.colours - value.movedim(-1, -3).unsqueeze(-4)).abs().sum(-3) / self.scale.unsqueeze(-3)
        min_error = error.detach().amin(-3, keepdim=True)
        log_mixture = (self.weights * (min_error - error).exp()).sum(-3).log() - min_error.squeeze(-3)
        return (log_mixture - self.event_shape[0] * (2 * self.scale).log()).where(self.foreground, 0)

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        shape = self.shape(torch.Size(sample_shape))
        uniform = torch.rand(*shape[:-1], 1, device=self.scale.device)
        x_cumulative, y_cumulative, _ = self.weights.cumsum(-3)[..., None].unbind(-4)
        x_colour, y_colour, z_colour = self.colours.movedim(-3, -1).unbind(-4)
        colour = x_colour.where(uniform < x_cumulative, y_colour.where(uniform < y_cumulative, z_colour))
        noise = self.scale[..., None] * torch.distributions.Laplace(self.scale.new_zeros(()), 1.0).sample(shape)
        return (colour + noise).where(self.foreground[..., None], 0)
