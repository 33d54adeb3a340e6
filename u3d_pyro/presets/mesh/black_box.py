"""The projection of a mesh canvas through a non-differentiable renderer."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.distributions.reinforce import PerturbedCopies
from u3d_pyro.presets.mesh.config import MeshConfig
from u3d_pyro.presets.mesh.projection import MeshProjection, MeshRendering
from u3d_pyro.renderers.rasteriser import Renderer
from u3d_pyro.structures import Camera, Meshes, Modalities, Views
from u3d_pyro.utils import copy_to_device, copy_to_host, create_constant

# Standard deviations of a copy's rotation and spherical harmonics, relative to that of its stretch.
ROTATION_NOISE_SCALE = 2.5
HARMONIC_NOISE_SCALE = 0.13


class BlackBox(MeshProjection):
    """Renders with any function from meshes to images, and estimates its gradient from perturbed copies of the mesh.

    The estimator's variance grows with the dimension of the Gaussian perturbation. So a copy differs only by a linear
    map and low-order spherical harmonics, and the estimate is the gradient's projection onto that subspace.

    Args:
        render: A function from `(meshes, cameras, lights)` to `Views`. It gets CPU tensors and needs no gradient.
        config: Sets the icosphere `level`, the number of `copies`, their `jitter`, and their `pixel_stride`.
        modalities: Selects the lights, and whether albedo is perturbed too.
    """

    has_exact_gradient = False

    def __init__(self, render: Renderer, config: MeshConfig, modalities: Modalities) -> None:
        super().__init__(render, config, modalities)
        self.faces = self.sphere.faces.clone()  # Not a buffer, so it stays on the host.
        self.copy_count, self.jitter = config.copies, config.jitter
        self.trainable_channels = 3 if modalities.painted else 3 + modalities.colours
        self.stride = 1 if modalities.posed else config.pixel_stride or 2  # Posed batches are already strided.

    def forward(self, canvas: Float[Tensor, "*batch vertices channels"], cameras: Camera) -> MeshRendering:
        """Render the canvas and, if it needs a gradient, its perturbed copies.

        Args:
            canvas: Each vertex's position, followed by any albedo channels.
            cameras: `[*batch, views]` cameras.

        Returns:
            The rendered `views`, and the `copies` from which the likelihood estimates a gradient.
        """
        if not (canvas.requires_grad and torch.is_grad_enabled()):
            cameras, (host_canvas,) = _copy_scene_to_host(cameras, canvas)
            return MeshRendering(self._render_canvas(host_canvas, cameras, canvas.device))
        copies, scores = self._perturb_canvas(canvas)
        stride = min(self.stride, *cameras.size)
        row, column = torch.randint(stride, [2]).tolist()
        cameras, (host_canvas, copies) = _copy_scene_to_host(cameras, canvas, copies)
        views = self._render_canvas(host_canvas, cameras, canvas.device)
        copy_views = self._render_canvas(copies, cameras.strided(stride, row, column), canvas.device)
        return MeshRendering(views, PerturbedCopies(copy_views, scores, stride, row, column))

    def _perturb_canvas(
        self, canvas: Float[Tensor, "*batch vertices channels"]
    ) -> tuple[Float[Tensor, "copies *batch vertices channels"], Float[Tensor, "copies *batch 1"]]:
        """Return detached copies, and surrogates with the gradient of their log-density."""
        trainable, vertices = canvas[..., : self.trainable_channels], canvas[..., :3].detach()
        basis = HARMONIC_NOISE_SCALE * self.sphere.sh_basis.to(canvas)
        # Fit the canvas as a linear map of its vertices plus harmonics, in units in which the noise is standard normal.
        gram = vertices.mT @ vertices + 1e-3 * create_constant(torch.eye(3), vertices)
        linear = torch.linalg.solve_ex(gram, vertices.mT)[0] @ trainable
        harmonics = (basis / basis.square().sum(0)).T @ (trainable - vertices @ linear)
        mean = torch.cat([_scale_rotation(linear, 1 / ROTATION_NOISE_SCALE), harmonics], -2) / self.jitter
        noise = torch.randn(self.copy_count, *mean.shape, dtype=canvas.dtype, device=canvas.device)
        offsets = vertices @ _scale_rotation(noise[..., :3, :], ROTATION_NOISE_SCALE) + basis @ noise[..., 3:, :]
        copies = canvas.detach() + F.pad(self.jitter * offsets, (0, canvas.shape[-1] - self.trainable_channels))
        return copies, (noise * mean).sum((-2, -1))[..., None]

    def _render_canvas(self, canvas: Tensor, cameras: Camera, device: torch.device) -> Views:
        views = self.render(Meshes.from_canvas(canvas, self.faces), cameras, self.lights)
        return views.map(lambda tensor: copy_to_device(tensor, device))


def _copy_scene_to_host(cameras: Camera, *canvases: Tensor) -> tuple[Camera, list[Tensor]]:
    """Copy all of the renderer's inputs together, so that the GPU is synchronised once."""
    intrinsics, pose, *copied = copy_to_host(cameras.intrinsics, cameras.pose, *map(Tensor.detach, canvases))
    return Camera(intrinsics, pose, cameras.size), copied


def _scale_rotation(linear: Float[Tensor, "*batch 3 channels"], factor: float) -> Float[Tensor, "*batch 3 channels"]:
    """Multiply the skew-symmetric part of a linear map, an infinitesimal rotation, by `factor`."""
    skew = (linear[..., :3] - linear[..., :3].mT) / 2
    return linear + (factor - 1) * F.pad(skew, (0, linear.shape[-1] - 3))
