"""Read images without poses. Each image is a separate object."""

import functools
from collections.abc import Iterator
from pathlib import Path

from u3d_pyro.data.digests import Digests, compute_digest
from u3d_pyro.data.io.images import PathResolver, Size, ViewFiles, read_image
from u3d_pyro.data.io.masks import require_clear_border
from u3d_pyro.data.io.scene_checks import MASKS_HINT
from u3d_pyro.data.io.scenes import create_views
from u3d_pyro.data.io.source import ReadRequest, ReadResult, Source
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Camera
from u3d_pyro.utils import require

UNIT_CAMERA = Camera.orbit(0, 0, (1, 1))


def read_unposed(source: Source, request: ReadRequest, mask: Path | None = None) -> Iterator[ReadResult]:
    options, files = request.options, ViewFiles(source.path, mask)
    image = read_image(
        files,
        options.size,
        invert_mask=options.masks == "black",
        mask_directory=request.mask_directory,
    )
    pixels = image.pixels
    if options.masks == "auto":
        require_clear_border(pixels[..., 3], source.path, MASKS_HINT)
    yield from (f"{source.path}: {remark}" for remark in image.remarks)
    require(pixels[..., 3].max() >= 255 * FOREGROUND_THRESHOLD, f"{source.path}: its mask is empty")
    views = create_views(_get_default_camera(pixels.shape[:2]), pixels[None], image.known)
    yield source.create_item(
        views=views,
        posed=False,
        has_estimated_masks=image.is_mask_estimated,
        digests=Digests(content=compute_digest(*(path.read_bytes() for path in (source.path, mask) if path))),
    )


def find_mask(path: Path, resolver: PathResolver) -> Path | None:
    """Find `<stem>_mask`, or a file in a mask directory next to the image or next to its `images` directory."""
    root = path.parent.parent if path.parent.name.lower() == "images" else path.parent
    return resolver.find(path.parent, f"{path.stem}_mask") or resolver.find_mask(root, path.name)


@functools.cache
def _get_default_camera(size: Size) -> Camera:
    """Return the default orbit camera, whose field of view spans the shorter side of `size`."""
    return Camera.facing_centre(UNIT_CAMERA.position, min(size) * UNIT_CAMERA.intrinsics[0], size)[None]
