"""The posterior of a photo's camera, and canvases that were sampled under several cameras."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from scipy import ndimage
from torch import Tensor

from u3d_pyro.data.resampling import resize_views
from u3d_pyro.geometry.grid import get_cell_centres
from u3d_pyro.geometry.rotation import wrap_degrees
from u3d_pyro.geometry.sampling import sample_grids
from u3d_pyro.geometry.silhouettes import compute_mask_iou
from u3d_pyro.presets.images.pose_estimator import CROP_SIZE, find_boxes
from u3d_pyro.presets.images.view_reader import stack_image_channels
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Camera, Photo, Views
from u3d_pyro.utils import require

AZIMUTHS, ELEVATIONS = torch.arange(360.0), torch.arange(-90.0, 90.5)  # in degrees
OUTLIER_PROBABILITY = 0.05  # that the estimator is wrong about the azimuth, so that a stated one can overrule it
MODE_WIDTH = 8.0  # degrees over which the azimuth's density is averaged, to find its mode
MAX_FRAMING_DEVIATION = 8.0  # Summed over three Laplace variables, in their scales: about their 99th percentile.
MIN_MASK_IOU = 0.55  # About 5% of held-out objects like the training ones are below it.
MIN_PART_FRACTION = 0.25  # of the largest part's area


@dataclass(frozen=True)
class Poses:
    """Cameras of one photo. The first is the most probable, and the others are samples."""

    cameras: Camera
    framing: Float[Tensor, "poses 3"]  # as `PoseEstimator` defines it


def estimate_camera(run: Run, photo: Views, source: object = "the photo") -> Views:
    """Give a photo its most probable camera.

    Args:
        run: A run that learned from posed images.
        photo: The views of the result of `read_picture`. Other views are returned as they are.
        source: How an error names the photo.

    Returns:
        The view with that camera, which is also the frame of the shapes that `reconstruct` gives for `photo`.
    """
    if not isinstance(photo, Photo):
        return photo
    return Views(sample_poses(run, photo, 1, source).cameras, **photo.images)


@torch.no_grad()
def sample_poses(run: Run, photo: Photo, count: int, source: object) -> Poses:
    """Combine the run's estimator with the stated angles. A framing that it finds plausible is taken as exact."""
    box, estimator = find_boxes(photo.mask)[0], run.pose_estimator
    pixel_size = run.domain.distance / photo.cameras.intrinsics[0, 0]
    stated_framing = torch.cat([(box[:2] - photo.cameras.intrinsics[0, 2:]) * pixel_size, (box[2:] * pixel_size).log()])
    if not (estimator and estimator.is_trained):
        advice = "so one image needs --azimuth, --elevation and the framing of the training views"
        require(photo.has_camera, f"{source}: {run.name} has not learned poses, which only `train` does, {advice}")
        return Poses(photo.cameras.expand(count), stated_framing.expand(count, 3))
    features = _encode_photo(run, photo, source)
    log_ratios = estimator.compute_azimuth_log_prob(features, AZIMUTHS.to(features)[None])[0].cpu()
    weights = (log_ratios.exp() + OUTLIER_PROBABILITY) * run.domain.admits_azimuths(AZIMUTHS)
    azimuth = _sample_angles(AZIMUTHS, weights.log(), photo.azimuth, photo.angle_error, count)
    predicted = estimator(features, azimuth.to(features))
    loc, scale = predicted.loc.cpu(), predicted.scale.cpu()
    low, high = run.domain.elevation_limits
    log_weights = (-(ELEVATIONS - loc[:, :1]).abs() / scale[:, :1]).where(
        ELEVATIONS.clamp(low + 1, high - 1) == ELEVATIONS, -torch.inf
    )
    elevation = _sample_angles(ELEVATIONS, log_weights, photo.elevation, photo.angle_error, count)
    if photo.is_framed and ((stated_framing - loc[0, 1:]).abs() / scale[0, 1:]).sum() < MAX_FRAMING_DEVIATION:
        framing = stated_framing.expand(count, 3)
    else:
        framing = loc[:, 1:].clone()
        framing[1:] = torch.distributions.Laplace(loc[1:, 1:], scale[1:, 1:], False).sample()
    pixels_per_unit = box[2] / framing[:, 2:].exp()
    intrinsics = run.domain.distance * pixels_per_unit.expand(-1, 2), box[:2] - framing[:, :2] * pixels_per_unit
    cameras = Camera.orbit(azimuth, elevation, photo.cameras.size, run.domain.distance)
    return Poses(replace(cameras, intrinsics=torch.cat(intrinsics, -1)), framing)


