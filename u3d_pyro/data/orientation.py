"""Whether a dataset's objects share an orientation about z, measured from its masks alone.

A silhouette's width varies with twice the camera's azimuth, and the phase gives the object's long axis.
"""

import numpy as np
import torch
from jaxtyping import Int
from numpy import ndarray

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.structures import FOREGROUND_THRESHOLD
from u3d_pyro.utils import subsample_evenly

OBJECT_COUNT, VIEW_COUNT = 64, 12
MIN_COHERENCE = 0.5  # of the phases. It is 1 for parallel axes, and about 1 / sqrt(objects) for random ones.


def has_shared_orientation(dataset: Dataset, objects: Int[ndarray, " objects"]) -> bool:
    objects = subsample_evenly(objects, OBJECT_COUNT)
    view_indices = subsample_evenly(np.arange(dataset.view_counts[objects].min()), VIEW_COUNT)
    views = dataset.views(objects, view_indices[None], ["mask"])
    log_width = (views.mask >= FOREGROUND_THRESHOLD).any(-2).sum(-1).log1p().cpu()
    phasors = torch.exp(2j * views.cameras.azimuth.cpu().deg2rad())
    harmonics = ((log_width - log_width.mean(1, keepdim=True)) * phasors).mean(1)
    return bool(harmonics.sum().abs() > MIN_COHERENCE * harmonics.abs().sum())
