"""Baselines that use no model. The mean shape and retrieval need ground-truth training volumes."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from torch import Tensor

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.nn.lift import carve
from u3d_pyro.structures import Views
from u3d_pyro.utils import split_into_chunks

CHUNK_SIZE = 64  # objects
VIEW_CHUNK_SIZE = 512
THUMBNAIL_SIZE = 16  # pixels per side


def compute_mean_shape(dataset: Dataset) -> Bool[Tensor, "x y z"]:
    """Binarise the mean training volume at the threshold that maximises the mean training IoU."""
    indices = dataset.split("train")
    chunks = list(split_into_chunks(indices, CHUNK_SIZE))
    mean = sum(dataset.volumes(chunk).sum(0) for chunk in chunks) / torch.tensor(len(indices))
    candidates = (mean > torch.linspace(0.05, 0.95, 19).view(-1, 1, 1, 1)).flatten(1).float()
    iou_sums = torch.zeros(len(candidates))
    for chunk in chunks:
        volumes = dataset.volumes(chunk).flatten(1).float()
        intersection = volumes @ candidates.T
        union = volumes.sum(1, keepdim=True) + candidates.sum(1) - intersection
        iou_sums += (intersection / union.clamp(min=1)).sum(0)
    return candidates[iou_sums.argmax()].view_as(mean).bool()


def compute_visual_hull(views: Views, resolution: int) -> Bool[Tensor, "objects x y z"]:
    """Return the cells that project onto the background of no mask."""
    return carve(views, resolution, use_depth=False)[..., 0] < 0.5


def find_nearest_training_objects(
    dataset: Dataset, indices: Int[ndarray, " objects"], contexts: Int[ndarray, "objects views"], kinds: tuple[str, ...]
) -> Int[ndarray, " objects"]:
    """Return, for each object, the training object whose images are nearest to its views `contexts`."""
    chunks = split_into_chunks(np.arange(len(indices)), CHUNK_SIZE)
    queries = torch.cat([_compute_thumbnails(dataset.views(indices[rows], contexts[rows], kinds)) for rows in chunks])
    queries = queries.flatten(0, 1)
    min_distance, nearest = torch.full((len(indices),), torch.inf), torch.zeros(len(indices), dtype=torch.long)
    for chunk in split_into_chunks(dataset.split("train"), CHUNK_SIZE):
        distances = torch.full((len(queries), len(chunk)), torch.inf)
        positions, view_indices = dataset.enumerate_views(chunk)
        for rows in split_into_chunks(np.arange(len(positions)), VIEW_CHUNK_SIZE):
            thumbnails = _compute_thumbnails(dataset.views(chunk[positions[rows]], view_indices[rows, None], kinds))
            columns = torch.from_numpy(positions[rows]).expand(len(queries), -1)
            distances.scatter_reduce_(1, columns, torch.cdist(queries, thumbnails[:, 0]), "amin")
        distance, index = distances.view(*contexts.shape, len(chunk)).sum(1).min(1)
        nearest = nearest.where(min_distance <= distance, torch.from_numpy(chunk)[index])
        min_distance = min_distance.minimum(distance)
    return nearest.numpy()


def _compute_thumbnails(views: Views) -> Float[Tensor, "objects views features"]:
    channels = [views.mask[..., None]]
    if views.colour is not None:
        channels.append(views.colour)
    if views.depth is not None:
        channels.append((views.depth - views.mask * views.cameras.position.norm(dim=-1)[..., None, None])[..., None])
    images = torch.cat(channels, -1).flatten(0, 1).movedim(-1, 1)
    return F.adaptive_avg_pool2d(images, THUMBNAIL_SIZE).flatten(1).unflatten(0, views.cameras.shape)