def _encode_photo(run: Run, photo: Photo, source: object) -> Float[Tensor, "1 features"]:
    """The pose estimator's features of a photo, whose object is first resized to about its size in training."""
    assert run.pose_estimator
    views, scale = Views(photo.cameras, **photo.images), min(1, CROP_SIZE / find_boxes(photo.mask)[0, 2].item())
    height, width = (max(1, round(side * scale)) for side in photo.cameras.size)
    views = run.domain.convert(resize_views(views, (height, width)), source)[None].map(lambda x: x.to(run.device))
    return run.pose_estimator.encode(stack_image_channels(views, run.pose_estimator.modalities)[0])[0]


def _sample_angles(
    grid: Float[Tensor, " angles"],
    log_weights: Float[Tensor, "*#count angles"],
    stated: float | None,
    error: float,
    count: int,
) -> Float[Tensor, " count"]:
    """The mode, and then `count - 1` samples, of the product of `log_weights` with a Gaussian about `stated`."""
    if stated is not None and error < 1:  # the grid's spacing
        return torch.full([count], float(stated))
    if stated is not None:
        log_weights = log_weights - (wrap_degrees(grid - stated) / error).square() / 2
    weights = log_weights.softmax(-1).expand(count, -1)
    kernel = (-(wrap_degrees(grid - grid[:, None]) / MODE_WIDTH).square() / 2).exp()
    mode = (kernel @ weights[0]).argmax(0, keepdim=True)
    return grid[torch.cat([mode, weights[1:].multinomial(1)[:, 0]]) if count > 1 else mode]


def align_canvases(canvases: Float[Tensor, "poses x y z channels"], poses: Poses) -> Float[Tensor, "poses x y z _"]:
    """Rotate about z, scale and shift each canvas, so that the first camera sees it nearly as its own did."""
    cameras, (offsets, log_sizes) = poses.cameras, poses.framing.split([2, 1], -1)
    angles, ratios = (cameras.azimuth - cameras.azimuth[0]).deg2rad(), (log_sizes - log_sizes[0]).exp()
    generator = torch.tensor([[0.0, -1, 0], [1, 0, 0], [0, 0, 0]])
    matrices = ratios[..., None] * torch.matrix_exp(angles[:, None, None] * generator)
    shifts = cameras.pose[..., :3].mT @ F.pad(offsets - ratios * offsets[0], (0, 1))[..., None]
    aligned = []
    for canvas, matrix, shift in zip(canvases, matrices, shifts, strict=True):
        points = (matrix @ get_cell_centres(len(canvas)) + shift).T.to(canvas)
        values = sample_grids(canvas[None], points[None])[0]
        values[:, 0] *= points.abs().amax(-1) <= 1
        aligned.append(values.view_as(canvas))
    return torch.stack(aligned)


@torch.no_grad()
def describe_misfit(run: Run, canvas: Tensor, view: Views) -> str | None:
    """Why a photo, given as a posed `view`, is unlike the training data, judging by a `canvas` inferred from it."""
    labels, _ = ndimage.label(view.mask[0].numpy(force=True) >= FOREGROUND_THRESHOLD, np.ones((3, 3)))
    areas = np.bincount(labels.ravel())[1:]
    if (part_count := (areas > MIN_PART_FRACTION * areas.max()).sum()) > 1:
        return f"its silhouette has {part_count} separate parts"
    view = view.map(lambda tensor: tensor.to(run.device))
    iou = compute_mask_iou(run.model.representation.render(canvas.to(run.device), view.cameras).hit, view).item()
    return f"the inferred shape's silhouette has an IoU of {iou:.2f} with its own" if iou < MIN_MASK_IOU else None
