"""Estimate the mask of an image that has none, and save it for inspection and reuse."""

import hashlib
import math
import threading
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from u3d_pyro.data.io import sam
from u3d_pyro.data.io.backgrounds import FAINT_OUTLINE, SHADOW, remove_dark_background, remove_plain_background
from u3d_pyro.data.io.masks import EstimatedMask, get_border
from u3d_pyro.utils import require, stage_output, translate_read_errors

MASK_DIRECTORY_SUFFIX = ".estimated-masks"
DOUBTFUL_MASK = "the estimated mask is doubtful"
MAX_NAME_LENGTH = 28  # characters, so that two such names in UTF-8 fit a file name
MAX_PIXEL_COUNT = 768**2
MIN_AREA_FRACTION, MAX_BORDER_FRACTION = 0.005, 0.25
_LOCK = threading.Lock()  # The model is loaded once, and itself uses all threads.


def estimate_mask(image: Image.Image, path: Path, directory: Path | None) -> EstimatedMask:
    """Return the mask of the upright `image` from the file `path`, at any size.

    In `directory`, it is the alpha of a PNG whose name holds a digest of the file. One that is already there is used.
    """
    file = None
    if directory:
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
        object_name = path.resolve().parents[path.parent.name.lower() in ("images", "rgb")].name
        file = directory / f"{object_name[:MAX_NAME_LENGTH]}-{path.stem[-MAX_NAME_LENGTH:]}-{digest}.png".lstrip(".")
        if file.exists():
            with translate_read_errors(file, "a mask"), Image.open(file) as saved:
                require(saved.has_transparency_data, f"{file}: has no transparency; delete it to estimate it again")
                return EstimatedMask(saved.convert("RGBA").getchannel("A"), saved.info.get("doubt", ""))
    image = image.convert("RGB")
    max_side = math.sqrt(MAX_PIXEL_COUNT * max(image.size) / min(image.size))
    image.thumbnail((max_side, max_side), Image.Resampling.BOX)
    mask = _segment(image, path)
    if file:
        (metadata := PngInfo()).add_text("doubt", mask.doubt)
        image.putalpha(mask.alpha)
        with stage_output(file, replace=True) as staged:
            image.save(staged, "PNG", pnginfo=metadata, compress_level=1)
    return mask


def _segment(image: Image.Image, path: Path) -> EstimatedMask:
    mask = remove_plain_background(image)
    if mask is None or mask.doubt in (FAINT_OUTLINE, SHADOW):
        if sam.is_sam_installed():
            with _LOCK:
                mask = sam.segment_object(image)
        else:
            mask = mask or remove_dark_background(image)
            hint = "provide transparency or a mask file, or `pip install 'u3d-pyro[masks]'` to segment it"
            require(mask, f"{path}: has no mask, and its background is not plain; {hint}")
            assert mask
            mask = mask._replace(doubt=f"{mask.doubt}; {hint}")
    foreground = np.asarray(mask.alpha) >= 128
    require(foreground.any(), f"{path}: has no mask, and no object was found in it")
    if foreground.mean() < MIN_AREA_FRACTION:
        return mask._replace(doubt="the object is very small")
    if get_border(foreground).mean() > MAX_BORDER_FRACTION:
        return mask._replace(doubt="it covers much of the image's border")
    return mask
