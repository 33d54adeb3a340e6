"""Selection and chunking of index arrays."""

from collections.abc import Sequence
from typing import TypeVar, cast

import numpy as np
from jaxtyping import Int
from numpy import ndarray

from u3d_pyro.utils.errors import require

Items = TypeVar("Items", bound=Sequence | ndarray)


def subsample_evenly(indices: Int[ndarray, " indices"], count: int | None) -> Int[ndarray, " objects"]:
    """Select at most `count` evenly spaced `indices`. A prefix is biased, since files are often sorted by class."""
    require(count is None or count >= 1, f"objects must be at least 1, not {count}")
    return indices[np.linspace(0, len(indices) - 1, min(count or len(indices), len(indices))).round().astype(int)]


def split_into_chunks(items: Items, size: int) -> list[Items]:
    return [cast(Items, items[start : start + size]) for start in range(0, len(items), size)]
