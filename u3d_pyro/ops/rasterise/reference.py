"""The reference implementation of rasterisation."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from u3d_pyro.utils import create_constant

NEAR_PLANE = 0.01  # A face is culled if any vertex has a smaller depth.
MIN_AREA = 1e-9  # A face is culled unless twice its area, in squared_distance pixels, is greater.
LOGIT_CUTOFF = math.log(1e4 - 1)  # The sigmoid is 1e-4 at the distance `blur`, and is truncated there.
UNCOVERED_PENALTY = 1e9  # Ranks faces that miss a pixel's centre after all faces that cover it.
EPSILON = 1e-9


def rasterise_faces(
    points: Float[Tensor, "images vertices 3"],  # u, v and depth
    faces: Int[Tensor, "faces 3"],
    height: int,
    width: int,
    blur: float,
    sigmoid: bool,
) -> tuple[Float[Tensor, "images 2 height width"], Int[Tensor, "images height width"]]:
    """Evaluate every (face, pixel) pair in float64, then reduce over faces."""
    corners = points.double()[:, faces].flatten(0, 1)
    index, column, row = _list_face_pixel_pairs(corners.detach(), height, width, blur)
    start = corners[index, :, :2] - (torch.stack([column, row], -1)[:, None] + 0.5)
    end = start.roll(-1, 1)
    sub_areas = _cross(start, end).detach().roll(-1, 1)
    area = sub_areas.sum(1)
    inside = (sub_areas * area[:, None] >= 0).all(1)
    weight = start[:, 0, 0] * 0
    if blur:
        weight = (
            _compute_sigmoid_weight(start, end, inside, blur)
            if sigmoid
            else area.sign() * _compute_area_weight(start, end, blur)
        )

    image, pixel = index // len(faces), row * width + column
    coverage = weight.new_zeros(len(points), 2, height * width)
    coverage = coverage.index_put((image, (area > 0).long(), pixel), weight, accumulate=True)
    depths = corners[index, :, 2].detach()
    uncovered_rank = (UNCOVERED_PENALTY * depths.sum(1) / weight.detach()).where(weight > EPSILON, torch.inf)
    rank = (area / (sub_areas / depths).sum(1)).where(inside, uncovered_rank)
    pixel = pixel + image * height * width
    min_rank = rank.new_full([len(points) * height * width], torch.inf).scatter_reduce(0, pixel, rank, "amin")
    best_face = (index % len(faces)).where((rank == min_rank[pixel]) & rank.isfinite(), -1)
    face_index = torch.full_like(min_rank, -1, dtype=torch.long).scatter_reduce(0, pixel, best_face, "amax")
    return coverage.to(points).unflatten(-1, (height, width)), face_index.view(-1, height, width)


def _cross(first: Float[Tensor, "*batch 2"], second: Float[Tensor, "*batch 2"]) -> Float[Tensor, "*batch"]:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def _list_face_pixel_pairs(
    corners: Float[Tensor, "faces 3 3"], height: int, width: int, blur: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The face, column and row of each pixel within `blur` of a face's bounding box."""
    xy, size = corners[..., :2], create_constant([width, height], corners)
    area = _cross(xy[:, 1] - xy[:, 0], xy[:, 2] - xy[:, 0])
    visible = (corners[..., 2].amin(1) > NEAR_PLANE) & (area.abs() > MIN_AREA)
    low = (xy.amin(1) - blur - 0.5).ceil().clamp(min=0).minimum(size).long()
    span = (xy.amax(1) + blur + 0.5).floor().clamp(min=0).minimum(size).long() - low
    counts = span.prod(1) * visible
    index = torch.repeat_interleave(counts)
    offset = torch.arange(len(index), device=index.device) - (counts.cumsum(0) - counts)[index]
    return index, low[index, 0] + offset % span[index, 0], low[index, 1] + offset // span[index, 0]


def _compute_area_weight(start: Float[Tensor, "pairs 3 2"], end: Float[Tensor, "pairs 3 2"], blur: float) -> Tensor:
    """The signed fraction of a square around the pixel that the face covers, by Green's theorem."""
    (ax, ay), (bx, by) = ((point / (2 * blur) + 0.5).unbind(-1) for point in (start, end))
    top, bottom = ay.clamp(0, 1), by.clamp(0, 1)
    slope = (bx - ax) / (by - ay).where(top != bottom, 1)
    first, last = (
        (ax + slope * (top - ay)).where(top != bottom, ax),
        (ax + slope * (bottom - ay)).where(top != bottom, bx),
    )
    is_vertical = (last - first).abs() < 1e-6
    integrals = [x.clamp(0, 1).square() / 2 + (x - 1).relu() for x in (first, last)]
    mean = (
        ((first + last) / 2)
        .clamp(0, 1)
        .where(is_vertical, (integrals[1] - integrals[0]) / (last - first).where(~is_vertical, 1))
    )
    return ((bottom - top) * mean).sum(1)


def _compute_sigmoid_weight(start: Tensor, end: Tensor, inside: Tensor, blur: float) -> Tensor:
    """The negative log-probability that the face misses the pixel (Liu et al. 2019)."""
    edge = end - start
    fraction = (-(start * edge).sum(-1) / edge.square().sum(-1)).clamp(0, 1)
    squared_distance = (start + fraction[..., None] * edge).square().sum(-1).min(1).values / blur**2
    return F.softplus(LOGIT_CUTOFF * squared_distance.where(inside, -squared_distance)) * (
        inside | (squared_distance < 1)
    )
