"""Decode image files to colour, mask and depth arrays."""

import functools
import os
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8, UInt16
from numpy import ndarray
from PIL import ExifTags, Image, ImageFilter, ImageOps, ImageStat
from PIL.Image import Resampling, Transpose

from u3d_pyro.data.io.arrays import open_arrays
from u3d_pyro.data.io.mask_estimation import DOUBTFUL_MASK, estimate_mask
from u3d_pyro.data.io.masks import combine_masks, decode_mask
from u3d_pyro.utils import get_natural_sort_key, require, translate_read_errors

EXTENSIONS = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".tif", ".tiff", ".bmp")
DOWNSCALE_FACTORS = (2, 4, 8, 16)  # nerfstudio's directories images_2, masks_2, depths_2, ...
MASK_DIRECTORIES = ("masks", "mask", *(f"masks_{factor}" for factor in DOWNSCALE_FACTORS))
MAX_PIXEL_COUNT = 80_000_000
DECODE_ERRORS = (SyntaxError, Image.DecompressionBombError)  # Pillow raises SyntaxError for a corrupt PNG.
Size = tuple[int, int]  # height, width
# The transpose that displays each EXIF orientation upright.
EXIF_TRANSPOSES = {2: Transpose.FLIP_LEFT_RIGHT, 3: Transpose.ROTATE_180, 4: Transpose.FLIP_TOP_BOTTOM}
EXIF_TRANSPOSES |= {5: Transpose.TRANSPOSE, 6: Transpose.ROTATE_270, 7: Transpose.TRANSVERSE, 8: Transpose.ROTATE_90}


class DecodedImage(NamedTuple):
    pixels: UInt8[ndarray, "height width 4"]  # RGB and mask
    depth: Float[ndarray, "height width"] | None
    known: Bool[ndarray, "height width"] | None
    original_size: Size
    size_mismatch: tuple[Size, Size] | None  # the sizes of the mask file and the image, if they differ
    orientation: int  # the EXIF orientation of `pixels`
    bit_depth: int | None  # the number of bits that a 16-bit file uses
    remarks: list[str]
    is_mask_estimated: bool


class ViewFiles(NamedTuple):
    """The files of one view."""

    image: Path
    mask: Path | None = None
    depth: Path | None = None
    depth_scale: float = 1.0  # the depth of one unit in the depth file
    ignore_mask: Path | None = None  # white on the pixels to ignore
    transparent_values: tuple[int, ...] = ()  # grey levels that mark the background


class PathResolver:
    """Resolves paths written on other systems: with backslashes, in any case or Unicode form, or with no extension."""

    def __init__(self) -> None:
        self._index_directory: Callable[[Path], dict[str, Path]] = functools.lru_cache(64)(_index_directory)

    def find(self, directory: Path, reference: str) -> Path | None:
        """Resolve `reference` in `directory`. An absolute path that does not exist is matched by its trailing parts."""
        if not (reference.startswith("/") or "\\" in reference or ":" in reference):
            return self._resolve_parts(directory, tuple(part for part in reference.split("/") if part not in ("", ".")))
        path = PureWindowsPath(reference)
        if not path.anchor:
            return self._resolve_parts(directory, path.parts)
        matches = (self._resolve_parts(directory, path.parts[start:]) for start in range(1, len(path.parts)))
        return Path(reference) if Path(reference).is_file() else next(filter(None, matches), None)

    def find_mask(self, directory: Path, image_name: str) -> Path | None:
        """Find `image_name` in a mask subdirectory, with any extension or, as in COLMAP, with a second one."""
        if not (present := [masks for masks in MASK_DIRECTORIES if masks in self._index_directory(directory)]):
            return None
        path = PureWindowsPath(image_name)
        names = (f"{masks}/{name}" for masks in present for name in (path, path.with_suffix("")))
        return next(filter(None, (self.find(directory, name) for name in names)), None)

    def find_siblings(self, file: Path, names: Iterable[str]) -> list[Path | None]:
        entries = self._index_directory(file.parent)
        return [entries.get(_fold_name(name)) for name in names]

    def find_downscaled(self, directory: Path, prefix: str, name: str) -> tuple[Path | None, int]:
        """Find the largest copy of `name` in `<prefix>_2`, `<prefix>_4`, ..., and return it with its factor."""
        files = ((self.find(directory, f"{prefix}_{factor}/{name}"), factor) for factor in DOWNSCALE_FACTORS)
        return next(((file, factor) for file, factor in files if file), (None, 1))

    def _resolve_parts(self, path: Path, parts: tuple[str, ...]) -> Path | None:
        for part in parts:
            entries = self._index_directory(path)
            child = path / part if part == ".." else entries.get(part) or entries.get(_fold_name(part))
            if child is None:
                return None
            path = child
        return path if parts else None


