"""A network that infers the camera of a photo, from the object's crop alone."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.nn.lift import REFRAMED_HALF_WIDTH, reframe
from u3d_pyro.presets.images.view_reader import create_down_block, stack_image_channels
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Modalities, Views
from u3d_pyro.utils import create_constant

REFRAMED_SIZE, CROP_SIZE, CROP_MARGIN = 64, 48, 1.15  # in pixels, and a factor of the object's size
FEATURE_COUNT = 128
HARMONIC_COUNT = 24  # of the azimuth's log-density
CONDITIONING_HARMONICS = (1, 2, 4)
AZIMUTH_GRID_SIZE = 180
MAX_TRAINING_VIEWS = 2  # of each object
UNITS = (20.0, 0.1, 0.1, 0.2)  # of the elevation in degrees, the two offsets in world units, and the log of the size
MIN_SCALE = 0.03  # in those units


def find_boxes(masks: Float[Tensor, "images height width"]) -> Float[Tensor, "images 3"]:
    """The centre (u, v) and the longer side of each silhouette's bounding box, in pixels."""
    bounds = []
    for is_occupied in ((masks >= FOREGROUND_THRESHOLD).any(dim).byte() for dim in (1, 2)):
        bounds.append([is_occupied.argmax(1), is_occupied.shape[1] - is_occupied.flip(1).argmax(1)])
    (left, right), (top, bottom) = bounds
    return torch.stack([(left + right) / 2, (top + bottom) / 2, (right - left).maximum(bottom - top)], -1)


def compute_harmonics(azimuth: Float[Tensor, "*batch"], orders: object) -> Float[Tensor, "*batch 2*orders"]:
    angles = azimuth.deg2rad()[..., None] * create_constant(orders, azimuth)
    return torch.cat([angles.cos(), angles.sin()], -1)


class PoseEstimator(nn.Module):
    """q(azimuth | crop) q(elevation, framing | azimuth, crop), learned from the cameras of the context views.

    The *framing* is the centre and the log size of the silhouette's bounding box, in world units at the origin.
    The estimator shares no weight with the model or the guide, so its loss does not change their optimum.
    """

    def __init__(self, width: int, modalities: Modalities) -> None:
        super().__init__()
        self.modalities = Modalities(colours=modalities.colours)
        widths = 2 + modalities.colours, width // 2, width, 2 * width
        self.encoder = nn.Sequential(
            *map(create_down_block, widths, widths[1:]),
            nn.Conv2d(2 * width, width, 2, 2),
            nn.Flatten(),
            nn.Linear((CROP_SIZE // 16) ** 2 * width, FEATURE_COUNT),
            nn.LayerNorm(FEATURE_COUNT),
        )
        self.azimuth_head = nn.Linear(FEATURE_COUNT, 2 * HARMONIC_COUNT, bias=False)
        self.hidden = nn.Linear(FEATURE_COUNT + 2 * len(CONDITIONING_HARMONICS), FEATURE_COUNT)
        self.head = nn.Linear(FEATURE_COUNT, 2 * len(UNITS))
        nn.init.zeros_(self.azimuth_head.weight)

    @property
    def is_trained(self) -> bool:
        """False for a run that was trained in a loop of the user's own, which has no such loss."""
        return bool(self.azimuth_head.weight.any())

    def encode(self, images: Float[Tensor, "images channels height width"]) -> tuple[Tensor, Float[Tensor, "images 3"]]:
        """Return the features of each image's crop, and its box. The images are from `stack_image_channels`."""
        boxes, steps = find_boxes(images[:, 0]), (torch.arange(CROP_SIZE, device=images.device) + 0.5) / CROP_SIZE
        points = boxes[:, :2, None] + CROP_MARGIN * boxes[:, 2:, None] * (steps - 0.5)
        u, v = (points * create_constant([[2 / size] for size in images.shape[:1:-1]], points) - 1).unbind(1)
        grid = torch.stack(torch.broadcast_tensors(u[:, None], v[:, :, None]), -1)
        crops = F.grid_sample(images, grid, align_corners=False)
        return self.encoder(crops.contiguous(memory_format=torch.channels_last)), boxes

    def compute_azimuth_log_prob(
        self, features: Float[Tensor, "images features"], azimuth: Float[Tensor, "#images angles"]
    ) -> Float[Tensor, "images angles"]:
        """The log of the ratio of the density at `azimuth`, in degrees, to the uniform one."""
        grid = torch.arange(AZIMUTH_GRID_SIZE, device=features.device) * (360 / AZIMUTH_GRID_SIZE)
        coefficients, orders = self.azimuth_head(features), range(1, HARMONIC_COUNT + 1)
        logits, grid_logits = ((compute_harmonics(x, orders) * coefficients[:, None]).sum(-1) for x in (azimuth, grid))
        return logits - grid_logits.logsumexp(-1, keepdim=True) + math.log(AZIMUTH_GRID_SIZE)

    def forward(
        self, features: Float[Tensor, "#images features"], azimuth: Float[Tensor, " images"]
    ) -> torch.distributions.Laplace:
        """The distribution of the elevation and the framing, `[images, 4]`."""
        inputs = torch.cat([features.expand(len(azimuth), -1), compute_harmonics(azimuth, CONDITIONING_HARMONICS)], -1)
        loc, raw_scale = self.head(F.relu(self.hidden(inputs))).chunk(2, -1)
        units = create_constant(UNITS, loc)
        return torch.distributions.Laplace(units * loc, units * (F.softplus(raw_scale) + MIN_SCALE), False)

    def compute_loss(self, views: Views) -> Float[Tensor, ""]:
        """The negative log-density of the cameras of `[objects, views]`, summed over objects."""
        views = views[:, :MAX_TRAINING_VIEWS].strided(max(1, min(views.cameras.size) // REFRAMED_SIZE), 0, 0)
        images, cameras = reframe(stack_image_channels(views, self.modalities), views.cameras, REFRAMED_SIZE)
        features, boxes = self.encode(images.flatten(0, 1))
        pixel_size, azimuth = 2 * REFRAMED_HALF_WIDTH / REFRAMED_SIZE, cameras.azimuth.flatten()
        framing = (boxes[:, :2] - REFRAMED_SIZE / 2) * pixel_size, (boxes[:, 2:] * pixel_size).log()
        log_prob = self(features, azimuth).log_prob(torch.cat([cameras.elevation.view(-1, 1), *framing], -1)).sum(-1)
        log_prob = log_prob + self.compute_azimuth_log_prob(features, azimuth[:, None])[:, 0]
        return -(views.view_weights.flatten() * log_prob).sum()
