"""Convert mask images to coverage, whichever values or colours they use."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt8
from numpy import ndarray
from PIL import Image, ImageChops
from scipy import ndimage

from u3d_pyro.utils import require

MAX_LABEL_COUNT = 64  # A mask with more distinct values has soft edges. One with no larger value has only labels.
MAX_JPEG_NOISE, MIN_JPEG_LABEL_SIDE = 8, 512  # JPEG keeps such small values only as means of 8 × 8 blocks.
MAX_TRANSPARENT_FRACTION = 0.25  # of a mask's foreground; with more, the mask is no silhouette of the image's alpha
MAX_BORDER_COVERAGE = 0.9
MIN_REGION_FRACTION = 0.02  # of the largest region's area


class EstimatedMask(NamedTuple):
    alpha: Image.Image
    doubt: str = ""  # why it may be wrong


def remove_small_regions(mask: Bool[ndarray, "height width"]) -> Bool[ndarray, "height width"]:
    regions, _ = ndimage.label(mask, np.ones((3, 3)))
    areas = np.bincount(regions.ravel(), mask.ravel())
    return mask & (areas >= MIN_REGION_FRACTION * areas.max())[regions]


def get_border(images: Shaped[ndarray, "*batch height width"]) -> Shaped[ndarray, "*batch pixels"]:
    return np.concatenate([images[..., 0, :], images[..., -1, :], images[..., 0], images[..., -1]], -1)


def require_clear_border(mask: UInt8[ndarray, "height width"], source: object, hint: str) -> None:
    message = f"{source}: its mask covers the border, so it is inverted or no silhouette. {hint}"
    require(get_border(mask).mean() < 255 * MAX_BORDER_COVERAGE, message)


def decode_mask(mask: Image.Image, path: Path, full_size: tuple[int, int], remarks: list[str]) -> Image.Image:
    """Return a mask's alpha channel, or else its contrast to the background value. All labels are foreground."""
    grey = _convert_to_grey(mask)
    counts, array = np.fromiter(grey.histogram(), int), np.asarray(grey)
    values = np.flatnonzero(counts)
    low, high, is_jpeg = values[0], values[-1], mask.format == "JPEG"
    if len(values) <= 2 and not is_jpeg:
        return Image.fromarray((array > (low if low < high else 0)) * np.uint8(255))
    listing = f"{path}: has the values {str(values[:10].tolist())[1:-1]}{', ...' * (len(values) > 10)}"
    require(
        not (is_jpeg and 0 < high <= MAX_JPEG_NOISE and min(full_size) < MIN_JPEG_LABEL_SIDE),
        f"{listing}, which JPEG compression does not preserve; save masks as PNG, or with 0 and 255",
    )
    has_few_values, labels = len(values) <= MAX_LABEL_COUNT and not is_jpeg, values[1:-1]
    background = np.median(get_border(array)) if low else 0
    background = background if background < high / 2 else low
    if not has_few_values:  # Rare values, and those near either end, are noise.
        is_common = counts[labels] > 0.02 * (array.size - counts[low])
        labels = labels[is_common & (labels > background + 0.1 * high) & (labels < 0.85 * high)]
    if len(labels):  # A value that fills a region is a label. One that occurs only along edges is partial coverage.
        labels = labels[4 * _count_interior_pixels(array)[labels] > counts[labels]]
    if high < MAX_LABEL_COUNT or (has_few_values and len(labels)):
        border_counts = np.bincount(get_border(array))
        is_border_uniform = border_counts.max() >= 0.9 * border_counts.sum()
        require(is_border_uniform or low == 0, f"{listing}, none of which is plainly the background; make it 0")
        remarks.append("joined the labels of the mask into one silhouette")
        return Image.fromarray((array != (border_counts.argmax() if is_border_uniform else 0)) * np.uint8(255))
    full = labels.min(initial=high)  # With soft edges, the darkest label is full coverage.
    coverage = ((np.arange(256) - background) / max(full - background, 1)).astype(np.float32)
    if is_jpeg:  # Removes ringing artefacts, which are not partial coverage.
        coverage = 1.2 * coverage - 0.1
    table = (255 * coverage.clip(0, 1)).round().astype(np.uint8)
    return Image.frombytes("L", grey.size, array.tobytes().translate(table.tobytes()))


def combine_masks(alpha: Image.Image, mask: Image.Image) -> tuple[Image.Image, Bool[ndarray, "height width"] | None]:
    """Return the silhouette of an image that has both transparency and a mask file, and its known pixels."""
    is_opaque, is_kept = np.asarray(alpha) >= 128, np.asarray(mask) >= 128
    if (is_kept & ~is_opaque).sum() <= MAX_TRANSPARENT_FRACTION * is_kept.sum():
        return ImageChops.darker(alpha, mask), None
    is_inverse = (is_opaque & ~is_kept).sum() > 0.9 * (is_opaque | ~is_kept).sum()
    return alpha, None if is_inverse else is_kept  # In nerfstudio and COLMAP, a mask is black on pixels to ignore.


def _convert_to_grey(mask: Image.Image) -> Image.Image:
    if mask.mode in ("1", "L") and not mask.has_transparency_data:
        return mask.convert("L")
    if mask.mode.startswith(("I", "F")):  # Rounding up keeps small labels distinct from the background.
        values = np.nan_to_num(np.asarray(mask, float)).clip(0)
        return Image.fromarray(np.ceil(values * 255 / max(values.max(), 1e-9)).clip(0, 255).astype(np.uint8))
    mask = mask.convert("RGBA")
    if (alpha := mask.getchannel("A")).getextrema()[0] != 255:
        return alpha
    colours = np.moveaxis(np.asarray(mask)[..., :3], 2, 0).astype(np.int16, order="C")
    grey = colours.max(0)
    if grey.min() and (grey != colours.min(0)).any():  # A colour map, whose background is not black.
        background = np.median(get_border(colours), 1)
        if mask.getcolors(2):
            background = colours.reshape(3, -1)[:, np.asarray(mask.convert("L")).argmin()]
        grey = abs(colours - background[:, None, None]).max(0)
    return Image.fromarray(grey.astype(np.uint8))


def _count_interior_pixels(grey: UInt8[ndarray, "height width"]) -> Int[ndarray, " 256"]:
    """Count, for each value from 1 to 254, the pixels whose four neighbours have that value too."""
    centre = grey[1:-1, 1:-1]
    is_interior = (centre > 0) & (centre < 255)
    for neighbour in (grey[:-2, 1:-1], grey[2:, 1:-1], grey[1:-1, :-2], grey[1:-1, 2:]):
        is_interior &= centre == neighbour
    return np.bincount(centre[is_interior], minlength=256)
