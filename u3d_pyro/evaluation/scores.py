"""Scores of one object's sampled canvases against its held-out views and its ground-truth volume."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from u3d_pyro.evaluation.metrics import compute_f_score, compute_iou, compute_masked_mean
from u3d_pyro.geometry.grid import find_surface_cells
from u3d_pyro.inference.draws import sample_sensor
from u3d_pyro.inference.objectives import log_mean_exp
from u3d_pyro.likelihoods.prediction import average_views
from u3d_pyro.likelihoods.scoring import compute_log_likelihood
from u3d_pyro.model import Model
from u3d_pyro.nn.lift import carve
from u3d_pyro.renderers.cast import cast
from u3d_pyro.representations.shapes import OCCUPANCY_THRESHOLD, Shapes
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Camera, Views


def compute_view_scores(model: Model, shapes: Shapes, held_out: Views) -> dict[str, Float[Tensor, ""]]:
    """Score the samples' predictions of `[views]` that inference did not use."""
    rendering, kinds = (
        model.projection(shapes.canvases.to(held_out.mask.device), held_out.cameras),
        model.likelihood.kinds,
    )
    likelihood = sample_sensor(model, len(shapes.canvases))
    images = {kind: held_out.pixels(kind) for kind in kinds}
    known = torch.ones_like(held_out.mask, dtype=torch.bool) if held_out.known is None else held_out.known
    is_valid_view, foreground = known.any((-2, -1)), images["mask"] >= FOREGROUND_THRESHOLD
    log_score, foreground_log_score = (
        log_mean_exp(compute_log_likelihood(likelihood, kinds, rendering, views))
        for views in (held_out, replace(held_out, known=foreground))
    )
    predicted = average_views(likelihood, kinds, rendering, held_out.cameras)
    predicted_mask = (predicted.mask >= FOREGROUND_THRESHOLD) & known
    scores = {
        "log_score": compute_masked_mean(log_score, is_valid_view, (0,)),
        "foreground_log_score": compute_masked_mean(foreground_log_score, is_valid_view, (0,)),
        "mask_iou": compute_masked_mean(predicted_mask & foreground, predicted_mask | foreground),
    }
    if "depth" in images:
        error = (predicted.pixels("depth") - images["depth"]).abs()
        scores["foreground_depth_error"] = compute_masked_mean(error, predicted_mask & (images["depth"] > 0))
    if "colour" in images:
        error = predicted.pixels("colour") - images["colour"]
        # One minus each image composited over white.
        inverted = [views.pixels("mask")[..., None] * (1 - views.images["colour"]) for views in (predicted, held_out)]
        scores["psnr"] = _compute_psnr(error, known)
        scores["white_psnr"] = _compute_psnr(inverted[0] - inverted[1], known)
        scores["foreground_psnr"] = _compute_psnr(error, foreground)
    return scores


def _compute_psnr(error: Float[Tensor, "views height width colours"], mask: Tensor) -> Float[Tensor, ""]:
    return -10 * compute_masked_mean(error.square().mean(-1), mask).log10()


def compute_shape_scores(
    predicted: Bool[Tensor, "x y z"], target: Bool[Tensor, "x y z"], prefix: str = ""
) -> dict[str, Float[Tensor, ""]]:
    return {f"{prefix}iou": compute_iou(predicted, target), f"{prefix}f_score": compute_f_score(predicted, target)}


def compute_volume_scores(
    shapes: Shapes, target: Bool[Tensor, "x y z"], cameras: Camera
) -> dict[str, Float[Tensor, ""]]:
    """Score accuracy, and score uncertainty separately on cells that are visible to and occluded from `cameras`."""
    target_views = cast(target, cameras)[None]
    is_free_space, is_surface = (carve(target_views, len(target), use_depth=True)[0] >= 0.5).unbind(-1)
    visible = is_surface & target
    occluded = ~visible & (target | ~is_free_space)
    squared_error = (shapes.occupancy - target.float()).square()
    return compute_shape_scores(shapes.occupancy > OCCUPANCY_THRESHOLD, target) | {
        "seen_disagreement": compute_masked_mean(shapes.disagreement, visible),
        "hidden_disagreement": compute_masked_mean(shapes.disagreement, find_surface_cells(target) & occluded),
        "hidden_brier": compute_masked_mean(squared_error, occluded),
        "hidden_solid_brier": compute_masked_mean(squared_error, occluded & target),
    }
