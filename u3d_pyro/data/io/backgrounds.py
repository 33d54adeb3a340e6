"""Separate an object from a background of one colour."""

import numpy as np
from jaxtyping import Bool, Int
from numpy import ndarray
from PIL import Image
from scipy import ndimage

from u3d_pyro.data.io.masks import EstimatedMask, get_border, remove_small_regions

MAX_BACKGROUND_NOISE, MIN_TOLERANCE = 6, 6  # of 255
MIN_PLAIN_BORDER_PERCENT = 80  # A tightly cropped object covers the rest.
JPEG_ARTEFACTS = {9: 0.12, 3: 0.45}  # ringing and colour bleeding: in each window, the fraction of an edge's contrast
MAX_FAINT_FRACTION, MAX_HOLE_FRACTION = 0.1, 0.05  # of the outline, and of the area
FAINT_OUTLINE = "its outline is faint, as with a shadow or a part of the background's colour"
SHADOW, HOLES = "it may include a shadow", "its holes may be parts that have the background's colour"
DARK_PARTS = "it may lack parts that are as dark as the background"
MAX_DARK_LUMA, MAX_BRIGHT_BORDER_FRACTION = 30, 0.25
MIN_SHADOW_BRIGHTNESS, MAX_SHADOW_TINT, MAX_SHADOW_CONTRAST = 0.3, 0.04, 0.03  # relative to the background
SHADOW_FRACTION_RANGE = 0.08, 0.8  # of the rim. With more, the object itself is grey.


def remove_plain_background(image: Image.Image) -> EstimatedMask | None:
    """Return None unless the border of the RGB `image` has one colour."""
    channels = np.moveaxis(np.asarray(image), -1, 0).astype(np.int16)
    background = np.median(get_border(channels), 1).astype(np.int16)[:, None, None]
    distance = abs(channels - background).max(0)
    noise = np.percentile(get_border(distance), MIN_PLAIN_BORDER_PERCENT)
    if noise > MAX_BACKGROUND_NOISE:
        return None
    tolerance = MIN_TOLERANCE + 2 * noise
    foreground = distance > tolerance
    is_exact = np.array_equal(distance > 0, distance > 2 * MIN_TOLERANCE)  # a lossless render with no antialiasing
    # Artefacts are removed only near the outline, or they would cut along inner edges too.
    for window, fraction in () if is_exact else JPEG_ARTEFACTS.items():
        is_artefact = distance < fraction * ndimage.maximum_filter(distance, window)
        foreground &= ~is_artefact | ndimage.minimum_filter(foreground, window)
    foreground = remove_small_regions(foreground)
    # An enclosed region is a hole only if it is as uniform as the border. A white label has shading.
    holes, hole_count = ndimage.label(ndimage.binary_fill_holes(foreground) & ~foreground)
    uniform_counts = np.bincount(holes.ravel(), distance.ravel() <= 2 * noise + 1, hole_count + 1)
    is_filled = np.append(False, (2 * uniform_counts < np.bincount(holes.ravel()))[1:])
    foreground |= is_filled[holes]

    outline = foreground & ~ndimage.binary_erosion(foreground, border_value=1)
    contrast = ndimage.maximum_filter(distance, 3)
    coverage = np.where(outline & (not is_exact), distance / np.maximum(contrast, 1), foreground)
    is_faint = (contrast[outline] < tolerance + 2 * MIN_TOLERANCE).sum() > MAX_FAINT_FRACTION * outline.sum()
    has_holes = ((holes > 0) & ~foreground).sum() > MAX_HOLE_FRACTION * foreground.sum()
    doubts = {FAINT_OUTLINE: is_faint, SHADOW: _has_shadow(channels, background, foreground), HOLES: has_holes}
    doubt = next((doubt for doubt, applies in doubts.items() if applies), "")
    return EstimatedMask(Image.fromarray((255 * coverage).round().astype(np.uint8)), doubt)


def remove_dark_background(image: Image.Image) -> EstimatedMask | None:
    """Threshold the luma of an image whose border is dark but not plain. Return None if it is not dark."""
    foreground = np.asarray(image.convert("L")) > MAX_DARK_LUMA
    is_dark = get_border(foreground).mean() < MAX_BRIGHT_BORDER_FRACTION
    return EstimatedMask(Image.fromarray(foreground * np.uint8(255)), DARK_PARTS) if is_dark else None


def _has_shadow(
    channels: Int[ndarray, "3 height width"], background: Int[ndarray, "3 1 1"], mask: Bool[ndarray, "height width"]
) -> bool:
    """Whether a part of the rim of `mask` is a uniform, darker multiple of the `background` colour."""
    rim = ndimage.minimum_filter(mask, 7) & ~ndimage.minimum_filter(mask, 9)  # clear of the blurred outline
    if not rim.any():
        return False
    ratios, contrast = channels[:, rim] / background[:, 0].clip(1), ndimage.morphological_gradient(channels[1], 5)[rim]
    is_shadow = (ratios.min(0) > MIN_SHADOW_BRIGHTNESS) & (ratios.max(0) < 1) & (np.ptp(ratios, 0) < MAX_SHADOW_TINT)
    low, high = SHADOW_FRACTION_RANGE
    return is_shadow.mean() < high and (is_shadow & (contrast < MAX_SHADOW_CONTRAST * background[1])).mean() > low
