"""Scans of an OBJ file's text that are vectorised, since a mesh has millions of lines and corners."""

import numpy as np
from jaxtyping import Int
from numpy import ndarray

VERTEX_FIELD, UV_FIELD = 0, 1  # of a corner `vertex/uv/normal`


def parse_corner_field(text: bytes, field: int) -> Int[ndarray, " corners"]:
    """Parse one field of each corner in `text`, or give 0 where a corner lacks it."""
    characters = np.frombuffer(b" " + text, np.uint8)
    is_space, is_slash = characters <= ord(" "), characters == ord("/")
    slash_counts = is_slash.cumsum(dtype=np.int32)
    is_kept = (slash_counts - np.maximum.accumulate(slash_counts * is_space) == field) & ~(is_space | is_slash)
    corner_starts, starts = (np.flatnonzero(mask[1:] > mask[:-1]) for mask in (~is_space, is_kept))
    values = np.zeros(len(corner_starts), int)
    if len(starts):
        kept_text = np.where(is_kept, characters, np.uint8(ord(" "))).tobytes()
        try:
            values[corner_starts.searchsorted(starts, "right") - 1] = np.loadtxt([kept_text], int)
        except ValueError as error:  # Its row and column are not the file's.
            raise ValueError(f"a face has an invalid index: {str(error).partition(' at row')[0]}") from None
    return values


def count_preceding_lines(content: bytes, keyword: bytes) -> Int[ndarray, " polygons"]:
    """For each `f` line, count the earlier lines of `keyword`. A line feed precedes every line of `content`."""
    characters = np.frombuffer(content + bytes(8), np.uint8)
    line_starts = np.flatnonzero(characters == ord("\n")) + 1
    prefixes = np.lib.stride_tricks.sliding_window_view(characters, 8)[line_starts].view("S8")[:, 0]
    return np.strings.startswith(prefixes, keyword + b" ").cumsum()[np.strings.startswith(prefixes, b"f ")]
