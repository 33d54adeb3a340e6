"""Input limits that several packages share."""

from u3d_pyro.utils.errors import require

MAX_IMAGE_SIZE = 512


def require_image_size(size: int) -> None:
    require(8 <= size <= MAX_IMAGE_SIZE, f"size must be 8 to {MAX_IMAGE_SIZE} pixels, not {size}")