def list_images(directory: Path) -> list[Path]:
    """Return the directory's image files that are not hidden, in natural order."""
    files = (
        file for file in directory.iterdir() if file.suffix.lower() in EXTENSIONS and not file.name.startswith(".")
    )
    return sorted(files, key=lambda file: get_natural_sort_key(file.name))


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _index_directory(path: Path) -> dict[str, Path]:
    """Map exact names, case-folded names and case-folded image stems to entries, in that order of priority."""
    files = {name: path / name for name in sorted(os.listdir(path))} if path.is_dir() else {}  # noqa: PTH208
    stems = {_fold_name(file.stem): file for file in files.values() if file.suffix.lower() in EXTENSIONS}
    return stems | {_fold_name(name): file for name, file in files.items()} | files


def has_same_aspect(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Return whether two sizes have the same aspect ratio, to within one pixel."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


def limit_size(size: Size, max_side: int) -> Size:
    """Scale `size` down until neither side exceeds `max_side`."""
    factor = min(1, max_side / max(size))
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def read_image(
    files: ViewFiles,
    max_side: int,
    *,
    declared_size: tuple[float, float] | None = None,
    apply_exif: bool = True,
    invert_mask: bool = False,
    min_bit_depth: int = 8,
    min_opacity: float = 1.0,
    mask_directory: Path | None = None,
) -> DecodedImage:
    """Decode one view. Its silhouette is the image's alpha channel or the mask file, or else is estimated.

    Args:
        files: The image, mask and depth files.
        max_side: The maximum output height and width, in pixels.
        declared_size: The height and width in the scene's metadata. It overrides `apply_exif` if only the stored or
            only the upright image has its aspect ratio.
        apply_exif: Apply the EXIF orientation.
        invert_mask: Invert the silhouette.
        min_bit_depth: The fewest bits that a 16-bit file is taken to use.
        min_opacity: The mean alpha from which the image counts as opaque, so that its alpha is no silhouette.
        mask_directory: Where an estimated mask is saved.
    """
    path, remarks, known, depth, mask_size = files.image, list[str](), None, None, None
    image, size, orientation = _open_image(path, max_side)
    if orientation > 4 and declared_size:
        stored_matches, upright_matches = (has_same_aspect(option, declared_size) for option in (size, size[::-1]))
        apply_exif = apply_exif if stored_matches == upright_matches else upright_matches
    image, bit_depth = convert_to_rgba(image, path, min_bit_depth)
    if bit_depth not in (None, 16):
        remarks.append(f"read the 16-bit image as having {bit_depth} significant bits")

    def align_layer(layer: Image.Image, layer_orientation: int, file: Path) -> Image.Image:
        """Orient a mask or depth map like the stored image. One without a tag may match the upright image instead."""
        layers = [_transpose(layer, layer_orientation)]
        if orientation != 1:
            restored = _transpose(layers[0], _invert_orientation(orientation))
            layers = [restored] if layer_orientation != 1 else [restored, layer] if apply_exif else [layer, restored]
        layers = [layer for layer in layers if has_same_aspect(layer.size[::-1], size)]
        require(
            layers, f"{file}: is {format_size(layer.size[::-1])}, not proportional to its {format_size(size)} image"
        )
        if len(layers) == 1 or layer.mode == "F":
            return layers[0]
        return layers[_measure_outline_contrast(image, layers[1]) > 1.5 * _measure_outline_contrast(image, layers[0])]

    def read_mask(file: Path) -> tuple[Image.Image, Size]:
        mask, full_size, mask_orientation = _open_image(file, max_side)
        mask = align_layer(decode_mask(mask, file, full_size, remarks), mask_orientation, file)
        oriented_size = full_size if has_same_aspect(full_size, size) else full_size[::-1]
        return mask.resize(image.size, Resampling.BOX), oriented_size

    alpha = image.getchannel("A")
    if files.transparent_values:  # Comparing packed colours is several times faster than comparing channels.
        colours = np.asarray(image).view("<u4")[..., 0] & 0xFFFFFF
        is_kept = np.all([colours != 0x010101 * value for value in files.transparent_values], 0)
        alpha = Image.fromarray(np.asarray(alpha) * is_kept)
    is_opaque, is_mask_estimated = ImageStat.Stat(alpha).mean[0] >= 255 * min_opacity, False
    if files.mask:
        mask, mask_size = read_mask(files.mask)
        alpha, known = (mask, None) if is_opaque else combine_masks(alpha, mask)
    elif is_opaque:
        alpha, doubt = estimate_mask(_transpose(image, orientation), path, mask_directory)
        alpha = _transpose(alpha, _invert_orientation(orientation)).resize(image.size, Resampling.BILINEAR)
        is_mask_estimated, invert_mask = True, False
        remarks += [f"{DOUBTFUL_MASK}: {doubt}"] * bool(doubt)
    if files.ignore_mask:
        known = (np.asarray(read_mask(files.ignore_mask)[0]) < 128) & (True if known is None else known)
    if files.mask or files.transparent_values or is_opaque or invert_mask:
        image.putalpha(ImageOps.invert(alpha) if invert_mask else alpha)

    def resize_layer(layer: Image.Image, method: Resampling) -> ndarray:
        layer = layer.resize(limit_size(size, max_side)[::-1], method)  # Pillow premultiplies colour by alpha.
        return np.asarray(_transpose(layer, orientation if apply_exif else 1))

    if files.depth:  # Nearest neighbour, because a mean across an edge would lie on neither surface.
        depth = resize_layer(align_layer(Image.fromarray(_read_depth(files.depth)), 1, files.depth), Resampling.NEAREST)
        depth = depth * np.float32(files.depth_scale)
    if known is not None:
        known = None if known.all() else resize_layer(Image.fromarray(known * np.uint8(255)), Resampling.BOX) == 255
        remarks += ["marked the pixels that a mask excludes as missing"] * (known is not None)
    return DecodedImage(
        resize_layer(image, Resampling.BOX),
        depth,
        known,
        size[::-1] if apply_exif and orientation > 4 else size,
        (mask_size, size) if mask_size and mask_size != size else None,
        1 if apply_exif else orientation,
        bit_depth,
        remarks,
        is_mask_estimated,
    )


def format_size(size: tuple[float, float]) -> str:
    return f"{size[1]:g} × {size[0]:g}"


def _transpose(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(EXIF_TRANSPOSES[orientation]) if orientation in EXIF_TRANSPOSES else image


def _invert_orientation(orientation: int) -> int:
    return {6: 8, 8: 6}.get(orientation, orientation)


def _measure_outline_contrast(image: Image.Image, mask: Image.Image) -> float:
    """Return the mean absolute gradient of the image along the mask's outline."""
    edges, outline = (
        np.asarray(layer.resize((128, 128), Resampling.BOX).filter(ImageFilter.FIND_EDGES), float)[1:-1, 1:-1]
        for layer in (image.convert("L"), mask)
    )
    return float((edges * outline).sum() / max(outline.sum(), 1))


def _open_image(path: Path, max_side: int | None = None) -> tuple[Image.Image, Size, int]:
    """Return the image as stored, its full size, and its EXIF orientation."""
    with translate_read_errors(path, "an image", *DECODE_ERRORS), Image.open(path) as image:
        size = image.height, image.width
        _require_pixel_limit(size, path)
        if max_side and size[0] % 8 == size[1] % 8 == 0:  # A JPEG can be decoded at down to an eighth of its size.
            image.draft(None, limit_size(size, 4 * max_side)[::-1])
        has_16_bit_colour = image.mode.startswith("RGB") and f"{image.mode};16" in str(image.tile)
        image.load()
        if has_16_bit_colour:  # The low bytes matter only if the high ones are nearly zero.
            is_dark = np.asarray(image)[..., :3].max() < 64
            image.info["16-bit values"] = _read_16_bit_colour(path, image) if is_dark else None
        if image.format == "TIFF":  # Pillow applies a TIFF's orientation on loading.
            return image, (image.height, image.width), 1
        orientation = image.getexif().get(ExifTags.Base.Orientation) if image.info else 1
        return image, size, orientation if orientation in EXIF_TRANSPOSES else 1


def _require_pixel_limit(size: tuple[int, ...], path: Path) -> None:
    require(size[0] * size[1] <= MAX_PIXEL_COUNT, f"{path}: exceeds the limit of {MAX_PIXEL_COUNT:,} pixels")


def convert_to_rgba(image: Image.Image, path: Path, min_bit_depth: int) -> tuple[Image.Image, int | None]:
    """Return 8-bit RGBA, and the number of bits that a 16-bit image uses. Pillow's own conversion clips greyscale."""
    values = np.asarray(image) if image.mode.startswith(("I", "F")) else image.info.get("16-bit values")
    if values is None:
        return image if image.mode == "RGBA" else image.convert("RGBA"), 16 if "16-bit values" in image.info else None
    if image.mode == "F":
        message = f"{path}: a float image must be in 0..1, not {values.min():g}..{values.max():g}"
        require(values.min() > -0.05 and values.max() < 1.05, message)
        return Image.fromarray((255 * values.clip(0, 1)).round().astype(np.uint8)).convert("RGBA"), None
    values = np.atleast_3d(values)
    # Sensors with 10 to 14 bits leave the high bits zero. Alpha may have another range than colour.
    colour_bits, alpha_bits = (int(part.max(initial=0)).bit_length() for part in (values[..., :3], values[..., 3:]))
    bits = np.maximum([colour_bits] * 3 + [alpha_bits], [min_bit_depth] * 3 + [8])[: values.shape[2]]
    bits += bits % 2
    scaled = (values.clip(0) * (255 / (2.0**bits - 1))).round().astype(np.uint8)
    return Image.fromarray(scaled if len(bits) > 1 else scaled[..., 0]).convert("RGBA"), int(bits[0])


def _read_16_bit_colour(path: Path, high_bytes: Image.Image) -> UInt16[ndarray, "height width channels"]:
    """Pillow keeps only the high byte of 16-bit colour. Decoding with the opposite byte order gives the low byte."""
    with Image.open(path) as image:
        require(image.format == "PNG", f"{path}: has 16-bit colour that is nearly black; save it as PNG")
        image.tile = [tile._replace(args=f"{image.mode};16L") for tile in image.tile]
        return np.asarray(high_bytes, np.uint16) << 8 | np.asarray(image)


def _read_depth(path: Path) -> Float[ndarray, "height width"]:
    """Read a .npy file or an image, in its own units. NaN and infinity become 0, which means missing."""
    if path.suffix.lower() == ".npy":
        with open_arrays(path) as arrays:
            shape = arrays[""].squeezed_shape
            require(len(shape) == 2, f"{path}: a depth map must be 2D, but has shape {arrays[''].shape}")
            _require_pixel_limit(shape, path)
            depth = arrays[""].read().reshape(shape).astype(np.float32)
    else:
        image, *_ = _open_image(path)
        require(
            image.mode.startswith(("I", "F")), f"{path}: a depth image must have 16 or 32 bits, not mode {image.mode}"
        )
        depth = np.asarray(image).astype(np.float32)
    require(not (depth < 0).any(), f"{path}: contains negative depth; use 0 for missing values")
    return np.nan_to_num(depth, posinf=0)
