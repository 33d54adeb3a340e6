"""Segment the main object of a photo with SAM 2.1 (Ravi et al. 2024), which the extra `[masks]` provides."""

import functools
import importlib.util
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from u3d_pyro.data.io.masks import EstimatedMask, remove_small_regions
from u3d_pyro.utils import InputError

MODEL_NAME = "facebook/sam2.1-hiera-tiny"
SMALL_INPUT_SIZE, LARGE_INPUT_SIZE = 384, 512  # It was trained at 1,024, but masks end up far smaller than that.
PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SEED_POINTS = ((0.5, 0.5), (0.35, 0.5), (0.65, 0.5), (0.5, 0.35), (0.5, 0.65))
MAX_SIDE_COVERAGE = 0.4
MIN_QUALITY = 0.85  # SAM's own estimate of its IoU, times the stability


def is_sam_installed() -> bool:
    return importlib.util.find_spec("transformers") is not None


@functools.cache
def _load_model(input_size: int) -> Any:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It warns that the checkpoint also has weights for video.
    try:
        config: Any = transformers.Sam2Config.from_pretrained(MODEL_NAME)
        config.prompt_encoder_config.image_size = input_size
        config.vision_config.backbone_feature_sizes = [[input_size // stride] * 2 for stride in (4, 8, 16)]
        return transformers.Sam2Model.from_pretrained(MODEL_NAME, config=config)
    except OSError as error:
        raise InputError(f"{MODEL_NAME}, which segments photos, cannot be downloaded: {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


@torch.no_grad()
def segment_object(image: Image.Image) -> EstimatedMask:
    """Prompt with points near the centre, choose the most plausible mask, and refine it by its bounding box."""
    input_size = SMALL_INPUT_SIZE if max(image.size) <= SMALL_INPUT_SIZE else LARGE_INPUT_SIZE
    model, resized = _load_model(input_size), image.resize((input_size, input_size), Image.Resampling.BICUBIC)
    pixels = (torch.from_numpy(np.array(resized)) / 255 - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)
    embeddings = model.get_image_embeddings(pixels.movedim(-1, 0)[None])
    points = input_size * torch.tensor(SEED_POINTS)[None, :, None]
    output = model(image_embeddings=embeddings, input_points=points, input_labels=torch.ones(points.shape[:3]).long())
    logits = output.pred_masks[0].flatten(0, 1)
    masks = (logits > 0).float()
    # An object may leave the image on one side. The floor or a wall reaches several.
    sides = torch.stack([masks[:, 0], masks[:, -1], masks[..., 0], masks[..., -1]], 1).mean(2)
    clearance = (1 - (sides.sum(1) - sides.amax(1)) / MAX_SIDE_COVERAGE).clamp(min=0.01)
    quality = output.iou_scores.flatten() * _compute_stability(logits)
    best = masks[(quality * masks.mean((1, 2)) * clearance).argmax()]  # Area favours a whole over its parts.
    if not best.any():
        return EstimatedMask(Image.new("L", image.size))
    output = model(
        image_embeddings=embeddings, input_boxes=input_size * _get_bounding_box(best), multimask_output=False
    )
    logits = F.interpolate(output.pred_masks[0], (image.height, image.width), mode="bilinear")[0]
    is_confident = output.iou_scores.item() * _compute_stability(logits).item() >= MIN_QUALITY
    mask = Image.fromarray(remove_small_regions(logits[0].numpy() > 0) * np.uint8(255))
    return EstimatedMask(mask, "" if is_confident else "the segmentation model has low confidence")


def _compute_stability(logits: Float[Tensor, "masks height width"]) -> Float[Tensor, " masks"]:
    """The IoU of each mask at a higher and a lower threshold."""
    return (logits > 1).sum((1, 2)) / (logits > -1).sum((1, 2)).clamp(min=1)


def _get_bounding_box(mask: Float[Tensor, "side side"]) -> Float[Tensor, "1 1 4"]:
    """Left, top, right and bottom, as fractions of the side."""
    corners = mask.nonzero().flip(1)
    return torch.cat([corners.amin(0), corners.amax(0) + 1])[None, None] / len(mask)
