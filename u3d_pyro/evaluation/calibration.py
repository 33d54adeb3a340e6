"""The energy score of sampled solids, and the rank of the true solid among them in six statistics."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from scipy import ndimage
from torch import Tensor

from u3d_pyro.evaluation.metrics import INTERVAL_PROBABILITY, compute_mean_and_error, linearise_ratio
from u3d_pyro.evaluation.solid_depth import render_solid_depth
from u3d_pyro.structures import Camera
from u3d_pyro.utils import require

SOLID_STATISTICS = "volume", "centroid_height", "surface_area", "silhouette_area", "mean_depth", "outline_length"
ELEVATION_RANGE = -20, 50  # degrees
COMPONENT_SAMPLE_COUNT = 4  # Labelling all samples would take longer than every other score together.


def score_solids(
    samples: Bool[Tensor, "draws n n n"], truth: Bool[Tensor, "n n n"], generator: np.random.Generator
) -> dict[str, float]:
    """Score one object's sampled solids against the true one.

    The statistics are `volume`, `centroid_height` and `surface_area`, and the `silhouette_area`, `mean_depth` and
    `outline_length` in one 64 × 64 image from distance 4, at a random azimuth and an elevation from -20° to 50°.

    Args:
        samples: At least two solids, such as `Shapes.samples`. A 90% interval needs at least 19.
        truth: The true solid.
        generator: Samples the camera of the three image statistics, and breaks ties in the ranks.

    Returns:
        `energy_score`, which is `1 - sample_iou - sample_distance / 2` for the samples' mean IoU with `truth` and their
        mean pairwise 1 - IoU; `majority_iou`; the counts of connected `components` and `true_components`; and for each
        statistic, the truth's `<name>_rank` from 0 to 1 and `<name>_coverage`, which is 1 in the central 90%, else 0.

    Raises:
        InputError: If there are fewer than two samples, or their shape is not that of `truth`.
    """
    require(
        len(samples) >= 2 and samples.shape[1:] == truth.shape == truth.shape[:1] * 3,
        f"samples must be [2 or more, n, n, n] and truth [n, n, n], not {list(samples.shape)} and {list(truth.shape)}",
    )
    solids = np.concatenate([np.asarray(samples, bool), np.asarray(truth, bool)[None]])
    draw_count, distances = len(samples), compute_pairwise_distances(solids)
    error, sample_distance = distances[-1, :-1].mean(), distances[:-1, :-1].sum() / (draw_count * (draw_count - 1))
    majority = 2 * solids[:-1].sum(0, np.int32) > draw_count
    component_counts = [ndimage.label(solid, np.ones((3, 3, 3)))[1] for solid in solids[-COMPONENT_SAMPLE_COUNT - 1 :]]
    scores = {
        "energy_score": error - sample_distance / 2,
        "sample_iou": 1 - error,
        "sample_distance": sample_distance,
        "majority_iou": 1 - compute_pairwise_distances(np.stack([majority, solids[-1]]))[0, 1],
        "components": np.mean(component_counts[:-1]),
        "true_components": component_counts[-1],
    }
    camera = Camera.orbit(torch.tensor([generator.uniform(0, 360)]), generator.uniform(*ELEVATION_RANGE))
    for name, values in compute_solid_statistics(solids, camera).items():
        below_count, equal_count = (values < values[-1]).sum(), (values == values[-1]).sum()
        rank = (below_count + generator.uniform(0, equal_count)) / len(values)
        scores |= {f"{name}_coverage": abs(rank - 0.5) < INTERVAL_PROBABILITY / 2, f"{name}_rank": rank}
    return {name: float(value) for name, value in scores.items()}


def summarise_solid_scores(rows: Sequence[Mapping[str, float]]) -> dict[str, float | None]:
    """Average the scores of several objects.

    Args:
        rows: A result of `score_solids` for each object.

    Returns:
        Each score's mean and `spread_ratio`, which is `sample_distance / (1 - sample_iou)`, with standard errors as
        `<key>_se`. For calibrated samples, each coverage is 0.9, each rank 0.5, and `spread_ratio` 1.
    """
    columns = {name: torch.tensor([row[name] for row in rows], dtype=torch.double) for name in rows[0]}
    summary: dict[str, float | None] = {}
    for name, values in columns.items():
        summary |= compute_mean_and_error(name, values)
    return summary | summarise_spread_ratio(columns)


def summarise_spread_ratio(columns: Mapping[str, Float[Tensor, " objects"]]) -> dict[str, float | None]:
    """Return the mean distance between samples over their mean distance to the truth, and its standard error."""
    ratio = linearise_ratio(columns["sample_distance"], 1 - columns["sample_iou"])
    return compute_mean_and_error("spread_ratio", ratio)


def compute_pairwise_distances(masks: Bool[ndarray, "masks *cells"]) -> Float[ndarray, "masks masks"]:
    """Return 1 - IoU of every pair. It is 1 between two empty masks, so that empty samples get no credit."""
    bits = np.packbits(masks.reshape(len(masks), -1), 1)
    words = np.pad(bits, [(0, 0), (0, -bits.shape[1] % 8)]).view(np.uint64)
    overlaps = np.stack([np.bitwise_count(words & row).sum(1, np.int32) for row in words])
    sizes = overlaps.diagonal()
    return (1 - overlaps / (sizes[:, None] + sizes - overlaps).clip(min=1)) * (1 - np.eye(len(masks)))


def compute_solid_statistics(solids: Bool[ndarray, "solids n n n"], camera: Camera) -> dict[str, ndarray]:
    """Return each solid's `SOLID_STATISTICS` in cells, and in pixels of the one `camera`."""
    depth = render_solid_depth(torch.from_numpy(solids), camera)[:, 0].numpy()
    layer_volumes = solids.sum(1, np.int16).sum(1)
    volume, area = layer_volumes.sum(1), _count_cells(depth > 0)
    centroid_height = layer_volumes @ np.arange(solids.shape[-1]) / volume.clip(min=1)
    mean_depth = depth.sum((1, 2)) / area.clip(min=1)
    values = volume, centroid_height, _count_boundary_faces(solids), area, mean_depth, _count_boundary_faces(depth > 0)
    return dict(zip(SOLID_STATISTICS, values, strict=True))


def _count_cells(masks: Bool[ndarray, "masks *cells"]) -> Int[ndarray, " masks"]:
    return np.array([np.count_nonzero(mask) for mask in masks])  # `axis` makes it many times slower.


def _count_boundary_faces(masks: Bool[ndarray, "masks *cells"]) -> Int[ndarray, " masks"]:
    padded = np.pad(masks, [(0, 0)] + [(1, 0)] * (masks.ndim - 1))
    return np.sum([_count_cells(padded ^ np.roll(padded, 1, axis)) for axis in range(1, masks.ndim)], 0)
