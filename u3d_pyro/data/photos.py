"""Read one image as the input of a trained run."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool
from numpy import ndarray
from PIL import Image
from PIL.Image import Resampling
from torch import Tensor

from u3d_pyro.data.domain import Domain, measure_extents
from u3d_pyro.data.io import images
from u3d_pyro.data.io.masks import require_clear_border
from u3d_pyro.data.io.scenes import create_views
from u3d_pyro.data.item import Item
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Camera, Photo, Views
from u3d_pyro.structures.photo import DEFAULT_ANGLE_ERROR
from u3d_pyro.utils import MAX_IMAGE_SIZE, PathLike, console, normalise_file_name, require

CROP_MARGIN = 0.5  # of the object's size, on each side. Only the space in view is carved.
MAX_CROP_SCALE = 1.5  # of the training images' size
# Of the largest training silhouette. A smaller object is cropped, since its blur would make it pass for a small one.
MIN_RELATIVE_EXTENT = 0.4
MAX_PHOTO_SIZE = 4096
MIN_OPACITY = 0.98  # A screenshot's rounded corners are transparent, but no silhouette.
Box = tuple[int, int, int, int]  # left, top, right, bottom


def is_picture(path: PathLike) -> bool:
    """Test whether a path names an image file.

    Args:
        path: The path, which need not exist.

    Returns:
        Whether `read_picture` supports its file extension.
    """
    return Path(path).suffix.lower() in images.EXTENSIONS


def read_picture(
    path: PathLike,
    domain: Domain,
    azimuth: float | None = None,
    elevation: float | None = None,
    *,
    mask: PathLike | None = None,
    angle_error: float = DEFAULT_ANGLE_ERROR,
) -> Item:
    """Read one upright image of one object. With no transparency or `mask`, the mask is estimated.

    For a run of `images` it may have any size and crop, and the angles are optional. Any other run needs the framing of
    its training views, and the angles too unless its poses are latent. A grey run takes the luma of a colour image.

    Args:
        path: The image file. Its alpha channel is the default mask.
        domain: The run's `domain`, which sets the camera's distance and the image scale.
        azimuth: The camera's azimuth in degrees.
        elevation: The camera's elevation in degrees, from -90 to 90.
        mask: An image file that is white on the object.
        angle_error: The standard deviation of those angles in degrees; 0 if they are exact.

    Returns:
        An object with one view, which for `images` is a `Photo`.

    Raises:
        InputError: If the run takes no images, an angle is missing or invalid, or the image is unreadable, cannot be
            segmented, or is framed unlike the training images of a run that needs that.
    """
    require(domain.size[0], f"{path}: is an image, but this run was not trained on images")
    needs_angles = domain.posed and not domain.estimates_poses
    require(None not in (azimuth, elevation) or not needs_angles, f"{path}: one image needs --azimuth and --elevation")
    message = f"{path}: azimuth must be finite and elevation -90 to 90, not {azimuth} and {elevation}"
    require(math.isfinite(azimuth or 0) and abs(elevation or 0) <= 90, message)
    require(0 <= angle_error < math.inf, f"angle_error must be zero or more, not {angle_error}")
    image = images.read_image(
        images.ViewFiles(Path(path), None if mask is None else Path(mask)),
        MAX_PHOTO_SIZE if domain.estimates_poses else MAX_IMAGE_SIZE,
        min_opacity=MIN_OPACITY,
    )
    for remark in image.remarks:
        console.print(f"{path}: {remark}")
    alpha = torch.from_numpy(image.pixels[..., 3].copy())
    foreground, (height, width) = alpha >= math.ceil(255 * FOREGROUND_THRESHOLD), alpha.shape
    # The training viewport is fitted inside the image, so padding at the sides has no effect.
    scale = min(height / domain.size[0], width / domain.size[1])
    extent = measure_extents(foreground, (scale * domain.size[0], scale * domain.size[1])).item()
    require(extent, f"{path}: its mask is empty")
    camera = _guess_camera(domain, azimuth, elevation, scale, (height, width))
    is_framed = domain.is_framed(extent)
    size = images.limit_size((height, width), round(max(height, width) / scale))
    box = 0, 0, size[1], size[0]
    if domain.estimates_poses:
        require_clear_border(image.pixels[..., 3], path, "Invert it if it is black on the object, or pad the image")
        domain.require_cameras_in_range(camera, path)
        if extent < MIN_RELATIVE_EXTENT * domain.extents[1] or not is_framed:
            size, box = _find_crop(foreground, MAX_CROP_SCALE * max(domain.size))
        photo = Photo(**vars(_resize_and_crop(camera, image, size, box, domain.colours)), uncropped_mask=alpha)
        views: Views = replace(
            photo, is_framed=is_framed, azimuth=azimuth, elevation=elevation, angle_error=angle_error
        )
    else:
        domain.require_framing(extent, path)
        views = _resize_and_crop(camera, image, size, box, domain.colours)
    item = Item(normalise_file_name(Path(path).stem), views=views, to_user=np.array(domain.to_user), file=Path(path))
    return replace(item, has_estimated_masks=image.is_mask_estimated)


def _guess_camera(
    domain: Domain, azimuth: float | None, elevation: float | None, scale: float, size: images.Size
) -> Camera:
    """Return a `[1]` training camera for an image of `size`, with `scale` of its pixels for each training pixel."""
    angles = (
        domain.azimuths[0] if azimuth is None else azimuth,
        sum(domain.elevations) / 2 if elevation is None else elevation,
    )
    angles = angles if domain.posed else (azimuth or 0, elevation or 0)
    training_camera = Camera.orbit(*angles, domain.size, domain.distance, domain.field_of_view)
    return Camera.facing_centre(training_camera.position, scale * training_camera.intrinsics[0], size)[None]


def _find_crop(foreground: Bool[Tensor, "height width"], max_side: float) -> tuple[images.Size, Box]:
    """Return a size for the image, and a square around the silhouette at that size, of at most `max_side`."""
    corners = np.array(Image.fromarray(foreground.numpy()).getbbox()).reshape(2, 2)
    side = (1 + 2 * CROP_MARGIN) * np.ptp(corners, 0).max()
    factor = min(1, max_side / side)
    height, width = (math.ceil(factor * length) for length in foreground.shape)
    side = round(factor * side)
    left, top = (corners.mean(0) * [width, height] / foreground.shape[::-1] - side / 2).round().astype(int).tolist()
    return (height, width), (left, top, left + side, top + side)


def _resize_and_crop(camera: Camera, image: images.DecodedImage, size: images.Size, box: Box, colours: int) -> Views:
    """Any part of `box` beyond the image is background, since a photo shows the whole object."""

    def resample(array: ndarray) -> Image.Image:
        return Image.fromarray(array).resize(size[::-1], Resampling.BOX).crop(box)

    rgba, (left, top, right, bottom) = resample(image.pixels), box
    pixels = np.asarray(rgba if colours > 1 else rgba.convert("LA").convert("RGBA"))
    known = None if image.known is None else np.asarray(resample(~image.known * np.uint8(255))) == 0
    camera = replace(camera.resized(size).strided(1, top, left), size=(bottom - top, right - left))
    return create_views(camera, pixels[None], known)
