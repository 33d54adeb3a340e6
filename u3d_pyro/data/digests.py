"""64-bit digests that identify an object by its content, in any file."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from numpy import ndarray

HASHED_KEYS = ("views/mask", "views/colour")
HASHED_VIEW_COUNT = 4  # This bounds the time to hash a dataset that stores no digests.


class Digests(NamedTuple):
    """The digests of one object. Each is 0 if it is unknown."""

    origin: int = 0  # of the source, before any import option applies; shared by all splits of one object's views
    content: int = 0  # of the volume, or else of the image files of these views
    pixels: int = 0  # of a few views, as they are stored


def compute_digest(*buffers: bytes) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(buffers)).digest()[:8], "little")


def select_hashed_views(view_count: int) -> Int[ndarray, " views"]:
    return np.arange(HASHED_VIEW_COUNT) * (view_count - 1) // (HASHED_VIEW_COUNT - 1)


def hash_arrays(*arrays: ndarray) -> int:
    return compute_digest(*(array.tobytes() for array in arrays))


def hash_files(paths: Iterable[Path]) -> int:
    """Hash the sizes of all files and the bytes of the largest. Their names and order have no effect."""
    sizes = {path: path.stat().st_size for path in paths}
    return compute_digest(str(sorted(sizes.values())).encode(), max(sizes, key=sizes.__getitem__).read_bytes())
